//! Reading and checking all that a run needs from this machine, before anything is paid.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use gpumart_node::{Home, clock, read_bytes};
use gpumart_protocol::{
    Hidden, Job, Limits, Login, RequestedLimits, Wasm, Window, WorkPath,
    api::{FileEntry, FileKind, JobSecrets, MAX_STDIN_BYTES},
    program::{self, Program},
};

use super::{Run, env_file, flags::Flags};
use crate::{
    commands::{conclude::DEFAULT_OUT, handoff, values::parse_variable},
    files::{Content, Scan, Upload},
    image::DEFAULT_IMAGE,
    jobfile::{JobFile, Variables},
    rent::Wish,
};

/// Where a program that is too large for the request goes in the work folder.
const PROGRAM_PATH: &str = ".gpumart-program.wasm";
/// How `run` is told to send what it would leave out.
pub(super) const INCLUDING: &str = "--include PATH";
const MAX_LABELS: usize = 16;
const PASSWORD_VARIABLE: &str = "GPUMART_REGISTRY_PASSWORD";
/// The variables by which a SkyPilot file logs in to a registry.
const SKYPILOT_LOGIN: [&str; 3] =
    ["SKYPILOT_DOCKER_USERNAME", "SKYPILOT_DOCKER_PASSWORD", "SKYPILOT_DOCKER_SERVER"];
/// A job file's disk is the least that it needs, so up to here the default serves it better.
const DEFAULT_DISK_MIB: u64 = 256 * 1024;

/// The job, from the flags and the file together. A flag overrules the file.
pub(super) struct Reading {
    pub(super) job: Job,
    pub(super) runtime: &'static str,
    /// Empty if there is none.
    pub(super) file: JobFile,
    pub(super) needs_internet: bool,
    /// Whether the job names no image, and so gets the one that suits its card.
    pub(super) has_default_image: bool,
    /// How many hosts.
    pub(super) nodes: u32,
    /// Variables that the file names, and leaves for the command line to fill.
    pub(super) missing: Vec<String>,
    /// What is sent only once the hardware has been checked.
    pub(super) withheld: Option<JobSecrets>,
    /// The folder to upload, by its real path if it is there.
    pub(super) workdir: Option<PathBuf>,
    pub(super) may_be_spot: bool,
    /// One that is too large for the request.
    program: Option<Vec<u8>>,
}

impl Reading {
    pub(super) fn login(&self) -> Option<&Login> {
        self.withheld.as_ref().map_or(&self.job.registry, |it| &it.registry).as_ref()
    }
}

