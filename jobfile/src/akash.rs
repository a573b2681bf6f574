//! Akash's SDL, with one service.

use anyhow::{bail, ensure};
use gpumart_protocol::{Hidden, Login, parse_mib};

use super::{
    GpuSpec, JobFile, VolumeMount, count, cpu_millis, model_name, nominal_mib,
    service::ONE_COPY,
    yaml::{Fields, Yaml},
};

const SDL: [&str; 6] = ["version", "services", "profiles", "deployment", "endpoints", "include"];
const SERVICE: [&str; 9] = [
    "image",
    "command",
    "args",
    "env",
    "expose",
    "params",
    "credentials",
    "dependencies",
    "depends-on",
];
const EXPOSE: [&str; 6] = ["port", "as", "proto", "to", "accept", "http_options"];
/// Models that come both as SXM modules and as PCIe cards. Other models' names have no form.
const IN_TWO_FORMS: [&str; 3] = ["V100", "A100", "H100"];

/// This is more than a job's whole environment may hold.
const MAX_VALUE_BYTES: usize = 256 * 1024;

/// Expands `$(NAME)` as Kubernetes does for Akash: `$$` is one `$`, and an unknown name stays.
pub(crate) fn expand<'a>(text: &str, value: impl Fn(&str) -> Option<&'a String>) -> String {
    let (mut filled, mut rest) = (String::new(), text);
    while let Some((before, after)) =
        rest.split_once('$').filter(|_| filled.len() <= MAX_VALUE_BYTES)
    {
        let reference = after.strip_prefix('(').and_then(|it| it.split_once(')'));
        filled += before;
        filled += &reference.map_or("$".to_owned(), |(name, _)| {
            value(name).cloned().unwrap_or(format!("$({name})"))
        });
        rest = reference.map_or(after.strip_prefix('$').unwrap_or(after), |(_, rest)| rest);
    }
    filled + rest
}

pub(crate) fn read(root: &Yaml, file: &mut JobFile) -> anyhow::Result<()> {
    let sdl = root.fields(&SDL)?;
    file.refuse(sdl.get("endpoints"), "no public address is leased; see `gpumart share`");
    file.refuse(sdl.get("include"), "other files are not read");
    let (name, node) = match sdl.entries("services")? {
        [only] => only,
        [] => bail!("it has no `services`"),
        [_, (_, second), ..] => {
            return Err(second.fault("a lease runs one service, and this is a second"));
        }
    };
    let mounts = service(node, file)?;

    let placements = sdl.entries("deployment")?.iter().find(|(deployed, _)| deployed == name);
    let (_, placements) = placements.ok_or_else(|| node.fault("it is not under `deployment`"))?;
    let (_, placed) =
        placements.entries()?.first().ok_or_else(|| placements.fault("it is empty"))?;
    let deployed = placed.fields(&["profile", "count"])?;
    if let Some(copies) = deployed.read("count", count)?.filter(|copies| *copies != 1) {
        file.warn(deployed.get("count"), ONE_COPY);
        file.service.replicas = Some([copies; 2]);
    }
    file.refuse(placements.entries()?.get(1).map(|(_, second)| second), "a job has one placement");

    let profiles = sdl.fields("profiles", &["compute", "placement"])?;
    for (_, placement) in profiles.entries("placement")? {
        let placement = placement.fields(&["pricing", "attributes", "signedBy"])?;
        file.warn(placement.get("pricing"), "its prices are in Akash's tokens; see --max-price");
        file.warn(placement.get("attributes"), "hosts have no such attributes; see --where");
        file.warn(placement.get("signedBy"), "Akash's auditors have not seen these hosts");
    }
    let wanted = deployed.get("profile").ok_or_else(|| placed.fault("it needs a `profile`"))?;
    let is_wanted = |name: &str| wanted.text().is_ok_and(|it| it == name);
    let profile = profiles.entries("compute")?.iter().find(|(name, _)| is_wanted(name));
    let (_, profile) = profile.ok_or_else(|| wanted.fault("it is not under `profiles.compute`"))?;
    let profile = profile.fields(&["resources"])?;
    let wanted = profile.fields("resources", &["cpu", "memory", "storage", "gpu"])?;
    storage(name, &wanted, mounts, file)?;
    resources(&wanted, file)
}

/// Persistent storage that is mounted becomes the volume `SERVICE-NAME`. The rest is the job's disk.
fn storage(
    service: &str,
    resources: &Fields<'_>,
    mounts: &[(String, Yaml)],
    file: &mut JobFile,
) -> anyhow::Result<()> {
    let mut kept = Vec::new();
    for volume in resources.items("storage") {
        let volume = volume.fields(&["name", "size", "attributes"])?;
        let attributes = volume.fields("attributes", &["persistent", "class"])?;
        let (name, size_mib) = (volume.text("name")?, volume.read("size", parse_mib)?);
        let is_persistent = attributes.flag("persistent")? == Some(true);
        if is_persistent && mounts.iter().any(|it| it.0 == name) {
            kept.push((name, size_mib));
        // Shared memory comes out of the lease's memory.
        } else if attributes
            .get("class")
            .is_none_or(|class| class.text().is_ok_and(|it| it != "ram"))
        {
            file.warn(
                attributes.get("persistent").filter(|_| is_persistent),
                "the service does not mount it",
            );
            file.disk_mib = Some(file.disk_mib.unwrap_or(0).saturating_add(size_mib.unwrap_or(0)));
        }
    }
    for (name, node) in mounts {
        let mount = node.fields(&["mount", "readOnly"])?;
        let path = mount.text("mount")?;
        match kept.iter().find(|it| it.0 == name) {
            Some(&(_, size_mib)) => file.volumes.push(VolumeMount {
                name: format!("{service}-{name}"),
                path: path.into(),
                size_mib,
            }),
            None if path == "/dev/shm" => {}
            None => file.warn(
                mount.get("mount"),
                "it is not persistent: the job makes this folder, on its own disk",
            ),
        }
        if mount.flag("readOnly")? == Some(true) {
            file.warn(mount.get("readOnly"), "the job may write to it");
        }
    }
    Ok(())
}

