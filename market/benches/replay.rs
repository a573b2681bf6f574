//! Replays a production cluster's GPU tasks as standing bids, on its hosts with made-up prices.
//!
//! A task asks for its CPUs and memory, and for whole cards even if it used part of one. It waits
//! up to an hour, pays as soon as it is awarded a host, and keeps its cards for as long as it ran.

#[allow(dead_code, reason = "the other benchmark uses the rest")]
mod fleet;

use std::{collections::BTreeMap, time::Instant};

use gpumart_market::{Book, Demand};
use gpumart_protocol::{Additions, Offer, PeerKey, Signed, StandingBid, Usdc, sample::NOW};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use self::fleet::{Host, number};

const WAIT_S: u64 = 3600;

struct TraceTask {
    arrives: u64,
    runs_s: u64,
    cpu_millis: u64,
    ram_mib: u64,
    demand: Demand,
}

impl TraceTask {
    fn fits(&self, offer: &Offer) -> bool {
        let cards = u64::from(self.demand.count);
        offer.slice.is_none()
            && offer.available >= self.demand.count
            && u64::from(offer.cpu_millis) * cards >= self.cpu_millis
            && offer.ram_mib * cards >= self.ram_mib
    }

    fn cheapest(&self, hosts: &[Host]) -> Option<u64> {
        let offers = hosts.iter().flat_map(|host| &host.announcement.offers);
        offers.filter(|it| self.fits(it)).map(|it| it.price_per_hour.micros()).min()
    }

    fn bid(&self, number: usize, now: u64, is_open: bool) -> Signed<StandingBid> {
        let (wants, mut key) = (Vec::from_iter(is_open.then(|| self.demand.want())), [0; 32]);
        key[..8].copy_from_slice(&number.to_le_bytes());
        let (sequence, expires_at) = (u64::from(!is_open), now + WAIT_S);
        let bid = StandingBid { sequence, issued_at: now, expires_at, wants, trust: Vec::new() };
        Signed::unsigned(bid, Additions::default(), key)
    }
}

fn tasks(rng: &mut StdRng) -> Vec<TraceTask> {
    let rows = fleet::trace("openb_pod_list_default.csv").expect("GPUMART_TEST_DATA has the trace");
    let task = |row: &csv::StringRecord| {
        let (cpu_millis, ram_mib, arrives) = (number(row, 1), number(row, 2), number(row, 8));
        let query =
            format!("slice=none cpu_cores>={} cpu_ram>={ram_mib}MiB", cpu_millis as f64 / 1000.0);
        let mut demand =
            Demand { query: query.parse().expect("it is a query"), ..Demand::default() };
        demand.count = number(row, 3) as u32;
        demand.limit = Some(Usdc::from_micros(rng.random_range(50..300) * 10_000));
        demand.preferences.spread = rng.random();
        TraceTask {
            arrives,
            runs_s: (number(row, 9) - arrives).max(1),
            cpu_millis,
            ram_mib,
            demand,
        }
    };
    rows.iter().filter(|row| number(row, 3) > 0).map(task).collect()
}

enum Event {
    Arrives(usize),
    /// A host, and how many cards it gets back.
    Frees(usize, u32),
}

struct Market {
    book: Book,
    hosts: Vec<Host>,
}

impl Market {
    fn announce(&mut self, number: usize, now: u64, change: impl Fn(u32) -> u32) {
        let host = &mut self.hosts[number];
        host.announcement.sequence += 1;
        host.announcement.expires_at = u64::MAX;
        host.announcement.offers[0].available = change(host.announcement.offers[0].available);
        let mut listed = host.clone();
        listed.announcement.offers.retain(|offer| offer.available > 0);
        self.book.insert(listed.message(), now).expect("it is newer");
    }
}