impl Run {
    pub(super) fn read(&self) -> anyhow::Result<Reading> {
        let (flags, container) = (&self.flags, &self.flags.container);
        let (path, program) = match flags.file.as_deref() {
            Some(path) if JobFile::is_named_so(path) => (Some(path), None),
            program => (None, program),
        };
        let mut file = path.map(JobFile::load).transpose()?.unwrap_or_default();
        let mut missing = Vec::new();
        let (env, secrets) = variables(&file, flags, &mut missing)?;
        file.fill(&env, &secrets)?;
        file.overrule(flags.selection.names_place(), flags.market.start.is_some());
        let seconds = |time: std::time::Duration| time.as_millis().div_ceil(1000) as u64;
        let mut job = Job {
            image: container.image.clone().or(file.image.clone()),
            command: container.entrypoint.clone().map_or(file.command.clone(), |it| vec![it]),
            args: if flags.args.is_empty() { file.args.clone() } else { flags.args.clone() },
            env,
            secrets: secrets.into_iter().map(|(name, value)| (name, Hidden(value))).collect(),
            cwd: container.cwd.clone().or(file.cwd.clone()),
            keep_alive: self.is_box,
            idle_seconds: container.idle.map(seconds),
            grace_seconds: container.grace.map(seconds).filter(|it| *it != Job::DEFAULT_GRACE_S),
            mounts: file.mounted.clone(),
            work_mount: file.work_mount.clone(),
            stdin: self.has_input(),
            limits: RequestedLimits {
                seconds: flags.time.map(seconds),
                memory_mib: flags.memory,
                disk_mib: flags.disk.or(file.disk_mib.filter(|mib| *mib > DEFAULT_DISK_MIB)),
                output_mib: None,
            },
            ..Job::default()
        };
        ensure!(
            path.is_none() || flags.args.is_empty(),
            "a job file has its own command, and takes nothing after `--`"
        );
        ensure!(
            job.limits.seconds.unwrap_or(0) <= Limits::MAX_SECONDS,
            "--for is limited to 30 days"
        );
        ensure!(
            file.scripts.is_none() || container.entrypoint.is_none(),
            "--entrypoint would replace the file's `setup` and `run`"
        );
        if program.is_none() {
            job.registry =
                login(container.registry_user.as_deref(), &mut job)?.or(file.login.take());
        }

        let (mut runtime, mut large) = (Job::CONTAINER, None);
        let has_default_image = job.image.is_none() && program.is_none();
        if let Some(path) = program {
            ensure!(
                job.image.is_none() && !self.is_box,
                "{} is no job file; a container's command goes after `--`, as in: --image REF -- python train.py",
                path.display()
            );
            ensure!(self.port.is_empty(), "a WASI program has no ports");
            let program =
                read_program(path).with_context(|| format!("cannot run {}", path.display()))?;
            runtime = if program.calls_cuda() { Job::WASM_CUDA } else { Job::WASM };
            large = Some(program.bytes().to_vec())
                .filter(|it| it.len() > Wasm::MAX_INLINE_BYTES || flags.verify.is_some());
            job.wasm = Some(match large {
                Some(_) => Wasm::Path(PROGRAM_PATH.parse()?),
                None => Wasm::inline(program.bytes()),
            });
        } else if self.is_box || path.is_some() {
            job.image.get_or_insert(DEFAULT_IMAGE.parse()?);
        } else {
            ensure!(job.image.is_some(), "name a JOB.yaml, a PROGRAM.wasm, or an --image");
        }
        // The default images are public, and at more than one registry.
        job.registry.take_if(|_| has_default_image);
        if job.image.is_none() {
            job.grace_seconds = None;
        }
        job.validate()?;
        let may_be_spot = flags.selection.spot
            || flags.market.bid.is_some()
            || file.places().iter().any(|it| it.is_spot);
        ensure!(
            !may_be_spot || job.grace_s() <= Job::DEFAULT_GRACE_S,
            "a spot job has at most {} s of --grace",
            Job::DEFAULT_GRACE_S
        );
        let withheld = (flags.verify.is_some() && !flags.dry_run).then(|| JobSecrets {
            secrets: std::mem::take(&mut job.secrets),
            env: std::mem::take(&mut job.env),
            registry: job.registry.take(),
        });
        let mut workdir = flags.files.workdir.clone().or(file.workdir.clone());
        if workdir.is_none() && flags.file.is_none() && !self.is_box {
            workdir = Some(std::env::current_dir()?);
        }
        let workdir =
            workdir.filter(|_| !flags.files.no_upload).map(|it| it.canonicalize().unwrap_or(it));
        let needs_internet = container.internet || (path.is_some() && !container.offline);
        let nodes = container.nodes.or(file.nodes).unwrap_or(1);
        ensure!(nodes == 1 || job.image.is_some(), "only a container runs on several hosts");
        Ok(Reading {
            job,
            runtime,
            file,
            needs_internet,
            has_default_image,
            nodes,
            missing,
            withheld: withheld.filter(|it| *it != JobSecrets::default()),
            workdir,
            may_be_spot,
            program: large,
        })
    }

    /// Lists the uploads. gpumart's keys and earlier outputs are never among them.
    pub(super) fn scan(&self, reading: &Reading, home: &Home) -> anyhow::Result<Scan> {
        let (flags, is_container) = (&self.flags.files, reading.job.image.is_some());
        let folder = &reading.workdir;
        let (mounts, own) =
            (&reading.file.mounts, dirs::home_dir().and_then(|it| it.canonicalize().ok()));
        let sources = folder.iter().chain(mounts.iter().map(|(source, _)| source));
        let sources: Vec<_> = sources.filter_map(|it| it.canonicalize().ok()).collect();
        ensure!(
            !own.is_some_and(|own| sources.iter().any(|it| own.starts_with(it))),
            "this would upload your whole home folder\n  name a project's folder with --workdir, or pass --no-upload"
        );
        let outputs = self.out.as_deref().into_iter().chain([Path::new(DEFAULT_OUT)]);
        let outputs = outputs.filter_map(|it| it.canonicalize().ok());
        let outputs =
            outputs.filter(|out| !sources.iter().any(|source| source.starts_with(out))).collect();
        let included = flags
            .include
            .iter()
            .map(|path| included(path, folder.as_deref(), &sources))
            .collect::<Result<_, _>>()?;
        let mut scan = Scan::new(home, outputs, included);
        if let Some(folder) = folder {
            scan.add(folder, None, !flags.no_ignore)?;
        }
        for (source, to) in mounts {
            scan.add(source, Some(to), false)?;
        }
        if let Some(program) = &reading.program {
            let entry = FileEntry::new(
                PROGRAM_PATH.parse()?,
                FileKind::File,
                program.len() as u64,
                clock::now_ms() * 1000,
                0o644,
            );
            scan.uploads.push(Upload { entry, content: Content::Memory(program.clone().into()) });
        }
        // Of two for one path, the later is sent.
        let by_path: BTreeMap<WorkPath, _> =
            scan.uploads.drain(..).map(|it| (it.entry.path.clone(), it)).collect();
        scan.uploads.extend(by_path.into_values());
        let most = if is_container { Limits::MAX_CONTAINER_FILES } else { Limits::MAX_FILES };
        ensure!(scan.uploads.len() < most, "cannot upload the folder: it has {most} files or more");
        Ok(scan)
    }

