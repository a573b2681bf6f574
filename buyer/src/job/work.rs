//! What a job needs in order to rent and start its leases, and its capture on disk.
//!
//! A job that may need a lease later has its files copied when it is submitted. It then runs what
//! was submitted, whatever is edited meanwhile, and any process can rent for it.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use gpumart_jobs::{Recovery, Rules, ServiceRules, StepRules, SweepRules};
use gpumart_protocol::api::{FileEntry, MAX_STDIN_BYTES};
use gpumart_storage::Access;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tempfile::TempDir;
use tokio::sync::OnceCell;

use super::{
    data::{self, Data},
    git,
    header::{DEFAULT_OUT, Header, Out},
    prepare::ResolvedJob,
    search::OfferSearch,
    service_plan::ServicePlan,
};
use crate::{
    buyer::Buyer,
    event::Events,
    files::{Content, Scan, Upload, sync_files, write_durably},
    image::{DEFAULT_IMAGE_BYTES, ImageNeeds},
    spec::{Input, JobSpec, Mode, is_in_bucket},
    sweep,
};

/// The spec with its secrets, and the list of the copies.
const SUBMISSION: &str = "submission.json";
/// The folder of the copies. It and `SUBMISSION` are deleted when the job ends.
const COPIES: &str = "files";
/// A service has both of those in a folder of this one for each version.
pub(super) const VERSIONS: &str = "versions";
/// A service replaces a silent replica sooner than a job would move.
const SERVICE_PATIENCE: Duration = Duration::from_secs(20);

pub(super) struct Work {
    pub(super) spec: JobSpec,
    pub(super) steps: Vec<Step>,
    /// The folders that its git repositories are checked out in.
    _checkouts: Vec<TempDir>,
}

/// A step of a pipeline, or all of any other job.
pub(super) struct Step {
    pub(super) resolved: ResolvedJob,
    pub(super) search: OfferSearch,
    pub(super) scan: Scan,
    pub(super) data: Data,
    /// What the image's registry says that it needs, which is asked once.
    image_needs: OnceCell<ImageNeeds>,
}

#[derive(Serialize, Deserialize)]
struct Submission {
    spec: JobSpec,
    steps: Vec<CapturedStep>,
}

#[derive(Serialize, Deserialize)]
struct CapturedStep {
    workdir: Option<PathBuf>,
    sources: Vec<PathBuf>,
    /// Each upload, and the name of its copy.
    uploads: Vec<(FileEntry, PathBuf)>,
    #[serde(default)]
    data: Data,
}

impl Step {
    fn new(
        spec: &JobSpec,
        mut resolved: ResolvedJob,
        scan: Scan,
        buyer: &Buyer,
    ) -> anyhow::Result<Self> {
        if spec.verify.is_some() {
            resolved.withhold_secrets();
        }
        let search = spec.search(&resolved, buyer.network().ranks_by_priority())?;
        Ok(Self { resolved, search, scan, data: Data::default(), image_needs: OnceCell::new() })
    }

    fn set_data(&mut self, data: Data, spec: &JobSpec, buyer: &Buyer) -> anyhow::Result<()> {
        data.add_to(&mut self.resolved.job, &mut self.resolved.file.volumes)?;
        spec.check_volumes(&self.resolved)?;
        ensure!(!(spec.offline && data.needs_internet()), "--offline contradicts the job's data");
        self.resolved.needs_internet |= data.needs_internet();
        self.search = spec.search(&self.resolved, buyer.network().ranks_by_priority())?;
        self.data = data;
        Ok(())
    }

    pub(super) async fn image_needs(&self, spec: &JobSpec, buyer: &Buyer) -> ImageNeeds {
        match &self.resolved.job.image {
            Some(_) if self.resolved.has_default_image => {
                ImageNeeds { bytes: Some(DEFAULT_IMAGE_BYTES), ..ImageNeeds::default() }
            }
            Some(image) if !spec.no_image_check => {
                let ask = || ImageNeeds::of(image, self.resolved.login(), &buyer.config.home);
                self.image_needs.get_or_init(ask).await.clone()
            }
            _ => ImageNeeds::default(),
        }
    }
}