fn replay(name: &str, hosts: Vec<Host>, tasks: &[TraceTask], speed_up: u64) {
    let host_of: BTreeMap<PeerKey, usize> =
        hosts.iter().map(|it| it.message().signer()).zip(0..).collect();
    let (idle, mut market) = (hosts.clone(), Market { book: Book::new(true), hosts });
    (0..idle.len()).for_each(|host| market.announce(host, NOW, |cards| cards));
    let (mut events, mut task_of) = (BTreeMap::<u64, Vec<Event>>::new(), BTreeMap::new());
    for (number, task) in tasks.iter().enumerate() {
        events.entry(NOW + task.arrives / speed_up).or_default().push(Event::Arrives(number));
    }
    let (mut rounds_us, mut filled, mut paid) = (Vec::new(), 0, [0.0; 3]);
    while let Some((now, due)) = events.pop_first() {
        market.book.bids.forget_expired(now);
        for event in due {
            match event {
                Event::Frees(host, cards) => market.announce(host, now, |free| free + cards),
                Event::Arrives(number) => {
                    let bid = tasks[number].bid(number, now, true);
                    task_of.insert(bid.signer(), number);
                    // A bid that finds the book full counts as unfilled.
                    let _ = market.book.bids.insert(bid, now);
                }
            }
        }
        if market.book.bids.list(None, now).next().is_none() {
            continue;
        }
        let began = Instant::now();
        let awards = market.book.clear(now);
        rounds_us.push(began.elapsed().as_secs_f64() * 1e6);
        let before = (!awards.is_empty()).then(|| market.hosts.clone());
        for award in awards {
            let (number, host) = (task_of[&award.bidder], host_of[&award.host.0]);
            let (task, price) = (&tasks[number], idle[host].announcement.offers[0].price_per_hour);
            assert!(
                task.fits(&market.hosts[host].announcement.offers[0])
                    && Some(price) <= task.demand.limit
            );
            let prices = [
                Some(price.micros()),
                task.cheapest(before.as_deref().unwrap_or_default()),
                task.cheapest(&idle),
            ];
            for (sum, price) in paid.iter_mut().zip(prices.into_iter().flatten()) {
                *sum += price as f64 * f64::from(task.demand.count);
            }
            filled += 1;
            market.book.bids.insert(task.bid(number, now, false), now).expect("it is newer");
            market.announce(host, now, |free| free - task.demand.count);
            events
                .entry(now + task.runs_s)
                .or_default()
                .push(Event::Frees(host, task.demand.count));
            events.entry(now + 1).or_default();
        }
    }
    rounds_us.sort_by(f64::total_cmp);
    let is_possible = |task: &&TraceTask| {
        task.cheapest(&idle).is_some_and(|it| Some(Usdc::from_micros(it)) <= task.demand.limit)
    };
    let percent = |count: usize| 100.0 * count as f64 / tasks.len() as f64;
    println!(
        "{name:<28}{:>7.1}%{:>9.1}%{:>11.3}{:>11.3}{:>8}{:>9.0}{:>9.0}",
        percent(filled),
        percent(tasks.iter().filter(is_possible).count()),
        paid[0] / paid[1],
        paid[0] / paid[2],
        rounds_us.len(),
        rounds_us[rounds_us.len() / 2],
        rounds_us[rounds_us.len() * 99 / 100],
    );
}

fn main() {
    let rng = &mut StdRng::seed_from_u64(1);
    let tasks = tasks(rng);
    let mut hosts = Vec::from_iter(fleet::shapes().iter().map(|it| Host::new(it, 1.0, rng)));
    hosts.retain(|host| host.announcement.offers[0].slice.is_none());
    println!(
        "{} tasks on {} hosts. Prices paid are over the cheapest that fitted",
        tasks.len(),
        hosts.len()
    );
    println!("when the round began, and over the cheapest in an idle market.");
    println!(
        "{:<28}{:>8}{:>10}{:>11}{:>11}{:>8}{:>9}{:>9}",
        "", "filled", "possible", "paid/round", "paid/idle", "rounds", "p50 us", "p99 us"
    );
    replay("as recorded", hosts.clone(), &tasks, 1);
    replay("one host in a hundred", hosts.iter().step_by(100).cloned().collect(), &tasks, 1);
    replay("arriving 10,000 times faster", hosts, &tasks, 10_000);
}
