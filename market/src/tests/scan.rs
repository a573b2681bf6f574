//! Compares the engine with a plain scan, over random offers, updates, verdicts, expiries and bids.

use std::collections::{BTreeMap, BTreeSet};

use gpumart_protocol::{
    Evidence, Gap, Label, Measured, Offer, OfferId, Outcomes, Sales, Score, ScoreBasis, SpotOffer,
    Usdc, Verdict,
};
use proptest::{prelude::*, test_runner::RngSeed};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::*;
use crate::{Award, Book, HostKey, Listing, host::HostEntry, kind::OfferKind};

const PROVIDERS: u8 = 12;
const VERIFIERS: [u8; 2] = [50, 51];

struct Dice(StdRng);

impl Dice {
    fn pick<T: Copy>(&mut self, all: &[T]) -> T {
        *all.choose(&mut self.0).unwrap()
    }

    fn label(&mut self, all: &[&str]) -> Label {
        Label::lossy(self.pick(all))
    }

    fn below(&mut self, end: u64) -> u64 {
        self.0.random_range(0..end)
    }

    fn maybe<T>(&mut self, one_in: u64, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        (self.below(one_in) == 0).then(|| make(self))
    }

    fn some<T>(&mut self, most: u64, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(most + 1)).map(|_| make(self)).collect()
    }

    /// Picks from few prices, so that some tie and some differ by a millionth.
    fn price(&mut self) -> Usdc {
        Usdc::from_micros(self.below(7) * 500_000 + self.pick(&[0, 0, 0, 1]))
    }

    fn offer(&mut self) -> Offer {
        let gpu = self.pick(&["H100", "H100", "H100 PCIe", "L4"]);
        let slice = self.maybe(5, |_| "1g.10gb");
        let score = |dice: &mut Self| Score {
            name: dice.label(&["tflops", "TFLOPS", "octane", "tops"]),
            millis: dice.pick(&[1, 100_000, 121_000, 200_000, 990_000]),
            basis: dice.pick(&[ScoreBasis::Declared, ScoreBasis::DataSheet]),
        };
        Offer {
            id: OfferId::derive(key(0), "", &self.below(40).to_string()),
            available: self.pick(&[1, 2, 2, 8, 17]),
            cpu_millis: self.pick(&[3999, 4000, 4001, 16_000]),
            ram_mib: 15_000 + self.below(20_000),
            interconnect: self.maybe(3, |_| Label::lossy("nvlink")),
            scores: self.some(3, score),
            evidence: self.pick(&[Evidence::Reported, Evidence::Reported, Evidence::Simulated]),
            price_per_hour: self.price(),
            ..sample::offer(gpu, slice, "1")
        }
    }

    fn host(&mut self) -> (u8, Label) {
        (self.below(PROVIDERS.into()) as u8, self.label(&["a", "b", "c", "d", "e"]))
    }

    fn announcement(&mut self, sequence: u64, now: u64) -> Signed<Announcement> {
        let mut it = sample::announcement(sequence, self.some(4, Self::offer));
        let (seed, name) = self.host();
        (it.issued_at, it.expires_at) = (now, now + self.pick(&[5, 90, 600]));
        (it.host.name, it.host.internet) = (name, self.below(2) == 0);
        it.host.country = self.maybe(1, |dice| dice.label(&["DE", "SE", "US", "NO"]));
        it.host.cuda = self.maybe(2, |dice| dice.label(&["7.5", "11.8", "12.4", "12.20", "odd"]));
        it.host.runtimes = self.some(2, |dice| dice.label(&["wasm", "container", "vm"]));
        it.host.min_charge = Usdc::from_micros(self.pick(&[0, 10_000, 10_000]));
        it.host.available_until = self.maybe(4, |dice| now + dice.below(2000));
        let spot =
            |dice: &mut Self| SpotOffer { offer: dice.offer(), preempts: dice.pick(&[0, 1]) };
        let gap = it.offers.first().map(|it| Gap { offer: it.id, unreserved: 1, until: now + 500 });
        let sales = self.maybe(3, |dice| Sales {
            spot: dice.some(3, spot),
            reserved: dice.some(2, Self::offer),
            booking_percent: 10,
            gaps: Vec::from_iter(gap),
        });
        hosted(seed, it, Additions::default().and(sales.as_ref()))
    }

    fn verdict(&mut self, sequence: u64, now: u64) -> Signed<Verdict> {
        let ((seed, host), failure) = (self.host(), self.maybe(4, |_| "slow".to_owned()));
        let mut it = Verdict { host, failure, ..sample::verdict(seed, sequence) };
        it.findings[0].count = self.pick(&[2, 99]);
        it.findings[0].gops = 1 + self.below(3) * 100_000;
        it.expires_at = now + self.pick(&[50, 86_400]);
        Signed::unsigned(it, Additions::default(), *key(self.pick(&VERIFIERS)).bytes())
    }

    fn condition(&mut self) -> String {
        let compare = self.pick(&["<", "<=", ">", ">=", "=", "!="]);
        let is = self.pick(&["=", "=", "!="]);
        match self.below(16) {
            0 => format!("gpu{is}{}", self.pick(&["H100", "h100-pcie", "L4"])),
            1 => format!("{}{compare}{}", self.pick(&["price", "dph", "min_bid"]), self.price()),
            2 => {
                format!("{}{compare}{}", self.pick(&["cpus", "cpu_cores"]), self.pick(&[4, 8, 32]))
            }
            3 => format!("{}{compare}{}MiB", self.pick(&["ram", "cpu_ram"]), self.below(70_000)),
            4 => {
                let field = self.pick(&["available", "num_gpus"]);
                format!("{field}{compare}{}", self.pick(&[1, 2, 17]))
            }
            5 => {
                let operator = self.pick(&["in", "nin"]);
                format!("country {operator} [de,{}]", self.pick(&["SE", "none", "DE"]))
            }
            6 => format!("region{is}{}", self.pick(&["EU", "EEA"])),
            7 => format!("evidence{is}{}", self.pick(&["simulated", "reported", "challenged"])),
            8 => format!("{}{is}{}", self.pick(&["verified", "internet"]), self.below(2) == 0),
            9 => format!("runtime{is}{}", self.pick(&["wasm", "CONTAINER", "vm"])),
            10 => format!("provider{is}{}", key(self.host().0)),
            11 => format!("cuda_vers{compare}{}", self.pick(&["7.9", "12.4", "12.16"])),
            12 => format!("{}{is}none", self.pick(&["slice", "interconnect"])),
            13 => format!("{}{compare}0.01", self.pick(&["reliability", "duration"])),
            _ => format!("type={}", self.pick(&["spot", "reserved", "any"])),
        }
    }

    fn demand(&mut self) -> Demand {
        let mut it = demand(&self.some(3, Self::condition).join(" "));
        (it.count, it.seconds) = (it.count.max(self.pick(&[1, 1, 2, 8])), self.pick(&[0, 0, 1000]));
        it.per =
            self.maybe(2, |dice| dice.label(&["tflops", "Octane", "gb", "tops", "checked_tops"]));
        let parts = if it.per.is_some() { 100 } else { 1 };
        it.limit = self.maybe(2, |dice| dice.price().share(1, parts));
        it.trust = VERIFIERS[..self.below(3) as usize].iter().map(|seed| key(*seed)).collect();
        it.preferences.spread = self.maybe(2, |dice| dice.0.random()).unwrap_or(0);
        it.preferences.allow_declared = self.below(2) == 0;
        let outcomes =
            |dice: &mut Self| Outcomes { good: dice.below(3) as u8, bad: dice.below(3) as u8 };
        it.preferences.record =
            self.some(3, |dice| (key(dice.host().0), outcomes(dice))).into_iter().collect();
        let gpu = self.maybe(5, |dice| dice.label(&["L4"]));
        let own = gpu.map(|gpu| Measured { gpu, slice: None, millis: 150_000 });
        it.preferences.measured.extend(own);
        it
    }
}

