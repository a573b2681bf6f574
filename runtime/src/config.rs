//! Where a host's jobs can run.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::Context;
use gpumart_protocol::Label;
use serde::{Deserialize, Serialize};

use crate::{Inventory, Kubernetes, container::Setup, job::JobFolder};

/// What a worker needs to know of its host.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Site {
    pub(crate) worker: PathBuf,
    /// The cache of compiled programs.
    pub(crate) modules: PathBuf,
    /// The real, whole cards by UUID, each with the number of its device node.
    pub(crate) cards: BTreeMap<Label, Option<u32>>,
    /// Where the driver's `/dev` is. Only a fake driver has it elsewhere.
    #[serde(default)]
    pub(crate) driver_root: PathBuf,
    pub(crate) containers: Option<Setup>,
    #[serde(default)]
    pub(crate) cluster: Option<Kubernetes>,
}

impl Site {
    /// `folder` is the provider's.
    pub(crate) fn new(
        worker: PathBuf,
        inventory: &Inventory,
        folder: &Path,
        containers: Option<Setup>,
    ) -> Self {
        let whole =
            inventory.cards.iter().filter(|it| inventory.nvml.is_some() && it.profiles.is_empty());
        let cards = whole.map(|card| (card.uuid.clone(), card.minor)).collect();
        let driver_root = inventory.nvml.as_ref().map_or("/".into(), |driver| driver.root.clone());
        Self {
            worker,
            modules: folder.join("modules"),
            cards,
            driver_root,
            containers,
            cluster: None,
        }
    }
}

impl JobFolder {
    pub(crate) fn site(&self) -> anyhow::Result<Site> {
        self.read("site.json").context("its site.json cannot be read")
    }
}
