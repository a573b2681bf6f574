//! Bad input names its cause, and costs nothing.

use std::fs;

use serde_json::json;

use crate::harness::{Market, ONE_SLICED_H100, Process, gpumart, program};

#[test]
fn a_run_that_cannot_work_says_why_and_sends_no_transaction() {
    let (market, host) = Market::selling(ONE_SLICED_H100);
    fs::write(market.path("notes.txt"), "not a program").unwrap();
    market.json("poor", "wallet fund 0.009");

    let [hello, no_start, bad_import] = ["hello", "no_start", "bad_import"].map(program);
    for (home, file, flags, cause) in [
        ("buyer", &*hello, "--gpu B200", "fail on gpu=B200; they have: H100 SXM 80GB"),
        ("buyer", &hello, "--gpu H100", "ask for one with --slice or --vram"),
        ("buyer", &hello, "--vram 9GB --max-price 0.29", "try --max-price 0.30"),
        ("buyer", &hello, "--max-price abc", "`abc` is not an amount of USDC"),
        ("buyer", &hello, "--max-price -1", "it cannot be negative"),
        ("buyer", &hello, "--vram lots", "`lots` is not a size"),
        ("buyer", &hello, "--gpu H100:0", "the count after `:`"),
        ("buyer", &hello, "--where colour=red", "there is no field `colour`"),
        ("buyer", &hello, "--vram 9GB --budget 0.001", "the least charge is 0.01"),
        ("buyer", &hello, "--vram 9GB --memory 900TB", "MiB of memory is outside this offer's"),
        ("buyer", &hello, "--vram 9GB --workdir nowhere", "cannot upload nowhere"),
        ("buyer", &hello, "--vram 9GB --out notes.txt/x", "notes.txt is not a folder"),
        ("buyer", "notes.txt", "--vram 9GB", "cannot run notes.txt: it is not WebAssembly"),
        ("buyer", "missing.wasm", "--vram 9GB", "cannot run missing.wasm: No such file"),
        ("buyer", &no_start, "--vram 9GB", "it exports no `_start`"),
        ("buyer", &bad_import, "--vram 9GB", "it imports `env.missing`"),
        ("empty", &hello, "--vram 9GB", "the wallet is empty"),
        ("poor", &hello, "--vram 9GB", "the wallet has 0.009 USDC"),
    ] {
        market.call(home, &format!("run '{file}' --json {flags}")).assert_refused(125, cause);
    }
    assert_eq!(market.transactions_of(&host), 0);
    assert_eq!(market.json("buyer", "ps --all"), json!([]));
}

#[test]
fn a_daemon_that_cannot_start_says_why() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    let strict = fs::read_to_string(market.path("net/network.toml")).unwrap();
    fs::write(market.path("strict.toml"), strict.replace("allow_simulated = true", "")).unwrap();
    fs::write(market.path("other.toml"), strict.replace("id = 31337", "id = 84532")).unwrap();
    for (home, line, code, cause) in [
        ("new", "provide --simulate H100 --price abc", 2, "`abc` is not an amount of USDC"),
        ("new", "provide --simulate H100 --price -1", 2, "it cannot be negative"),
        ("new", "provide --simulate H900 --price 1", 2, "cannot simulate `H900`"),
        ("new", "provide --simulate L4 --mig --price 1", 1, "the L4 has no MIG mode"),
        ("new", "provide --simulate L4 --price 1 --network strict.toml", 1, "allows no simulated"),
        ("new", "provide --simulate L4 --price 1 --network other.toml", 1, "its id is 31337"),
        ("host", "provide --simulate L4 --price 1", 1, "another provider is running"),
        ("new", "node --http 0.0.0.0:0", 1, "loopback_only"),
        ("new", "devnet --dir net", 1, "another devnet is using it"),
    ] {
        market.call(home, line).assert_refused(code, cause);
    }
    let unnamed = Process::spawn(gpumart("offers"), market.scratch.path()).finish();
    unnamed.assert_refused(1, "no network is named");
}

#[test]
fn a_node_that_is_down_is_named() {
    let (mut market, _host) = Market::selling(ONE_SLICED_H100);
    market.devnet.take().unwrap().stop();
    let (offers, run) = (market.spawn("buyer", "offers"), market.run("hello", ""));
    offers.finish().assert_refused(1, "nothing answers at /ip4/127.0.0.1/");
    run.finish().assert_refused(125, "is the node or devnet running?");
    market.call("buyer", "wallet").assert_refused(1, "cannot reach the chain at http://127.0.0.1:");
}

#[test]
fn a_provider_that_is_down_is_passed_over() {
    let (market, cheap) = Market::selling(ONE_SLICED_H100);
    let dear = market.provide("dear", "--simulate L4 --price 9");
    drop(cheap);
    assert_eq!(market.run("hello", "").finish().json(0)["provider"], dear.ready["peer_id"]);
}
