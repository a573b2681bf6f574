use std::collections::BTreeSet;

use gpumart_protocol::{
    Gap, Label, Measured, Offer, OfferId, Outcomes, Sales, Score, ScoreBasis, SpotOffer,
};

use super::*;
use crate::{Basis, Book};

fn scored(gpu: &str, price: &str, name: &str, millis: u64, basis: ScoreBasis) -> Offer {
    let scores = vec![Score { name: Label::lossy(name), millis, basis }];
    Offer { scores, ..sample::offer(gpu, None, price) }
}

/// Each offer has a provider of its own, from seed 1 on.
fn book_of(offers: impl IntoIterator<Item = Offer>) -> Book {
    let mut book = Book::new(false);
    for (seed, offer) in (1..).zip(offers) {
        let is_leaving = &*offer.gpu == "A100 SXM";
        let mut announcement = sample::announcement(1, vec![offer]);
        announcement.host.available_until = is_leaving.then_some(NOW + 100);
        book.insert(hosted(seed, announcement, Additions::default()), NOW).unwrap();
    }
    book
}

fn book() -> Book {
    let sheet = |gpu, price, millis| scored(gpu, price, "tflops", millis, ScoreBasis::DataSheet);
    book_of([
        sheet("H100 SXM", "2.10", 989_000),
        sheet("H100 PCIe", "1.89", 756_000),
        sheet("A100 SXM", "1.20", 312_000),
        sample::offer("H100 SXM", Some("1g.10gb"), "0.30"),
    ])
}

fn prices_in(book: &Book, demand: &Demand) -> Vec<String> {
    let found = book.matches(demand, 3, NOW);
    assert_eq!(found.is_empty(), book.explain(demand, NOW).is_some());
    found.iter().map(|listing| listing.offer.price_per_hour.to_string()).collect()
}

fn prices(demand: &Demand) -> Vec<String> {
    prices_in(&book(), demand)
}

fn per(unit: &str) -> Demand {
    Demand { per: Some(Label::lossy(unit)), ..demand("") }
}

#[test]
fn ranks_per_gpu_hour_within_the_limit() {
    assert_eq!(prices(&demand("")), ["0.30", "1.20", "1.89"]);
    let limited = Demand { limit: "1.89".parse().ok(), ..demand("vram>20") };
    assert_eq!(prices(&limited), ["1.20", "1.89"]);
}

#[test]
fn ranks_per_benchmark_unit_and_leaves_out_the_unscored() {
    assert_eq!(prices(&per("TFLOPS")), ["2.10", "1.89", "1.20"]);
    // 1.89 / 756 is exactly 0.0025.
    let at_most = |limit: &str| Demand { limit: limit.parse().ok(), ..per("tflops") };
    assert_eq!(prices(&at_most("0.0025")), ["2.10", "1.89"]);
    assert_eq!(prices(&at_most("0.002499")), ["2.10"]);
}

#[test]
fn ranks_per_gigabyte() {
    assert_eq!(prices(&per("GB")), ["1.20", "1.89", "2.10"]);
    assert_eq!(prices(&Demand { limit: "0.015".parse().ok(), ..per("gb") }), ["1.20"]);
}

#[test]
fn a_declared_score_wins_only_where_the_buyer_allows_it() {
    let book = book_of([
        scored("L4", "0.50", "tflops", 121_000, ScoreBasis::DataSheet),
        scored("L4", "0.60", "tflops", 9_000_000, ScoreBasis::Declared),
        scored("L4", "0.70", "tflops", 8_000_000, ScoreBasis::DataSheet),
    ]);
    let bases = Vec::from_iter(book.matches(&per("tflops"), 9, NOW).iter().map(|it| it.rate.basis));
    assert_eq!(bases, [Basis::DataSheet, Basis::Declared, Basis::Declared].map(Some));
    let mut trusting = per("tflops");
    trusting.preferences.allow_declared = true;
    assert_eq!(prices_in(&book, &trusting), ["0.60", "0.70", "0.50"]);
}

#[test]
fn what_a_verifier_or_the_buyer_has_timed_comes_before_what_is_declared() {
    let boast = |name| scored("L4", "0.10", name, 9_000_000_000, ScoreBasis::Declared);
    let mut book = book_of([sample::offer("H100", None, "2"), boast("tops"), boast("frames")]);
    book.insert_verdict(sample::signed(50, &sample::verdict(1, 1)), NOW).unwrap();
    assert_eq!(prices_in(&book, &Demand { trust: vec![key(50)], ..per("tops") }), ["2.00", "0.10"]);
    let mut own = per("frames");
    own.preferences.measured = vec![Measured { gpu: Label::lossy("H100"), slice: None, millis: 5 }];
    assert_eq!(prices_in(&book, &own), ["2.00", "0.10"]);
}