/// The announcements that a book must hold, kept with no index.
type Plain = BTreeMap<HostKey, HostEntry>;

fn host_of(listing: &Listing<'_>) -> HostKey {
    (listing.announcement.signer(), listing.host().name.clone())
}

/// Checks every listing, and sorts the matches.
fn scan<'a>(plain: &'a Plain, book: &Book, demand: &Demand, now: u64) -> Vec<Listing<'a>> {
    let mut all = Vec::new();
    for (name, host) in plain {
        for (number, kind) in host.kinds.iter().enumerate() {
            let (source, measured) = demand.source();
            let source = source.for_kind(measured, kind);
            let judged = demand.evaluate(book.verdicts(), host, number, kind, source, now);
            let admitted = judged.filter(|_| demand.admits(kind));
            all.extend(admitted.map(|(rank, listing)| ((rank, name, number), listing)));
        }
    }
    all.sort_by_key(|(order, it)| (!book.is_established(it.announcement.signer()), *order));
    all.into_iter().map(|(_, listing)| listing).collect()
}

fn shown<'a>(all: &[Listing<'a>]) -> Vec<impl PartialEq + std::fmt::Debug + use<'a>> {
    all.iter().map(|it| (host_of(it), it.offer, it.sale, it.standing, it.rate)).collect()
}

/// The test's own record of a bid, from which it derives the expected clearing order.
struct Waiting {
    demand: Demand,
    age: u64,
    turn: Option<Award>,
}