impl Work {
    /// Reads and checks all that is local, and then the job's remote data. Nothing that can be known
    /// to fail gets past it.
    pub(super) async fn prepare(
        mut spec: JobSpec,
        buyer: &Buyer,
        events: &Events,
    ) -> anyhow::Result<Self> {
        spec.selection.size_model().await?;
        let mut checkouts = Vec::new();
        let prepare = |resolved| {
            let mut step = Step::new(&spec, resolved, Scan::default(), buyer)?;
            if let Some(source) = &step.resolved.file.git {
                spec.check(&step.resolved, &step.scan)?;
                events.notice("workdir", git::shown(source));
                let checkout = git::check_out(source)?;
                step.resolved.workdir = Some(checkout.path().canonicalize()?);
                checkouts.push(checkout);
            }
            step.scan = spec.scan(&step.resolved, &buyer.config.home)?;
            spec.check(&step.resolved, &step.scan).map(|()| step)
        };
        let mut steps: Vec<_> =
            spec.read()?.into_iter().map(prepare).collect::<anyhow::Result<_>>()?;
        spec.is_detached().then(|| buyer.config.require_executable()).transpose()?;
        let access = Access::from_env();
        data::check_destinations(&spec, &access).await?;
        let mut written = Vec::from_iter(
            spec.out.iter().map(|it| it.display().to_string()).filter(|_| steps.len() > 1),
        );
        for step in &mut steps {
            let data = Data::check(&step.resolved.file, &written, &access, events).await?;
            written
                .extend(data.sources.iter().filter(|it| it.writes_back).map(|it| it.url.clone()));
            step.set_data(data, &spec, buyer)?;
        }
        Ok(Self { spec, steps, _checkouts: checkouts })
    }

    /// Whether a process that carries the job on will need its submitter's credentials.
    pub(super) fn needs_access(&self) -> bool {
        self.spec.checkpoint_to.is_some()
            || self.spec.out.as_deref().is_some_and(is_in_bucket)
            || self.steps.iter().any(|it| !it.data.sources.is_empty() || !it.data.models.is_empty())
    }

    /// Whether a step's state is fetched while it runs, for it to resume from.
    pub(super) fn has_checkpoint(&self, step: &Step) -> bool {
        let spec = &self.spec;
        let may_move =
            matches!(spec.mode, Mode::Attended | Mode::Detached) && spec.handoff.is_none();
        may_move
            && spec.service.is_none()
            && !spec.no_restart
            && spec.each.is_empty()
            && (step.resolved.may_be_spot || spec.checkpoint.is_some())
    }

    fn step_rules(&self, step: &Step) -> StepRules {
        let (spec, of_file) = (&self.spec, step.resolved.file.retries);
        let is_tied = spec.resume.is_some() || spec.start.is_some() || spec.mode == Mode::Trial;
        let stays = spec.mode == Mode::Box || spec.handoff.is_some() || spec.no_restart;
        let recovery = match () {
            () if self.has_checkpoint(step) || !spec.each.is_empty() || spec.service.is_some() => {
                Recovery::Always
            }
            () if is_tied => Recovery::Never,
            () if stays => Recovery::IfUnstarted,
            () if of_file.is_some() => Recovery::Always,
            () if spec.mode == Mode::Detached => Recovery::IfFree,
            () => Recovery::IfUnstarted,
        };
        StepRules {
            retries: spec.retries.or(of_file.filter(|_| !is_tied && !stays)).unwrap_or(0),
            recovery,
        }
    }

    /// How it is served, if it is a service.
    pub(super) fn plan(&self) -> Option<&ServicePlan> {
        self.steps[0].resolved.service.as_ref()
    }

    pub(super) fn service_rules(&self) -> Option<ServiceRules> {
        let is_exclusive = !self.steps[0].resolved.file.volumes.is_empty();
        Some(ServiceRules { is_exclusive, ..self.plan()?.rules })
    }

    /// Whether a service's replicas would be no different for being of `other`.
    pub(super) fn runs_as(&self, other: &Self) -> bool {
        let essence = |work: &Self| {
            let (Step { resolved, search, scan, data, .. }, spec) = (&work.steps[0], &work.spec);
            let demands = Vec::from_iter(
                search.demands.iter().map(|it| (it.query.to_string(), it.count, it.limit, &it.per)),
            );
            let files = scan.uploads.iter().map(|it| FileEntry { hash: None, ..it.entry.clone() });
            // A folder's time says nothing of what is in it.
            let files = Vec::from_iter(files.map(|it| FileEntry {
                modified_us: it.modified_us * u64::from(it.kind.is_file()),
                ..it
            }));
            let ports = work.plan().map(|it| (it.port, it.slots));
            let payment =
                (spec.bid, spec.prepay, spec.no_keeper, spec.verify, spec.labels_with(resolved));
            json!([
                resolved.job,
                resolved.withheld,
                spec.service.as_ref().map(|it| &it.sell),
                resolved.nodes,
                resolved.file.volumes,
                demands,
                files,
                data,
                ports,
                payment
            ])
        };
        essence(self) == essence(other)
            && self.plan().map(|it| &it.probe) == other.plan().map(|it| &it.probe)
    }

