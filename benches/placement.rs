//! The share of MIG capacity that is sold, by our placement, by first fit, and with hindsight.
//!
//! Requests are the tasks of a production cluster that asked for part of a GPU, with their own
//! lengths, in a random order and at random times. One that does not fit is lost. Nothing is timed,
//! and every run gives the same figures. See docs/performance.md for the command.

use std::{collections::HashMap, env, path::Path};

use gpumart_market::Model;
use gpumart_provider::simulation::{Candidate, best_slice, span};
use gpumart_runtime::job::Span;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

/// A few tasks of the trace last for months, and would be all that is measured.
const LONGEST_S: f64 = 7200.0;
/// What is asked for, over what there is.
const LOAD: f64 = 1.5;
const CARD_COMPUTE: u32 = 7;

#[derive(Clone, Copy)]
struct Request {
    profile: usize,
    from: f64,
    until: f64,
}

/// The H100's profiles, smallest first: compute slices, and places.
struct Geometry {
    profiles: Vec<(u32, Vec<Span>)>,
    places: Vec<(Span, u32)>,
}

/// A slice that is in use: its card, its place, and its request's number.
type Held = (usize, Span, usize);

struct Stream<'a> {
    geometry: &'a Geometry,
    cards: usize,
    requests: Vec<Request>,
    end: f64,
}

