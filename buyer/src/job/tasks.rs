//! Runs a sweep's tasks on one lease, and gives each the work folder as it was before any.

use std::{
    cell::Cell,
    collections::BTreeSet,
    fs::{self, File, Permissions},
    future::pending,
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::Context;
use axum::{body::Bytes, http::Method};
use gpumart_jobs::{Assignment, Unsaved};
use gpumart_net::chunks::hash_file;
use gpumart_protocol::{
    Sales,
    api::{FileEntry, FileKind, LeaseState, TaskRequest, TaskStatus},
    log::Frame,
};
use tempfile::NamedTempFile;

use super::{output_filter::OutputFilter, outputs, supervise::LeaseRun};
use crate::{
    client::{RESTART_TIMEOUT, SHORT_TIMEOUT, has_code, retry},
    event::ByteCounter,
    files::{
        FileHistory, Manifest, Remote, RemoteListing, is_changed, manifest, sync_files,
        write_durably,
    },
    spec::is_in_bucket,
    stdio, sweep,
};

/// A lease's file with the list of its work folder before its first task.
const BASELINE: &str = "baseline.json";
const WAIT_S: u64 = 30;

impl LeaseRun<'_> {
    fn left_out(&self) -> &'static [&'static str] {
        outputs::left_out(self.lease.record.image.is_some())
    }

    async fn list(&self) -> anyhow::Result<RemoteListing> {
        Remote::of(&self.session.client).list_all(self.left_out()).await
    }

    fn baseline(&self) -> anyhow::Result<Manifest> {
        if let Some(baseline) = &*self.baseline.borrow() {
            return Ok(baseline.clone());
        }
        let text =
            self.session.read(BASELINE).context("the list of the lease's first files is gone")?;
        Ok(manifest(serde_json::from_str::<Vec<FileEntry>>(&text)?))
    }

    pub(super) async fn reset(&self, next: Assignment) -> anyhow::Result<bool> {
        self.is_fed.cancelled().await;
        if *self.state.subscribe().wait_for(|it| *it >= LeaseState::Running).await?
            == LeaseState::Ended
        {
            return pending().await;
        }
        let has_setup = self.job.journal.header().rules.sweep.is_some_and(|it| it.has_setup);
        if next.task.is_none() {
            return Ok(true);
        } else if next.number > 1 + u64::from(has_setup) {
            return self.restore().await;
        }
        let files = self.list().await?.files;
        write_durably(&self.session.file(BASELINE)?, &files)?;
        self.baseline.replace(Some(manifest(files)));
        Ok(true)
    }

    /// Deletes what the last task made, and uploads what it changed. Returns `false` if it changed
    /// a file that `setup` made, of which this machine has no copy.
    async fn restore(&self) -> anyhow::Result<bool> {
        let (baseline, listed) = (self.baseline()?, self.listing.take());
        let now = manifest(match listed {
            Some(listing) => listing.files,
            None => self.list().await?.files,
        });
        let in_buckets = self.session.written_back()?;
        let is_spared = |entry: &FileEntry| {
            entry.path.as_str() == Sales::NOTICE_FILE
                || in_buckets.iter().any(|root| entry.path.below(root).is_some())
                || self.left_out().contains(&entry.path.name())
        };
        let is_new = |it: &&FileEntry| {
            baseline.get(&it.path).is_none_or(|old| {
                old.kind != it.kind || (it.kind == FileKind::Link && old.target != it.target)
            })
        };
        let made = Vec::from_iter(
            now.values().filter(|it| !is_spared(it)).filter(is_new).map(|it| it.path.clone()),
        );
        let is_spoiled =
            |old: &&FileEntry| now.get(&old.path).is_none_or(|it| is_changed(it, &baseline));
        let spoiled = BTreeSet::from_iter(
            baseline.values().filter(|it| !is_spared(it)).filter(is_spoiled).map(|it| &it.path),
        );
        let uploads = self.work().map(|(_, step)| &step.scan.uploads[..]).unwrap_or_default();
        let originals = uploads.iter().filter(|it| {
            spoiled.contains(&it.entry.path) && it.entry.has_content_of(&baseline[&it.entry.path])
        });
        let originals = Vec::from_iter(originals.cloned());
        if originals.len() < spoiled.len() {
            return Ok(false);
        }
        let remote = Remote::of(&self.session.client);
        remote.remove(made).await?;
        if !originals.is_empty() {
            remote.upload(&originals, self.session.cache_key, &ByteCounter::default()).await?;
        }
        Ok(true)
    }

    fn request(&self, Assignment { task, number }: Assignment) -> TaskRequest {
        let (journal, header) = (&self.job.journal, self.job.journal.header());
        let mut env = task.map(|it| sweep::env(&header.each, it)).unwrap_or_default();
        env.extend(task.map(|it| ("GPUMART_TASK".to_owned(), (it + 1).to_string())));
        if let Some([setup, _]) =
            self.work().and_then(|(_, step)| step.resolved.file.scripts.as_ref())
        {
            // A set-up that uses one of the sweep's variables has to be done for each task.
            let varies = header.each.iter().any(|it| {
                [format!("${}", it.name), format!("${{{}", it.name)]
                    .iter()
                    .any(|it| setup.contains(it))
            });
            let parts = match (task, varies) {
                (None, false) => "mounts setup",
                (None, true) => "mounts",
                (Some(_), false) => "run",
                (Some(_), true) => "setup run",
            };
            env.insert("GPUMART_PARTS".into(), parts.into());
            env.extend(
                task.map(|it| ("SKYPILOT_TASK_ID".into(), format!("{}-{}", journal.id(), it + 1))),
            );
        }
        TaskRequest { number, env, seconds: task.and(journal.read(|job| job.rules.time_s)) }
    }

    pub(super) async fn run_task(&self, task: Assignment) -> anyhow::Result<TaskStatus> {
        let (client, route) = (&self.session.client, format!("/task?wait={WAIT_S}"));
        let body = Bytes::from(serde_json::to_vec(&self.request(task))?);
        loop {
            // A lease that is being stopped is only asked how its task went.
            let has_ended = *self.state.borrow() == LeaseState::Ended;
            let (method, body) =
                if has_ended { (Method::GET, Bytes::new()) } else { (Method::PUT, body.clone()) };
            let limit = if has_ended { SHORT_TIMEOUT } else { RESTART_TIMEOUT };
            let status: TaskStatus =
                retry(limit, || client.json(method.clone(), &route, body.clone())).await?;
            if has_ended || (status.number == task.number && status.exit_code.is_some()) {
                return Ok(status);
            }
            // The provider answers at once if the lease has ended, which its payer soon sees.
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    }

    pub(super) async fn save_task(
        &self,
        task: Assignment,
        status: TaskStatus,
        is_last: bool,
    ) -> anyhow::Result<()> {
        match self.save(task, status, is_last).await {
            Err(error) if self.answers().await => {
                let again = format!("`gpumart attach {} --out DIR` tries again", self.session.id);
                Err(Unsaved(format!("cannot save a task's files ({again}): {error:#}")).into())
            }
            saved => saved,
        }
    }

    async fn save(
        &self,
        Assignment { task, .. }: Assignment,
        status: TaskStatus,
        is_last: bool,
    ) -> anyhow::Result<()> {
        let (header, id) = (self.job.journal.header(), self.session.id);
        let out = self.job.out().context("the sweep has no folder")?;
        let logs = header.log_folder(&out);
        let is_last = is_last && status.exit_code.is_some();
        let log = match task {
            Some(task) => header.task_log(&out, task, (!is_last).then_some((id, status.number))),
            None => logs.join(format!("setup.{id}.log")),
        };
        fs::create_dir_all(logs).with_context(|| format!("cannot make {}", logs.display()))?;
        let saving = async {
            let Some(task) = task else { return Ok(Default::default()) };
            let listing = self.list().await?;
            self.listing.replace(Some(listing.clone()));
            if !is_last {
                return Ok(Default::default());
            }
            let filter = OutputFilter::new(&header.outputs, self.session.workdir().as_deref())?;
            let (folder, listing, baseline) = (
                header.task_out(&out, task),
                (listing, self.left_out(), &filter),
                self.baseline()?,
            );
            (!is_in_bucket(&folder)).then(|| fs::create_dir_all(&folder)).transpose()?;
            let saved = outputs::save_changes(
                &self.session,
                &self.terms,
                listing,
                &baseline,
                &folder,
                FileHistory::default(),
                &self.events,
            )
            .await?;
            anyhow::ensure!(!saved.were_trimmed, "the host had deleted some of them to make room");
            Ok((Vec::from_iter(saved.saved.iter().map(|it| folder.join(&it.at))), saved.left))
        };
        let ((mut files, left), mut printed) =
            tokio::try_join!(saving, self.fetch_log(logs, status.log_offset))?;
        for line in left {
            writeln!(printed, "gpumart left on the host: {line}")?;
        }
        if is_last || printed.as_file().metadata()?.len() > 0 {
            place_log(printed, &log).with_context(|| format!("cannot write {}", log.display()))?;
            files.push(log);
        }
        // The next task deletes the host's copies.
        Ok(tokio::task::spawn_blocking(move || sync_files(&files)).await??)
    }

    async fn fetch_log(&self, out: &Path, offset: u64) -> anyhow::Result<NamedTempFile> {
        let mut file =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(out)?;
        let write = async |frame: Frame| file.write_all(&frame.bytes);
        match stdio::read_log(&self.session.client, &Cell::new(offset), false, SHORT_TIMEOUT, write)
            .await
        {
            Err(error) if !has_code(&error, "gone") => Err(error),
            _ => Ok(file),
        }
    }
}

/// A different file that is at `path`, as from an earlier sweep, is kept as `NAME.1.log`.
fn place_log(log: NamedTempFile, path: &Path) -> io::Result<()> {
    let hash = |path: &Path| hash_file(&File::open(path)?, u64::MAX);
    if path.exists() && hash(path)? != hash(log.path())? {
        let names = (1_u32..).map(|it| path.with_extension(format!("{it}.log")));
        let free = names.into_iter().find(|it| it.symlink_metadata().is_err());
        fs::rename(path, free.unwrap_or_default())?;
    }
    Ok(log.persist(path).map(drop)?)
}