    pub(super) fn name(&self) -> Option<String> {
        let file = &self.steps[0].resolved.file;
        let of_file = if self.steps.len() > 1 { &file.pipeline } else { &file.name };
        let name = self.spec.name.as_ref().or(of_file.as_ref());
        name.filter(|_| self.spec.mode != Mode::Trial).map(ToString::to_string)
    }

    /// Where the outputs go, as the submitting process would write it.
    pub(super) fn out(&self) -> Option<Out> {
        let JobSpec { mode, handoff, out, out_parent, .. } = &self.spec;
        let parent = || Out::Parent(out_parent.clone().unwrap_or(DEFAULT_OUT.into()));
        let is_saved = matches!(mode, Mode::Attended | Mode::Detached)
            && handoff.is_none()
            && self.spec.service.is_none();
        is_saved.then(|| out.clone().map_or_else(parent, Out::Folder))
    }

    pub(super) fn header(&self) -> anyhow::Result<Header> {
        let (spec, first) = (&self.spec, &self.steps[0]);
        let steps = Vec::from_iter(self.steps.iter().map(|it| self.step_rules(it)));
        let sweep = (!spec.each.is_empty()).then_some(SweepRules {
            tasks: sweep::count(&spec.each)?,
            parallel: spec
                .parallel
                .or(first.resolved.file.workers)
                .unwrap_or(sweep::DEFAULT_PARALLEL),
            has_setup: first.resolved.file.scripts.is_some(),
        });
        let waits = steps.iter().any(|it| it.recovery == Recovery::Always);
        let rents_later = steps.iter().any(|it| it.recovery >= Recovery::IfFree || it.retries > 0);
        let seconds =
            |time: Duration| time.as_millis().div_ceil(1000).try_into().unwrap_or(u64::MAX);
        let step_name = |(number, step): (u32, &Step)| match &step.resolved.file.name {
            Some(name) => format!("{number}-{}", sweep::file_name(name)),
            None => number.to_string(),
        };
        let is_piped = match &spec.stdin {
            Input::None => false,
            Input::File(path) => !path.is_file(),
            Input::Inherit => true,
        };
        let is_captured = rents_later || spec.wait.is_some() || steps.len() > 1;
        Ok(Header {
            rules: Rules {
                budget: spec.budget,
                time_s: spec.time.map(seconds),
                wait_s: spec.wait.map(seconds),
                is_box: spec.mode == Mode::Box,
                is_captured,
                notifies: spec.notify.is_some(),
                steps,
                sweep,
                service: self.service_rules(),
            },
            labels: spec.labels_with(&first.resolved),
            hardware: first.search.describe(),
            out: self.out().map(|it| it.absolute()).transpose()?,
            outputs: spec.outputs.clone(),
            logs: None,
            checkpoint_to: spec.checkpoint_to.clone(),
            each: spec.each.clone(),
            steps: (1..).zip(&self.steps).map(step_name).collect(),
            listen: None,
            patience_s: spec
                .patience
                .or(self.plan().map(|_| SERVICE_PATIENCE))
                .or(waits.then(|| spec.patience()))
                .map(seconds),
            has_input: first.resolved.job.stdin,
            has_pipe: is_piped && first.resolved.job.stdin && !(is_captured && spec.is_detached()),
            is_detached: spec.is_detached(),
            is_adopted: false,
            tie: spec.tie.as_ref().map(std::path::absolute).transpose()?,
        })
    }

