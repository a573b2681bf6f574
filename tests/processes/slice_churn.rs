//! Ten thousand leases of slices through the fake driver, with faults, crashes and a meddling owner.
#![cfg(target_os = "linux")]

use std::collections::{BTreeMap, BTreeSet};

use gpumart_nvml_sim::{Driver, Machine, NvmlStatus};
use gpumart_protocol::{B256, LeaseId};
use gpumart_provider::simulation::{Cards, span};
use gpumart_runtime::job::Place;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IteratorRandom};

use crate::driver::{H100, machine};

const LEASES: u32 = 10_000;
const REFUSALS: [(&str, NvmlStatus); 8] = [
    ("CreateGpuInstance", NvmlStatus::NoPermission),
    ("CreateGpuInstance", NvmlStatus::InsufficientResources),
    ("CreateComputeInstance", NvmlStatus::Unknown),
    ("GetMigDeviceHandle", NvmlStatus::Unknown),
    ("GetGpuInstances", NvmlStatus::NoPermission),
    ("GpuInstanceGetInfo", NvmlStatus::Unknown),
    ("GpuInstanceDestroy", NvmlStatus::InUse),
    ("ComputeInstanceDestroy", NvmlStatus::InUse),
];

struct World {
    random: StdRng,
    folder: tempfile::TempDir,
    driver: Driver,
    cards: Cards,
    /// What the ledger would have: each open lease's place, and the serial of its instance.
    open: BTreeMap<LeaseId, (Place, u64)>,
    owners: BTreeSet<u64>,
    /// Every instance that a lease was ever given.
    given: BTreeSet<u64>,
    counts: BTreeMap<&'static str, u32>,
}

impl World {
    fn with<T>(&self, change: impl FnOnce(&mut Machine) -> T) -> T {
        self.driver.with(change).unwrap()
    }

    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    /// Each instance in the driver, by its serial, and whether it has a compute instance.
    fn instances(&self) -> BTreeMap<u64, (Place, bool)> {
        self.with(|machine| {
            let all = machine
                .cards
                .iter()
                .flat_map(|card| card.instances.iter().map(move |it| (card, it)));
            all.map(|(card, it)| {
                let place =
                    Place { card: card.uuid.parse().unwrap(), span: span(it.start, it.size) };
                (it.serial, (place, it.compute.is_some()))
            })
            .collect()
        })
    }

    fn begin(&mut self) {
        let Some(offer) = self.cards.offers().into_iter().choose(&mut self.random) else { return };
        let lease = LeaseId::of_channel(B256::new(self.random.random()));
        let (place, made) = self.cards.begin(lease, &offer);
        for (other, _) in self.open.values() {
            assert!(other.card != place.card || other.span & place.span == 0, "{place:?} overlaps");
        }
        if made.is_err() {
            self.count("refused");
            return self.cards.end(lease);
        }
        let found = self.instances().into_iter().find(|(_, it)| *it == (place.clone(), true));
        let (serial, _) = found.expect("the lease has a whole instance at its place");
        assert!(self.given.insert(serial) && !self.owners.contains(&serial), "it is not fresh");
        self.open.insert(lease, (place, serial));
        self.count("started");
    }

    fn end(&mut self) {
        let Some(lease) = self.open.keys().copied().choose(&mut self.random) else { return };
        let (_, serial) = self.open.remove(&lease).unwrap();
        let in_use =
            if self.random.random_ratio(1, 20) { self.random.random_range(1..12) } else { 0 };
        self.with(|machine| {
            let mut all = machine.cards.iter_mut().flat_map(|card| &mut card.instances);
            all.find(|it| it.serial == serial).unwrap().in_use = in_use;
        });
        self.cards.end(lease);
        if self.random.random_ratio(1, 3) {
            self.cards.tidy();
        }
    }

    fn restart(&mut self) {
        self.with(|machine| (machine.calls_left, machine.refusals) = (None, Vec::new()));
        self.cards = start(&self.driver, &self.folder, &self.open);
    }

    /// The daemon dies at some call of its next steps.
    fn crash(&mut self) {
        let calls = self.random.random_range(0..120);
        self.with(|machine| machine.calls_left = Some(calls));
        self.end();
        self.begin();
        self.cards.tidy();
        self.count("crashes");
        // The owner may well reuse a place before the daemon is back.
        self.meddle();
        self.restart();
    }

