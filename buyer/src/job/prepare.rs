//! Reads and checks everything local that a job needs, before anything is paid.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::stdin,
    mem::take,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use gpumart_jobfile::{JobFile, Variables, is_job_file};
use gpumart_net::{Home, clock, read_bytes};
use gpumart_protocol::{
    Hidden, Job, Label, Limits, Login, RequestedLimits, Wasm, Window, WorkPath,
    api::{FileEntry, FileKind, JobSecrets, MAX_STDIN_BYTES},
    program::{self, Program},
};

use super::{data, header::DEFAULT_OUT, output_filter::OutputFilter, service_plan::ServicePlan};
use crate::{
    files::{Content, Scan, Upload},
    handoff,
    image::DEFAULT_IMAGE,
    ports::{Mapping, Ports},
    rent::LeaseRequest,
    spec::{Input, JobSpec, Mode, is_in_bucket},
    sweep::Axis,
};

/// The path in the work folder of a program that is uploaded instead of sent in the request.
const PROGRAM_PATH: &str = ".gpumart-program.wasm";
pub(super) const INCLUDING: &str = "--include PATH";
const MAX_LABELS: usize = 16;
/// How long a sweep's lease waits for its next task, as while the engine's machine sleeps.
const SWEEP_IDLE_S: u64 = 120;
/// Stands for a sweep's variable while the file is read, to show where the file would use it.
const VARYING: &str = "{varying}";
/// The variables by which a SkyPilot file logs in to a registry.
const SKYPILOT_LOGIN: [&str; 3] =
    ["SKYPILOT_DOCKER_USERNAME", "SKYPILOT_DOCKER_PASSWORD", "SKYPILOT_DOCKER_SERVER"];
/// A job file's disk size is a minimum, so the default limit is used unless the file needs more.
const DEFAULT_DISK_MIB: u64 = 256 * 1024;

/// The job, from the flags and the file together. A flag overrules the file.
pub(super) struct ResolvedJob {
    pub(super) job: Job,
    pub(super) runtime: &'static str,
    pub(super) file: JobFile,
    pub(super) needs_internet: bool,
    /// Whether the job names no image, and so gets the one that suits its card.
    pub(super) has_default_image: bool,
    pub(super) nodes: u32,
    /// Variables that have no value in the file or on the command line.
    pub(super) missing: Vec<String>,
    /// Whether its file describes a pool, and nothing says what to run there.
    pub(super) lacks_run: bool,
    /// What is sent only once the hardware has been checked.
    pub(super) withheld: Option<JobSecrets>,
    /// The folder to upload, as a canonical path if it exists.
    pub(super) workdir: Option<PathBuf>,
    pub(super) may_be_spot: bool,
    /// A WASI program that is uploaded instead of sent in the request.
    pub(super) program: Option<Vec<u8>>,
    pub(super) service: Option<ServicePlan>,
}

impl ResolvedJob {
    /// Takes the variables and the login out of the request, until the hardware has been checked.
    pub(super) fn withhold_secrets(&mut self) {
        let Job { secrets, env, registry, .. } = &mut self.job;
        let all = JobSecrets { secrets: take(secrets), env: take(env), registry: registry.take() };
        self.withheld = Some(all).filter(|it| *it != JobSecrets::default());
    }

    pub(super) fn login(&self) -> Option<&Login> {
        self.withheld.as_ref().map_or(&self.job.registry, |it| &it.registry).as_ref()
    }
}

impl JobSpec {
    /// Reads the job: one step, or each of a pipeline's.
    pub(super) fn read(&self) -> anyhow::Result<Vec<ResolvedJob>> {
        self.check_options()?;
        OutputFilter::new(&self.outputs, None)?;
        let path = self.file.as_deref().filter(|it| is_job_file(it));
        let files = path.map_or(Ok(vec![JobFile::default()]), JobFile::load)?;
        let is_plain =
            matches!(self.mode, Mode::Attended | Mode::Detached) && self.handoff.is_none();
        ensure!(
            files.len() == 1
                || (is_plain
                    && self.each.is_empty()
                    && self.service.is_none()
                    && self.start.is_none()
                    && self.resume.is_none()),
            "a pipeline is only for `run`, and takes no --each, --handoff, --start or --resume"
        );
        let is_pipeline = files.len() > 1;
        files.into_iter().map(|file| self.read_step(file, is_pipeline)).collect()
    }

