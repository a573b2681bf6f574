//! Audits, verdicts, `--evidence`, `--verify` and `doctor --gpu`, on stand-in cards.
#![cfg(target_os = "linux")]

use std::{
    io::{BufRead, BufReader, Write},
    process::Stdio,
};

use gpumart_attest::challenge::{Challenge, Compute, Cpu, Memory, Prover, Request, Seed};
use gpumart_nvml_sim::{Chip, ChipIssuer, Machine};
use gpumart_protocol::B256;
use serde_json::{Value, json};

use crate::{
    driver::{H100, Rig, Z9},
    harness::{Daemon, Exit, Market, Process, gpumart, program, text, until, usdc},
};

/// So little that the stand-in for CUDA is in time on any machine.
const MODEST: &str = "--score tflops=0.001";

/// Cards with so little memory that a processor can fill it.
fn tiny(count: usize) -> Machine {
    let mut machine = Machine::of(&vec![Z9; count]);
    machine.cards.iter_mut().for_each(|card| card.vram_mib = 16);
    machine
}

fn market() -> Market {
    let market = Market::start();
    ["auditor", "buyer"].into_iter().for_each(|home| _ = market.json(home, "wallet fund 10"));
    market
}

fn audit(market: &Market, host: &Daemon, root: Option<&ChipIssuer>) -> Exit {
    let mut command =
        market.command("auditor", &format!("--json audit {}", text(&host.ready["peer_id"])));
    command
        .envs(root.map(|maker| ("GPUMART_TEST_DEVICE_ROOT", B256::new(maker.root()).to_string())));
    Process::spawn(command, market.scratch.path()).finish()
}

/// The evidence and the flag of each offer, as `home` sees them, once `count` offers are listed.
fn standings(market: &Market, home: &str, flags: &str, count: usize) -> Value {
    let list = || market.json(home, &format!("offers {flags}")).as_array().cloned();
    let offers = until("the offers", || list().filter(|offers| offers.len() == count));
    offers.iter().map(|offer| json!([offer["evidence"], offer["flag"]])).collect()
}

fn get_json(url: &str) -> Value {
    let get = async { crate::chain::http().get(url).send().await?.json().await };
    tokio::runtime::Runtime::new().unwrap().block_on(get).unwrap()
}

fn hello(market: &Market, flags: &str) -> Exit {
    market.call("buyer", &format!("run '{}' {flags}", program("hello")))
}

#[test]
fn a_verdict_raises_a_host_for_those_who_trust_its_verifier_through_any_node() {
    crate::turns::run_alone();
    let market = market();
    let host = Rig::new(&market, "host", &tiny(2)).provide(MODEST);
    let early = Daemon::start(market.spawn("early", "node --json --http 127.0.0.1:0"));
    hello(&market, "--evidence challenged").assert_refused(125, "name a verifier with --trust");

    let verdict = audit(&market, &host, None).json(0);
    let finding = &verdict["findings"][0];
    assert_eq!(
        json!([finding["level"], finding["count"], verdict["charged"]]),
        json!(["challenged", 2, "0.01"])
    );
    let trust = format!("--trust {}", text(&verdict["verifier"]));
    assert_eq!(standings(&market, "buyer", "", 1), json!([["reported", null]]));
    assert_eq!(standings(&market, "auditor", "", 1), json!([["challenged", null]]));
    let offers = market.json("buyer", &format!("offers {trust} --per checked_tops"));
    let score = offers[0]["scores"].as_array().unwrap().last().unwrap();
    assert_eq!(json!([score["name"], score["basis"]]), json!(["checked_tops", "checked"]));

    // By gossip, by a snapshot, and from disk.
    let has_it = |node: &Daemon| {
        let url = format!(
            "{}/v1/offers?q=evidence=challenged&trust={}",
            text(&node.ready["http"]),
            text(&verdict["verifier"])
        );
        let get = || get_json(&url);
        until("the verdict", || (get()["verdicts"] == json!([verdict["signed"]])).then_some(()));
    };
    has_it(&early);
    has_it(&Daemon::start(market.spawn("late", "node --json --http 127.0.0.1:0")));
    assert_eq!(hello(&market, &format!("{trust} --evidence challenged")).code, Some(0));
    hello(&market, &format!("{trust} --evidence attested"))
        .assert_refused(125, "no verifier that you trust");

    early.stop();
    let mut market = market;
    market.devnet.take().unwrap().stop();
    let alone = Daemon::start(market.spawn("early", "node --json --http 127.0.0.1:0"));
    let listed = get_json(&format!("{}/v1/verdicts", text(&alone.ready["http"])));
    assert_eq!(listed["items"][0]["signed"], verdict["signed"]);
}

