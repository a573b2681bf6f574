use gpumart_protocol::{B256, Identity, Offer, Sales, Usdc};
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::{card::Resources, devices::Inventory, prices::Rates};

fn allocator(cards: &str, mig: bool) -> Allocator {
    let inventory = Inventory::simulated(&[cards.parse().unwrap()], mig).unwrap();
    let resources = Resources { cpu_millis: 14_000, ram_mib: 70_000, disk_mib: 700_000 };
    let description = inventory.describe(Identity::from_seed(&[1; 32]).key(), &[], resources);
    let mut allocator = inventory.allocator(&description);
    let [price, spot, reserved] = ["2.10", "0.70", "1.40"].map(|price| price.parse().ok());
    allocator.pools.reprice(&Rates { price, spot, reserved }.into());
    allocator
}

const ANY_TIME: Claim = Claim::OnDemand { until: u64::MAX, priority: 0 };

fn nth(allocator: &Allocator, index: usize) -> Offer {
    allocator.pools.skus().nth(index).unwrap().offer.clone()
}

fn sales(allocator: &Allocator) -> Sales {
    allocator.host_offers(&Label::lossy(HOST_NAME), 0).sales
}

fn lease(number: u8) -> LeaseId {
    LeaseId::of_channel(B256::repeat_byte(number))
}

fn take(allocator: &mut Allocator, number: u8, slice: &str) -> bool {
    let sku = allocator.pools.skus().find(|sku| sku.offer.slice.as_deref() == Some(slice));
    allocator.take(lease(number), (sku.unwrap().offer.id, 1), ANY_TIME, 0).is_some()
}

fn on_offer(allocator: &Allocator) -> Vec<String> {
    let line = |offer: Offer| {
        let name = offer.slice.unwrap_or(offer.gpu);
        format!("{} × {name} at {}", offer.available, offer.price_per_hour)
    };
    allocator.offers(0).into_iter().map(line).collect()
}

#[test]
fn a_long_grace_is_part_of_a_claim() {
    let blocks = |grace_s| reserved(100, 400).with_grace(grace_s).blocks(reserved(640, 900), 0);
    assert_eq!([30, 270, 600].map(blocks), [false, false, true]);
}

#[test]
fn an_h100_sells_each_profile_at_its_share_of_the_card() {
    assert_eq!(
        on_offer(&allocator("H100", true)),
        [
            "7 × 1g.10gb at 0.30",
            "4 × 1g.20gb at 0.60",
            "3 × 2g.20gb at 0.60",
            "2 × 3g.40gb at 0.90",
            "1 × 4g.40gb at 1.20",
            "1 × 7g.80gb at 2.10",
        ]
    );
    assert_eq!(on_offer(&allocator("A30", true))[0], "4 × 1g.6gb at 0.525");
}

#[test]
fn seven_small_slices_fit_and_never_eight() {
    let allocator = &mut allocator("H100", true);
    let taken: Vec<bool> = (0..8).map(|number| take(allocator, number, "1g.10gb")).collect();
    assert_eq!(taken, [true, true, true, true, true, true, true, false]);
    assert!(allocator.offers(0).is_empty());
    allocator.grants.release(lease(0));
    allocator.grants.release(lease(0));
    assert_eq!(on_offer(allocator)[0], "1 × 1g.10gb at 0.30");
}

#[test]
fn small_slices_leave_room_for_large_ones() {
    let one = &mut allocator("H100", true);
    assert!(take(one, 1, "1g.10gb") && take(one, 2, "2g.20gb") && take(one, 3, "4g.40gb"));
    let one = &mut allocator("H100", true);
    assert!(take(one, 1, "3g.40gb") && take(one, 2, "4g.40gb"));
    let two = &mut allocator("H100:2", true);
    assert!(take(two, 1, "1g.10gb") && take(two, 2, "1g.10gb") && take(two, 3, "7g.80gb"));
}

