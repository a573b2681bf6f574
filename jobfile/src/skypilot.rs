//! SkyPilot's task YAML.

use anyhow::{Context, ensure};
use gpumart_jobs::{StepRules, SweepRules};
use gpumart_protocol::{Job, api::CreateLease, parse_mib};

use super::{
    GpuSpec, JobFile, Placement, Variables, VolumeMount, count, cpu_millis,
    docker_run::DockerRun,
    model_name,
    mounts::{FileMount, GitSource, local_path},
    nominal_mib, regions, script, service,
    yaml::{Fields, Yaml},
};

const HEADER: [&str; 4] = ["name", "execution", "primary_tasks", "termination_delay"];
const HONOURED: [&str; 13] = [
    "name",
    "pool",
    "workdir",
    "num_nodes",
    "resources",
    "envs",
    "secrets",
    "file_mounts",
    "volumes",
    "setup",
    "run",
    "service",
    "api_server_access",
];
const REFUSED: [(&str, &str); 3] = [
    (
        "managed_secrets",
        "there is no store of secrets; name each under `secrets`, and pass it with --secret",
    ),
    ("inputs", "name the bucket in `file_mounts`"),
    ("outputs", "name the bucket in `file_mounts`, or with --out"),
];
const HARMLESS: [(&str, &str); 3] = [
    ("config", "it configures SkyPilot itself"),
    ("experimental", "it configures SkyPilot itself"),
    ("event_callback", "no callback is run"),
];

const HONOURED_RESOURCES: [&str; 20] = [
    "autostop",
    "job_recovery",
    "spot_recovery",
    "ephemeral_storage",
    "accelerators",
    "gpus",
    "cpus",
    "memory",
    "disk_size",
    "image_id",
    "ports",
    "labels",
    "max_hourly_cost",
    "any_of",
    "ordered",
    "use_spot",
    "infra",
    "cloud",
    "region",
    "zone",
];
const NO_CLOUDS: &str = "hosts are in no cloud; a region or --country chooses a place";
const MACHINE_IMAGES: [&str; 7] =
    ["ami-", "projects/", "ocid1.", "computeimage-", "r006-", "/", "https://"];
const HARMLESS_RESOURCES: [(&str, &str); 7] = [
    ("instance_type", "hosts have no types; `accelerators` chooses"),
    ("network_tier", "hosts have no network tiers"),
    ("disk_tier", "hosts have no disk tiers"),
    ("local_disk", "every disk is local"),
    ("priority", "the price decides which job waits"),
    ("priority_class", "the price decides which job waits"),
    ("accelerator_args", "it is for TPUs"),
];

/// SkyPilot's name of each store, and the scheme of its URLs.
const STORES: [(&str, &str); 5] =
    [("s3", "s3"), ("gcs", "gs"), ("r2", "r2"), ("nebius", "nebius"), ("coreweave", "cw")];
const SCRIPT: &str = include_str!("skypilot.sh");
/// Where `run` is in the job's command.
pub(crate) const RUN_ARGUMENT: usize = 5;
/// SkyPilot's idle time for `autostop: true`.
const DEFAULT_IDLE_S: u64 = 300;
const NOT_SOLD: [&str; 4] = ["TPU", "GAUDI", "TRAINIUM", "INFERENTIA"];

fn fields<'a>(
    node: &'a Yaml,
    honoured: &[&str],
    noted: &[&[(&str, &str)]],
) -> anyhow::Result<Fields<'a>> {
    let noted = noted.iter().copied().flatten().map(|(key, _)| *key);
    node.fields(&honoured.iter().copied().chain(noted).collect::<Vec<_>>())
}

/// Whether a file's first document only describes the others.
pub(crate) fn is_header(root: &Yaml) -> bool {
    root.fields(&HEADER).is_ok()
}

pub(crate) fn read_header(root: &Yaml, first: &mut JobFile) -> anyhow::Result<()> {
    let header = root.fields(&HEADER)?;
    first.pipeline = header.read("name", str::parse)?;
    let is_group = header.read("execution", |text| match text {
        "serial" => Ok(false),
        "parallel" => Ok(true),
        _ => Err("write serial or parallel"),
    })?;
    let why = "a job group's tasks must start together and reach each other, and leases cannot";
    first.refuse(header.get("execution").filter(|_| is_group == Some(true)), why);
    for key in ["primary_tasks", "termination_delay"] {
        first.warn(header.get(key), "it is for job groups");
    }
    Ok(())
}

