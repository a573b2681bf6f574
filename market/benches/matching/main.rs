//! Compares the matching engine with in-memory SQLite on the same offers and top-ten queries, and
//! fails if their answers differ. See docs/performance.md for the method.

#[path = "../fleet/mod.rs"]
mod fleet;
mod heap;
mod queries;
mod sqlite;

use std::{hint::black_box, time::Instant};

use gpumart_market::Book;
use gpumart_protocol::{
    Additions, Announcement, Finding, Level, Signed, Usdc, Verdict,
    sample::{self, NOW},
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use self::{
    fleet::Host,
    queries::{CLASSES, Query},
    sqlite::Table,
};

const TOP: usize = 10;
const TURNS: usize = 7;
const UPDATES: usize = 20_000;
/// One host in this many is audited, since a book holds only 65,536 verdicts.
const AUDITED_EVERY: usize = 20;
const VERIFIERS: [u8; 4] = [50, 51, 52, 53];

fn hosts(offers: usize, rng: &mut StdRng) -> Vec<Host> {
    let (shapes, mut all, mut listed) = (fleet::shapes(), Vec::new(), 0);
    while listed < offers {
        let mut host = Host::new(shapes.choose(rng).expect("there are shapes"), 2.0, rng);
        let own = &mut host.announcement.offers;
        own.truncate(offers - listed);
        own.iter_mut().for_each(|offer| offer.available = rng.random_range(1..=offer.available));
        listed += own.len();
        all.push(host);
    }
    all
}

fn verdict(number: usize, host: &Signed<Announcement>) -> Signed<Verdict> {
    let finding = |it: &gpumart_protocol::Offer| Finding {
        gpu: it.gpu.clone(),
        slice: it.slice.clone(),
        vram_mib: it.vram_mib,
        count: it.available,
        level: Level::Challenged,
        gops: 100_000,
        chips: Vec::new(),
    };
    let findings = host.offers.iter().map(finding).collect();
    let verdict = Verdict { provider: host.signer(), findings, ..sample::verdict(0, 1) };
    let verifier = sample::identity(VERIFIERS[number % VERIFIERS.len()]).key();
    Signed::unsigned(verdict, Additions::default(), *verifier.bytes())
}

/// Builds a book. Also returns the bytes that it allocated beyond the announcements themselves.
fn book(hosts: &[Host]) -> (Book, usize) {
    let (mut book, mut messages) =
        (Book::new(true), Vec::from_iter(hosts.iter().map(Host::message)));
    let verdicts = Vec::from_iter(
        (0..).zip(messages.iter().step_by(AUDITED_EVERY)).map(|(n, it)| verdict(n, it)),
    );
    let before = heap::bytes() + size_of_val(&messages[..]);
    messages.drain(..).for_each(|it| book.insert(it, NOW).expect("the book has room"));
    let bytes = heap::bytes() - before;
    verdicts.into_iter().for_each(|it| _ = book.insert_verdict(it, NOW).expect("it has room"));
    (book, bytes)
}

fn ids(book: &Book, query: &Query) -> Vec<u64> {
    book.matches(&query.demand, TOP, NOW).iter().map(|it| it.offer.id.into()).collect()
}

/// Returns the microseconds per query in the median of `passes` passes.
fn time(queries: &[&Query], passes: usize, mut ask: impl FnMut(&Query) -> usize) -> f64 {
    let mut pass = || {
        let began = Instant::now();
        queries.iter().for_each(|query| _ = black_box(ask(query)));
        began.elapsed().as_secs_f64() * 1e6 / queries.len() as f64
    };
    let mut all = Vec::from_iter((0..passes).map(|_| pass()));
    all.sort_by(f64::total_cmp);
    all[passes / 2]
}

fn time_engine(book: &Book, queries: &[&Query]) -> f64 {
    time(queries, 3, |query| book.matches(&query.demand, TOP, NOW).len())
}

fn check<'a>(book: &Book, table: &Table, queries: impl IntoIterator<Item = &'a Query>) {
    for query in queries {
        assert_eq!(ids(book, query), table.ask(query), "{}", query.demand.query);
    }
}

