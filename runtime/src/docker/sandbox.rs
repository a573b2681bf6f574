//! One lease's container: what it may do, its start, and its removal.

use std::{
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use bollard::{
    container::LogOutput,
    errors::Error,
    models::{
        ContainerCreateBody, DeviceRequest, HealthConfig, HostConfig, HostConfigCgroupnsModeEnum,
        HostConfigLogConfig, Mount, MountType, ResourcesUlimits,
    },
    query_parameters::{AttachContainerOptions, CreateContainerOptions, RemoveContainerOptions},
};
use bytes::Bytes;
use futures::TryStreamExt;
use gpumart_guest::link::{GuestInfo, Link, Request, SELF_VARIABLE};
use gpumart_protocol::{EndReason, Job, Limits, MIB};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::io::StreamReader;

use super::{Engine, Pulled, cdi, engine_name, ignore_404, message_of};
use crate::{
    container::{agent_bundle, blanked_variables, failed},
    job::{Hardware, Outcome},
};

/// What package managers, sshd and a server on port 80 need. None exposes the kernel or network.
const CAPABILITIES: [&str; 11] = [
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "NET_BIND_SERVICE",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];
/// On Podman, container ids map to host ids from here on. These lie above the ranges that systemd
/// and `useradd` assign, so no host user has one, and `/etc/subuid` needs no entry.
const FIRST_HOST_ID: u32 = 0x7000_0000;
const MAPPED_IDS: u32 = 0x0800_0000;
/// A lease may have a thousand processes and threads for each processor, and at least this many.
const LEAST_PROCESSES: u32 = 512;
const LEAST_CPU_MILLIS: u32 = 10;
/// When the host runs out of memory, jobs are killed first.
const OOM_SCORE: i64 = 500;
const SURVEY_TIMEOUT: Duration = Duration::from_secs(60);
/// An engine learns of a new CDI spec a moment after it is written.
const CDI_TRIES: usize = 20;
const CDI_PAUSE: Duration = Duration::from_millis(50);
const MAX_STDERR_BYTES: usize = 1024;

pub(crate) struct ContainerSpec<'a> {
    /// Sixteen hex digits, used in the names of all its resources.
    pub(crate) name: &'a str,
    /// Contains its `work` folder, and receives its agent bundle.
    pub(crate) folder: &'a Path,
    pub(crate) image: &'a Pulled,
    pub(crate) hardware: &'a Hardware,
    pub(crate) limits: Limits,
    /// Extra mounts, as source and target.
    pub(crate) mounts: &'a [(PathBuf, String)],
    /// The same for mounts that are read-only.
    pub(crate) shared: &'a [(PathBuf, String)],
    /// Its grace period when the engine stops it, as at a reboot.
    pub(crate) grace_s: u64,
}

/// The error for an engine that maps a container's root to the host's root.
#[derive(Debug, thiserror::Error)]
#[error(
    "a container's root would be this host's root. Add \"userns-remap\": \"default\" to \
     /etc/docker/daemon.json and restart Docker, or use Podman, or accept the risk with \
     --allow-host-root"
)]
pub struct HostRoot;

/// A running container that has its devices, and in which nothing of its image has run yet.
pub(crate) struct Container<'a> {
    pub(super) engine: &'a Engine,
    pub(super) id: String,
    pub(crate) link: Link,
    /// The user and group of its processes, as the host numbers them.
    pub(crate) owner: (u32, u32),
}

