//! gpumart against programs that others wrote. `scripts/wider-tests` installs them and runs these.

use std::{
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::harness::{Exit, Market, ONE_SLICED_H100, Process, installed, text};

impl Market {
    /// Runs a script that drives `buyer`'s `gpumart mcp` with the official client.
    pub(crate) fn mcp_agent(&self, script: &str, argument: &str) -> Exit {
        let (server, mut agent) = (self.command("buyer", ""), Command::new("node"));
        agent.arg(installed(script)).arg(server.get_program()).arg(argument);
        agent.envs(server.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Process::spawn(agent, self.scratch.path()).finish()
    }
}

#[test]
#[ignore = "needs esbuild: run scripts/wider-tests"]
fn esbuild_minifies_typescript_on_the_cheaper_of_two_providers() {
    let (market, _dear) = Market::selling(ONE_SLICED_H100);
    let cheap = market.provide("cheap", "--simulate A100 --mig --price 1.26");
    let esbuild = installed("node_modules/@esbuild/wasi-preview1/esbuild.wasm");
    let line = format!("run '{esbuild}' --slice 1g.10gb -- --loader=ts --minify");
    let mut run = market.spawn("buyer", &line);
    run.send(
        "export function add(left: number, right: number): number {\n  return left + right;\n}\n",
    );
    // Compiling it takes minutes, since a debug build's Cranelift is not optimized.
    let deadline = Instant::now() + Duration::from_secs(500);
    while !run.stderr().contains("running") && !run.has_exited() && Instant::now() < deadline {
        sleep(Duration::from_millis(200));
    }
    let exit = run.finish();
    assert_eq!(exit.stdout, "export function add(n,r){return n+r}\n", "{}", exit.stderr);

    let lease = &market.json("buyer", "ps")[0];
    assert_eq!(lease["provider"], cheap.ready["peer_id"]);
    market.assert_billed(&market.json("buyer", &format!("down {}", text(&lease["lease"]))));
}

/// Each script mints, waits for the receipt, reads the result back in several ways, and provokes a
/// revert.
#[test]
#[ignore = "needs viem and web3.py: run scripts/wider-tests"]
fn viem_and_web3_py_can_use_the_devnet() {
    for (runner, script) in
        [("node".to_owned(), "viem.mjs"), (installed("venv/bin/python"), "web3_py.py")]
    {
        let market = Market::with("--block-time 200ms");
        let mut client = Command::new(runner);
        client
            .arg(installed(script))
            .args([&market.ready["rpc"], &market.ready["token"]].map(text));
        let seen: Value = Process::spawn(client, market.scratch.path()).finish().json(0);
        assert_eq!(
            seen,
            json!({ "balance": 42, "logged": [42], "in_block": true, "reverted": true })
        );
    }
}
