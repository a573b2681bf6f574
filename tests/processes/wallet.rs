//! Keys, sending, and getting deposits back with no provider.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};

use crate::{
    chain::ESCROW,
    harness::{Market, ONE_SLICED_H100, text},
};

const ELSEWHERE: &str = "0x00000000000000000000000000000000000c01d0";

#[test]
fn money_can_be_sent_by_a_buyer_and_by_a_provider() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    market
        .call("buyer", &format!("wallet send 100.01 --to {ELSEWHERE}"))
        .assert_refused(1, "has 100.00 USDC");
    assert_eq!(
        market.json("buyer", &format!("wallet send 1.50 --to {ELSEWHERE}"))["free"],
        "98.50"
    );
    market.run("hello", "").finish().json(0);
    assert_eq!(
        market.json("host", &format!("wallet --provider send 0.01 --to {ELSEWHERE}"))["free"],
        "0.00"
    );
    assert_eq!(market.balance(ELSEWHERE), 1_510_000);

    let penniless = market.json("new", "wallet");
    market.json("buyer", &format!("wallet send 1 --to {}", text(&penniless["address"])));
    market
        .call("new", &format!("wallet send 1 --to {ELSEWHERE}"))
        .assert_refused(1, "too little ETH");
}

#[test]
fn a_key_moves_between_homes_in_a_keystore_and_none_is_lost() {
    let market = Market::start();
    let [ours, theirs] = ["a", "b"].map(|home| market.json(home, "wallet")["address"].clone());
    fs::write(market.path("password"), "\u{feff}correct horse\r\n").unwrap();
    fs::write(market.path("wrong"), "battery staple").unwrap();
    market.json("a", "wallet export key.json --password-file password");
    assert_eq!(fs::metadata(market.path("key.json")).unwrap().permissions().mode() & 0o777, 0o600);

    market
        .call("a", "wallet export key.json --password-file wrong")
        .assert_refused(1, "File exists");
    market
        .call("b", "wallet import key.json --password-file wrong")
        .assert_refused(1, "password is wrong");
    market
        .call("b", "wallet import wrong --password-file wrong")
        .assert_refused(1, "not a version 3 keystore");
    assert_eq!(market.json("b", "wallet")["address"], theirs);
    assert_eq!(
        market.json("b", "wallet import key.json --password-file password")["address"],
        ours
    );
    assert!(market.path(&format!("b/buyer/wallet-{}.key", text(&theirs))).exists());
}

#[test]
fn reclaim_recovers_every_stranded_deposit_and_takes_a_served_one_only_by_name() {
    let (market, gone) = Market::selling(ONE_SLICED_H100);
    let _stays = market.provide("stays", "--simulate L4 --price 3.60");
    let mut served =
        market.spawn("buyer", &format!("run '{}' --json", crate::harness::program("cat")));
    let mut stranded = [(); 2].map(|()| market.run("cat", ""));
    for run in stranded.iter_mut().chain([&mut served]) {
        run.send("up\n");
        run.expect("up\n");
    }
    drop((gone, stranded));
    // Until their jobs must have ended, their provider could be restarting.
    market.advance(3600);

    let begun = market.json("buyer", "wallet reclaim");
    let amounts = |wallet: &Value| -> Vec<Value> {
        let reclaims = wallet["reclaims"].as_array().unwrap().iter();
        reclaims.map(|reclaim| json!([reclaim["amount"], reclaim["ready_at"].is_null()])).collect()
    };
    assert_eq!(amounts(&begun), [json!(["0.05", false]), json!(["0.05", false])]);
    let id = market
        .json("buyer", "ps")
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["gpu"] == "L4")
        .unwrap()["lease"]
        .clone();
    let named = market.json("buyer", &format!("wallet reclaim {}", text(&id)));
    assert_eq!(amounts(&named), [json!(["0.60", false])]);
    // Its provider ends it for that, unless the job is done first.
    let receipt: Value = serde_json::from_str(&served.finish().stdout).unwrap();
    market.assert_billed(&receipt);

    market.advance(6 * 3600);
    let done = market.json("buyer", "wallet reclaim");
    assert_eq!(amounts(&done), [json!(["0.05", true]), json!(["0.05", true])]);
    assert_eq!((&done["escrowed"], market.balance(ESCROW)), (&json!("0.00"), 0));
    assert_eq!(market.json("buyer", "costs")[0]["charged"], receipt["charged"]);
}

#[test]
fn the_key_alone_is_enough_to_reclaim_and_a_provider_claims_before_the_withdrawal() {
    let (market, mut host) = Market::selling("--simulate H100 --price 36");
    let mut run = market.run("sleep", "--prepay 10m -- 1000");
    run.expect("asleep");
    fs::create_dir_all(market.path("restored/buyer")).unwrap();
    fs::copy(market.path("buyer/buyer/wallet.key"), market.path("restored/buyer/wallet.key"))
        .unwrap();
    assert_eq!(market.json("restored", "wallet reclaim")["reclaims"], json!([]));
    assert_eq!(
        market.json("restored", "wallet reclaim --since-block 0")["reclaims"][0]["amount"],
        "6.00"
    );

    host.process.expect("settled after");
    let receipt = run.finish().json(125);
    assert_eq!(receipt["detail"], "the payer began a withdrawal");
    market.assert_billed(&receipt);
}

#[test]
fn no_key_or_token_reaches_a_log() {
    let market = Market::start();
    let loud = |home, line: &str| {
        let mut command = market.command(home, line);
        command.env("GPUMART_LOG", "trace");
        command.env("GPUMART_RPC", format!("{}/?key=hunter2", text(&market.ready["rpc"])));
        crate::harness::Process::spawn(command, market.scratch.path())
    };
    let host =
        crate::harness::Daemon::start(loud("host", &format!("provide {ONE_SLICED_H100}"))).process;
    market.json("buyer", "wallet fund 1");
    let run =
        loud("buyer", &format!("run '{}' --vram 1GB", crate::harness::program("hello"))).finish();
    assert_eq!(run.code, Some(0));

    let ledger = gpumart_payments::Ledger::open(
        &market.path("buyer/buyer/ledger.sqlite"),
        &market.network().id,
    );
    let lease = crate::chain::block_on(ledger.unwrap().list::<Value>(0)).unwrap().remove(0);
    let keys = ["buyer/buyer/wallet.key", "host/provider/wallet.key", "host/provider/identity.key"];
    let key = |path| {
        serde_json::from_slice::<Value>(&fs::read(market.path(path)).unwrap()).unwrap()["secret"]
            .clone()
    };
    let printed = run.stderr + &run.stdout + &host.stderr() + &host.stdout();
    for secret in keys.map(key).iter().chain([&lease.record["token"], &json!("hunter2")]) {
        assert!(!printed.contains(text(secret)));
    }
}

#[test]
fn each_send_happens_once_and_says_so() {
    let market = Market::start();
    let proxy = crate::proxy::Proxy::to(&market);
    market.json("buyer", "wallet fund 10");
    let send = format!("wallet --json send 1 --to {ELSEWHERE}");
    proxy.script.lock().unwrap().unavailable = 1;
    market.call("buyer", &format!("{send} --rpc {}", proxy.url)).json(0);
    for twin in [(); 2].map(|()| market.spawn("buyer", &send)) {
        twin.finish().json(0);
    }
    assert_eq!(market.balance(ELSEWHERE), 3_000_000);
    market.call("buyer", &format!("wallet send 1 --to {ESCROW}")).assert_refused(1, "is lost");
}