    /// The owner makes a slice of their own, or takes one away.
    fn meddle(&mut self) {
        if let Some(serial) = self.owners.pop_first() {
            return self.with(|it| {
                it.cards.iter_mut().for_each(|card| card.instances.retain(|it| it.serial != serial))
            });
        }
        let (card, start) = (self.random.random_range(0..2), self.random.random_range(0..7));
        let made = self.with(|machine| {
            let instance = machine.create(card, 19, start).ok()?;
            instance.compute = Some(0);
            Some(instance.serial)
        });
        self.owners.extend(made);
    }

    fn lose_a_card(&mut self) {
        let card = self.random.random_range(0..2);
        let uuid = self.with(|it| (it.cards[card].lost = true, it.cards[card].uuid.clone()).1);
        self.cards.check_health(card);
        for (lease, (place, _)) in self.open.clone() {
            if *place.card == uuid {
                assert!(self.cards.fault(lease).is_some());
                self.open.remove(&lease);
                self.cards.end(lease);
            }
        }
        self.cards.tidy();
        self.with(|it| it.cards[card].lost = false);
        assert!(self.cards.relist(&uuid));
        self.count("lost cards");
    }

    /// No slice that is in use, or is the owner's, is ever destroyed.
    fn check(&self) {
        let instances = self.instances();
        for (lease, (place, serial)) in &self.open {
            assert_eq!(instances.get(serial), Some(&(place.clone(), true)));
            assert_eq!(self.cards.fault(*lease), None);
        }
        assert!(self.owners.iter().all(|serial| instances.get(serial).is_some_and(|it| it.1)));
    }

    /// Once the driver behaves, no other slice is left.
    fn check_for_leaks(&mut self) {
        self.with(|machine| {
            machine.refusals.clear();
            machine
                .cards
                .iter_mut()
                .flat_map(|card| &mut card.instances)
                .for_each(|it| it.in_use = 0);
        });
        self.cards.tidy();
        let accounted = self.open.values().map(|(_, serial)| serial).chain(&self.owners);
        assert_eq!(BTreeSet::from_iter(self.instances().keys()), BTreeSet::from_iter(accounted));
    }
}

fn start(
    driver: &Driver,
    folder: &tempfile::TempDir,
    open: &BTreeMap<LeaseId, (Place, u64)>,
) -> Cards {
    let open: Vec<_> = open.iter().map(|(lease, (place, _))| (*lease, place.clone())).collect();
    Cards::start(&driver.library(), folder.path(), &open).unwrap()
}

#[test]
fn slices_never_overlap_or_leak() {
    let folder = tempfile::tempdir().unwrap();
    let machine = machine(&[H100, "NVIDIA A100-SXM4-40GB"], &[0, 1]);
    let driver = Driver::install(&folder.path().join("driver"), &machine).unwrap();
    let (open, owners, given, counts) = Default::default();
    let (random, cards) = (StdRng::seed_from_u64(5), start(&driver, &folder, &open));
    let mut world = World { random, folder, driver, cards, open, owners, given, counts };

    while world.given.len() < LEASES as usize {
        match world.random.random_range(0..1000) {
            0..460 => world.begin(),
            460..900 => world.end(),
            900..930 => {
                let (call, status) = REFUSALS[world.random.random_range(0..REFUSALS.len())];
                world.with(|machine| machine.refusals.push((call.to_owned(), status)));
            }
            930..960 => world.crash(),
            960..975 => world.meddle(),
            975..980 => world.restart(),
            980..983 => world.lose_a_card(),
            _ => world.check_for_leaks(),
        }
        world.check();
    }
    while !world.open.is_empty() {
        world.end();
    }
    world.check_for_leaks();
    println!("{:?}", world.counts);
    assert!(
        ["refused", "crashes", "lost cards"].iter().all(|it| world.counts[it] > 30),
        "{:?}",
        world.counts
    );
    let notes = std::fs::read_to_string(world.folder.path().join("slices.json")).unwrap();
    assert!(notes.ends_with(r#""items":[]}"#), "{notes}");
}