fn pool(node: &Yaml, file: &mut JobFile) -> anyhow::Result<()> {
    let sizes = ["workers", "max_workers", "min_workers"];
    let scaling = ["queue_length_threshold", "upscale_delay_seconds", "downscale_delay_seconds"];
    let pool = node.fields(&[sizes, scaling].concat())?;
    for key in ["min_workers"].into_iter().chain(scaling) {
        file.warn(
            pool.get(key),
            "a sweep has a lease for each waiting task, up to the most workers",
        );
    }
    let most = pool.read("max_workers", count)?.or(pool.read("workers", count)?).unwrap_or(1);
    ensure!(
        (1..=SweepRules::MAX_PARALLEL).contains(&most),
        node.fault(format!("a pool has 1 to {} workers", SweepRules::MAX_PARALLEL))
    );
    file.workers = Some(most);
    Ok(())
}

/// Reads `job_recovery`: the name of a strategy, or a map.
fn recovery(node: &Yaml, file: &mut JobFile) -> anyhow::Result<()> {
    let is_on = |name: &str| Ok::<_, String>(!name.trim().eq_ignore_ascii_case("none"));
    if !node.is_map() {
        file.retries = node.read(is_on)?.then_some(0);
        return Ok(());
    }
    let recovery = node.fields(&["strategy", "max_restarts_on_errors", "recover_on_exit_codes"])?;
    let retries = recovery.read("max_restarts_on_errors", count)?.unwrap_or(0);
    ensure!(
        retries <= StepRules::MAX_RETRIES,
        node.fault(format!("a job is restarted {} times at most", StepRules::MAX_RETRIES))
    );
    file.retries =
        (recovery.read("strategy", is_on)? != Some(false) || retries > 0).then_some(retries);
    file.warn(
        recovery.get("recover_on_exit_codes"),
        "each failure counts toward `max_restarts_on_errors`",
    );
    Ok(())
}

/// Reads `autostop`: true or false, minutes, a time such as `10h`, or a map with `idle_minutes`.
fn autostop(node: &Yaml, file: &mut JobFile) -> anyhow::Result<()> {
    let idle_s = |text: &str| match &*text.to_ascii_lowercase() {
        "true" | "yes" | "on" => Ok(Some(DEFAULT_IDLE_S)),
        "false" | "no" | "off" | "-1" => Ok(None),
        time => {
            let time = if time.parse::<u32>().is_ok() { format!("{time}m") } else { time.into() };
            let time = humantime::parse_duration(&time)
                .map_err(|_| "write minutes, or a time such as 10h");
            time.map(|it| Some(it.as_secs().max(60)))
        }
    };
    if !node.is_map() {
        file.idle_s = node.read(idle_s)?;
        return Ok(());
    }
    let autostop = node.fields(&["idle_minutes", "down", "wait_for", "hook", "hook_timeout"])?;
    file.idle_s = autostop.read("idle_minutes", idle_s)?.unwrap_or(Some(DEFAULT_IDLE_S));
    file.warn(
        autostop.get("wait_for"),
        "a lease is idle while it has no connection and does no work",
    );
    file.warn(autostop.get("hook"), "no hook is run; the job gets SIGTERM");
    Ok(())
}