#[test]
fn a_provider_that_failed_us_sinks_and_a_good_record_buys_no_rank() {
    let with = |query, record: &[(u8, u8, u8)]| {
        let mut demand = demand(query);
        let outcomes = |&(seed, good, bad)| (key(seed), Outcomes { good, bad });
        demand.preferences.record = record.iter().map(outcomes).collect();
        prices(&demand)
    };
    assert_eq!(with("slice=none", &[(3, 0, 1)]), ["1.89", "2.10", "1.20"]);
    assert_eq!(with("slice=none", &[(3, 3, 2)]), ["1.89", "1.20", "2.10"]);
    assert_eq!(with("slice=none", &[(1, 20, 0), (3, 19, 1)]), ["1.20", "1.89", "2.10"]);
    assert_eq!(with("reliability>0.95", &[(1, 20, 0), (3, 19, 1)]), ["2.10"]);
}

#[test]
fn a_lease_takes_one_slice_and_needs_a_host_that_stays() {
    assert_eq!(prices(&Demand { count: 2, ..demand("") }), ["1.20", "1.89", "2.10"]);
    assert_eq!(prices(&Demand { seconds: 100, ..demand("gpu=A100") }), ["1.20"]);
    assert!(prices(&Demand { seconds: 101, ..demand("gpu=A100") }).is_empty());
}

#[test]
fn spot_and_reserved_offers_are_matched_only_when_asked_for() {
    let at = |price| sample::offer("H100", None, price);
    let mut sales = Sales {
        spot: vec![SpotOffer { offer: at("0.70"), preempts: 1 }],
        reserved: vec![at("1.40")],
        booking_percent: 25,
        gaps: vec![Gap { offer: at("2").id, unreserved: 1, until: NOW + 100 }],
    };
    let mut book = Book::new(false);
    let announce = |sequence, sales: &Sales| {
        let more = Additions::default().and(Some(sales));
        hosted(1, sample::announcement(sequence, vec![at("2")]), more)
    };
    book.insert(announce(1, &sales), NOW).unwrap();
    assert_eq!(prices_in(&book, &demand("min_bid<=0.70 preempts=1")), ["2.00"]);
    assert_eq!(prices_in(&book, &demand("type=any")), ["0.70", "1.40", "2.00"]);
    assert_eq!(prices_in(&book, &Demand { seconds: 101, ..demand("") }), ["2.00"]);
    assert!(prices_in(&book, &Demand { seconds: 101, ..demand("num_gpus=2") }).is_empty());
    sales.booking_percent = 26;
    book.insert(announce(2, &sales), NOW).unwrap();
    assert!(prices_in(&book, &demand("type=reserved")).is_empty());
}

#[test]
fn a_crowd_is_spread_among_equal_prices_and_no_further() {
    let offer = |host: u8| Offer {
        id: OfferId::derive(key(host), "main", ""),
        ..sample::offer("H100", None, if host < 50 { "2" } else { "2.01" })
    };
    let (book, mut demand, mut firsts) = (book_of((0..99).map(offer)), demand(""), BTreeSet::new());
    for bidder in 0..50 {
        demand.preferences.spread = OfferId::derive(key(bidder), "spread", "").into();
        assert_eq!(prices_in(&book, &demand), ["2.00"; 3]);
        firsts.insert(book.matches(&demand, 1, NOW)[0].offer.id);
    }
    // An even draw gives 32 on average.
    assert!(firsts.len() >= 26, "{}", firsts.len());
}

#[test]
fn a_miss_names_the_condition_that_removed_the_last_offers_and_the_nearest_ones() {
    let book = book();
    let explain = |demand| {
        let (miss, nearest) = book.explain(&demand, NOW).unwrap();
        (miss, Vec::from_iter(nearest.iter().map(|it| it.offer.price_per_hour.to_string())))
    };
    let (miss, nearest) = explain(demand("slice=none gpu=B200 price>1.5"));
    assert_eq!((miss.condition.unwrap(), miss.offers), ("gpu=B200".to_owned(), 3));
    assert_eq!(miss.instead, ["H100 SXM", "H100 PCIe", "A100 SXM"]);
    assert_eq!(nearest, ["1.89", "2.10"]);

    let (miss, _) = explain(Demand { limit: "1.50".parse().ok(), ..demand("gpu=H100 slice=none") });
    assert_eq!((miss.offers, miss.limit), (2, "1.89".parse().ok()));
    assert_eq!(explain(demand("num_gpus>=8")).0.instead, ["2 at most"]);
    let (miss, _) = explain(demand("num_gpus=2 slice=none dph<2"));
    assert_eq!((&*miss.condition.unwrap(), &*miss.instead[0]), ("dph<2", "2.40"));
    assert_eq!(Book::new(false).explain(&demand(""), NOW).unwrap().0.condition, None);
}
