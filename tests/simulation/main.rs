//! A seeded simulation of buyers, a provider and a chain.
//!
//! The provider's leases and the buyer's payer are the product's own code, run on virtual time.
//! What is around them is made up, and fails: both sides crash at writes, messages are lost and
//! doubled, clocks are skewed, blocks are slow, receipts come before their blocks, replicas lag, and the
//! chain undoes its last seconds. Buyers rent cards and slices on demand, as spot and by
//! reservation, hold them for uploads, and name images. Signatures are left out, and so are HTTP,
//! SQLite and the contracts, which the other tests run. `jobs` does the like for whole jobs, and `tabs` for tokens.
//!
//! `GPUMART_SEEDS=100000` runs more seeds, and `GPUMART_SEED=17` runs one and tells its story.

mod buyer;
mod chain;
mod host;
mod jobs;
mod order;
mod rules;
mod tabs;
mod world;

use std::{env, thread};

use world::{Bug, Sim, Tally};

/// What has not come to rest by now never will.
const END_MS: u64 = 8_000_000;

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|value| value.parse().expect("a whole number"))
}

fn run(seed: u64, bug: Option<Bug>) -> Result<Tally, String> {
    simulate(Sim::new(seed, bug, !seed.is_multiple_of(4), setting("GPUMART_SEED").is_some()))
}

fn simulate(sim: Sim) -> Result<Tally, String> {
    sim.spawn(host::live(sim.clone()));
    for number in 0..sim.between(1, if sim.is_varied { 5 } else { 3 }) {
        sim.spawn(buyer::live(sim.clone(), number as u8 + 1));
    }
    sim.run(END_MS, async {});
    rules::at_the_end(&sim);
    sim.verdict()
}

/// Runs the seeds, and requires that each of the `trials` happened in some of them.
fn run_seeds(run: fn(u64, Option<Bug>) -> Result<Tally, String>, trials: &[&str]) {
    let seeds = match setting("GPUMART_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..setting("GPUMART_SEEDS").unwrap_or(2000),
    };
    let threads = thread::available_parallelism().map_or(1, Into::into);
    let mut total = Tally::new();
    thread::scope(|scope| {
        let share = |first| {
            let seeds = seeds.clone().skip(first).step_by(threads);
            scope.spawn(|| {
                let mut sum = Tally::new();
                for seed in seeds {
                    let tally =
                        run(seed, None).unwrap_or_else(|why| panic!("GPUMART_SEED={seed}: {why}"));
                    add(&mut sum, tally);
                }
                sum
            })
        };
        for share in (0..threads).map(share).collect::<Vec<_>>() {
            add(&mut total, share.join().unwrap());
        }
    });
    println!("{} seeds: {total:#?}", seeds.end - seeds.start);

    // Rules that were never put to the test would hold too.
    let untried: Vec<_> = trials.iter().filter(|trial| !total.contains_key(**trial)).collect();
    assert!(seeds.count() < 1000 || untried.is_empty(), "never happened: {untried:?}");
}

#[test]
fn every_rule_holds() {
    let trials = [
        "provider crashed at a write",
        "buyer crashed at a write",
        "write failed",
        "message lost",
        "message doubled",
        "mined after a time-out",
        "read from behind",
        "not sealed in time",
        "deposit undone",
        "close undone",
        "lost deposit sent again",
        "top-up",
        "claim while running",
        "sold out",
        "reclaimed",
        "ended: exited",
        "ended: unpaid",
        "ended: stopped",
        "ended: provider_failed",
        "ended: preempted",
        "ended: abandoned",
        "ended: time_limit",
        "launched after a hold",
        "launched an image",
        "launched a reservation",
        "launched two cards",
        "launched beside another slice",
        "start-up was billed",
        "notice given",
    ];
    run_seeds(run, &trials);
}

fn run_job(seed: u64, bug: Option<Bug>) -> Result<Tally, String> {
    jobs::simulate(seed, bug, setting("GPUMART_SEED").is_some())
}

#[test]
fn every_rule_of_a_job_holds() {
    let trials = [
        "engine crashed at a write",
        "keeper crashed at a write",
        "write failed",
        "engine killed",
        "machine slept",
        "keeper killed",
        "a keeper paid",
        "keeper dismissed",
        "payment refused",
        "limit raised",
        "lease lost",
        "deposit withdrawn",
        "a lost lease's outputs came home",
        "end posted",
        "lease ended: idle",
        "lease ended: unpaid",
        "lease ended: preempted",
        "job succeeded",
        "job failed",
        "job cancelled",
        "sweep succeeded",
        "sweep failed",
        "sweep cancelled",
    ];
    run_seeds(run_job, &trials);
}

