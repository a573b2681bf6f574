//! Generates hosts sized like those of a production cluster. Their announcements are unsigned.

use std::{env, path::PathBuf};

use gpumart_market::Model;
use gpumart_protocol::{
    Additions, Announcement, Evidence, Label, Offer, OfferId, Score, ScoreBasis, Signed, Usdc,
    sample,
};
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};

/// Ordered from most to least common.
pub(crate) const COUNTRIES: [&str; 24] = [
    "US", "DE", "CA", "SE", "FR", "GB", "NL", "JP", "PL", "IN", "FI", "ES", "KR", "AU", "BR", "NO",
    "IT", "CZ", "SG", "TW", "RO", "CH", "PT", "IS",
];

/// Each row has the trace's name for a card, the model sold in its place, its GB, and its usual
/// price in cents an hour. The trace does not say which cards G2 and G3 are.
pub(crate) const CARDS: [(&str, &str, u64, u64); 12] = [
    ("T4", "T4", 15, 20),
    ("P100", "P100", 16, 15),
    ("V100M16", "V100 16GB", 16, 25),
    ("V100M32", "V100 32GB", 32, 40),
    ("A10", "A10", 22, 60),
    ("G3", "A100 SXM 40GB", 40, 105),
    ("G2", "RTX 3090", 24, 22),
    ("G2", "RTX 4090", 24, 40),
    ("G2", "L40S", 45, 90),
    ("G2", "A100 SXM 80GB", 80, 130),
    ("G2", "H100 PCIe", 80, 190),
    ("G2", "H100 SXM 80GB", 80, 230),
];

#[derive(Clone)]
pub(crate) struct Shape {
    model: String,
    cards: u32,
    cpu_millis: u64,
    ram_mib: u64,
}

/// The rows of one of the trace's files, if it is there.
pub(crate) fn trace(file: &str) -> Option<Vec<csv::StringRecord>> {
    let beside = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../shared/data");
    let data = env::var_os("GPUMART_TEST_DATA").map_or_else(beside, PathBuf::from);
    let mut reader = csv::Reader::from_path(data.join("cluster-trace").join(file)).ok()?;
    Some(reader.records().map(|row| row.expect("the trace is CSV")).collect())
}

pub(crate) fn number(row: &csv::StringRecord, column: usize) -> u64 {
    row[column].parse().expect("the column holds whole numbers")
}

pub(crate) fn shapes() -> Vec<Shape> {
    let shape = |model: &str, cards, cpu_millis, ram_mib| Shape {
        model: model.to_owned(),
        cards,
        cpu_millis,
        ram_mib,
    };
    let Some(rows) = trace("openb_node_list_gpu_node.csv") else {
        println!("The cluster trace is not there, so the hosts have made-up shapes.");
        return CARDS
            .iter()
            .zip([2, 4, 8].repeat(4))
            .map(|(it, n)| shape(it.0, n, 96_000, 393_216))
            .collect();
    };
    rows.iter()
        .map(|it| shape(&it[4], number(it, 3) as u32, number(it, 1), number(it, 2)))
        .collect()
}

#[derive(Clone)]
pub(crate) struct Host {
    pub(crate) key: [u8; 32],
    pub(crate) announcement: Announcement,
}

impl Host {
    /// Makes a host with all cards free. `spread` is the factor by which its sizes may vary.
    pub(crate) fn new(shape: &Shape, spread: f64, rng: &mut StdRng) -> Self {
        let cards = Vec::from_iter(CARDS.iter().filter(|card| card.0 == shape.model));
        let &&(_, gpu, gb, cents) = cards.choose(rng).expect("the trace has no other model");
        let mut about =
            |usual: u64, by: f64| (usual as f64 * by.powf(rng.random_range(-1.0..1.0))) as u64;
        let (size, each) = (about(1000, spread), u64::from(shape.cards));
        let cpu_millis = about(shape.cpu_millis / each * size / 1000, spread.sqrt());
        let ram_mib = about(shape.ram_mib / each * size / 1000, spread.sqrt());
        let (disk_mib, price, octane) =
            (about(400_000, 8.0), about(cents * 10, 1.7), about(cents * 8000, 1.3));

        let model = Model::reported_as(gpu);
        let profiles = model.filter(|_| shape.model == "G3").map_or(Vec::new(), Model::slices);
        let slices =
            profiles.iter().map(|it| (Some(&it.name), it.vram_mib, it.compute, it.starts.len()));
        let whole = profiles.is_empty().then_some((None, gb * 1024, 7, 1));
        let (has_octane, is_real) = (rng.random_bool(0.6), rng.random_bool(0.9));
        let offer = |(slice, vram_mib, compute, places): (Option<&String>, u64, u32, usize)| {
            let share = |of_card: u64| of_card * u64::from(compute) / 7;
            let score = |name, millis, basis| Score {
                name: Label::lossy(name),
                millis: share(millis),
                basis,
            };
            let sheet = model.map(|model| score("tflops", model.gflops, ScoreBasis::DataSheet));
            let own = has_octane.then(|| score("octanebench", octane, ScoreBasis::Declared));
            Offer {
                id: format!("{:016x}", rng.random::<u64>() >> 1)
                    .parse::<OfferId>()
                    .expect("it is hex"),
                vendor: Label::lossy("nvidia"),
                gpu: Label::lossy(gpu),
                slice: slice.map(|name| Label::lossy(name)),
                vram_mib,
                available: shape.cards * places as u32,
                cpu_millis: share(cpu_millis) as u32,
                ram_mib: share(ram_mib),
                disk_mib: share(disk_mib),
                interconnect: None,
                scores: sheet.into_iter().chain(own).collect(),
                price_per_hour: Usdc::from_micros(share(price * 1000)),
                evidence: if is_real { Evidence::Reported } else { Evidence::Simulated },
            }
        };
        let mut announcement = sample::announcement(1, slices.chain(whole).map(offer).collect());
        let country = rng.random::<f64>().powi(3) * COUNTRIES.len() as f64;
        announcement.host.country = Some(Label::lossy(COUNTRIES[country as usize]));
        Self { key: rng.random(), announcement }
    }

    pub(crate) fn message(&self) -> Signed<Announcement> {
        Signed::unsigned(self.announcement.clone(), Additions::default(), self.key)
    }
}