pub(crate) fn read(root: &Yaml, file: &mut JobFile) -> anyhow::Result<()> {
    let task = fields(root, &HONOURED, &[&REFUSED, &HARMLESS])?;
    REFUSED.iter().for_each(|(key, why)| file.refuse(task.get(key), why));
    HARMLESS.iter().for_each(|(key, why)| file.warn(task.get(key), why));
    file.nodes = task.read("num_nodes", count)?;
    if file.nodes.take_if(|nodes| !(1..=CreateLease::MAX_NODES).contains(nodes)).is_some() {
        file.refuse(task.get("num_nodes"), "a lease has 1 to 16 hosts");
    }
    file.name = task.read("name", str::parse)?;
    task.get("pool").map_or(Ok(()), |node| pool(node, file))?;
    match task.get("workdir") {
        Some(node) if node.is_map() => file.git = Some(git(node)?),
        _ => file.workdir = task.read("workdir", local_path)?,
    }
    (file.env, file.secrets) = (variables(&task, "envs")?, variables(&task, "secrets")?);
    if let Some(node) = task.get("resources") {
        resources(node, file)?;
    }
    task.get("service").map_or(Ok(()), |node| service::read(node, file))?;
    let calls_skypilot = task.flag("api_server_access")? == Some(true);
    file.refuse(
        task.get("api_server_access").filter(|_| calls_skypilot),
        "there is no SkyPilot server for it to call",
    );
    scripts(&task, file)?;
    for (target, source) in task.entries("file_mounts")? {
        mount(target, source, file)?;
    }
    task.entries("volumes")?.iter().try_for_each(|(path, node)| volume(path, node, file))
}

/// Reads `setup` and `run`.
fn scripts(task: &Fields<'_>, file: &mut JobFile) -> anyhow::Result<()> {
    let [setup, run] = [task.text("setup")?, task.text("run")?];
    let has_files = ["workdir", "file_mounts", "volumes"].iter().any(|key| task.get(key).is_some());
    let is_alone = setup.trim().is_empty() && !has_files && file.image.is_none();
    if let Some(docker_run) = DockerRun::read(run).filter(|_| is_alone) {
        let mounts = task.get("run").filter(|_| docker_run.mounts_folders);
        file.warn(mounts, "its `-v` folders would be empty, and are part of the job's own disk");
        (file.docker_run, file.cwd) = (Some(docker_run), Some(".".into()));
        return Ok(());
    }
    file.work_mount = Some(Job::SKY_WORKDIR.to_owned());
    file.command = ["/bin/sh", "-c", SCRIPT, "sh"].map(str::to_owned).into();
    file.command.extend(file.scripts.insert([setup, run].map(str::to_owned)).clone());
    for key in ["setup", "run"] {
        let why = "it calls docker, and a job is a container already: name the image as `image_id`";
        file.refuse(task.get(key).filter(|it| it.text().is_ok_and(script::needs_engine)), why);
    }
    Ok(())
}

/// Reads one of `volumes`: a name, or a map. One with no name lasts only as long as its task.
fn volume(path: &str, node: &Yaml, file: &mut JobFile) -> anyhow::Result<()> {
    if !node.is_map() {
        file.volumes.push(VolumeMount {
            name: node.text()?.trim().into(),
            path: path.into(),
            size_mib: None,
        });
        return Ok(());
    }
    let volume = node.fields(&["name", "size", "sub_path", "type", "labels", "config"])?;
    file.refuse(volume.get("sub_path"), "a volume is mounted whole");
    for key in ["type", "labels", "config"] {
        file.warn(volume.get(key), "a host has one kind of storage");
    }
    // SkyPilot reads a bare number as GB.
    let size = |text: &str| {
        parse_mib(&if text.parse::<f64>().is_ok() { format!("{text}GiB") } else { text.into() })
    };
    match (volume.text("name")?.trim(), volume.read("size", size)?) {
        ("", _) => {
            file.warn(Some(node), "it has no name: the job makes this folder, on its own disk")
        }
        (name, size_mib) => {
            file.volumes.push(VolumeMount { name: name.into(), path: path.into(), size_mib })
        }
    }
    Ok(())
}