impl Stream<'_> {
    /// A request's share of all capacity up to the end of the stream.
    fn worth(&self, request: Request) -> f64 {
        let compute = f64::from(self.geometry.profiles[request.profile].0);
        let capacity = f64::from(CARD_COMPUTE) * self.cards as f64 * self.end;
        compute * (request.until.min(self.end) - request.from) / capacity
    }

    /// Drops what has ended by the time of a request, and gives the places that are free for it.
    fn free(&self, held: &mut Vec<Held>, request: Request) -> Vec<(usize, Candidate<'_>)> {
        held.retain(|(_, _, number)| self.requests[*number].until > request.from);
        let on_card = |card| {
            let used = held.iter().filter(|it| it.0 == card).fold(0, |used, it| used | it.1);
            let spans = self.geometry.profiles[request.profile].1.iter();
            let places = &self.geometry.places[..];
            spans
                .filter(move |span| *span & used == 0)
                .map(move |&span| (card, Candidate { span, used, places }))
        };
        (0..self.cards).flat_map(on_card).collect()
    }

    fn sold(&self, choose: impl Fn(&[Candidate<'_>]) -> Option<usize>) -> f64 {
        let (mut held, mut sold) = (Vec::new(), 0.0);
        for (number, request) in self.requests.iter().enumerate() {
            let (cards, places): (Vec<_>, Vec<_>) =
                self.free(&mut held, *request).into_iter().unzip();
            if let Some(chosen) = choose(&places) {
                held.push((cards[chosen], places[chosen].span, number));
                sold += self.worth(*request);
            }
        }
        sold
    }

    /// The most that any choice of places sells. Like a provider, it must take whatever fits.
    fn best(
        &self,
        number: usize,
        mut held: Vec<Held>,
        known: &mut HashMap<(usize, Vec<Held>), f64>,
    ) -> f64 {
        let Some(&request) = self.requests.get(number) else { return 0.0 };
        let free = self.free(&mut held, request);
        if let Some(best) = known.get(&(number, held.clone())) {
            return *best;
        }
        let mut best =
            if free.is_empty() { self.best(number + 1, held.clone(), known) } else { 0.0 };
        let everything: f64 = self.requests[number..].iter().map(|it| self.worth(*it)).sum();
        for (card, place) in free {
            if best >= everything - 1e-12 {
                break;
            }
            let next = [&held[..], &[(card, place.span, number)]].concat();
            best = best.max(self.worth(request) + self.best(number + 1, next, known));
        }
        known.insert((number, held), best);
        best
    }
}

/// The thousandths of a GPU and the seconds of each task that asked for part of one.
fn read_trace() -> Vec<(u32, f64)> {
    let data = env::var("GPUMART_TEST_DATA").expect("GPUMART_TEST_DATA names the real inputs");
    let file = Path::new(&data).join("cluster-trace/openb_pod_list_default.csv");
    let rows = csv::Reader::from_path(file).unwrap().into_deserialize::<HashMap<String, String>>();
    let task = |row: HashMap<String, String>| {
        let number = |name: &str| row[name].parse::<u32>().unwrap();
        let seconds = f64::from(number("deletion_time") - number("creation_time"));
        (number("num_gpu") == 1 && number("gpu_milli") < 1000)
            .then(|| (number("gpu_milli"), seconds.clamp(1.0, LONGEST_S)))
    };
    rows.map(Result::unwrap).filter_map(task).collect()
}

fn main() {
    let slices = Model::find("H100").unwrap().slices();
    let spans = |it: &gpumart_market::SliceModel| {
        it.starts.iter().map(|start| span(*start, it.size)).collect()
    };
    let profiles: Vec<(u32, Vec<Span>)> = slices.iter().map(|it| (it.compute, spans(it))).collect();
    let places = profiles
        .iter()
        .flat_map(|(compute, spans)| spans.iter().map(|span| (*span, *compute)))
        .collect();
    let (geometry, trace) = (Geometry { profiles, places }, read_trace());

    println!(
        "{} tasks. Each gets the smallest slice with its share of the compute.\n",
        trace.len()
    );
    println!("a task's GPU is  cards  requests  streams  first fit   ours   best  short of best");
    for (name, divisor) in [("an H100", 1), ("half of one", 2), ("a quarter", 4)] {
        let fits = |millis: u32| {
            geometry.profiles.iter().position(|it| it.0 * 1000 * divisor >= millis * CARD_COMPUTE)
        };
        let tasks: Vec<_> =
            trace.iter().map(|(millis, seconds)| (fits(*millis).unwrap(), *seconds)).collect();
        let work = tasks
            .iter()
            .map(|(profile, seconds)| f64::from(geometry.profiles[*profile].0) * seconds);
        let mean_card_seconds = work.sum::<f64>() / tasks.len() as f64 / f64::from(CARD_COMPUTE);

        for (cards, count, streams, is_small) in
            [(1, 16, 300, true), (2, 12, 300, true), (8, 5000, 10, false)]
        {
            // So many small slices on two cards have too many arrangements to search.
            if (divisor, cards) == (4, 2) {
                continue;
            }
            let (mut random, mut sums) = (StdRng::seed_from_u64(1), [0.0; 3]);
            for _ in 0..streams {
                let (mut now, mut requests) = (0.0, Vec::new());
                for _ in 0..count {
                    let &(profile, seconds) = tasks.choose(&mut random).unwrap();
                    requests.push(Request { profile, from: now, until: now + seconds });
                    now -= (1.0 - random.random::<f64>()).ln() * mean_card_seconds
                        / cards as f64
                        / LOAD;
                }
                let stream = Stream { geometry: &geometry, cards, requests, end: now };
                sums[0] += stream.sold(|places| places.first().map(|_| 0));
                sums[1] += stream.sold(best_slice);
                sums[2] +=
                    if is_small { stream.best(0, Vec::new(), &mut HashMap::new()) } else { 0.0 };
            }
            let [first_fit, ours, best] = sums.map(|sum| 100.0 * sum / f64::from(streams));
            let hindsight = format!("{best:>5.1}%  {:>12.1}%", 100.0 * (1.0 - ours / best));
            let hindsight = if is_small { &hindsight } else { "" };
            println!(
                "{name:<15}  {cards:>5}  {count:>8}  {streams:>7}  {first_fit:>8.1}%  {ours:>4.1}% {hindsight}"
            );
        }
    }
}