    fn read_step(&self, mut file: JobFile, is_in_pipeline: bool) -> anyhow::Result<ResolvedJob> {
        let (path, program) = match self.file.as_deref() {
            Some(path) if is_job_file(path) => (Some(path), None),
            program => (None, program),
        };
        let is_sweep = !self.each.is_empty();
        let lacks_run = file.workers.is_some()
            && file.scripts.as_ref().is_some_and(|[_, run]| run.trim().is_empty());
        if lacks_run && !self.args.is_empty() {
            file.set_run(&self.args)?;
        }
        let mut missing = Vec::new();
        let (mut env, mut secrets) = self.variables(&file, &mut missing);
        let (is_service, served_model) = (self.service.is_some(), self.served_model());
        is_service.then(|| file.serve());
        served_model.map(|it| self.start_server(it, &mut file)).transpose()?;
        file.mounts.extend(self.uploads.iter().cloned());
        self.data.iter().try_for_each(|typed| file.add_data(typed))?;
        self.volumes.iter().try_for_each(|typed| file.add_volume(typed))?;
        missing.extend(file.fill(&mut env, &mut secrets)?);
        missing.sort();
        missing.dedup();
        self.take_out_axes(&mut env, &file)?;
        file.overrule(self.selection.names_place(), self.start.is_some());
        let seconds = |time: std::time::Duration| time.as_millis().div_ceil(1000) as u64;
        let mut job = Job {
            image: self.image.clone().or(file.image.clone()),
            command: self.entrypoint.clone().map_or(file.command.clone(), |it| vec![it]),
            args: if self.args.is_empty() || lacks_run || served_model.is_some() {
                file.args.clone()
            } else {
                self.args.clone()
            },
            env,
            secrets: secrets.into_iter().map(|(name, value)| (name, Hidden(value))).collect(),
            cwd: self.cwd.clone().or(file.cwd.clone()),
            keep_alive: self.mode == Mode::Box,
            runs_tasks: is_sweep,
            idle_seconds: match self.idle.map(seconds) {
                own if is_sweep => own.or(file.idle_s).or(Some(SWEEP_IDLE_S)),
                own => own.or(file.idle_s.filter(|_| self.mode == Mode::Box)),
            },
            grace_seconds: self.grace.map(seconds).filter(|it| *it != Job::DEFAULT_GRACE_S),
            mounts: file.mounted.clone(),
            work_mount: file.work_mount.clone(),
            stdin: match self.stdin {
                Input::None => false,
                Input::File(_) => true,
                // A pipe can feed only one run.
                Input::Inherit => !is_sweep && !is_in_pipeline,
            },
            limits: RequestedLimits {
                seconds: self.time.map(seconds),
                memory_mib: self.memory_mib,
                disk_mib: self.disk_mib.or(file.disk_mib.filter(|mib| *mib > DEFAULT_DISK_MIB)),
                output_mib: None,
            },
            ..Job::default()
        };
        ensure!(
            path.is_none() || self.args.is_empty() || lacks_run,
            "a job file has its own command, and takes nothing after `--`"
        );
        ensure!(job.limits.seconds <= Some(Limits::MAX_SECONDS), "--for is limited to 30 days");
        ensure!(
            file.scripts.is_none() || self.entrypoint.is_none(),
            "--entrypoint would replace the file's `setup` and `run`"
        );
        if program.is_none() {
            job.registry = match &self.registry {
                Some(login) => Some(login.clone()),
                None => skypilot_login(&mut job)?.or(file.login.take()),
            };
        }

        if let Some(stopped) = &self.restarts {
            job = Job {
                limits: RequestedLimits { seconds: job.limits.seconds, ..stopped.job.limits },
                ..stopped.job.clone()
            };
            file.volumes.clone_from(&stopped.volumes);
        }
        let (mut runtime, mut large) = (Job::CONTAINER, None);
        let has_default_image = job.image.is_none() && program.is_none();
        if let Some(path) = program {
            ensure!(
                job.image.is_none() && self.mode != Mode::Box,
                "{} is no job file; a container's command goes after `--`, as in: \
                 --image REF -- python train.py",
                path.display()
            );
            ensure!(self.ports.is_empty() && !is_service, "a WASI program has no ports");
            let program =
                read_program(path).with_context(|| format!("cannot run {}", path.display()))?;
            runtime = if program.calls_cuda() { Job::WASM_CUDA } else { Job::WASM };
            large = Some(program.bytes().to_vec())
                .filter(|it| it.len() > Wasm::MAX_INLINE_BYTES || self.verify.is_some());
            job.wasm = Some(match large {
                Some(_) => Wasm::Path(PROGRAM_PATH.parse()?),
                None => Wasm::inline(program.bytes()),
            });
        } else if self.mode == Mode::Box || path.is_some() {
            job.image.get_or_insert(DEFAULT_IMAGE.parse()?);
        } else {
            let other = if is_service { "a --model" } else { "a PROGRAM.wasm" };
            ensure!(job.image.is_some(), "name a JOB.yaml, {other}, or an --image");
        }
        // The default images are public and on several registries, so send no login for them.
        job.registry.take_if(|_| has_default_image);
        if job.image.is_none() {
            job.grace_seconds = None;
        }
        job.validate()?;
        data::check_urls(&file, &job)?;
        let has_bucket =
            self.checkpoint_to.is_some() || self.out.as_deref().is_some_and(is_in_bucket);
        let needs_urls =
            has_bucket || file.data.iter().any(|it| !it.has_local_files && it.volume.is_none());
        ensure!(!(needs_urls && self.offline), "--offline contradicts a bucket or a URL");
        let has_write_back = file.data.iter().any(|it| it.writes_back);
        ensure!(
            self.handoff.is_none() || !has_write_back,
            "with --handoff, nothing could sign for writes to a bucket"
        );
        let may_be_spot =
            self.selection.spot || self.bid.is_some() || file.places().iter().any(|it| it.is_spot);
        let most_s = Job::DEFAULT_GRACE_S;
        let stops_in_time = !may_be_spot || job.grace_s() <= most_s;
        ensure!(stops_in_time, "a spot job has at most {most_s} s of --grace");
        // A sweep's time limit is each task's, and a service's is not that of any one lease.
        job.limits.seconds.take_if(|_| is_sweep || is_service);
        file.git.take_if(|_| self.workdir.is_some() || self.no_upload);
        let workdir = self.workdir.clone().or(file.workdir.clone()).filter(|_| !self.no_upload);
        let nodes = self.nodes.or(file.nodes).unwrap_or(1);
        ensure!(nodes == 1 || job.image.is_some(), "only a container runs on several hosts");
        ensure!(nodes == 1 || !is_sweep, "a sweep's task runs on one host");
        let resolved = ResolvedJob {
            service: self.service_plan(&file, may_be_spot)?,
            lacks_run: lacks_run && self.args.is_empty() && self.mode != Mode::Box,
            job,
            runtime,
            file,
            needs_internet: self.internet || needs_urls || (path.is_some() && !self.offline),
            has_default_image,
            nodes,
            missing,
            withheld: None,
            workdir: workdir.map(|it| it.canonicalize().unwrap_or(it)),
            may_be_spot,
            program: large,
        };
        self.check_volumes(&resolved).map(|()| resolved)
    }