impl Engine {
    /// Engines report a broken image in many ways. So after a failure an empty image is tried, and
    /// the job's image is blamed if the empty one starts and the job's then fails again.
    pub(crate) async fn start_or_blame(
        &self,
        plan: &ContainerSpec<'_>,
    ) -> Result<Container<'_>, Outcome> {
        let first = match self.start(plan).await {
            Ok(container) => return Ok(container),
            Err(error) => error,
        };
        let (id, empty) = (engine_name(plan.name), Pulled::empty());
        let control = async {
            self.remove_container(&id).await?;
            self.import_image().await?;
            self.start(&ContainerSpec { image: &empty, mounts: &[], shared: &[], ..*plan }).await?;
            self.remove_container(&id).await
        };
        if control.await.is_err() {
            return Err(failed(first));
        }
        self.start(plan).await.map_err(|error| match error.to_string().contains("no space left") {
            true => failed(error),
            false => Outcome { reason: EndReason::BadImage, ..failed(error) },
        })
    }

    /// Call [`Self::create_network`] before this, and [`Self::remove`] afterwards even on failure.
    pub(crate) async fn start(&self, plan: &ContainerSpec<'_>) -> Result<Container<'_>> {
        let (settings, toolkit) = (&self.config.settings, self.config.toolkit().await?);
        let spec = cdi::CdiSpec::new(plan.name, plan.hardware, toolkit.as_ref())?;
        let (paths, numbers): (Vec<PathBuf>, Vec<u64>) = spec.nodes()?.into_iter().unzip();
        let names = spec.names();
        spec.write(&settings.cdi_folder, plan.name).context("cannot write its CDI spec")?;
        let (body, id) = (self.describe(plan, names)?, engine_name(plan.name));

        let (mut tries, errors) = (0, Arc::default());
        let is_unknown = |error: &Error| message_of(error).contains("unresolvable CDI");
        let link = loop {
            tries += 1;
            match self.launch(&id, body.clone(), &errors).await {
                Ok(link) => break link,
                Err(error) if tries < CDI_TRIES && is_unknown(&error) => {
                    self.remove_container(&id).await?;
                    sleep(CDI_PAUSE).await;
                }
                Err(error) => return Err(anyhow!(message_of(&error))),
            }
        };
        if settings.internet.is_some() {
            self.check_bridge(plan.name).await?;
        }

        let request = Request::Survey { devices: paths.clone() };
        let survey = timeout(SURVEY_TIMEOUT, link.call::<GuestInfo>(&request)).await;
        let survey = survey.ok().and_then(Result::ok).with_context(|| {
            let errors = errors.lock();
            format!("its first process does not answer: {}", String::from_utf8_lossy(&errors))
        })?;
        for (index, (path, number)) in paths.iter().zip(numbers).enumerate() {
            let arrived = survey.devices.get(index) == Some(&Some(number));
            ensure!(arrived, "the device {} did not arrive in the container", path.display());
        }
        let (root, owner) = survey.on_host.context("its user has no id on the host")?;
        ensure!(root != 0 || settings.allow_host_root, HostRoot);
        Ok(Container { engine: self, id, link, owner })
    }

    fn describe(&self, plan: &ContainerSpec<'_>, ids: Vec<String>) -> Result<ContainerCreateBody> {
        let (settings, bundle_dir) = (&self.config.settings, plan.folder.join("kit"));
        let mut bundle =
            agent_bundle::pack(&bundle_dir).context("cannot copy this executable's libraries")?;
        let mut network = "none".to_owned();
        if let Some(internet) = &settings.internet {
            let lines = internet.dns.iter().map(|server| format!("nameserver {server}\n"));
            let file = bundle_dir.join("resolv.conf");
            fs::write(&file, lines.collect::<String>())?;
            fs::set_permissions(&file, fs::Permissions::from_mode(0o644))?;
            bundle.mounts.push((file, "/etc/resolv.conf".to_owned()));
            network = engine_name(plan.name);
        }
        let mount = |(source, target): (PathBuf, String), read_only| Mount {
            typ: Some(MountType::BIND),
            source: Some(source.to_string_lossy().into_owned()),
            target: Some(target),
            read_only: Some(read_only),
            ..Default::default()
        };
        let work = mount((plan.folder.join("work"), Job::WORK_FOLDER.to_owned()), false);
        let own = bundle.mounts.into_iter().chain(plan.shared.to_vec()).map(|it| mount(it, true));
        let uploads = plan.mounts.iter().map(|pair| mount(pair.clone(), false));

        // The job's own variables go over the link, so the engine never sees a secret.
        let blanked = blanked_variables(&plan.image.config);
        let mut env = Vec::from_iter(blanked.map(|name| format!("{name}=")));
        env.push("NVIDIA_VISIBLE_DEVICES=void".to_owned());
        env.push(format!("{SELF_VARIABLE}={}", serde_json::to_string(&bundle.command)?));

        let (driver, device_ids) = (Some("cdi".to_owned()), Some(ids));
        let devices = DeviceRequest { driver, device_ids, ..Default::default() };
        let servers = settings.internet.as_ref().map(|it| &it.dns);
        let host_config = HostConfig {
            device_requests: Some(vec![devices]),
            mounts: Some(own.chain([work]).chain(uploads).collect()),
            network_mode: Some(network),
            // Distributed training looks up its own host's name.
            extra_hosts: Some(vec![format!("{}:127.0.0.1", plan.name)]),
            // Docker's own resolver would ask the host's.
            dns: servers.map(|it| it.iter().map(ToString::to_string).collect()),
            runtime: settings.runtime.clone(),
            // Docker maps ids only if its whole daemon does.
            userns_mode: self.config.is_podman.then(|| {
                let map = format!("0:{FIRST_HOST_ID}:{MAPPED_IDS}");
                format!("auto:size={MAPPED_IDS},uidmapping={map},gidmapping={map}")
            }),
            ..confinement(plan)
        };
        // An entry point with no arguments would be given the image's.
        let arguments = bundle.command.split_off(1);
        let no_check = HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() };
        Ok(ContainerCreateBody {
            image: Some(plan.image.id.clone()),
            hostname: Some(plan.name.to_owned()),
            entrypoint: Some(bundle.command),
            cmd: Some(arguments),
            env: Some(env),
            healthcheck: Some(no_check),
            labels: Some([("gpumart.lease".to_owned(), plan.name.to_owned())].into()),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            open_stdin: Some(true),
            stdin_once: Some(true),
            stop_signal: Some("SIGTERM".to_owned()),
            stop_timeout: Some(plan.grace_s.cast_signed()),
            host_config: Some(host_config),
            ..Default::default()
        })
    }

    async fn launch(
        &self,
        id: &str,
        body: ContainerCreateBody,
        errors: &Arc<Mutex<Vec<u8>>>,
    ) -> Result<Link, Error> {
        let named = CreateContainerOptions { name: Some(id.to_owned()), ..Default::default() };
        self.docker.create_container(Some(named), body).await?;
        let all = AttachContainerOptions {
            stream: true,
            stdin: true,
            stdout: true,
            stderr: true,
            ..Default::default()
        };
        let streams = self.docker.attach_container(id, Some(all)).await?;
        self.docker.start_container(id, None).await?;
        let errors = errors.clone();
        let output = streams.output.map_err(io::Error::other).map_ok(move |output| match output {
            LogOutput::StdOut { message } => message,
            other => {
                let mut errors = errors.lock();
                errors.extend(other.into_bytes());
                errors.truncate(MAX_STDERR_BYTES);
                Bytes::new()
            }
        });
        Ok(Link::over(tokio::io::join(StreamReader::new(output), streams.input)))
    }

    pub(crate) async fn remove(&self, name: &str) -> Result<()> {
        self.remove_container(&engine_name(name)).await?;
        let _ = fs::remove_file(cdi::file(&self.config.settings.cdi_folder, name));
        if self.config.settings.internet.is_some() {
            self.remove_network(name).await?;
        }
        Ok(())
    }

    async fn remove_container(&self, id: &str) -> Result<()> {
        // Podman would first wait for a container to stop by itself.
        let _ = self.docker.kill_container(id, None).await;
        let options = RemoveContainerOptions { force: true, v: true, link: false };
        Ok(ignore_404(self.docker.remove_container(id, Some(options)).await)?)
    }
}

