//! `kill -9` of the buyer, the provider or the chain, at seeded random moments of a lease.
//!
//! `GPUMART_KILLS=100` runs more rounds than the usual six.

use std::{
    env, fs, thread,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use serde_json::Value;

use crate::{
    chain::ESCROW,
    harness::{Market, text, until, usdc},
};

/// A slice costs a hundredth of a USDC a second, which is also the minimum charge.
const HOST: &str = "--simulate H100 --mig --price 252";
const DEVNET: &str = "--block-time 400ms";
const JOB_S: u64 = 2;
/// From before the match to after the receipt.
const LATEST_KILL_MS: u64 = 3600;
const MARKETS: u64 = 3;

#[test]
fn money_and_slices_survive_kill_9() {
    let rounds = env::var("GPUMART_KILLS").map_or(6, |rounds| rounds.parse().unwrap());
    thread::scope(|scope| {
        for first in 0..MARKETS {
            scope.spawn(move || survive((first..rounds).step_by(MARKETS as usize)));
        }
    });
}

fn survive(rounds: impl Iterator<Item = u64>) {
    let mut market = Market::with(DEVNET);
    let mut host = market.provide("host", HOST);
    let address = market.json("buyer", "wallet fund 100")["address"].clone();
    let (mut spent_before, mut jobs_before) = (0, 0);
    for round in rounds {
        let moment =
            Duration::from_millis(SmallRng::seed_from_u64(round).random_range(0..LATEST_KILL_MS));
        let victim = ["buyer", "provider", "chain"][(round + round / MARKETS) as usize % 3];
        let (began, run) =
            (Instant::now(), market.run("sleep", &format!("--slice 1g.10gb -- {JOB_S}")));
        thread::sleep(moment);
        match victim {
            "buyer" => drop(run),
            "provider" => {
                drop(host);
                host = market.provide("host", HOST);
                run.finish();
            }
            _ => {
                drop(market.devnet.take());
                market.start_devnet(DEVNET);
                run.finish();
            }
        }

        let total = |home, report| {
            market
                .json(home, report)
                .as_array()
                .unwrap()
                .iter()
                .map(|row| usdc(&row["charged"]))
                .sum::<u64>()
        };
        let is_all_free = || {
            market.offers("--slice 1g.10gb").first().is_some_and(|offer| offer["available"] == 7)
        };
        let mut job_seen_over = None;
        let spent = until("both ledgers to equal the chain", || {
            let [started, finished] = jobs(&market);
            (started == finished && is_all_free()).then_some(())?;
            // A lease that was paid for just before the kill may start only now.
            if job_seen_over.is_none_or(|(seen, _)| seen != finished) {
                job_seen_over = Some((finished, began.elapsed()));
            }
            // An authorization that was never sent must expire before its lease is closed.
            market.advance(130);
            let wallet = market.json("buyer", "wallet reclaim");
            let spent = 100_000_000 - market.balance(text(&address));
            let is_closed = market
                .json("buyer", "ps --all")
                .as_array()
                .unwrap()
                .iter()
                .all(|lease: &Value| lease["state"] == "ended");
            let books = [
                total("buyer", "costs"),
                total("host", "earnings"),
                market.balance(text(&host.ready["pay_to"])),
            ];
            (is_closed
                && jobs(&market) == [started, finished]
                && books == [spent; 3]
                && wallet["escrowed"] == "0.00"
                && market.balance(ESCROW) == 0)
                .then_some(spent)
        });

        // The job sleeps for its seconds, and this test's clock bounds how long it can have run.
        let ([jobs_now, _], charged) = (jobs(&market), spent - spent_before);
        let fits = match jobs_now - jobs_before {
            0 => charged == 0,
            1 => {
                (JOB_S..=job_seen_over.unwrap().1.as_secs() + 1).contains(&(charged / 10_000))
                    && charged % 10_000 == 0
            }
            _ => false,
        };
        println!("round {round}: the {victim} died after {moment:?}, and the lease cost {charged}");
        assert!(
            fits && is_all_free(),
            "round {round}: {} jobs ran, for {charged}",
            jobs_now - jobs_before
        );
        (spent_before, jobs_before) = (spent, jobs_now);
    }
}

/// How many jobs have started and finished on the host, by what they printed.
fn jobs(market: &Market) -> [usize; 2] {
    let folders = fs::read_dir(market.path("host/provider/leases")).unwrap();
    let logs: Vec<_> = folders
        .filter_map(|folder| fs::read_to_string(folder.unwrap().path().join("log")).ok())
        .collect();
    ["asleep", "awake"].map(|word| logs.iter().filter(|log| log.contains(word)).count())
}