    /// A stopped box's disk counts as one.
    pub(super) fn has_volumes(&self, resolved: &ResolvedJob) -> bool {
        self.restarts.is_some() || !resolved.file.volumes.is_empty()
    }

    pub(super) fn check_volumes(
        &self,
        ResolvedJob { job, file, nodes, service, .. }: &ResolvedJob,
    ) -> anyhow::Result<()> {
        if file.volumes.is_empty() {
            return Ok(());
        }
        job.check_volumes(file.volumes.iter().map(|it| &it.path))?;
        let names = BTreeSet::from_iter(file.volumes.iter().map(|it| &it.name));
        ensure!(names.len() == file.volumes.len(), "a volume is mounted in only one place");
        let is_alone =
            *nodes == 1 && (self.each.is_empty() || self.parallel.or(file.workers) == Some(1));
        ensure!(
            is_alone,
            "a volume has one writer, so its job has one host, and a sweep needs --parallel 1"
        );
        let has_replicas =
            service.as_ref().is_some_and(|it| it.rules.scaling.max + it.rules.spare > 1);
        ensure!(
            !has_replicas,
            "a volume has one writer, so a service that mounts one has at most one replica"
        );
        ensure!(self.mode != Mode::Trial, "a trial has no volumes");
        Ok(())
    }