fn confinement(plan: &ContainerSpec<'_>) -> HostConfig {
    let bytes = |mib: u64| mib.saturating_mul(MIB).min(i64::MAX as u64) as i64;
    let ulimit = |name: &str, most| ResourcesUlimits {
        name: Some(name.to_owned()),
        soft: Some(most),
        hard: Some(most),
    };
    let memory = bytes(plan.limits.memory_mib);
    // A huge file can be created between two measurements, so its size is capped. The cap is just
    // above the disk limit, so that the next measurement reports why the job ended.
    let file_size = ulimit("fsize", bytes(plan.limits.disk_mib + 1));
    HostConfig {
        privileged: Some(false),
        cap_drop: Some(vec!["ALL".to_owned()]),
        cap_add: Some(CAPABILITIES.map(str::to_owned).into()),
        // Under SELinux, a labelled container can open neither NVIDIA's devices nor our mounts.
        security_opt: Some(["no-new-privileges", "label=disable"].map(str::to_owned).into()),
        ipc_mode: Some("private".to_owned()),
        cgroupns_mode: Some(HostConfigCgroupnsModeEnum::PRIVATE),
        init: Some(false),
        nano_cpus: Some(i64::from(plan.hardware.cpu_millis.max(LEAST_CPU_MILLIS)) * 1_000_000),
        memory: Some(memory),
        memory_swap: Some(memory),
        shm_size: Some(memory / 2),
        pids_limit: Some(plan.hardware.cpu_millis.max(LEAST_PROCESSES).into()),
        oom_score_adj: Some(OOM_SCORE),
        ulimits: Some(vec![file_size, ulimit("core", 0)]),
        log_config: Some(HostConfigLogConfig { typ: Some("none".to_owned()), config: None }),
        ..Default::default()
    }
}