    pub(super) fn window(&self, job: &Job) -> Option<Window> {
        Some(Window { start: self.flags.market.start?, seconds: job.limits.seconds? })
    }

    /// Refuses what would fail only after it had been paid for.
    pub(super) fn wish(&self, reading: &Reading, scan: &Scan) -> anyhow::Result<Wish> {
        let flags = &self.flags;
        let refused = reading.file.notes.iter().filter(|note| note.refused);
        let lines: String =
            refused.map(|it| format!("\n  line {}: `{}`: {}", it.line, it.key, it.why)).collect();
        ensure!(lines.is_empty(), "the job file asks for what a lease cannot do{lines}");
        if let Some(name) = reading.missing.first().map(|name| gpumart_protocol::printable(name)) {
            bail!(
                "the job file leaves {name} without a value\n  pass yours with --secret {name}, or --env {name}=VALUE"
            );
        }
        ensure!(
            flags.market.checkpoint.is_none() || self.goes_back(reading),
            "--checkpoint needs `run` in the foreground, which is what moves the job"
        );
        let horizon = clock::now() + Window::HORIZON_S;
        ensure!(flags.market.start <= Some(horizon), "--start is at most 30 days from now");
        let out = self.out.as_deref().unwrap_or(Path::new(DEFAULT_OUT));
        if !self.is_box && !self.is_trial {
            check_writable(out)
                .with_context(|| format!("cannot save files in {}", out.display()))?;
        }
        if let Some(file) = &flags.handoff {
            ensure!(
                scan.uploads.len() <= handoff::MAX_FILES,
                "a handoff file lists at most {} uploaded files",
                handoff::MAX_FILES
            );
            ensure!(!file.exists(), "{} exists already", file.display());
            let folder = std::path::absolute(file)?.with_file_name("");
            ensure!(folder.is_dir(), "there is no folder {}", folder.display());
            check_writable(&folder).with_context(|| format!("cannot write {}", file.display()))?;
        }
        let input = match &self.stdin {
            Some(file) => {
                Some(check_input(file).with_context(|| format!("cannot read {}", file.display()))?)
            }
            None => std::io::stdin()
                .as_fd()
                .try_clone_to_owned()
                .and_then(|it| File::from(it).metadata())
                .ok()
                .filter(|_| self.has_input()),
        };
        let input_bytes = input.filter(fs::Metadata::is_file).map_or(0, |it| it.len());
        ensure!(
            input_bytes <= MAX_STDIN_BYTES,
            "the job's input is {input_bytes} bytes, and standard input is limited to {} MiB\n  upload it with --workdir instead",
            MAX_STDIN_BYTES >> 20
        );
        let labels: BTreeMap<_, _> =
            reading.file.labels.clone().into_iter().chain(flags.label.clone()).collect();
        ensure!(labels.len() <= MAX_LABELS, "a lease has at most {MAX_LABELS} labels");
        let is_held = !scan.uploads.is_empty() || flags.files.resume.is_some();
        Ok(Wish {
            job: reading.job.clone(),
            name: flags.name.clone().or(reading.file.name.clone()),
            labels,
            prepay_s: flags.prepay.map_or(0, |time| time.as_secs()),
            deposits_all: flags.handoff.is_some(),
            needs_all_time: flags.time.is_some() && !self.is_trial,
            upload_bytes: (is_held || flags.verify.is_some()).then(|| scan.bytes()),
            has_links: scan.uploads.iter().any(|it| it.entry.target.is_some()),
            bid: flags.market.bid,
            window: self.window(&reading.job),
            nodes: reading.nodes,
            has_default_image: reading.has_default_image,
            image_bytes: None,
        })
    }
}

