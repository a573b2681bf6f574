use super::*;
use crate::{Book, BookError};

/// Each host has a card and a slice, which share its hardware.
fn book(prices: &[&str]) -> Book {
    let mut book = Book::new(false);
    for (seed, price) in (1..).zip(prices) {
        let offers = [None, Some("1g.10gb")].map(|slice| sample::offer("H100", slice, price));
        let announcement = sample::announcement(1, offers.into());
        book.insert(hosted(seed, announcement, Additions::default()), NOW).unwrap();
    }
    book
}

fn bid(book: &mut Book, bidder: u8, sequence: u64, limit: &str) {
    let demand = Demand { limit: limit.parse().ok(), ..demand("") };
    book.bids.insert(standing(bidder, sequence, &[demand]), NOW).unwrap();
}

/// Bidders and their hosts, by seed.
fn round(book: &mut Book, after_s: u64) -> Vec<(u8, u8)> {
    let awards = book.clear(NOW + after_s);
    let seed = |of| (0..30).find(|seed| key(*seed) == of).unwrap();
    let pairs = awards.iter().map(|award| (seed(award.bidder), seed(award.host.0))).collect();
    book.bids.record_awards(awards);
    pairs
}

#[test]
fn the_highest_limit_is_first_then_the_oldest_and_a_host_is_matched_once() {
    let book = &mut book(&["2", "1", "3"]);
    for (bidder, limit) in [(23, "2"), (22, "2"), (21, "2.50"), (20, "0.50")] {
        bid(book, bidder, 1, limit);
    }
    bid(book, 23, 2, "2");
    assert_eq!(round(book, 0), [(21, 2), (23, 1)]);
    assert_eq!(round(book, 1), []);
    assert_eq!(book.matches(&demand(""), 9, NOW).len(), 6);
}

#[test]
fn a_bid_that_lets_its_turn_pass_goes_last() {
    let book = &mut book(&["1"]);
    bid(book, 20, 1, "9");
    bid(book, 21, 1, "1");
    assert_eq!([0, 10, 11].map(|at| round(book, at)), [vec![(20, 1)], vec![], vec![(21, 1)]]);
    bid(book, 20, 2, "10");
    bid(book, 22, 1, "1");
    assert_eq!([22, 33].map(|at| round(book, at)), [[(22, 1)], [(20, 1)]]);
}

#[test]
fn a_cancelled_bid_frees_its_host_and_cannot_be_replayed() {
    let book = &mut book(&["1"]);
    bid(book, 20, 1, "9");
    bid(book, 21, 1, "1");
    assert_eq!(round(book, 0), [(20, 1)]);
    book.bids.insert(standing(20, 2, &[]), NOW).unwrap();
    assert_eq!(round(book, 0), [(21, 1)]);
    book.bids.forget_expired(NOW + 599);
    let replayed = book.bids.insert(standing(20, 1, &[demand("")]), NOW + 599);
    assert_eq!(replayed, Err(BookError::Replayed { offered: 1, held: 2 }));
}
