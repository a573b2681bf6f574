//! Tries CUDA and containers with the daemon's own code, on whole cards and on slices.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::anyhow;
use gpumart_runtime::{CudaSupport, RuntimeConfig, container::Containers, docker::HostRoot};
use tokio::{sync::watch, task::spawn_blocking};

use super::Diagnosis;
use crate::{
    card::Card,
    devices::{
        Devices, Inventory, Simulated,
        nvidia::{CudaCheck, NvidiaDevices, SliceTimeouts},
    },
    operator::CardState,
};

const LAST_CHECK_TIMEOUT: Duration = Duration::from_secs(20);
const NO_CUDA: &str = "for error 802, start nvidia-fabricmanager; for 803 or 804, reboot into the \
                       new driver; otherwise load nvidia-uvm with `nvidia-modprobe -u -c 0`";

/// A host's real cards, opened as a daemon would open them. The slices that it makes are destroyed
/// when it is dropped, or by the next run after a crash.
pub struct TestRig {
    pub(super) inventory: Inventory,
    pub(super) nvidia: Arc<NvidiaDevices>,
    pub(super) config: Arc<RuntimeConfig>,
    /// The cards as a running provider reports them.
    for_sale: Vec<CardState>,
}

impl Drop for TestRig {
    fn drop(&mut self) {
        // After Ctrl-C, a check may still have its slice.
        let began = Instant::now();
        while Arc::strong_count(&self.nvidia) > 1 && began.elapsed() < LAST_CHECK_TIMEOUT {
            sleep(Duration::from_millis(50));
        }
        self.nvidia.tidy();
    }
}

impl TestRig {
    /// Opens the cards. `worker` is this executable, and `folder` must persist between runs.
    pub fn open(
        mut inventory: Inventory,
        for_sale: Vec<CardState>,
        worker: PathBuf,
        folder: &Path,
    ) -> anyhow::Result<Self> {
        // A trial's slice could take the place that the running provider is about to give a lease.
        for card in inventory.cards.iter_mut().filter(|card| !card.profiles.is_empty()) {
            card.is_kept |= is_taken(&for_sale, card);
        }
        let (allocator, timeouts) = (watch::Sender::default(), SliceTimeouts::default());
        let nvidia = NvidiaDevices::open(&inventory, &allocator, folder, timeouts)?;
        let nvidia = Arc::new(nvidia.ok_or_else(|| anyhow!("the cards are simulated"))?);
        let config = Arc::new(inventory.runtime_config(worker, folder));
        Ok(Self { inventory, nvidia, config, for_sale })
    }

    pub(super) fn obstacle(&self, card: &Card) -> Option<String> {
        match is_taken(&self.for_sale, card) {
            true => Some("it is leased or delisted".to_owned()),
            false if card.is_kept => Some("it is in MIG mode, and no slice is to be made".into()),
            false => card.profiles.is_empty().then(|| self.nvidia.other_use(card))?,
        }
    }

    /// Starts CUDA on each card, as the daemon does before it offers one.
    pub async fn cuda(&self) -> anyhow::Result<Vec<Diagnosis>> {
        let mut all = Vec::new();
        for card in &self.inventory.cards {
            let (nvidia, config, own) = (self.nvidia.clone(), self.config.clone(), card.clone());
            let check: CudaCheck = Box::new(move |card: &Card, instance| {
                match config.check_cuda(&card.trial_hardware(instance))? {
                    CudaSupport::Works => Ok(()),
                    CudaSupport::OnlyUnconfined(why) => {
                        Err(format!("in a WASI job's worker, {why}"))
                    }
                }
            });
            let diagnosis = match self.obstacle(card) {
                Some(why) => Diagnosis::skipped("cuda", &why),
                None => match spawn_blocking(move || nvidia.check_card(&own, &check)).await? {
                    Some(Ok(())) => Diagnosis::ran("cuda", Ok("CUDA starts".to_owned()), NO_CUDA),
                    Some(Err(why)) => Diagnosis::ran("cuda", Err(anyhow!(why)), NO_CUDA),
                    None => Diagnosis::skipped("cuda", "it has no room for a slice"),
                },
            };
            all.push(diagnosis.of_card(card));
            self.nvidia.tidy();
        }
        Ok(all)
    }

    /// Starts containers as the daemon does before it offers them. With no `bench`, a harmless
    /// device stands in for a card.
    pub async fn engine(bench: Option<&Self>, chosen: Containers, scratch: &Path) -> Diagnosis {
        if bench.is_some_and(|it| it.inventory.cards.iter().all(|card| card.is_kept)) {
            return Diagnosis::skipped("engine", "no card is free to make a slice for it");
        }
        let tried = async {
            let stand_in = Inventory::simulated(&["T4".parse()?], false)?;
            let (inventory, devices): (_, Arc<dyn Devices>) = match bench {
                Some(bench) => (&bench.inventory, bench.nvidia.clone()),
                None => (&stand_in, Arc::new(Simulated)),
            };
            inventory.try_containers(devices, chosen, scratch).await?;
            let tried = || inventory.cards.iter().filter(|card| !card.is_kept);
            let has = |is_whole| tried().any(|card| card.profiles.is_empty() == is_whole);
            let device = match (bench, has(true), has(false)) {
                (None, ..) => "a stand-in for a card",
                (_, true, true) => "the whole cards, and another got a slice",
                (_, true, false) => "the cards",
                (_, false, _) => "a slice",
            };
            Ok(format!("a container started, and got {device}"))
        };
        let remedy = "as root, start Podman 5 or Docker 26 with CDI on, install NVIDIA's container \
                      toolkit, and name the socket with --engine. WASI jobs need none of that";
        let tried: anyhow::Result<String> = tried.await;
        let remap = "add \"userns-remap\": \"default\" to /etc/docker/daemon.json, and run \
                     `systemctl restart docker`. That hides the images and containers that Docker \
                     has now, and ends running leases, so drain first";
        let is_host_root = tried.as_ref().is_err_and(|error| error.is::<HostRoot>());
        let diagnosis = Diagnosis::ran("engine", tried, if is_host_root { remap } else { remedy });
        bench.inspect(|bench| bench.nvidia.tidy());
        diagnosis
    }
}

fn is_taken(for_sale: &[CardState], card: &Card) -> bool {
    for_sale.iter().any(|it| it.uuid == card.uuid && (it.leases > 0 || it.delisted))
}

impl Diagnosis {
    pub(super) fn of_card(mut self, card: &Card) -> Self {
        self.check.detail = format!("card {}: {}", card.index, self.check.detail);
        self
    }
}