/// Returns the microseconds to update one host's prices and counts: the engine's, then SQLite's.
fn update(book: &mut Book, table: &Table, hosts: &mut [Host], rng: &mut StdRng) -> (f64, f64) {
    let mut change = || {
        let host = &mut hosts[rng.random_range(0..hosts.len())];
        host.announcement.sequence += 1;
        for offer in &mut host.announcement.offers {
            offer.available = rng.random_range(1..=offer.available);
            let price = offer.price_per_hour.micros() * rng.random_range(80..120) / 100;
            offer.price_per_hour = Usdc::from_micros(price);
        }
        host.message()
    };
    let messages = Vec::from_iter((0..UPDATES).map(|_| change()));
    let each = |began: Instant| began.elapsed().as_secs_f64() * 1e6 / UPDATES as f64;
    let began = Instant::now();
    table.update(&messages);
    let (theirs, began) = (each(began), Instant::now());
    messages.into_iter().for_each(|it| book.insert(it, NOW).expect("it is newer"));
    (each(began), theirs)
}

fn main() {
    let rng = &mut StdRng::seed_from_u64(1);
    let all = hosts(1_000_000, rng);
    let (large, bytes) = book(&all);
    let queries = queries::make(&large, rng);
    let mut listed = 0;
    let mut some = Vec::new();
    for host in &all {
        if listed < 100_000 {
            listed += host.announcement.offers.len();
            some.push(host.clone());
        }
    }
    let (mut small, _) = book(&some);
    let mut table = Table::new(&some);
    table.choose_indexes(&queries);
    check(&small, &table, &queries);

    println!("\nMicroseconds a query, on {listed} offers and on ten times as many");
    println!(
        "{:<30}{:>9}{:>9}{:>8}{:>12}{:>8}",
        "", "SQLite", "engine", "ratio", "engine, 10x", "growth"
    );
    let (mut sums, mut worst) = ([0.0; 3], f64::INFINITY);
    let row = |name: &str, [theirs, ours, grown]: [f64; 3]| {
        println!(
            "{name:<30}{theirs:>9.1}{ours:>9.2}{:>8.1}{grown:>12.2}{:>8.2}",
            theirs / ours,
            grown / ours
        );
    };
    let measure = |class: &str| {
        let own = Vec::from_iter(queries.iter().filter(|query| query.form.class == class));
        // A shared machine's speed varies, so interleave the three and keep each one's best time.
        let turn = |_| [table.time(&own), time_engine(&small, &own), time_engine(&large, &own)];
        let least = |one: [f64; 3], other: [f64; 3]| [0, 1, 2].map(|at| one[at].min(other[at]));
        (0..TURNS).map(turn).fold([f64::INFINITY; 3], least)
    };
    for class in CLASSES {
        let times = measure(class);
        sums = [0, 1, 2].map(|at| sums[at] + times[at] / CLASSES.len() as f64);
        worst = worst.min(times[0] / times[1]);
        row(class, times);
    }
    row("the even mix", sums);
    row(queries::HARDEST, measure(queries::HARDEST));

    let (ours, theirs) = update(&mut small, &table, &mut some, rng);
    check(&small, &table, queries.iter().step_by(5));
    println!("{:<30}{theirs:>9.1}{ours:>9.2}{:>8.1}", "an update", theirs / ours);
    check(&large, &table.with_hosts(&all), queries.iter().step_by(25));
    println!(
        "The answers agree: at the smaller size all, and samples after the updates and at the larger."
    );
    let result = serde_json::json!({
        "ratio_mix": sums[0] / sums[1],
        "ratio_worst_class": worst,
        "growth_10x": sums[2] / sums[1],
        "ratio_updates": theirs / ours,
        "index_bytes_per_offer": bytes / 1_000_000,
    });
    println!("{result}");
}