    /// Refuses what depends on the caller's process, which the engine cannot see.
    pub(crate) fn check_for_engine(&self) -> anyhow::Result<()> {
        let is_alone = self.is_detached() && self.stdin != Input::Inherit;
        ensure!(is_alone, "the engine takes a job in mode `detached` or `box`, with no pipe");
        let has_out = self.out.is_some()
            || self.out_parent.is_some()
            || self.mode == Mode::Box
            || self.service.is_some();
        ensure!(has_out, "the job needs `out` or `out_parent`");
        let check = |path: &PathBuf| {
            ensure!(
                path.is_absolute() || is_in_bucket(path),
                "the engine needs absolute paths, and not {}",
                path.display()
            );
            Ok(())
        };
        let input = if let Input::File(path) = &self.stdin { Some(path) } else { None };
        let own = [&self.file, &self.out, &self.out_parent, &self.handoff, &self.tie]
            .into_iter()
            .flatten();
        own.chain(input)
            .chain(&self.include)
            .chain(self.uploads.iter().map(|it| &it.0))
            .try_for_each(check)?;
        let model = self.selection.model.as_ref().map(|it| PathBuf::from(&it.model));
        model
            .iter()
            .filter(|it| it.starts_with(".") || it.extension().is_some_and(|it| it == "gguf"))
            .try_for_each(check)?;
        if model.is_some() && self.file.is_none() {
            return self.workdir.iter().try_for_each(check);
        }
        self.read()?.iter().try_for_each(|step| {
            step.workdir.iter().chain(step.file.mounts.iter().map(|it| &it.0)).try_for_each(check)
        })
    }

    /// Lists the uploads. gpumart's keys and earlier outputs are never among them.
    pub(super) fn scan(&self, resolved: &ResolvedJob, home: &Home) -> anyhow::Result<Scan> {
        let is_container = resolved.job.image.is_some();
        let (folder, mounts) = (&resolved.workdir, &resolved.file.mounts);
        let own = dirs::home_dir().and_then(|it| it.canonicalize().ok());
        let sources = folder.iter().chain(mounts.iter().map(|(source, _)| source));
        let sources: Vec<_> = sources.filter_map(|it| it.canonicalize().ok()).collect();
        ensure!(
            !own.is_some_and(|own| sources.iter().any(|it| own.starts_with(it))),
            "this would upload your whole home folder\n  \
             name a project's folder with --workdir, or pass --no-upload"
        );
        let outputs = self
            .out
            .iter()
            .chain(&self.out_parent)
            .map(PathBuf::as_path)
            .chain([Path::new(DEFAULT_OUT)]);
        let outputs = outputs.filter_map(|it| it.canonicalize().ok());
        let outputs = outputs.filter(|out| !sources.iter().any(|source| source.starts_with(out)));
        let included = self.include.iter().map(|path| included(path, folder.as_deref(), &sources));
        let mut scan = Scan::new(home, outputs.collect(), included.collect::<Result<_, _>>()?);
        if let Some(folder) = folder {
            // A fresh checkout has nothing to ignore, and goes with its `.git`.
            scan.add(folder, None, !self.no_ignore && resolved.file.git.is_none())?;
        }
        for (source, to) in mounts {
            scan.add(source, Some(to), false)?;
        }
        if let Some(program) = &resolved.program {
            let (bytes, now_us) = (program.len() as u64, clock::now_ms() * 1000);
            let entry = FileEntry::new(PROGRAM_PATH.parse()?, FileKind::File, bytes, now_us, 0o644);
            scan.uploads.push(Upload::new(entry, Content::Memory(program.clone().into())));
        }
        // If two uploads have the same path, the later one wins.
        let by_path: BTreeMap<WorkPath, _> =
            scan.uploads.drain(..).map(|it| (it.entry.path.clone(), it)).collect();
        scan.uploads.extend(by_path.into_values());
        let most = if is_container { Limits::MAX_CONTAINER_FILES } else { Limits::MAX_FILES };
        ensure!(scan.uploads.len() < most, "cannot upload the folder: it has {most} files or more");
        Ok(scan)
    }