fn check_round(
    plain: &Plain,
    book: &Book,
    bids: &BTreeMap<PeerKey, Waiting>,
    now: u64,
) -> Vec<Award> {
    let awards = book.clear(now);
    assert_eq!(awards, book.clear(now));
    let turn = |bid: &Waiting| bid.turn.clone().filter(|turn| turn.until > now);
    let mut taken: BTreeSet<_> = bids.values().filter_map(turn).map(|turn| turn.host).collect();
    let best = |bid: &Waiting, taken: &BTreeSet<_>| {
        let mut all = scan(plain, book, &bid.demand, now).into_iter();
        all.find(|it| !taken.contains(&host_of(it))).filter(|it| it.standing.flag.is_none())
    };
    let mut queue = Vec::new();
    for (bidder, bid) in bids.iter().filter(|(_, bid)| turn(bid).is_none()) {
        let Some(first) = best(bid, &taken) else { continue };
        let limit = bid.demand.limit.map_or(Usdc::MAX, |it| it.share(first.rate.millis, 1000));
        let limit = limit.micros().min(bid.demand.prices().1);
        let missed_at = bid.turn.as_ref().map(|missed| missed.until);
        queue.push((missed_at, u64::MAX - limit, bid.age, bidder));
    }
    queue.sort();
    let mut due = Vec::new();
    for (.., bidder) in queue {
        if let Some(listing) = best(&bids[bidder], &taken) {
            assert!(taken.insert(host_of(&listing)));
            due.push((*bidder, host_of(&listing), listing.offer.id));
        }
    }
    assert_eq!(Vec::from_iter(awards.iter().map(|it| (it.bidder, it.host.clone(), it.offer))), due);
    awards
}

/// Runs one random scenario, and returns how many listings matched and how many bids were awarded.
fn play(seed: u64) -> (usize, usize) {
    let (dice, mut book) = (&mut Dice(StdRng::seed_from_u64(seed)), Book::new(true));
    let (mut plain, mut bids, mut now) = (Plain::new(), BTreeMap::<_, Waiting>::new(), NOW);
    let (mut matched, mut cleared) = (0, 0);
    for step in 1..400 {
        match dice.below(20) {
            0..9 => {
                let announcement = dice.announcement(step, now);
                book.insert(announcement.clone(), now).unwrap();
                let name = (announcement.signer(), announcement.host.name.clone());
                let mut host = HostEntry::new(announcement);
                host.kinds =
                    host.shapes().into_iter().map(|it| OfferKind::from(it).into()).collect();
                host.set_verdicts(book.verdicts().on(&name));
                plain.insert(name, host);
            }
            9 | 10 => {
                book.insert_verdict(dice.verdict(step, now), now).unwrap();
                for (name, host) in &mut plain {
                    host.set_verdicts(book.verdicts().on(name));
                }
            }
            11 => {
                now += dice.below(25);
                dice.maybe(2, |dice| book.establish(key(dice.host().0), dice.below(3) > 0));
                dice.maybe(2, |_| book.forget_expired(now));
            }
            12 | 13 => {
                let bidder = 100 + dice.below(20) as u8;
                let demands = Vec::from_iter(dice.maybe(1, Dice::demand));
                let demands = &demands[..dice.pick(&[0, 1, 1, 1])];
                book.bids.insert(standing(bidder, step, demands), now).unwrap();
                let turn = bids.remove(&key(bidder)).and_then(|old| old.turn);
                let new = demands.first().map(|it| Waiting { demand: it.clone(), age: step, turn });
                bids.extend(new.map(|new| (key(bidder), new)));
            }
            14 => {
                let awards = check_round(&plain, &book, &bids, now);
                cleared += awards.len();
                for award in &awards {
                    bids.get_mut(&award.bidder).unwrap().turn = Some(award.clone());
                }
                book.bids.record_awards(awards);
            }
            _ => {
                let (demand, most) = (dice.demand(), dice.pick(&[0, 1, 3, 10, usize::MAX]));
                let found = book.matches(&demand, most, now);
                let all = scan(&plain, &book, &demand, now);
                assert_eq!(shown(&found), shown(&all[..most.min(all.len())]), "{demand:?}");
                assert_eq!(book.explain(&demand, now).is_some(), all.is_empty(), "{demand:?}");
                for Listing { offer, rate, .. } in &found {
                    let allowed = demand.limit.map(|it| u128::from(it) * u128::from(rate.millis));
                    assert!(allowed.is_none_or(|it| u128::from(offer.price_per_hour) * 1000 <= it));
                    assert!(offer.max_count() >= demand.count);
                }
                matched += found.len();
            }
        }
    }
    book.forget_expired(now + 1000);
    assert!(book.index.is_empty() && book.hosts().next().is_none());
    (matched, cleared)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(6),
        // Shrinking a seed would not simplify the scenario.
        max_shrink_iters: 0,
        ..Default::default()
    })]

    #[test]
    fn matching_and_clearing_equal_a_plain_scan(seed: u64) {
        let (matched, cleared) = play(seed);
        prop_assert!(matched > 50 && cleared > 5, "{matched} matches and {cleared} awards");
    }
}