#[test]
fn each_bug_planted_in_a_job_breaks_its_rule() {
    for (bug, rule) in [
        (Bug::LeaseIsOpenedOffTheJournal, "no job to own it"),
        (Bug::OutputsAreNotSynced, "a result was lost"),
        (Bug::KeeperForgetsWhatItSigned, "past the budget"),
        (Bug::KeeperPaysTooLate, "unpaid with a keeper up"),
    ] {
        let caught =
            (0..20_000).any(|seed| run_job(seed, Some(bug)).is_err_and(|why| why.contains(rule)));
        assert!(caught, "{bug:?} was not caught as `{rule}`");
    }
}

fn run_tabs(seed: u64, bug: Option<Bug>) -> Result<Tally, String> {
    tabs::simulate(Sim::new(seed, bug, true, setting("GPUMART_SEED").is_some()))
}

#[test]
fn every_rule_of_a_tab_holds() {
    let trials = [
        "seller crashed at a write",
        "proxy crashed at a write",
        "seller killed",
        "proxy killed",
        "write failed",
        "connection lost",
        "deposit undone",
        "close undone",
        "mined after a time-out",
        "budget spent",
        "tab followed by another",
        "count made up for a crash",
        "deposit withdrawn",
        "inflater left",
        "stock call served",
        "unpaid call refused",
        "charged exactly",
    ];
    run_seeds(run_tabs, &trials);
}

#[test]
fn each_bug_planted_in_a_tab_breaks_its_rule() {
    for (bug, rule) in [
        (Bug::ProviderAcknowledgesBeforeWriting, "not paid for on disk"),
        (Bug::BuyerSignsBeforeWriting, "left before it was on disk"),
        (Bug::UnminedDepositCounts, "with no deposit mined"),
        (Bug::ClaimsAllThatWasSigned, "overcharged"),
        (Bug::ClaimsOneMillionthLess, "undercharged"),
        (Bug::RefundIsForgotten, "left in escrow"),
        (Bug::RestartForgetsLeases, "left in escrow"),
        (Bug::CountIsNotSent, "lost in a crash"),
        (Bug::BillIsNotChecked, "still gets calls"),
    ] {
        let caught =
            (0..3000).any(|seed| run_tabs(seed, Some(bug)).is_err_and(|why| why.contains(rule)));
        assert!(caught, "{bug:?} was not caught as `{rule}`");
    }
}

fn add(sum: &mut Tally, more: Tally) {
    for (what, count) in more {
        *sum.entry(what).or_default() += count;
    }
}

#[test]
fn each_planted_bug_breaks_its_rule() {
    for (bug, rule) in [
        (Bug::ProviderAcknowledgesBeforeWriting, "acknowledged before it was on disk"),
        (Bug::BuyerSignsBeforeWriting, "left before it was on disk"),
        (Bug::UnminedDepositCounts, "acknowledged with no deposit mined"),
        (Bug::StaleReadIsBelieved, "from before a receipt"),
        (Bug::ClaimsAllThatWasSigned, "overcharged"),
        (Bug::ClaimsOneMillionthLess, "undercharged"),
        (Bug::MeterRunsOnAfterTheJob, "overcharged"),
        (Bug::RefundIsForgotten, "left in escrow"),
        (Bug::RestartForgetsLeases, "in two leases"),
        (Bug::StopIsIgnored, "ran on unpaid"),
        (Bug::RestartForgetsASecondCard, "in two leases"),
        (Bug::HoldIsIgnored, "started while it was held"),
        (Bug::ReservationStartsEarly, "started before its reserved time"),
        (Bug::NoticeIsNotGiven, "pre-empted without notice"),
        (Bug::PullIsBilled, "overcharged"),
    ] {
        let caught =
            (0..1000).any(|seed| run(seed, Some(bug)).is_err_and(|why| why.contains(rule)));
        assert!(caught, "{bug:?} was not caught as `{rule}`");
    }
}

#[test]
fn seeds_that_once_failed_pass() {
    // The provider crashes after writing a payment and before telling the worker of it.
    for seed in [31_802, 44_043] {
        assert_eq!(simulate(Sim::new(seed, None, false, false)).err(), None);
    }
    // A resent deposit's block is lost; a write fails before a launch; a crash comes before the job
    // is created; and one before a notice.
    for seed in [811, 823, 1142, 15_195] {
        assert_eq!(run(seed, None).err(), None);
    }
    // A lost host comes back with the job's result, while the job waits for another.
    assert_eq!(run_job(3508, None).err(), None);
    // A tab's close is undone twice, and its seller crashes in between.
    assert_eq!(run_tabs(5938, None).err(), None);
}

#[test]
fn a_seed_replays() {
    for seed in 0..20 {
        assert_eq!(run(seed, None), run(seed, None));
        assert_eq!(run_job(seed, None), run_job(seed, None));
        assert_eq!(run_tabs(seed, None), run_tabs(seed, None));
    }
}