    /// Copies the job's file, its input and its uploads to `folder`, and uses the copies from now on.
    pub(super) fn capture(&mut self, folder: &Path) -> anyhow::Result<()> {
        let (copies, mut made) = (folder.join(COPIES), BTreeMap::new());
        fs::create_dir_all(&copies)?;
        let mut all = Vec::new();
        for Upload { entry, content, .. } in
            self.steps.iter_mut().flat_map(|it| &mut it.scan.uploads)
        {
            if !entry.kind.is_file() {
                continue;
            }
            let mut copy = copies.join(all.len().to_string());
            let copied = match &*content {
                Content::Memory(bytes) => fs::write(&copy, bytes),
                Content::Remote(_) => continue,
                Content::Local(source) if made.contains_key(source) => {
                    copy.clone_from(&made[source]);
                    Ok(())
                }
                Content::Local(source) => {
                    made.insert(source.clone(), copy.clone());
                    fs::copy(source, &copy).map(drop)
                }
            };
            let bytes = copied.and_then(|()| Ok(fs::metadata(&copy)?.len()));
            let bytes = bytes
                .with_context(|| format!("cannot copy {} to {}", entry.path, folder.display()))?;
            entry.hash.take_if(|_| bytes != entry.bytes);
            entry.bytes = bytes;
            *content = Content::Local(copy.clone());
            all.push(copy);
        }
        let is_detached = self.spec.is_detached();
        if let Some(file) = &mut self.spec.file {
            let copy = copies.join("job").with_extension(file.extension().unwrap_or_default());
            fs::copy(&file, &copy).with_context(|| format!("cannot copy {}", file.display()))?;
            file.clone_from(&copy);
            all.push(copy);
        }
        if let Input::File(file) = &mut self.spec.stdin
            && (file.is_file() || is_detached)
        {
            let copy = copies.join("input");
            let bytes = io::copy(
                &mut File::open(&file)?.take(MAX_STDIN_BYTES + 1),
                &mut File::create(&copy)?,
            )?;
            ensure!(
                bytes <= MAX_STDIN_BYTES,
                "standard input is limited to {} MiB",
                MAX_STDIN_BYTES >> 20
            );
            file.clone_from(&copy);
            all.push(copy);
        }
        Ok(sync_files(&all)?)
    }

    /// Stores a captured job, with its secrets, for other processes.
    pub(super) fn store(&self, folder: &Path) -> anyhow::Result<()> {
        let upload = |Upload { entry, content, .. }: &Upload| match content {
            Content::Local(copy) if entry.kind.is_file() => {
                (entry.clone(), copy.file_name().unwrap_or_default().into())
            }
            _ => (entry.clone(), PathBuf::new()),
        };
        let step = |Step { resolved, scan, data, .. }: &Step| CapturedStep {
            data: data.clone(),
            workdir: resolved.workdir.clone().filter(|it| it.to_str().is_some()),
            sources: scan
                .sources
                .iter()
                .map(|it| it.to_string_lossy().into_owned().into())
                .collect(),
            uploads: scan.uploads.iter().map(upload).collect(),
        };
        // The paths that were read at submission are not needed again.
        let spec = JobSpec {
            workdir: None,
            include: Vec::new(),
            out: None,
            out_parent: None,
            ports: Vec::new(),
            service: self
                .spec
                .service
                .clone()
                .map(|it| gpumart_jobfile::ServiceSpec { api_key: None, ..it }),
            ..self.spec.clone()
        };
        write_durably(
            &folder.join(SUBMISSION),
            &Submission { spec, steps: self.steps.iter().map(step).collect() },
        )
    }

    pub(super) fn load(folder: &Path, buyer: &Buyer) -> anyhow::Result<Self> {
        let path = folder.join(SUBMISSION);
        let text = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        // A parser's own message could quote a secret.
        let Submission { spec, steps } = serde_json::from_slice(&text)
            .ok()
            .with_context(|| format!("{} is damaged", path.display()))?;
        let load = |(resolved, CapturedStep { workdir, sources, uploads, data })| {
            let upload = |(entry, name): (_, PathBuf)| {
                Upload::new(entry, Content::Local(folder.join(COPIES).join(name)))
            };
            let scan = Scan::of(uploads.into_iter().map(upload).collect(), sources);
            let mut step = Step::new(&spec, ResolvedJob { workdir, ..resolved }, scan, buyer)?;
            step.set_data(data, &spec, buyer).map(|()| step)
        };
        let steps = spec.read()?.into_iter().zip(steps).map(load).collect::<anyhow::Result<_>>()?;
        Ok(Self { spec, steps, _checkouts: Vec::new() })
    }

    pub(super) fn delete(folder: &Path) -> io::Result<()> {
        let deleted = [
            fs::remove_file(folder.join(SUBMISSION)),
            fs::remove_dir_all(folder.join(COPIES)),
            fs::remove_dir_all(folder.join(VERSIONS)),
        ];
        deleted
            .into_iter()
            .filter_map(Result::err)
            .find(|it| it.kind() != io::ErrorKind::NotFound)
            .map_or(Ok(()), Err)
    }
}