/// Reads one of `file_mounts`: a path, a URL, or a map that describes a bucket.
fn mount(target: &str, node: &Yaml, file: &mut JobFile) -> anyhow::Result<()> {
    let source = |node: &Yaml| node.read(|text| local_path(text).map(|_| text.to_owned()));
    let mut mount = FileMount { target: target.into(), ..FileMount::default() };
    if !node.is_map() {
        file.file_mounts.push(FileMount { source: Some(source(node)?), ..mount });
        return Ok(());
    }
    let storage =
        node.fields(&["name", "source", "store", "persistent", "mode", "config", "type"])?;
    mount.writes_back = storage.read("mode", |text| match &*text.trim().to_ascii_uppercase() {
        "MOUNT" | "MOUNT_CACHED" => Ok(true),
        "COPY" => Ok(false),
        _ => Err("write MOUNT, MOUNT_CACHED or COPY"),
    })? != Some(false);
    for (_, tuning) in storage.entries("config")?.iter().filter(|it| it.1.is_map()) {
        let read_only = tuning.entries()?.iter().find(|it| it.0 == "read_only");
        mount.writes_back &=
            read_only.is_none_or(|it| it.1.text().is_ok_and(|it| it.eq_ignore_ascii_case("false")));
    }
    let scheme = STORES
        .into_iter()
        .find(|it| storage.text("store").is_ok_and(|text| text.trim().eq_ignore_ascii_case(it.0)));
    file.refuse(
        storage.get("store").filter(|_| scheme.is_none()),
        "the stores are s3, gcs, r2, nebius and coreweave",
    );
    if storage.flag("persistent")? == Some(false) {
        file.warn(storage.get("persistent"), "no bucket is deleted");
    }
    for key in ["config", "type"] {
        file.warn(storage.get(key), "a bucket is copied, so only `read_only` counts");
    }
    mount.bucket =
        storage.get("name").map(source).transpose()?.map(|name| (name, scheme.map(|it| it.1)));
    match storage.get("source") {
        Some(list) if list.is_list() => {
            mount.has_list = true;
            for item in list.items() {
                let path = source(item)?;
                let target = format!(
                    "{target}/{}",
                    path.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
                );
                file.file_mounts.push(FileMount {
                    target,
                    source: Some(path),
                    ..FileMount::default()
                });
            }
        }
        None if mount.bucket.is_none() => {
            file.refuse(Some(node), "it needs a `name` or a `source`")
        }
        one => mount.source = one.map(source).transpose()?,
    }
    file.file_mounts.push(mount);
    Ok(())
}

fn git(node: &Yaml) -> anyhow::Result<GitSource> {
    let git = node.fields(&["url", "ref"])?;
    let url =
        git.get("url").ok_or_else(|| node.fault("it needs a `url`"))?.text()?.trim().to_owned();
    Ok(GitSource { url, reference: git.read("ref", |it| anyhow::Ok(it.trim().to_owned()))? })
}

fn variables(task: &Fields<'_>, key: &str) -> anyhow::Result<Variables> {
    let variable = |(name, node): &(String, Yaml)| {
        Ok((name.clone(), (!node.is_null()).then_some(node.text()?.to_owned())))
    };
    if let Some(list) = task.get(key).filter(|it| key == "secrets" && it.is_list()) {
        // These name secrets in SkyPilot's own store, as in `secrets:workspace.HF_TOKEN`.
        let name = |it: &Yaml| {
            Ok((it.text()?.rsplit([':', '.']).next().unwrap_or_default().trim().into(), None))
        };
        return list.items().iter().map(name).collect();
    }
    task.entries(key)?.iter().map(variable).collect()
}

fn resources(node: &Yaml, file: &mut JobFile) -> anyhow::Result<()> {
    let all = fields(node, &HONOURED_RESOURCES, &[&HARMLESS_RESOURCES])?;
    file.place = place(&all, Placement::default(), file)?;
    choice(&all, file.place, file)?;
    sizes(&all, file)?;
    alternatives(&all, file)
}

/// SkyPilot's bare numbers are GiB.
fn size_mib(text: &str) -> Result<u64, gpumart_protocol::Invalid> {
    let text = text.trim_end_matches('+');
    parse_mib(&format!("{text}{}", if text.parse::<f64>().is_ok() { "GiB" } else { "" }))
}

