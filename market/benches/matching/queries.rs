//! Distinct, seeded queries, each in the engine's language and in SQL.

use std::collections::BTreeSet;

use gpumart_market::{Book, Demand};
use gpumart_protocol::{
    Label, Usdc,
    sample::{self, NOW},
};
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use rusqlite::types::Value;

use crate::{
    VERIFIERS,
    fleet::{CARDS, COUNTRIES},
};

pub(crate) const CLASSES: [&str; 5] = [
    "one model",
    "ranges on four fields",
    "country and evidence",
    "per benchmark unit",
    "no match",
];
/// Many offers meet each condition alone, and no price limit ends the search. Not part of the mix.
pub(crate) const HARDEST: &str = "no match, found only by a scan";
const PER_CLASS: usize = 400;

/// A query template, which is one prepared statement.
pub(crate) struct Form {
    pub(crate) class: &'static str,
    pub(crate) filter: &'static str,
    /// The `ORDER BY` column that comes before the price, if any.
    pub(crate) cost: &'static str,
}

const MODEL: &str = "gpu = ? AND max_count >= ? AND price <= ?";
const RANGES: &str = "vram >= 256 * ? AND cpus >= ? AND ram >= ? AND disk >= ?";
const PLACE: &str = "country = ? AND evidence = ? AND price <= ?";

pub(crate) static FORMS: [Form; 10] = [
    Form { class: CLASSES[0], filter: MODEL, cost: "" },
    Form { class: CLASSES[1], filter: RANGES, cost: "" },
    Form { class: CLASSES[2], filter: PLACE, cost: "" },
    Form {
        class: CLASSES[3],
        filter: "per_tflops IS NOT NULL AND vram >= 256 * ?",
        cost: "per_tflops,",
    },
    Form {
        class: CLASSES[3],
        filter: "per_octane IS NOT NULL AND vram >= 256 * ?",
        cost: "per_octane,",
    },
    Form { class: CLASSES[4], filter: MODEL, cost: "" },
    Form {
        class: CLASSES[4],
        filter: "vram >= 256 * ? AND cpus >= ? AND ram >= ? AND disk >= ? AND price <= ?",
        cost: "",
    },
    Form { class: CLASSES[4], filter: "gpu = ? AND vram >= 256 * ?", cost: "" },
    Form { class: CLASSES[4], filter: "country = ? AND vram >= 256 * ?", cost: "" },
    Form { class: HARDEST, filter: "cpus >= ? AND ram <= ?", cost: "" },
];

pub(crate) struct Query {
    pub(crate) demand: Demand,
    pub(crate) form: &'static Form,
    pub(crate) values: Vec<Value>,
}

fn integers<const N: usize>(all: [u64; N]) -> impl Iterator<Item = Value> {
    all.into_iter().map(|number| Value::Integer(number as i64))
}

fn one(number: usize, book: &Book, rng: &mut StdRng) -> Option<Query> {
    let &(_, gpu, gb, cents) = CARDS.choose(rng)?;
    let (count, country) = (*[1, 1, 2, 4, 8].choose(rng)?, *COUNTRIES.choose(rng)?);
    let (vram, cpus) = (rng.random_range(8_000..80_000), rng.random_range(2..24));
    let (ram, disk) = (rng.random_range(8_000..96_000), rng.random_range(50_000..1_500_000));
    let (text, mut values): (String, Vec<Value>) = match number {
        0 | 5 => (format!("gpu='{gpu}'"), [gpu.to_owned().into(), Value::Integer(count)].into()),
        1 | 6 => (
            format!("vram>={vram}MiB cpus>={cpus} ram>={ram}MiB disk>={disk}MiB"),
            integers([vram, cpus * 1000, ram, disk]).collect(),
        ),
        2 => {
            let level = *["simulated", "challenged", "challenged"].choose(rng)?;
            (
                format!("country={country} evidence={level}"),
                [country, level].map(|it| it.to_owned().into()).into(),
            )
        }
        3 | 4 => (format!("vram>={vram}MiB"), integers([vram]).collect()),
        7 => {
            let vram = gb * 1024 + vram;
            (
                format!("gpu='{gpu}' vram>={vram}MiB"),
                [gpu.to_owned().into()].into_iter().chain(integers([vram])).collect(),
            )
        }
        8 => {
            let country = *["AQ", "MT", "LU", "NZ"].choose(rng)?;
            (
                format!("country={country} vram>={vram}MiB"),
                [country.to_owned().into()].into_iter().chain(integers([vram])).collect(),
            )
        }
        _ => {
            let (cpus, ram) = (cpus + 16, ram / 8 + 20_000);
            (format!("cpus>={cpus} ram<={ram}MiB"), integers([cpus * 1000, ram]).collect())
        }
    };
    let mut demand = Demand { query: text.parse().expect("it is a query"), ..Demand::default() };
    match number {
        0 | 5 => demand.count = count as u32,
        2 => demand.trust = VERIFIERS.map(|seed| sample::identity(seed).key()).into(),
        3 => demand.per = Some(Label::lossy("tflops")),
        4 => demand.per = Some(Label::lossy("octanebench")),
        _ => {}
    }
    let cheapest = book.matches(&demand, 1, NOW).first().map(|it| it.offer.price_per_hour.micros());
    let limit = match number {
        0 => Some(cents * rng.random_range(10_000..20_000)),
        2 => Some(rng.random_range(500_000..3_000_000)),
        // Set the limit just below the cheapest offer, so that nothing matches.
        5 | 6 => Some(cheapest? * rng.random_range(700..1000) / 1000),
        _ => None,
    };
    demand.limit = limit.map(Usdc::from_micros);
    values.extend(limit.into_iter().flat_map(|limit| integers([limit])));
    let form = &FORMS[number];
    let must_miss = [CLASSES[4], HARDEST].contains(&form.class);
    (book.matches(&demand, 1, NOW).is_empty() == must_miss).then_some(Query {
        demand,
        form,
        values,
    })
}

/// Generates each class's queries from its forms in turn. Only the "no match" classes find nothing.
pub(crate) fn make(book: &Book, rng: &mut StdRng) -> Vec<Query> {
    let (mut all, mut seen) = (Vec::new(), BTreeSet::new());
    for class in CLASSES.into_iter().chain([HARDEST]) {
        let forms = (0..FORMS.len()).filter(|number| FORMS[*number].class == class);
        for number in forms.cycle().take(if class == HARDEST { PER_CLASS / 10 } else { PER_CLASS })
        {
            let mut tries = std::iter::repeat_with(|| one(number, book, rng)).flatten();
            all.extend(tries.find(|query| seen.insert(format!("{number} {:?}", query.values))));
        }
    }
    all
}
