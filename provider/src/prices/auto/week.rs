//! Tests the automatic price in a simulated week of a market. The demand is made up, and seeded.
//!
//! Twenty hosts have eight cards each. Buyers arrive in a daily rhythm, each with a limit, a length
//! and half of the hosts that suit it, and take the cheapest card within the limit. The first host
//! is the one that is measured. The others' owners look at their use once a day.

use std::ops::Range;

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;

const HOSTS: usize = 20;
const CARDS: usize = 8;
const DAY: usize = 144;
const FLOOR: f64 = 0.8;
/// The constants were tuned on seeds 0 to 4, so these are others.
const SEEDS: Range<u64> = 100..105;

type FakePrice = fn(usize) -> f64;

#[derive(Clone, Copy)]
struct Week {
    /// How many times higher buyers' limits are at the end of the week than at its start.
    growth: f64,
    /// The measured host's price, unless it is automatic.
    fixed: Option<f64>,
    /// Whether all other hosts are automatic too.
    all_auto: bool,
    /// How many fake providers there are, and their price at each step. They sell nothing.
    fakes: (usize, FakePrice),
}

const STEADY: Week = Week { growth: 1.0, fixed: None, all_auto: false, fakes: (0, |_| 0.0) };

struct Host {
    auto: AutoPrice,
    /// The step at which each lease ends, and its price.
    leases: Vec<(usize, f64)>,
    used_today: f64,
}

fn median(mut prices: Vec<f64>) -> Option<f64> {
    prices.sort_by(f64::total_cmp);
    Some(prices.get(prices.len().checked_sub(1)? / 2)?.midpoint(prices[prices.len() / 2]))
}

impl Week {
    /// Returns the measured host's revenue, and its price at each step.
    fn run(self, seed: u64, days: usize) -> (f64, Vec<f64>) {
        let mut dice = StdRng::seed_from_u64(seed);
        let host = |price| Host {
            auto: AutoPrice::new(FLOOR, Some(price)),
            leases: Vec::new(),
            used_today: 0.0,
        };
        let mut hosts = Vec::from_iter((1..HOSTS).map(|_| host(dice.random_range(1.6..2.6))));
        let index = |hosts: &[Host], step| {
            let asks = hosts.iter().filter(|it| it.leases.len() < CARDS).map(|it| it.auto.price);
            median(asks.chain(vec![self.fakes.1(step); self.fakes.0]).collect())
        };
        hosts.insert(0, host(index(&hosts, 0).unwrap()));
        hosts[0].auto.price = self.fixed.unwrap_or(hosts[0].auto.price);

        let (mut revenue, mut prices) = (0.0, Vec::new());
        for step in 0..days * DAY {
            let rhythm = 1.0 + 0.4 * (step as f64 / DAY as f64 * std::f64::consts::TAU).sin();
            let level = 2.2 * self.growth.powf(step as f64 / (7 * DAY) as f64);
            for _ in 0..(11.0 * rhythm + dice.random::<f64>()) as usize {
                let spread: f64 = (0..3).map(|_| dice.random_range(-0.35..0.35)).sum();
                let steps = 1 + (-18.0 * (1.0 - dice.random::<f64>()).ln()) as usize;
                let suits: u32 = dice.random();
                let open = hosts.iter_mut().enumerate().filter(|(at, it)| {
                    suits >> at & 1 == 1
                        && it.leases.len() < CARDS
                        && it.auto.price <= level * spread.exp()
                });
                let best = open.map(|it| it.1).min_by(|a, b| a.auto.price.total_cmp(&b.auto.price));
                best.into_iter().for_each(|it| it.leases.push((step + steps, it.auto.price)));
            }
            revenue += hosts[0].leases.iter().map(|it| it.1 * 24.0 / DAY as f64).sum::<f64>();
            prices.push(hosts[0].auto.price);

            let index = index(&hosts, step);
            for (at, host) in hosts.iter_mut().enumerate() {
                let used = host.leases.len() as f64 / CARDS as f64;
                let sold_at = host.leases.iter().map(|it| it.1).reduce(f64::max);
                host.used_today += used / DAY as f64;
                if if at == 0 { self.fixed.is_none() } else { self.all_auto } {
                    host.auto.step(FLOOR, Signals { index, used, sold_at });
                } else if at > 0 && (step + 7 * at).is_multiple_of(DAY) && step >= DAY {
                    let change = 1.0 + 0.4 * (host.used_today - 0.75);
                    host.auto.price = (host.auto.price * change.clamp(0.85, 1.15)).max(FLOOR);
                }
                if (step + 7 * at).is_multiple_of(DAY) {
                    host.used_today = 0.0;
                }
                host.leases.retain(|it| it.0 > step + 1);
            }
        }
        (revenue, prices)
    }