/// Returns the storage that it mounts.
fn service<'a>(node: &'a Yaml, file: &mut JobFile) -> anyhow::Result<&'a [(String, Yaml)]> {
    let service = node.fields(&SERVICE)?;
    file.image =
        Some(service.read("image", str::parse)?.ok_or_else(|| node.fault("it needs an `image`"))?);
    let word = |node: &Yaml| node.text().map(str::to_owned);
    let words = |key| service.items(key).iter().map(word).collect::<anyhow::Result<_>>();
    (file.command, file.args, file.cwd) = (words("command")?, words("args")?, Some(".".to_owned()));
    file.expands_arguments = true;
    for pair in service.items("env") {
        let (name, value) = pair.text()?.split_once('=').unwrap_or((pair.text()?, ""));
        let value = expand(value, |name| file.env.get(name)?.as_ref());
        ensure!(value.len() <= MAX_VALUE_BYTES, pair.fault("its value is too long"));
        file.env.insert(name.to_owned(), Some(value));
    }
    for key in ["dependencies", "depends-on"] {
        file.refuse(service.get(key), "a lease runs one service");
    }
    for node in service.items("expose") {
        let expose = node.fields(&EXPOSE)?;
        if expose.text("proto")?.trim().eq_ignore_ascii_case("udp") {
            file.refuse(expose.get("proto"), "only TCP reaches a job");
        }
        let port =
            expose.read("port", str::parse)?.ok_or_else(|| node.fault("it needs a `port`"))?;
        file.add_port(port, node)?;
        let is_global = |to: &Yaml| to.to_json()["global"] == true;
        if expose.items("to").iter().any(is_global) {
            // Akash gives a host name to the port that is exposed as 80.
            let is_main = expose.read("as", str::parse)?.unwrap_or(port) == 80;
            file.service.port = file.service.port.filter(|_| !is_main).or(Some(port));
        }
        file.warn(expose.get("to"), "no port is public; see `gpumart forward` and `share`");
        if expose.read("as", str::parse)?.is_some_and(|outer: u16| outer != port) {
            file.warn(expose.get("as"), "a port is forwarded under its own number; see -p");
        }
        file.warn(expose.get("accept"), "a job has no host name; see `gpumart share`");
        file.warn(expose.get("http_options"), "no proxy limits or repeats requests");
    }
    let params = service.fields("params", &["storage", "permissions"])?;
    file.refuse(params.get("permissions"), "there is no cluster to have rights in");
    let login = service.fields("credentials", &["host", "username", "password", "email"])?;
    if let (Some(username), Some(password)) = (login.get("username"), login.get("password")) {
        file.login = Some(Login { username: word(username)?, password: Hidden(word(password)?) });
    }
    params.entries("storage")
}

fn resources(resources: &Fields<'_>, file: &mut JobFile) -> anyhow::Result<()> {
    let cpu = resources.fields("cpu", &["units", "attributes"])?;
    file.cpu_millis = cpu.read("units", cpu_millis)?;
    file.warn(cpu.get("attributes"), "a host's processor cannot be chosen");
    file.memory_mib =
        resources.fields("memory", &["size", "attributes"])?.read("size", parse_mib)?;

    let gpu = resources.fields("gpu", &["units", "attributes"])?;
    let Some(count) = gpu.read("units", count)?.filter(|count| *count > 0) else { return Ok(()) };
    let vendors =
        gpu.fields("attributes", &["vendor"])?.fields("vendor", &["nvidia", "amd", "intel"])?;
    let has_others = vendors.named("nvidia").or(vendors.named("amd")).is_some();
    file.note(vendors.named("intel"), "only NVIDIA's and AMD's cards are sold", !has_others);
    let of = |vendor| vendors.items(vendor).iter().map(move |node| (node, vendor == "amd"));
    for (node, is_amd) in of("nvidia").chain(of("amd")) {
        let card = node.fields(&["model", "ram", "interface"])?;
        let model = card.read("model", |it| (it != "*").then(|| model_name(it)).transpose())?;
        let form = card.read("interface", |text| {
            let text = text.to_ascii_uppercase();
            ["SXM", "PCIE"].into_iter().find(|it| text.starts_with(it)).ok_or("write sxm or pcie")
        })?;
        let (model, vram_mib) = (model.flatten(), card.read("ram", nominal_mib)?);
        let has_forms = |model: &String| IN_TWO_FORMS.iter().any(|it| model.starts_with(it));
        let form = form.filter(|_| model.as_ref().is_some_and(has_forms)).map(str::to_owned);
        file.add_gpu(GpuSpec { model, form, is_amd, vram_mib, count, ..GpuSpec::default() });
    }
    // A vendor with no list stands for any of its cards.
    for vendor in ["nvidia", "amd"] {
        let is_any = vendors.named(vendor).is_some() && vendors.items(vendor).is_empty();
        if is_any || (vendor == "nvidia" && !has_others) {
            file.add_gpu(GpuSpec { count, is_amd: vendor == "amd", ..GpuSpec::default() });
        }
    }
    Ok(())
}
