//! The flags of `provide` and `doctor` that configure containers.

use std::{
    env,
    net::Ipv4Addr,
    path::{Path, PathBuf, absolute},
    time::Duration,
};

use anyhow::{bail, ensure};
use clap::Args;
use gpumart_buyer_cli::commands::parse_duration;
use gpumart_net::Network;
use gpumart_protocol::parse_mib;
use gpumart_runtime::container::{Containers, ImagePattern, Internet, Mirror, read_logins};

const SOCKETS: [&str; 2] = ["/var/run/docker.sock", "/run/podman/podman.sock"];

#[derive(Debug, Args)]
#[command(next_help_heading = "Containers")]
pub(crate) struct EngineFlags {
    /// Docker's or Podman's socket, or `none` [default: DOCKER_HOST or the usual ones; with
    /// --simulate, none]
    #[arg(long, value_name = "SOCKET")]
    engine: Option<String>,
    /// A folder in which the engine looks for CDI specs
    #[arg(long, value_name = "DIR", default_value = "/var/run/cdi")]
    cdi_dir: PathBuf,
    /// Another OCI runtime that Docker knows, such as runsc for gVisor, or a RuntimeClass
    #[arg(long, value_name = "NAME")]
    oci_runtime: Option<String>,
    /// On a public network, offer containers even if Docker maps their root to this host's root
    #[arg(long)]
    allow_host_root: bool,
    /// Let containers reach the internet, from this host's address. Private networks stay closed
    #[arg(long)]
    internet: bool,
    /// Each lease's bandwidth limit, to the internet and from it
    #[arg(long, value_name = "MBIT/S", requires = "internet")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=100_000))]
    bandwidth: Option<u32>,
    /// The public name servers that containers use
    #[arg(long, value_name = "ADDR", value_delimiter = ',', default_value = "9.9.9.9,1.1.1.1")]
    dns: Vec<Ipv4Addr>,
    /// Run only these images, such as 'nvcr.io/*', 'pytorch/*' or ubuntu
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    allow_image: Vec<ImagePattern>,
    /// Pull from any registry on the internet, and not only the well-known ones
    #[arg(long, conflicts_with = "allow_image")]
    any_registry: bool,
    /// The most disk space for the images that leases pull
    #[arg(long, value_name = "SIZE", default_value = "100GiB", value_parser = parse_mib)]
    image_cache: u64,
    /// The most disk space for the public models that leases name [default: a fifth]
    #[arg(long, value_name = "SIZE", value_parser = parse_mib)]
    model_cache: Option<u64>,
    /// A mirror of Hugging Face's hub to fetch those from
    #[arg(long, value_name = "URL", env = "HF_ENDPOINT")]
    hub: Option<url::Url>,
    /// A cache to pull from before Docker Hub, or before the registry that is named
    #[arg(long, value_name = "[REGISTRY=]HOST[/PATH]", value_delimiter = ',')]
    registry_mirror: Vec<Mirror>,
    /// Your logins, as `docker login` stores them. They are used for mirrors and for public images
    #[arg(long, value_name = "CONFIG.json")]
    registry_login: Option<PathBuf>,
    /// Give no quote for an image that would take longer than this to pull
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_duration)]
    pull_limit: Duration,
    /// How long a pull may go without progress
    #[arg(long, value_name = "TIME", default_value = "20m", value_parser = parse_duration)]
    pull_deadline: Duration,
}

impl EngineFlags {
    /// Finds the engine and its settings. With `--simulate`, only `--engine` selects one.
    pub(crate) fn config(
        self,
        is_simulated: bool,
        network: Option<&Network>,
    ) -> anyhow::Result<Option<Containers>> {
        let socket = self.engine.clone().or_else(|| (!is_simulated).then(usual_socket));
        let Some(socket) = socket.filter(|it| it != "none") else {
            ensure!(!self.internet, "--internet is for containers: name an --engine");
            return Ok(None);
        };
        let socket = socket.trim_start_matches("unix://");
        ensure!(!socket.contains("://"), "--engine must be a Unix socket on this host");
        let (socket, cdi_folder) = (absolute(socket)?, absolute(&self.cdi_dir)?);
        let loopback_only = network.is_some_and(|it| it.loopback_only);
        let allow_host_root =
            self.allow_host_root || loopback_only || network.is_some_and(|it| it.owner.is_some());
        let settings = self.for_pods(loopback_only)?;
        Ok(Some(Containers { socket, cdi_folder, allow_host_root, ..settings }))
    }

    /// Builds all settings except the engine's paths, which Kubernetes does not need.
    pub(super) fn for_pods(self, loopback_only: bool) -> anyhow::Result<Containers> {
        let is_private = |it: &&Ipv4Addr| it.is_private() || it.is_loopback() || it.is_link_local();
        if let Some(server) = self.dns.iter().find(is_private) {
            bail!("--dns {server} is private, and so out of a container's reach");
        }
        self.registry_login.as_deref().map(read_logins).transpose()?;
        Ok(Containers {
            socket: PathBuf::new(),
            cdi_folder: PathBuf::new(),
            runtime: self.oci_runtime,
            internet: self.internet.then_some(Internet { dns: self.dns, mbps: self.bandwidth }),
            images: self.allow_image,
            any_registry: self.any_registry || loopback_only,
            local_registries: loopback_only,
            cache_mib: self.image_cache,
            model_cache_mib: self.model_cache,
            hub: self.hub.map(Into::into),
            pull_deadline_s: self.pull_deadline.as_secs().max(1),
            pull_limit_s: self.pull_limit.as_secs().max(1),
            mirrors: self.registry_mirror,
            allow_host_root: false,
            logins: self.registry_login.map(absolute).transpose()?,
        })
    }
}

/// The socket that `DOCKER_HOST` names, or else the first usual one that exists.
fn usual_socket() -> String {
    let named = env::var("DOCKER_HOST").ok().filter(|it| it.starts_with("unix://"));
    let found = SOCKETS.into_iter().find(|path| Path::new(path).exists());
    named.unwrap_or_else(|| found.unwrap_or(SOCKETS[0]).to_owned())
}