#[test]
fn a_host_that_claims_more_speed_or_memory_than_it_has_is_flagged_and_not_rented() {
    crate::turns::run_alone();
    let market = market();
    // The stand-in for CUDA has 1 GiB.
    let mut roomy = tiny(1);
    roomy.cards[0].vram_mib = 4096;
    let mut small = tiny(1);
    small.cards[0].name = H100.to_owned();
    for (home, machine, flags, why) in [
        ("fast", tiny(1), "--score tflops=200", "the compute challenge: it missed the deadline"),
        ("small", small, "", "the compute challenge: cannot allocate"),
        ("roomy", roomy, MODEST, "the memory challenge: cannot allocate"),
    ] {
        let rig = Rig::new(&market, home, &machine);
        let host = rig.provide(flags);
        let verdict = audit(&market, &host, None).json(1);
        assert!(text(&verdict["failure"]).starts_with(why), "{verdict}");
        let trust = format!("--trust {}", text(&verdict["verifier"]));
        assert_eq!(standings(&market, "buyer", &trust, 1), json!([["reported", "failed_audit"]]));
        hello(&market, &trust)
            .assert_refused(125, "has flagged each offer that matches: failed audit");

        let refused = hello(&market, "--verify --json");
        assert!(
            refused.stderr.contains(why)
                && refused.stderr.contains("no file or secret was sent")
                && !refused.stderr.contains("running"),
            "{refused:?}"
        );
        assert_eq!(
            (usdc(&refused.json(125)["charged"]), &refused.json(125)["seconds"]),
            (10_000, &json!(0))
        );

        std::fs::remove_file(rig.driver.folder().join("libcublas.so")).unwrap();
        market.await_free("", 1);
        assert_eq!(
            audit(&market, &host, None).json(1)["signed"],
            verdict["signed"],
            "it refuses, and stays flagged"
        );
        host.stop();
    }
}

#[test]
fn an_audit_of_less_neither_clears_a_failure_nor_costs_a_pass() {
    crate::turns::run_alone();
    let (market, mut machine) = (market(), tiny(2));
    machine.cards[1].name = "NVIDIA Z8".to_owned();
    for (home, vram_mib, code) in [("honest", 16, 0), ("hiding", 4096, 1)] {
        machine.cards[1].vram_mib = vram_mib;
        let rig = Rig::new(&market, home, &machine);
        let host = rig.provide(MODEST);
        let short = format!("audit {} --budget 0.01", text(&host.ready["peer_id"]));
        market.call("auditor", &short).assert_refused(1, "takes 0.02 USDC, and --budget has 0.01");
        let whole = audit(&market, &host, None).json(code);

        rig.with(|it| it.cards[1].processes = 1);
        market.await_free("--gpu Z9-Ultra", 1);
        market.await_free("--gpu Z8", 0);
        let partial = audit(&market, &host, None).json(code);
        assert_eq!((&partial["signed"], &partial["earlier"]), (&whole["signed"], &json!(true)));
        host.stop();
    }
}

#[test]
fn a_host_with_no_cublas_loses_its_level_and_is_not_flagged() {
    let market = market();
    let rig = Rig::new(&market, "host", &tiny(1));
    let host = rig.provide(MODEST);
    let verified = hello(&market, "--verify");
    assert!(
        verified.code == Some(0) && verified.stderr.contains("1 × Z9 Ultra, challenged"),
        "{verified:?}"
    );
    market.await_free("", 1);
    hello(&market, "--verify=attested").assert_refused(125, "fails on confidential=true");
    audit(&market, &host, None).json(0);

    std::fs::remove_file(rig.driver.folder().join("libcublas.so")).unwrap();
    assert_eq!(standings(&market, "auditor", "", 1), json!([["challenged", null]]));
    let verdict = audit(&market, &host, None).json(1);
    assert!(text(&verdict["unanswered"]).contains("no libcublas"), "{verdict}");
    assert_eq!(standings(&market, "auditor", "", 1), json!([["reported", null]]));
}

#[test]
fn a_chip_attests_one_host_and_no_replay_copy_or_stranger_does() {
    let (market, maker) = (market(), ChipIssuer::default());
    let provide = |home, name: &str, chips: &[Chip]| {
        let mut machine = tiny(chips.len());
        for (card, chip) in machine.cards.iter_mut().zip(chips) {
            (card.name, card.chip) = (name.to_owned(), Some(chip.clone()));
        }
        Rig::new(&market, home, &machine).provide(MODEST)
    };
    let chip = maker.chip("GH100");
    let mut replayer = chip.clone();
    replayer.replay = Some(chip.report(&[1; 32]));
    for (home, name, chips, root, why) in [
        ("stranger", Z9, vec![chip.clone()], None, "is not the pinned one"),
        ("replayer", Z9, vec![replayer], Some(&maker), "answers another nonce"),
        (
            "twins",
            Z9,
            vec![chip.clone(), chip.clone()],
            Some(&maker),
            "one chip signed for two cards",
        ),
        (
            "older",
            "NVIDIA B200",
            vec![chip.clone()],
            Some(&maker),
            "a GH100 chip signed for a card that is offered as B200",
        ),
    ] {
        let host = provide(home, name, &chips);
        let verdict = audit(&market, &host, root).json(1);
        assert!(text(&verdict["failure"]).contains(why), "{verdict}");
        host.stop();
    }

    let first = provide("first", Z9, std::slice::from_ref(&chip));
    assert_eq!(audit(&market, &first, Some(&maker)).json(0)["findings"][0]["level"], "attested");
    assert_eq!(
        standings(&market, "auditor", "--evidence attested", 1),
        json!([["attested", null]])
    );
    let second = provide("second", Z9, &[chip]);
    audit(&market, &second, Some(&maker)).json(0);
    assert_eq!(
        standings(&market, "auditor", "", 2),
        json!([["reported", "shared_chip"], ["reported", "shared_chip"]])
    );
}