    fn revenue(self) -> f64 {
        SEEDS.map(|seed| self.run(seed, 7).0).sum::<f64>() / SEEDS.count() as f64
    }

    /// The revenue of the best fixed price, chosen in hindsight, to the nearest five cents.
    fn best_fixed(self) -> f64 {
        let at =
            |cents: u32| (Self { fixed: Some(f64::from(cents) / 100.0), ..self }.revenue(), cents);
        let coarse = (120..=280).step_by(20).map(at).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1;
        (coarse - 15..=coarse + 15).step_by(5).map(|cents| at(cents).0).fold(0.0, f64::max)
    }
}

#[test]
fn it_earns_about_what_the_best_fixed_price_does_even_among_fake_offers() {
    let hostile: [(&str, FakePrice); 3] = [
        ("cheap fakes", |_| 0.01),
        ("dear fakes", |_| 100.0),
        ("swinging fakes", |step| if step % 72 < 36 { 0.01 } else { 100.0 }),
    ];
    for (name, growth) in [("steady", 1.0), ("rising", 1.6), ("falling", 0.625)] {
        let week = Week { growth, ..STEADY };
        let best = week.best_fixed();
        let faked = hostile.map(|(name, price)| (name, Week { fakes: (2, price), ..week }));
        for (fakes, week) in [("no fakes", week)].into_iter().chain(faked) {
            let ratio = week.revenue() / best;
            println!("{name}, {fakes}: {ratio:.3} of the best fixed price's {best:.0} USDC");
            assert!(ratio > 0.96, "{name}, {fakes}: {ratio}");
        }
    }
}

#[test]
fn a_market_of_automatic_hosts_settles_above_the_floor() {
    for seed in SEEDS {
        let prices = Week { all_auto: true, ..STEADY }.run(seed, 42).1;
        let mean = |week: &[f64]| week.iter().sum::<f64>() / week.len() as f64;
        let weeks = Vec::from_iter(prices.chunks(7 * DAY).map(mean));
        println!("all automatic, seed {seed}: each week's mean is {weeks:.2?}");
        assert!(prices.iter().all(|it| (FLOOR..2.6).contains(it)), "seed {seed}");
        assert!((weeks[5] / weeks[3] - 1.0).abs() < 0.1 && weeks[5] > 1.2 * FLOOR, "{weeks:?}");
    }
}

#[test]
fn a_majority_of_fakes_moves_it_little_slowly_and_never_under_the_floor() {
    for fake in [0.000_001, 1000.0] {
        let mut auto = AutoPrice::new(FLOOR, Some(2.0));
        for step in 0..7 * DAY {
            let (before, index) = (auto.price, Some(if step == 0 { 2.0 } else { fake }));
            auto.step(FLOOR, Signals { index, used: TARGET_USE, sold_at: Some(2.0) });
            assert!((1.81..2.21).contains(&auto.price), "{auto:?}");
            assert!((auto.price / before - 1.0).abs() < 0.0201, "{before} to {auto:?}");
        }
        (0..7 * DAY)
            .for_each(|_| auto.step(FLOOR, Signals { index: Some(fake), ..Signals::default() }));
        assert!((FLOOR..FLOOR * 1.01).contains(&auto.price), "an idle host: {auto:?}");
    }
}

#[test]
fn one_long_lease_does_not_raise_it_without_end() {
    let mut auto = AutoPrice::new(FLOOR, Some(2.0));
    let full = Signals { index: None, used: 1.0, sold_at: Some(2.0) };
    (0..30 * DAY).for_each(|_| auto.step(FLOOR, full));
    assert!((2.29..2.31).contains(&auto.price), "{auto:?}");
}
