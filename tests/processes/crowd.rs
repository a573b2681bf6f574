//! Twenty buyers at once. Each job runs until its input is closed, so none frees a slice early.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{
    chain::ESCROW,
    harness::{Daemon, Market, ONE_SLICED_H100, Process, program, text, until, usdc},
};

const WALLETS: usize = 10;

/// Returns the receipts of those that ran, after checking every wallet against them.
fn stampede(market: &Market, providers: &[&Daemon]) -> Vec<Value> {
    let home = |number: usize| format!("buyer-{}", number % WALLETS);
    let fund = |number| market.json(&home(number), "wallet fund 1");
    let wallets: Vec<Value> = (0..WALLETS).map(fund).collect();
    let line = format!("run '{}' --json --slice 1g.10gb", program("cat"));
    let mut buyers: Vec<Process> = (0..20).map(|n| market.spawn(&home(n), &line)).collect();
    buyers.iter_mut().for_each(|buyer| buyer.send("echo\n"));
    until("each buyer to run or give up", || {
        buyers.iter_mut().all(|b| b.has_exited() || b.stderr().contains("echo\n")).then_some(())
    });
    until("the offers to go", || market.offers("--slice 1g.10gb").is_empty().then_some(()));

    let (mut receipts, mut spent, mut slices) = (Vec::new(), [0; WALLETS], BTreeSet::new());
    for (number, buyer) in buyers.into_iter().enumerate() {
        let exit = buyer.finish();
        if exit.code != Some(0) {
            let causes = ["have taken this host's 1g.10gb slices", "no offer matches"];
            let cause = causes.iter().find(|cause| exit.stderr.contains(**cause));
            exit.assert_refused(125, cause.unwrap_or(&causes[0]));
            continue;
        }
        let receipt = exit.json(0);
        market.assert_billed(&receipt);
        let device = exit.stderr.split_whitespace().find(|word| word.starts_with("GPU-")).unwrap();
        assert!(slices.insert(format!("{} {device}", receipt["provider"])), "{device} was shared");
        spent[number % WALLETS] += usdc(&receipt["charged"]);
        receipts.push(receipt);
    }
    for (wallet, spent) in wallets.iter().zip(spent) {
        assert_eq!(market.balance(text(&wallet["address"])), 1_000_000 - spent);
    }
    let earned: u64 =
        providers.iter().map(|host| market.balance(text(&host.ready["pay_to"]))).sum();
    assert_eq!((earned, market.balance(ESCROW)), (spent.iter().sum(), 0));
    receipts
}

#[test]
fn one_h100_runs_exactly_seven_slices_and_refuses_the_rest() {
    let market = Market::start();
    let h100 = market.provide("h100", ONE_SLICED_H100);
    assert_eq!(stampede(&market, &[&h100]).len(), 7);
}

#[test]
fn those_that_lose_the_race_fall_back_to_a_dearer_host() {
    let market = Market::start();
    let h100 = market.provide("h100", ONE_SLICED_H100);
    let a100 = market.provide("a100", "--simulate A100 --mig --price 2.80");
    let receipts = stampede(&market, &[&h100, &a100]);
    let at = |price| receipts.iter().filter(|receipt| receipt["price_per_hour"] == price).count();
    assert_eq!((at("0.30"), at("0.40")), (7, 7));
}
