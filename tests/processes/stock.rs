//! Agents that use only stock x402 and MCP clients. `scripts/wider-tests` installs and runs these.

use std::process::Command;

use serde_json::json;

use crate::{
    chain::ESCROW,
    harness::{Market, Process, installed, program, text, usdc},
    smart_wallets,
};

const KEY: [u8; 32] = [0x42; 32];

/// A market, and a key that has USDC and no ETH.
fn market(price: &str) -> (Market, crate::harness::Daemon, String) {
    let (market, host) = Market::selling(&format!("--simulate H100:8 --price {price}"));
    let address = gpumart_payments::Secret::from(KEY).address().to_string();
    market.json("buyer", &format!("wallet send 20 --to {address}"));
    assert_eq!(market.rpc("eth_getBalance", json!([address, "latest"])), "0x0");
    (market, host, address)
}

fn script(name: &str) -> Command {
    let mut command = Command::new(match name.rsplit('.').next() {
        Some("py") => installed("venv/bin/python"),
        Some("ts") => installed("node_modules/.bin/tsx"),
        _ => "node".to_owned(),
    });
    command.arg(installed(name));
    command
}

fn four_leases_at_once(client: &str, is_smart_wallet: bool) {
    for scheme in ["batch-settlement", "exact"] {
        let (market, host, mut address) = market("2.10");
        let mut command = script(client);
        let [http, token] = ["http", "token"].map(|name| text(&market.ready[name]));
        command.args([http, token, &alloy::hex::encode_prefixed(KEY), scheme, &program("spin")]);
        if is_smart_wallet {
            address = smart_wallets::deploy(&market).to_string();
            command.arg(&address);
        }
        let seen = Process::spawn(command, market.scratch.path()).finish().json(0);
        let (leases, mut charged) = (seen["leases"].as_array().unwrap(), 0);
        assert_eq!(leases.len(), 4);
        for lease in leases {
            let receipt = &lease["receipt"];
            assert_eq!(
                json!([lease["paid_seconds"], lease["log"], receipt["scheme"]]),
                json!([390, "spinning\n", scheme])
            );
            if scheme == "exact" {
                assert_eq!(
                    json!([receipt["charged"], receipt["refunded"]]),
                    json!(["0.2275", "0.00"])
                );
            } else {
                market.assert_billed(receipt);
                assert!(market.deposits(&receipt["channel"]).len() > 1);
            }
            charged += usdc(&receipt["charged"]);
        }
        let balances =
            [&address, text(&host.ready["pay_to"]), ESCROW].map(|owner| market.balance(owner));
        assert_eq!(balances, [20_000_000 - charged, charged, 0]);
        match client {
            "stock.mjs" => assert_eq!(seen["lost"], if scheme == "exact" { 0 } else { 4 }),
            _ => assert_eq!(seen["discovered"], 1),
        }
    }
}

#[test]
#[ignore = "needs @x402/fetch: run scripts/wider-tests"]
fn the_stock_typescript_client_runs_four_leases_at_once_in_each_scheme() {
    four_leases_at_once("stock.mjs", false);
}

#[test]
#[ignore = "needs @x402/fetch: run scripts/wider-tests"]
fn the_stock_typescript_client_pays_from_a_smart_wallet_in_each_scheme() {
    four_leases_at_once("stock.mjs", true);
}

#[test]
#[ignore = "needs Python's x402: run scripts/wider-tests"]
fn the_stock_python_client_runs_four_leases_at_once_in_each_scheme() {
    four_leases_at_once("stock.py", false);
}

#[test]
#[ignore = "needs the stock x402 clients: run scripts/wider-tests"]
fn the_example_agents_rent_run_and_are_refunded() {
    let (market, _host, _) = market("2.10");
    for agent in ["agent.ts", "agent.py"] {
        let mut command = script(agent);
        command.args([text(&market.ready["http"]), &program("args"), "an argument"]);
        command
            .env("AGENT_KEY", alloy::hex::encode_prefixed(KEY))
            .env("AGENT_TOKEN", text(&market.ready["token"]));
        let exit = Process::spawn(command, market.scratch.path()).finish();
        market.assert_billed(&exit.json(0));
        assert!(exit.stderr.contains("an argument\n"), "{exit:?}");
    }
}

#[test]
#[ignore = "needs the official MCP client: run scripts/wider-tests"]
fn an_mcp_agent_rents_within_a_budget_that_it_cannot_raise() {
    let (market, _host, _) = market("0.36");
    let seen =
        market.mcp_agent("mcp.mjs", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs")).json(0);
    assert_eq!(seen["budget_left"], "0.03");
    assert_eq!(market.json("buyer", "costs --label mcp=agent")[0]["charged"], "0.02");
}

#[test]
#[ignore = "needs web3.py: run scripts/wider-tests"]
fn keystores_open_in_web3_py_and_the_other_way_round() {
    let market = Market::start();
    std::fs::write(market.path("password"), "pässword").unwrap();
    let ours = market.json("a", "wallet export ours.json --password-file password");
    let theirs = Process::spawn(script("keystore.py"), market.scratch.path()).finish().json(0);
    assert_eq!(theirs["opened"], ours["address"]);
    for kdf in ["scrypt", "pbkdf2"] {
        let imported =
            market.json(kdf, &format!("wallet import {kdf}.json --password-file password"));
        assert_eq!(imported["address"], theirs[kdf]);
    }
}