#[test]
fn a_card_that_fails_to_sign_is_not_asked_again_at_once() {
    let (market, mut machine) = (market(), tiny(1));
    machine.cards[0].chip = Some(ChipIssuer::default().chip("GH100"));
    machine.refusals.push(("AttestationReport".to_owned(), gpumart_nvml_sim::NvmlStatus::Unknown));
    let rig = Rig::new(&market, "host", &machine);
    let host = rig.provide(MODEST);
    for _ in 0..2 {
        market.await_free("", 1);
        assert_eq!(audit(&market, &host, None).json(0)["findings"][0]["level"], "challenged");
    }
    assert_eq!(rig.with(|it| (it.refusals.len(), it.reports_asked)), (0, 0));
}

#[test]
fn simulated_slices_are_all_audited_at_once_and_stay_simulated() {
    let market = market();
    let host = market.provide("host", "--simulate H100:2 --mig --price 2.10");
    market.occupy("tenant", "--slice 1g.10gb");
    market.await_free("--slice 1g.10gb", 13);
    let id = text(&host.ready["peer_id"]);
    let verdict = market.json("auditor", &format!("audit …{}", &id[id.len() - 8..]));
    let findings = verdict["findings"].as_array().unwrap().iter();
    let found: Value = findings.map(|it| json!([it["slice"], it["count"], it["level"]])).collect();
    assert_eq!(
        found,
        json!([
            ["7g.80gb", 1, "simulated"],
            ["4g.40gb", 1, "simulated"],
            ["2g.20gb", 1, "simulated"]
        ])
    );
    assert_eq!(verdict["charged"], "0.03");
    assert_eq!(standings(&market, "auditor", "--slice 7g.80gb", 1), json!([["simulated", null]]));
    market.json("buyer", "down tenant");
    market.call("auditor", "audit nobody").assert_refused(1, "no provider with an offer");
}

#[test]
fn a_watch_goes_round_every_provider_and_stops_within_its_budget() {
    let market = market();
    let _hosts = ["a", "b", "c"].map(|home| market.provide(home, "--simulate T4 --price 1"));
    assert!(market.call("poor", "audit --watch").stderr.contains("The wallet has 0.00 USDC left"));
    let verdicts = market.json("auditor", "audit --watch --every 1s --budget 0.045");
    assert_eq!(verdicts.as_array().unwrap().len(), 3);
    assert_eq!(market.json("auditor", "wallet")["free"], "9.96");
}

#[test]
fn the_cuda_prover_and_the_cpu_prover_agree_bit_for_bit() {
    let market = market();
    let rig = Rig::new(&market, "host", &tiny(2));
    let host = rig.provide("");
    let lease = market.occupy("job", "--gpu Z9-Ultra:2");
    let mut command =
        gpumart(&format!("worker '{}' prove", market.path(&market.at_host(&lease, "")).display()));
    command
        .env("LD_LIBRARY_PATH", rig.driver.folder())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut cuda = command.spawn().unwrap();
    let mut replies = BufReader::new(cuda.stdout.take().unwrap()).lines();
    let mut cpu = Prover::new(
        text(&host.ready["peer_id"]).parse().unwrap(),
        vec![Cpu::default(), Cpu::default()],
    );

    // A root commits to every result. The second task has a whole batch of rows, and a part of one.
    for (number, task) in (0..).zip([
        Challenge::Compute(Compute { width: 2048, depth: 2, rows: 128 }),
        Challenge::Compute(Compute { width: 32, depth: 8, rows: 4096 + 384 }),
        Challenge::Memory(Memory { segments: 37, walkers: 384, hops: 25 }),
    ]) {
        let seed = |purpose| Seed(B256::ZERO).derive(purpose, number);
        for request in
            [Request::Prepare { task, seed: seed("fill") }, Request::Run { seed: seed("run") }]
        {
            writeln!(cuda.stdin.as_mut().unwrap(), "{}", json!(request)).unwrap();
            let expected = json!(cpu.answer(&request)).to_string();
            assert!(!expected.contains("refused"), "{expected}");
            assert_eq!(replies.next().unwrap().unwrap(), expected);
        }
    }
    drop(cuda.stdin.take());
    assert!(cuda.wait().unwrap().success());
    market.json("buyer", "down job");
}
