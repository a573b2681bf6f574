//! What a daemon finds at its start: its stock, and where its jobs can run.

use std::{path::Path, sync::Arc};

use gpumart_protocol::PeerKey;
use tokio::sync::watch;

use super::{Config, Supply};
use crate::{
    cluster::Cluster,
    container,
    disk::Disk,
    inventory::Resources,
    rack::{Patience, Rack},
    site::Site,
    stock::{Description, Stock},
};

pub(super) struct Premises {
    /// A cluster's is empty until its survey.
    pub(super) stock: watch::Sender<Stock>,
    pub(super) site: Site,
    pub(super) rack: Option<Arc<Rack>>,
    pub(super) cluster: Option<Cluster>,
}

impl Premises {
    /// An engine that fails its trial is named, and left out.
    pub(super) async fn open(
        config: &Config,
        provider: PeerKey,
        folder: &Path,
        disk: &Disk,
    ) -> anyhow::Result<Self> {
        let worker = config.worker.clone();
        let (inventory, chosen) = match &config.supply {
            Supply::Cards(inventory, chosen) => (inventory, chosen),
            Supply::Cluster(chosen) => {
                let (mut cluster, mut stock) =
                    (Cluster::open(chosen.clone()).await?, Stock::default());
                cluster.find_runtime().await;
                (stock.is_cluster, stock.is_engine_away) = (true, true);
                let site = Site {
                    worker,
                    modules: folder.join("modules"),
                    cluster: Some(cluster.chosen.clone()),
                    ..Site::default()
                };
                return Ok(Self {
                    stock: watch::Sender::new(stock),
                    site,
                    rack: None,
                    cluster: Some(cluster),
                });
            }
        };
        inventory.left_out.iter().for_each(|why| tracing::warn!("{why}"));
        let description =
            Description::own(provider, &config.scores, inventory, Resources::measure(disk)?);
        let stock = watch::Sender::new(Stock::new(inventory, &description));
        let rack = Rack::open(inventory, &stock, folder, Patience::default())?.map(Arc::new);
        let mut containers = None;
        if let Some(chosen) = chosen.clone() {
            match container::prepare(chosen, inventory, rack.as_ref(), folder).await {
                Ok(setup) => containers = Some(setup),
                Err(error) => tracing::warn!("containers are not offered: {error:#}"),
            }
        }
        Ok(Self {
            stock,
            site: Site::new(worker, inventory, folder, containers),
            rack,
            cluster: None,
        })
    }
}