    /// Returns the variables and the secrets. A name is a secret if the file or the spec says so.
    fn variables(&self, file: &JobFile, missing: &mut Vec<String>) -> (Values, Values) {
        let mut all: Variables = file.env.clone().into_iter().chain(file.secrets.clone()).collect();
        let secrets = self.secrets.iter().map(|(name, value)| (name, &value.0));
        for (name, value) in self.env.iter().chain(secrets) {
            all.insert(name.clone(), Some(value.clone()));
        }
        all.extend(self.each.iter().map(|axis| (axis.name.clone(), Some(VARYING.to_owned()))));
        missing.extend(all.keys().filter(|name| all[*name].is_none()).cloned());
        let given = all.into_iter().filter_map(|(name, value)| Some((name, value?)));
        given.partition(|(name, _)| {
            !file.secrets.contains_key(name) && !self.secrets.contains_key(name)
        })
    }

    /// Removes a sweep's variables from the job's, and refuses one that a whole lease depends on.
    fn take_out_axes(&self, env: &mut Values, file: &JobFile) -> anyhow::Result<()> {
        for Axis { name, .. } in &self.each {
            ensure!(env.remove(name).is_some(), "--each {name} is one of the file's secrets");
        }
        let shared = format!(
            "{:?}",
            (
                &file.workdir,
                &file.git,
                &file.mounts,
                &file.mounted,
                &file.data,
                &file.models,
                &file.volumes,
                &file.args,
                &file.command
            )
        );
        ensure!(
            self.each.is_empty() || !shared.contains(VARYING),
            "tasks share their leases, so --each cannot vary the file's `workdir`, mounts or arguments"
        );
        Ok(())
    }

    /// Listens on the spec's ports, and on the file's under the same numbers or else free ones.
    pub(super) async fn listen<'a>(
        &self,
        steps: impl Iterator<Item = &'a ResolvedJob>,
    ) -> anyhow::Result<Ports> {
        let mut ports = Ports::default();
        for mapping in &self.ports {
            ports.listen(*mapping).await?;
        }
        let is_left = |port: &&u16| {
            self.is_attended()
                && self.each.is_empty()
                && self.ports.iter().all(|it| it.port != **port)
        };
        for &port in BTreeSet::from_iter(steps.flat_map(|it| &it.file.ports).filter(is_left)) {
            if ports.listen(Mapping::on_loopback(port, port)).await.is_err() {
                ports.listen(Mapping::on_loopback(0, port)).await?;
            }
        }
        Ok(ports)
    }

    pub(super) fn window(&self, job: &Job) -> Option<Window> {
        Some(Window { start: self.start?, seconds: job.limits.seconds? })
    }

    /// Refuses a job that would otherwise fail only after payment.
    pub(super) fn check(&self, resolved: &ResolvedJob, scan: &Scan) -> anyhow::Result<()> {
        let refused = resolved.file.notes.iter().filter(|note| note.refused);
        let lines: String =
            refused.map(|it| format!("\n  line {}: `{}`: {}", it.line, it.key, it.why)).collect();
        ensure!(lines.is_empty(), "the job file asks for what a lease cannot do{lines}");
        if let Some(name) = resolved.missing.first().map(|name| gpumart_protocol::printable(name)) {
            bail!(
                "the job file leaves {name} without a value\n  \
                 pass yours with --secret {name}, or --env {name}=VALUE"
            );
        }
        ensure!(
            !resolved.lacks_run,
            "the file describes a pool: give its tasks a command after `--`, and --each"
        );
        let horizon = clock::now() + Window::HORIZON_S;
        ensure!(self.start <= Some(horizon), "--start is at most 30 days from now");
        let out =
            self.out.as_deref().or(self.out_parent.as_deref()).unwrap_or(Path::new(DEFAULT_OUT));
        // A sweep's logs stay on this machine.
        let out = if is_in_bucket(out) { Path::new(DEFAULT_OUT) } else { out };
        let is_local = !self.each.is_empty() || !self.out.as_deref().is_some_and(is_in_bucket);
        if self.mode != Mode::Box && self.mode != Mode::Trial && self.service.is_none() && is_local
        {
            check_writable(out)
                .with_context(|| format!("cannot save files in {}", out.display()))?;
        }
        if let Some(file) = &self.handoff {
            let (count, most) = (scan.uploads.len(), handoff::MAX_FILES);
            ensure!(count <= most, "a handoff file lists at most {most} uploaded files");
            ensure!(!file.exists(), "{} exists already", file.display());
            let folder = std::path::absolute(file)?.with_file_name("");
            ensure!(folder.is_dir(), "there is no folder {}", folder.display());
            check_writable(&folder).with_context(|| format!("cannot write {}", file.display()))?;
        }
        let metadata = |descriptor: OwnedFd| File::from(descriptor).metadata();
        let input = match &self.stdin {
            Input::None => None,
            Input::File(file) => {
                Some(check_input(file).with_context(|| format!("cannot read {}", file.display()))?)
            }
            Input::Inherit => stdin().as_fd().try_clone_to_owned().and_then(metadata).ok(),
        };
        let input_bytes = input.filter(fs::Metadata::is_file).map_or(0, |it| it.len());
        ensure!(
            input_bytes <= MAX_STDIN_BYTES,
            "the job's input is {input_bytes} bytes, and standard input is limited to {} MiB\n  \
             upload it with --workdir instead",
            MAX_STDIN_BYTES >> 20
        );
        ensure!(
            self.labels_with(resolved).len() <= MAX_LABELS,
            "a lease has at most {MAX_LABELS} labels"
        );
        Ok(())
    }

    pub(super) fn labels_with(&self, resolved: &ResolvedJob) -> BTreeMap<Label, Label> {
        resolved.file.labels.clone().into_iter().chain(self.labels.clone()).collect()
    }

    /// The request for a step's first lease, but for the job's name and id.
    pub(super) fn request(&self, resolved: &ResolvedJob, scan: &Scan) -> LeaseRequest {
        let is_held =
            !scan.uploads.is_empty() || self.resume.is_some() || self.has_volumes(resolved);
        LeaseRequest {
            job: resolved.job.clone(),
            labels: self.labels_with(resolved),
            is_kept: self.is_detached() && !self.no_keeper,
            prepay_s: self.prepay.map_or(0, |time| time.as_secs()),
            deposits_all: self.handoff.is_some(),
            needs_all_time: resolved.job.limits.seconds.is_some() && self.mode != Mode::Trial,
            upload_bytes: (is_held || self.verify.is_some())
                .then(|| scan.bytes() + self.restarts.as_ref().map_or(0, |it| it.bytes)),
            bid: self.bid,
            window: self.window(&resolved.job),
            nodes: resolved.nodes,
            has_default_image: resolved.has_default_image,
            ..LeaseRequest::default()
        }
    }
}

