//! Tests the engine at start-up, because some engines silently start a container with no device.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, bail, ensure};
use bollard::query_parameters::CreateImageOptions;
use futures::TryStreamExt;
use gpumart_protocol::Limits;

use super::{ContainerSpec, DockerConfig, Engine, HostRoot, Pulled, toolkit};
use crate::{container::Containers, job::Hardware};

/// The image is empty, since the agent bundle is all that a container needs.
const IMAGE: &str = "localhost/gpumart-probe:latest";
const EMPTY_TAR: [u8; 1024] = [0; 1024];
const PROBE_TIMEOUT: Duration = Duration::from_secs(120);

/// Starts a test container on each of `trials`. The error says why containers cannot be offered.
pub async fn prepare(
    settings: Containers,
    trials: &[Hardware],
    folder: &Path,
) -> anyhow::Result<DockerConfig> {
    let is_root = rustix::process::geteuid().is_root();
    ensure!(is_root, "the daemon must run as root, to manage files that jobs make as any user");
    let is_nvidias = trials.iter().all(|it| !it.is_simulated() && it.files.is_empty());
    let image_index = folder.join("images");
    let toolkit_file = is_nvidias.then(|| folder.join("toolkit.json"));
    fs::create_dir_all(&image_index)?;
    if let Some(file) = &toolkit_file {
        toolkit::generate(file).await?;
    }
    let mut config = DockerConfig { settings, image_index, toolkit_file, is_podman: false };

    let trial = async {
        let mut engine = Engine::connect(config.clone()).await?;
        let version = engine.docker.version().await?;
        let is_podman = version.components.iter().flatten().any(|it| it.name.contains("Podman"));
        ensure!(
            !is_podman || config.settings.runtime.is_none(),
            "Podman would ignore --oci-runtime: leave it out, and start `podman --runtime NAME \
             system service`"
        );
        (config.is_podman, engine.config.is_podman) = (is_podman, is_podman);
        let kind = if is_podman { "Podman" } else { "Docker" };
        let called = format!("{kind} {}", version.version.unwrap_or_default());
        for hardware in trials {
            match engine.try_out(hardware, &folder.join("probe")).await {
                Ok(()) => {}
                Err(error) if error.is::<HostRoot>() => return Err(error),
                Err(error) => bail!(
                    "{called} cannot run a lease: {error:#}\n  it takes Podman 5, or Docker 26 \
                     with CDI turned on, looking for specs in {}",
                    config.settings.cdi_folder.display()
                ),
            }
        }
        tracing::info!("containers run on {called}");
        anyhow::Ok(())
    };
    tokio::time::timeout(PROBE_TIMEOUT, trial).await.context("the engine does not answer")??;
    Ok(config)
}

impl Pulled {
    pub(super) fn empty() -> Self {
        Self { id: IMAGE.to_owned(), digest: None, config: Default::default(), _in_use: None }
    }
}

impl Engine {
    /// Daemons that share an engine take a lock, since concurrent imports fail with containerd.
    pub(super) async fn import_image(&self) -> anyhow::Result<()> {
        fs::create_dir_all(&self.config.settings.cdi_folder)?;
        let shared = fs::File::open(&self.config.settings.cdi_folder)?;
        let _turn = tokio::task::spawn_blocking(|| shared.lock().map(|()| shared)).await??;
        if self.docker.inspect_image(IMAGE).await.is_err() {
            let (repo, tag) = IMAGE.split_once(':').unwrap_or_default();
            let [from_src, repo, tag] = ["-", repo, tag].map(|text| Some(text.to_owned()));
            let options = CreateImageOptions { from_src, repo, tag, ..Default::default() };
            let tar = bollard::body_full(EMPTY_TAR[..].into());
            let events = self.docker.create_image(Some(options), Some(tar), None);
            events.try_collect::<Vec<_>>().await?;
        }
        Ok(())
    }

    async fn try_out(&self, hardware: &Hardware, folder: &Path) -> anyhow::Result<()> {
        // The name is stable across starts, so that leftovers from a crash are removed.
        let name = &blake3::hash(folder.as_os_str().as_encoded_bytes()).to_hex()[..16];
        self.remove(name).await?;
        fs::create_dir_all(folder.join("work"))?;
        self.import_image().await?;
        let image = &Pulled::empty();
        let limits = Limits { seconds: 60, memory_mib: 256, disk_mib: 16, output_mib: 1 };
        let plan = ContainerSpec {
            name,
            folder,
            image,
            hardware,
            limits,
            mounts: &[],
            shared: &[],
            grace_s: 0,
        };
        let started = match self.create_network(name).await {
            Ok(()) => self.start(&plan).await,
            Err(error) => Err(error),
        };
        let removed = self.remove(name).await;
        let _ = fs::remove_dir_all(folder);
        started.and(removed)
    }
}