/// Reads what is the same for all alternatives.
fn sizes(all: &Fields<'_>, file: &mut JobFile) -> anyhow::Result<()> {
    file.cpu_millis =
        all.read("cpus", |text| cpu_millis(text.trim_end_matches('+')))?.or(file.cpu_millis);
    match all.get("memory") {
        Some(node) if node.text()?.trim_end_matches('+').ends_with(['x', 'X']) => {
            let ratio = node.read(|text| cpu_millis(text.trim_end_matches(['x', 'X', '+'])))?;
            file.memory_mib = file.cpu_millis.map(|millis| millis * ratio / 1000 * 1024 / 1000);
            file.warn(file.memory_mib.is_none().then_some(node), "a ratio needs `cpus`");
        }
        _ => file.memory_mib = all.read("memory", size_mib)?.or(file.memory_mib),
    }
    all.get("job_recovery")
        .or(all.get("spot_recovery"))
        .map_or(Ok(()), |node| recovery(node, file))?;
    all.get("autostop").map_or(Ok(()), |node| autostop(node, file))?;
    let disk_mib = all.read("disk_size", size_mib)?.max(all.read("ephemeral_storage", size_mib)?);
    file.disk_mib = disk_mib.or(file.disk_mib);
    file.max_hourly =
        all.read("max_hourly_cost", gpumart_protocol::Usdc::parse_price)?.or(file.max_hourly);
    if let Some(node) = all.get("image_id") {
        match container_image(node, all)? {
            Some(tag) if tag.starts_with("skypilot:") => {
                file.warn(Some(node), "the default image stands in for SkyPilot's own")
            }
            Some(image) => file.image = Some(image.parse().map_err(|why| node.fault(why))?),
            None => file.refuse(Some(node), "only container images run, and no machine image"),
        }
    }
    for node in all.items("ports") {
        let (first, last): (u16, u16) = node.read(|text| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            let ports = first.trim().parse().ok().zip(last.trim().parse().ok());
            ports.filter(|(first, last)| first <= last).ok_or("write a port, or FIRST-LAST")
        })?;
        (first..=last).try_for_each(|port| file.add_port(port, node))?;
    }
    for (key, node) in all.entries("labels")? {
        file.labels.insert(key.parse().map_err(|why| node.fault(why))?, node.read(str::parse)?);
    }
    Ok(())
}

/// Reads `image_id`: a name, a map with the key `docker`, or a map of regions to one same image.
fn container_image<'a>(node: &'a Yaml, resources: &Fields<'_>) -> anyhow::Result<Option<&'a str>> {
    let mut node = node;
    if node.is_map() {
        let entries = node.entries()?;
        let are_all = |text: Option<&str>| entries.iter().all(|(_, it)| it.text().ok() == text);
        let alike = entries.first().filter(|(_, first)| are_all(first.text().ok()));
        let Some((_, chosen)) = entries.iter().find(|(key, _)| key == "docker").or(alike) else {
            return Ok(None);
        };
        node = chosen;
    }
    let name = node.text()?.trim();
    // On Nebius, any bare name is a family of machine images. Azure's have four parts.
    let names_nebius =
        |key| resources.text(key).is_ok_and(|it| it.to_lowercase().starts_with("nebius"));
    let is_machine = MACHINE_IMAGES.iter().any(|start| name.starts_with(start))
        || (name.matches(':').count() == 3 && !name.contains(['/', '@']))
        || (!name.contains(['/', ':']) && ["infra", "cloud"].into_iter().any(names_nebius));
    Ok(name.strip_prefix("docker:").or(Some(name).filter(|_| !is_machine)))
}

/// Reads `use_spot` and the country of a region or zone, with `outer` as the default.
fn place(fields: &Fields<'_>, outer: Placement, file: &mut JobFile) -> anyhow::Result<Placement> {
    let is_spot = fields.flag("use_spot")?.unwrap_or(outer.is_spot);
    let mut place = Placement { is_spot, ..outer };
    file.warn(fields.get("cloud"), NO_CLOUDS);
    // After these, the next part is a cluster's name rather than a region.
    let is_cluster =
        |cloud: &str| ["k8s", "kubernetes", "slurm", "ssh"].contains(&&*cloud.to_lowercase());
    let in_cluster = is_cluster(fields.text("cloud")?);
    for key in ["infra", "zone", "region"] {
        let Some(node) = fields.get(key) else { continue };
        let mut parts = node.text()?.trim().trim_matches('/').split('/');
        let in_cluster = in_cluster || (key == "infra" && parts.next().is_some_and(is_cluster));
        match parts.find(|part| *part != "*").filter(|_| !in_cluster).map(regions::country) {
            Some(None) => file.refuse(Some(node), regions::UNKNOWN),
            Some(country) => place.country = country,
            None => file.warn(Some(node), NO_CLOUDS),
        }
    }
    Ok(place)
}