type Values = BTreeMap<String, String>;

/// A name that is a secret anywhere is one, whichever flag gives its value.
fn variables(
    file: &JobFile,
    flags: &Flags,
    missing: &mut Vec<String>,
) -> anyhow::Result<(Values, Values)> {
    let (mut all, mut is_secret): (Variables, Vec<String>) =
        (file.env.clone(), file.secrets.keys().cloned().collect());
    all.extend(file.secrets.clone());
    for (are_secret, paths) in [(false, &flags.env_file), (true, &flags.secret_file)] {
        for path in paths {
            for (name, value) in env_file::read(path)? {
                is_secret.extend(are_secret.then(|| name.clone()));
                all.insert(name, Some(value));
            }
        }
    }
    for (flag, texts) in [("env", &flags.env), ("secret", &flags.secret)] {
        for text in texts {
            let (name, value) = parse_variable(text).with_context(|| format!("--{flag} {text}"))?;
            is_secret.extend((flag == "secret").then(|| name.clone()));
            all.insert(name, Some(value));
        }
    }
    missing.extend(all.iter().filter(|(_, value)| value.is_none()).map(|(name, _)| name.clone()));
    let given = all.into_iter().filter_map(|(name, value)| Some((name, value?)));
    Ok(given.partition(|(name, _)| !is_secret.contains(name)))
}

fn login(user: Option<&str>, job: &mut Job) -> anyhow::Result<Option<Login>> {
    if let Some(username) = user.map(str::to_owned) {
        let password = std::env::var(PASSWORD_VARIABLE).ok();
        let password =
            password.with_context(|| format!("--registry-user needs {PASSWORD_VARIABLE}"))?;
        return Ok(Some(Login { username, password: Hidden(password) }));
    }
    let take =
        |name: &str| job.env.remove(name).or(job.secrets.remove(name).map(|secret| secret.0));
    let [username, password, server] =
        SKYPILOT_LOGIN.map(take).map(|it| it.filter(|it| !it.is_empty()));
    if let (Some(server), Some(image)) = (server, &mut job.image)
        && image.registry() == "docker.io"
        && !server.contains("docker.io")
    {
        *image = format!("{server}/{image}").parse()?;
    }
    Ok(password.map(|it| Login { username: username.unwrap_or_default(), password: Hidden(it) }))
}

fn read_program(path: &Path) -> anyhow::Result<Program> {
    let mut file = read_bytes(path, program::MAX_BYTES)?;
    // Text may have been saved with a byte-order mark, or as UTF-16.
    if encoding_rs::Encoding::for_bom(&file).is_some() {
        file = encoding_rs::UTF_8.decode(&file).0.as_bytes().to_vec();
    }
    Ok(Program::read(&file)?)
}

/// Opening a named pipe would use up its writer, so only a file is tried.
fn check_input(path: &Path) -> anyhow::Result<fs::Metadata> {
    let metadata = fs::metadata(path)?;
    ensure!(!metadata.is_dir(), "it is a folder");
    metadata.is_file().then(|| File::open(path)).transpose()?;
    Ok(metadata)
}

/// A path of `--include`, from the uploaded folder or else from the current one.
fn included(path: &Path, folder: Option<&Path>, sources: &[PathBuf]) -> anyhow::Result<PathBuf> {
    let mut places = folder
        .map(|it| it.join(path))
        .into_iter()
        .chain([path.to_owned()])
        .filter_map(|it| it.canonicalize().ok());
    let found = places.find(|place| sources.iter().any(|source| place.starts_with(source)));
    found.with_context(|| {
        format!("--include {}: the uploaded folder has no such file", path.display())
    })
}

/// Checks that a folder could be made and written to, and makes nothing.
fn check_writable(folder: &Path) -> anyhow::Result<()> {
    let folder = std::path::absolute(folder)?;
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(&folder);
    ensure!(fs::metadata(nearest)?.is_dir(), "{} is not a folder", nearest.display());
    Ok(tempfile::tempfile_in(nearest).map(drop)?)
}