type Values = BTreeMap<String, String>;

fn skypilot_login(job: &mut Job) -> anyhow::Result<Option<Login>> {
    let remove = |name: &str| job.env.remove(name).or(job.secrets.remove(name).map(|it| it.0));
    let [username, password, server] =
        SKYPILOT_LOGIN.map(remove).map(|it| it.filter(|it| !it.is_empty()));
    if let (Some(server), Some(image)) = (server, &mut job.image)
        && image.registry() == "docker.io"
        && !server.contains("docker.io")
    {
        *image = format!("{server}/{image}").parse()?;
    }
    Ok(password.map(|it| Login { username: username.unwrap_or_default(), password: Hidden(it) }))
}

fn read_program(path: &Path) -> anyhow::Result<Program> {
    let file = read_bytes(path, program::MAX_BYTES)?;
    if file.starts_with(b"\0asm") {
        return Ok(Program::read(&file)?);
    }
    Ok(Program::read(encoding_rs::UTF_8.decode(&file).0.as_bytes())?)
}

/// Opening a named pipe would consume its writer, so only a regular file is opened.
fn check_input(path: &Path) -> anyhow::Result<fs::Metadata> {
    let metadata = fs::metadata(path)?;
    ensure!(!metadata.is_dir(), "it is a folder");
    metadata.is_file().then(|| File::open(path)).transpose()?;
    Ok(metadata)
}

/// Resolves an `--include` path against the uploaded folder, or else the current one.
fn included(path: &Path, folder: Option<&Path>, sources: &[PathBuf]) -> anyhow::Result<PathBuf> {
    let places = folder.map(|it| it.join(path)).into_iter().chain([path.to_owned()]);
    let mut places = places.filter_map(|it| it.canonicalize().ok());
    let found = places.find(|place| sources.iter().any(|source| place.starts_with(source)));
    found.with_context(|| {
        format!("--include {}: the uploaded folder has no such file", path.display())
    })
}

/// Checks that a folder could be created and written to, without creating it.
fn check_writable(folder: &Path) -> anyhow::Result<()> {
    let folder = std::path::absolute(folder)?;
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(&folder);
    ensure!(fs::metadata(nearest)?.is_dir(), "{} is not a folder", nearest.display());
    Ok(tempfile::tempfile_in(nearest).map(drop)?)
}