#[test]
fn onlookers_are_shown_each_part_of_a_card_that_is_not_free() {
    let (allocator, card) = (&mut allocator("H100", true), Label::lossy("GPU-simulated-0"));
    allocator
        .health
        .withheld
        .insert(card, Withheld { span: 0b1100_0000, why: String::new(), is_fault: false });
    assert!(take(allocator, 1, "4g.40gb") && take(allocator, 2, "1g.20gb"));
    let [card] = &allocator.host_offers(&Label::lossy(HOST_NAME), 0).layout.unwrap().0[..] else {
        panic!()
    };
    let parts = card.parts.iter().map(|it| {
        format!("{}+{} {:?} {}", it.start, it.size, it.state, it.slice.as_deref().unwrap_or("-"))
    });
    assert_eq!(card.size, 8);
    assert_eq!(
        Vec::from_iter(parts),
        ["0+4 Leased 4g.40gb", "4+2 Leased 1g.20gb", "6+2 Withheld -"]
    );
}

#[test]
fn whole_cards_are_taken_all_or_none() {
    let mut allocator = allocator("rtx_4090:4", false);
    let id = allocator.offers(0)[0].id;
    assert_eq!(allocator.take(lease(1), (id, 3), ANY_TIME, 0).unwrap().places.len(), 3);
    assert!(allocator.take(lease(2), (id, 2), ANY_TIME, 0).is_none());
    assert_eq!(on_offer(&allocator), ["1 × RTX 4090 at 2.10"]);
    assert_eq!(allocator.offers(0)[0].id, id);
}

fn spot(bid: &str) -> Claim {
    Claim::Spot(Rank::Bid(bid.parse().unwrap()))
}

fn reserved(from: u64, until: u64) -> Claim {
    Claim::Reserved { from, until }
}

/// Takes one of the first offer at time 0, pays, and returns whether the lease has to wait.
fn claim(allocator: &mut Allocator, number: u8, claim: Claim) -> Option<bool> {
    let grant = allocator.take(lease(number), (nth(allocator, 0).id, 1), claim, 0)?;
    allocator.grants.note_paid(lease(number));
    Some(grant.waits)
}

#[test]
fn the_lowest_spot_bid_gives_way_and_only_to_a_lease_that_has_paid() {
    let allocator = &mut allocator("H100:3", false);
    assert_eq!(claim(allocator, 1, spot("1")), Some(false));
    assert_eq!(claim(allocator, 2, spot("0.80")), Some(false));
    let tier = |it: &gpumart_protocol::SpotOffer| {
        format!("{} at {}, {} taken", it.offer.available, it.offer.price_per_hour, it.preempts)
    };
    let tiers = Vec::from_iter(sales(allocator).spot.iter().map(tier));
    assert_eq!(tiers, ["1 at 0.70, 0 taken", "2 at 0.808, 1 taken", "3 at 1.01, 2 taken"]);
    assert_eq!(on_offer(allocator), ["3 × H100 SXM 80GB at 2.10"]);

    assert_eq!(claim(allocator, 3, ANY_TIME), Some(false));
    assert_eq!(claim(allocator, 4, spot("0.807")), None);
    let yields = |allocator: &Allocator| [1, 2].map(|n| allocator.grants.must_yield(lease(n), 0));
    assert!(allocator.take(lease(4), (nth(allocator, 0).id, 1), spot("2"), 0).unwrap().waits);
    assert_eq!(yields(allocator), [false, false]);
    allocator.grants.note_paid(lease(4));
    assert_eq!(yields(allocator), [false, true]);
    assert!(!allocator.occupy(lease(4), 0));
    allocator.grants.release(lease(2));
    assert!(allocator.occupy(lease(4), 0));
}

#[test]
fn by_priority_a_spot_lease_gives_way_to_a_higher_one_or_to_an_equal_on_demand() {
    let allocator = &mut allocator("H100", false);
    allocator.is_by_priority = true;
    let (spot, firm) =
        (|it| Claim::Spot(Rank::Priority(it)), |priority| Claim::OnDemand { until: 9, priority });
    assert_eq!(claim(allocator, 1, spot(50)), Some(false));
    let [tier] = &sales(allocator).spot[..] else { panic!() };
    assert_eq!((tier.offer.price_per_hour.to_string(), tier.preempts), ("0.70".to_owned(), 1));
    let fits = |it| allocator.has_room((tier.offer.id, 1).into(), it, 0);
    assert_eq!([spot(50), spot(51), firm(49), firm(50)].map(fits), [false, true, false, true]);
}

