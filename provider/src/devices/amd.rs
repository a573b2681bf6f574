//! A host's AMD cards while they are being sold. All comes from the driver's files, so no library
//! is loaded, and nothing of a card is ever changed.

pub(super) mod topology;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use futures::future::BoxFuture;
use gpumart_protocol::{Label, LeaseId, MIB, api::Reading};
use gpumart_runtime::{
    RuntimeConfig,
    job::{DeviceFile, Place},
};
use parking_lot::Mutex;
use tokio::{sync::watch::Sender, task::spawn_blocking};

use super::{Devices, OnBusy};
use crate::{
    allocator::{Allocator, WHOLE_CARD, Withheld},
    card::Card,
};

const CHECK_EVERY: Duration = Duration::from_secs(1);
pub(crate) const OPEN_THE_NODES: &str = "write `SUBSYSTEM==\"kfd\", MODE=\"0666\"` and \
    `SUBSYSTEM==\"drm\", KERNEL==\"renderD*\", MODE=\"0666\"` in /etc/udev/rules.d/70-amdgpu.rules, \
    and run `udevadm trigger`";

pub(crate) struct AmdDevices {
    root: PathBuf,
    cards: Vec<Card>,
    allocator: Sender<Allocator>,
    readings: Mutex<BTreeMap<LeaseId, Vec<Reading>>>,
}

/// The node that all cards share, and the render node of each of these.
pub(super) fn device_files<'a>(
    root: &Path,
    cards: impl Iterator<Item = &'a Card>,
) -> Vec<DeviceFile> {
    let own = cards.filter_map(|card| Some(format!("dev/dri/renderD{}", card.minor?)));
    let file =
        |name: String| DeviceFile { path: Path::new("/").join(&name), on_host: root.join(name) };
    ["dev/kfd".to_owned()].into_iter().chain(own).map(file).collect()
}

/// A container's users are in none of the host's groups, so its nodes must be open to anybody.
pub(super) fn check_modes(files: &[DeviceFile]) -> anyhow::Result<()> {
    for DeviceFile { on_host, .. } in files {
        let about = fs::metadata(on_host).with_context(|| format!("no {}", on_host.display()))?;
        let is_open = about.permissions().mode() & 0o006 == 0o006;
        ensure!(is_open, "a container could not open {}", on_host.display());
    }
    Ok(())
}

impl AmdDevices {
    pub(super) fn new(root: PathBuf, cards: Vec<Card>, allocator: &Sender<Allocator>) -> Self {
        Self { root, cards, allocator: allocator.clone(), readings: Mutex::default() }
    }

    /// The driver's figures are of a whole card, so a partition has none: they would be its
    /// neighbours' too.
    fn read(&self, card: &Card) -> Reading {
        let (Some(minor), []) = (card.minor, &card.profiles[..]) else {
            return Reading::unknown(Label::lossy(&format!("{}@0", card.uuid)));
        };
        let device = self.root.join(format!("sys/class/drm/renderD{minor}/device"));
        let number = |path: PathBuf| fs::read_to_string(path).ok()?.trim().parse::<u64>().ok();
        let sensors = fs::read_dir(device.join("hwmon")).ok().and_then(|mut it| it.next()?.ok());
        let sensor = |names: [&str; 2]| {
            names.into_iter().find_map(|name| number(sensors.as_ref()?.path().join(name)))
        };
        Reading {
            device: card.uuid.clone(),
            utilization: number(device.join("gpu_busy_percent")).map(|it| it.min(100) as u8),
            memory_used_mib: number(device.join("mem_info_vram_used")).map(|it| it / MIB),
            memory_mib: number(device.join("mem_info_vram_total")).map(|it| it / MIB),
            power_watts: sensor(["power1_average", "power1_input"])
                .map(|it| (it / 1_000_000) as u32),
            temperature_celsius: sensor(["temp1_input", "temp2_input"])
                .map(|it| (it / 1000) as u32),
        }
    }

    /// Delists the cards that have left the topology, and withholds those that others are using.
    fn check(&self) {
        let present = topology::nodes(&self.root).into_values().flatten();
        let present = BTreeSet::from_iter(present.map(|it| (it.uuid, it.minor)));
        let gone = self.cards.iter().filter(|it| !present.contains(&(it.uuid.clone(), it.minor)));
        let why = "the driver no longer lists it, or its partitions have changed";
        let fault =
            |card: &Card| (Place { card: card.uuid.clone(), span: WHOLE_CARD }, why.to_owned());
        let faults = Vec::from_iter(gone.map(fault));
        let users =
            self.cards.iter().filter_map(|it| Some((it.uuid.clone(), self.user_of(&it.uuid)?)));
        let mut withheld = BTreeMap::from_iter(users.map(|(card, why)| (card, Withheld::all(why))));
        self.allocator.send_if_modified(|allocator| {
            let (grants, health) = (&allocator.grants, &mut allocator.health);
            withheld
                .retain(|card, _| grants.leases_on(card) == 0 && !health.idle_jobs.contains(card));
            let is_news = (&health.faults, &health.withheld) != (&faults, &withheld);
            (health.faults, health.withheld) = (faults, withheld);
            is_news
        });
    }

    fn read_leases(&self, on_busy: &OnBusy) {
        let (leased, mut all) = (self.allocator.borrow().grants.leased(), BTreeMap::new());
        for (lease, places) in leased {
            let cards =
                self.cards.iter().filter(|card| places.iter().any(|it| it.card == card.uuid));
            let readings = Vec::from_iter(cards.map(|card| self.read(card)));
            if readings.iter().any(|it| it.utilization > Some(0)) {
                on_busy(lease);
            }
            all.insert(lease, readings);
        }
        *self.readings.lock() = all;
    }
}

#[async_trait::async_trait]
impl Devices for AmdDevices {
    async fn monitor(
        self: Arc<Self>,
        _: Arc<RuntimeConfig>,
        mut on_busy: OnBusy,
    ) -> anyhow::Result<BoxFuture<'static, ()>> {
        self.check();
        Ok(Box::pin(async move {
            loop {
                tokio::time::sleep(CHECK_EVERY).await;
                let own = self.clone();
                let round = spawn_blocking(move || {
                    own.check();
                    own.read_leases(&on_busy);
                    on_busy
                });
                let Ok(returned) = round.await else { return };
                on_busy = returned;
            }
        }))
    }

    fn device_files(&self, devices: &[Label]) -> Vec<DeviceFile> {
        let is_named =
            |card: &&Card| devices.iter().any(|it| it.split('@').next() == Some(&card.uuid));
        device_files(&self.root, self.cards.iter().filter(is_named))
    }

    fn user_of(&self, uuid: &Label) -> Option<String> {
        let card = self.cards.iter().find(|it| it.uuid == *uuid && !it.is_sold_in_use)?;
        (self.read(card).memory_used_mib? > card.vram_mib / 16)
            .then(|| "something else is using it: see --sell-in-use".to_owned())
    }

    fn watts(&self) -> BTreeMap<Label, u32> {
        let read = |card: &Card| Some((card.uuid.clone(), self.read(card).power_watts?));
        self.cards.iter().filter_map(read).collect()
    }

    fn readings(&self, lease: LeaseId) -> Option<Vec<Reading>> {
        self.readings.lock().get(&lease).cloned()
    }
}