fn alternatives(all: &Fields<'_>, file: &mut JobFile) -> anyhow::Result<()> {
    let (any_of, ordered) = (all.items("any_of"), all.items("ordered"));
    if any_of.is_empty() && ordered.is_empty() {
        return Ok(());
    }
    let (shared, mut first) = (std::mem::take(&mut file.gpus), None);
    for node in any_of.iter().chain(ordered) {
        let alternative = fields(node, &HONOURED_RESOURCES, &[&HARMLESS_RESOURCES])?;
        let place = place(&alternative, file.place, file)?;
        if !choice(&alternative, place, file)? {
            let any_card = shared.is_empty().then(|| GpuSpec { count: 1, ..GpuSpec::default() });
            for gpu in shared.iter().cloned().chain(any_card) {
                file.add_gpu(GpuSpec { place, ..gpu });
            }
        }
        if first.is_none() {
            sizes(&alternative, file)?;
        }
        let first = first.get_or_insert(alternative);
        let may_differ = ["accelerators", "gpus", "use_spot", "infra", "cloud", "region", "zone"];
        let why = "alternatives can differ only in `accelerators`, `use_spot` and their place";
        for key in HONOURED_RESOURCES.into_iter().filter(|key| !may_differ.contains(key)) {
            if alternative.get(key) != first.get(key) {
                file.refuse(alternative.get(key).or(first.get(key)), why);
            }
        }
    }
    file.ordered = !ordered.is_empty();
    Ok(())
}

/// Reads an alternative's accelerators, and returns whether it has any.
fn choice(resources: &Fields<'_>, place: Placement, file: &mut JobFile) -> anyhow::Result<bool> {
    HARMLESS_RESOURCES.iter().for_each(|(key, why)| file.warn(resources.get(key), why));
    let Some(node) = resources.get("accelerators").or(resources.get("gpus")) else {
        return Ok(false);
    };
    file.ordered = node.is_list();
    for item in node.items() {
        if !item.is_map() {
            file.add_gpu(GpuSpec { place, ..item.read(accelerator)? });
            continue;
        }
        // YAML reads `{L4:1, H100:1}` as a set of strings, and `{H100: 8}` as a map.
        for (name, number) in item.entries()? {
            let text =
                if number.is_null() { name.clone() } else { format!("{name}:{}", number.text()?) };
            file.add_gpu(GpuSpec { place, ..accelerator(&text).map_err(|why| item.fault(why))? });
        }
    }
    let is_others = |gpu: &GpuSpec| {
        gpu.model.as_ref().is_some_and(|it| NOT_SOLD.iter().any(|start| it.starts_with(start)))
    };
    file.refuse(
        file.gpus.iter().all(is_others).then_some(node),
        "only NVIDIA's and AMD's cards are sold",
    );
    Ok(true)
}

/// Reads `H100`, `H100:8`, `H100:0.5` or `80GB+`, with an optional `nvidia:` or `amd:`.
fn accelerator(text: &str) -> anyhow::Result<GpuSpec> {
    let mut parts = text.split(':').map(str::trim).peekable();
    let vendor =
        parts.next_if(|vendor| ["nvidia", "amd"].iter().any(|it| vendor.eq_ignore_ascii_case(it)));
    let is_amd = vendor.is_some_and(|it| it.eq_ignore_ascii_case("amd"));
    let (name, number) = (parts.next().unwrap_or_default(), parts.next().unwrap_or("1"));
    let fraction = number.parse().ok().filter(|it: &f64| *it > 0.0 && *it < 1.0);
    let count =
        fraction.map(|_| 1).or(count(number).ok()).filter(|it| *it > 0 && parts.next().is_none());
    let count = count.context("write MODEL or MODEL:COUNT, with a whole count or one below 1")?;
    let share_millis = fraction.map(|it| (it * 1000.0).ceil() as u64);
    let size = name.trim_end_matches('+');
    let is_size =
        size.starts_with(|c: char| c.is_ascii_digit()) && size.contains(['G', 'g', 'M', 'm']);
    let vram_mib = nominal_mib(size).ok().filter(|_| is_size);
    let model = vram_mib.is_none().then(|| model_name(name)).transpose()?;
    Ok(GpuSpec { model, is_amd, vram_mib, count, share_millis, ..GpuSpec::default() })
}