#[test]
fn a_reservation_overlaps_no_other_and_no_promised_time() {
    let allocator = &mut allocator("H100", false);
    assert_eq!(claim(allocator, 1, Claim::on_demand(400, 0)), Some(false));
    let times = [(999, 2000), (5000, 6000), (4000, 5001), (5999, 7000), (6000, 7000), (1000, 1100)];
    let booked =
        (2..).zip(times).map(|(n, (from, until))| claim(allocator, n, reserved(from, until)));
    assert_eq!(Vec::from_iter(booked), [None, Some(true), None, None, Some(true), Some(true)]);
    assert_eq!([999, 1000].map(|now| allocator.grants.must_yield(lease(1), now)), [false, true]);

    [1, 7].into_iter().for_each(|number| _ = allocator.grants.release(lease(number)));
    assert_eq!(sales(allocator).gaps[0].until, 4400);
    assert_eq!([4340, 4341].map(|now| allocator.offers(now).len()), [1, 0]);
    assert_eq!(claim(allocator, 8, Claim::on_demand(4401, 0)), None);
    assert_eq!(claim(allocator, 9, spot("0.70")), Some(false));
    assert_eq!([4969, 4970].map(|now| allocator.grants.must_yield(lease(9), now)), [false, true]);
    allocator.grants.release(lease(9));
    assert_eq!([4999, 5000].map(|now| allocator.occupy(lease(3), now)), [false, true]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..Default::default() })]

    #[test]
    fn no_slice_is_in_two_leases_and_what_is_offered_fits(
        steps in prop::collection::vec((0..16u8, 0..6usize), 1..40),
    ) {
        let mut allocator = allocator("A100:2", true);
        let mut compute = BTreeMap::new();
        for (number, sku) in steps {
            allocator.grants.release(lease(number));
            let offer = nth(&allocator, sku);
            let is_listed = allocator.offers(0).iter().any(|it| it.id == offer.id);
            let grant = allocator.take(lease(number), (offer.id, 1), ANY_TIME, 0);
            prop_assert_eq!(grant.is_some(), is_listed);
            compute.insert(lease(number), offer.slice.unwrap()[..1].parse::<u32>().unwrap());

            for card in ["GPU-simulated-0", "GPU-simulated-1"].map(Label::lossy) {
                let leased = allocator.grants.leased();
                let on_card = || leased.iter().filter(|(_, places)| places[0].card == card);
                let memory: u32 = on_card().map(|(_, places)| places[0].span.count_ones()).sum();
                prop_assert_eq!(memory, allocator.used(&card).count_ones());
                prop_assert!(on_card().map(|(id, _)| compute[id]).sum::<u32>() <= 7);
            }
        }
    }

    #[test]
    fn whatever_is_claimed_no_hardware_is_shared_and_each_firm_lease_gets_its_own(
        steps in prop::collection::vec((0..3u8, 0..6usize, 0..2000u64, 1..2000u64), 1..60),
    ) {
        let mut allocator = allocator("A100", true);
        for ((kind, sku, lead, length), number) in steps.into_iter().zip(0..) {
            let now = u64::from(number) * 100;
            let claim = match kind {
                0 => Claim::on_demand(length, now),
                1 => Claim::Spot(Rank::Bid(Usdc::from_micros(length * 1000))),
                _ => reserved(now + lead, now + lead + length),
            };
            allocator.take(lease(number), (nth(&allocator, sku).id, 1), claim, now);
            allocator.grants.note_paid(lease(number));

            let is_over = |id: &LeaseId| match allocator.grants.by_lease[id].claim {
                Claim::Spot(_) => allocator.grants.must_yield(*id, now),
                Claim::OnDemand { until, .. } | Claim::Reserved { until, .. } => until <= now,
            };
            let ids = allocator.grants.by_lease.keys().copied();
            let (over, left): (Vec<_>, Vec<_>) = ids.partition(is_over);
            over.into_iter().for_each(|id| _ = allocator.grants.release(id));
            for id in left {
                let Grant { waits, claim, .. } = allocator.grants.by_lease[&id];
                prop_assert!(!waits || claim.from() > now || allocator.occupy(id, now), "{claim:?}");
            }
            let spans = Vec::from_iter(allocator.grants.leased().values().map(|it| it[0].span));
            let all = spans.iter().fold(0, |all, span| all | span);
            prop_assert_eq!(spans.iter().map(|it| it.count_ones()).sum::<u32>(), all.count_ones());
        }
    }
}
