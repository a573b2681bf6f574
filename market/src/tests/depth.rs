//! Tests how standing bids are summed.

use gpumart_protocol::{Label, Offer, Usdc};

use super::*;
use crate::{Book, Census};

const H100: &str = "H100 SXM 80GB";

/// Each model's bids as `model type price millis`, with one bid in the book.
fn depth(offers: Vec<Offer>, query: &str, limit: Option<&str>) -> Vec<String> {
    let mut book = Book::new(false);
    book.insert(hosted(1, sample::announcement(1, offers), Additions::default()), NOW).unwrap();
    let limit = limit.map(|it| Usdc::parse_price(it).unwrap());
    book.bids.insert(standing(2, 1, &[Demand { limit, ..demand(query) }]), NOW).unwrap();
    let mut census = Census::default();
    while census.count(&book, NOW) {}
    let mut rows = Vec::new();
    for (gpu, it) in book.bid_depth(&census, NOW) {
        for (kind, levels) in [("on-demand", it.on_demand), ("spot", it.spot)] {
            let row = |(price, millis)| format!("{gpu} {kind} {price} {millis}");
            rows.extend(levels.into_iter().map(row));
        }
    }
    rows
}

fn slice() -> Offer {
    let slice = Some(Label::lossy("1g.10gb"));
    Offer { slice, vram_mib: 9984, ..sample::offer(H100, None, "0.50") }
}

#[test]
fn a_bid_for_a_slice_is_scaled_as_an_ask_is() {
    let expected = ["H100 SXM 80GB on-demand 2.10 142"];
    assert_eq!(depth(vec![slice()], "slice=1g.10gb", Some("0.30")), expected);
    assert_eq!(depth(vec![slice()], "slice=1g.10gb price<=0.30", None), expected);
    let other = sample::offer(H100, None, "3");
    assert_eq!(depth(vec![other], "slice=1g.10gb", Some("0.30")), expected, "when sold out");
}

#[test]
fn a_bid_that_several_models_fit_counts_once_for_the_one_it_would_take() {
    let cards = ["H200", "L40S"].map(|gpu| sample::offer(gpu, None, "3"));
    let offers = cards.into_iter().chain([slice()]).collect();
    assert_eq!(depth(offers, "vram>=9GB", Some("0.10")), ["H100 SXM 80GB on-demand 0.70 142"]);
}

#[test]
fn a_sold_out_bid_is_no_slice_where_none_is_sold_and_one_for_a_lost_offer_is_left_out() {
    let offers = || vec![sample::offer(H100, None, "3")];
    assert_eq!(depth(offers(), "gpu=H100 type=spot", Some("1")), ["H100 SXM 80GB spot 1.00 1000"]);
    assert!(depth(offers(), "offer=00000000000000ff type=spot", Some("1")).is_empty());
}

#[test]
fn spot_bids_are_apart_and_a_bid_with_no_limit_has_no_price() {
    let offers = || vec![sample::offer(H100, None, "3")];
    let query = "gpu=H100 slice=none type=spot";
    assert_eq!(depth(offers(), query, Some("1")), ["H100 SXM 80GB spot 1.00 1000"]);
    assert!(depth(offers(), "gpu=H100", None).is_empty());
}
