//! Copies files between this machine and a lease's work folder, by the rules of `cp -r`.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail, ensure};
use futures::future::OptionFuture;
use gpumart_jobs::ErrorKind;
use gpumart_protocol::{Job, LeaseId, MIB, Terms, WorkPath, api::FileKind, printable};
use gpumart_storage::{Access, Bucket, Location, checkpoint};
use serde::Serialize;

use crate::{
    buyer::Buyer,
    event::{Events, Stage},
    files::{
        Content, Download, Existing, OMITTED, Remote, RemoteListing, Scan, local_target, short_hash,
    },
    handle::Handle,
    session::Session,
    text::{amount, human_bytes, some_of},
};

#[derive(Debug, PartialEq, Eq)]
struct RemotePath<'a> {
    lease: &'a str,
    /// `None` for the folder itself.
    path: Option<WorkPath>,
    is_folder: bool,
    /// Whether the path ends in `/.`, and so means the folder's contents.
    is_contents: bool,
}

impl<'a> RemotePath<'a> {
    /// Returns `None` for a local path. As with scp, one that has a colon is written `./NAME`.
    fn parse(text: &'a str) -> anyhow::Result<Option<Self>> {
        let parts =
            text.split_once(':').filter(|(lease, _)| !lease.is_empty() && !lease.contains('/'));
        let Some((lease, typed)) = parts else { return Ok(None) };
        ensure!(
            !Location::is_url(text),
            "`cp` only fetches checkpoints from a bucket; a job writes to one with --out"
        );
        let inside = typed.strip_prefix(Job::WORK_FOLDER).and_then(|it| it.strip_prefix('/'));
        let typed = inside.unwrap_or(typed);
        ensure!(
            !typed.starts_with(['/', '~']),
            "`{}` is absolute: paths start in the work folder, {}\n  \
             scp reaches the rest: see `gpumart ssh --config`",
            printable(typed),
            Job::WORK_FOLDER
        );
        let names: Vec<_> = typed.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
        let path = (!names.is_empty()).then(|| names.join("/").parse()).transpose()?;
        let is_folder = path.is_none() || typed.ends_with('/');
        Ok(Some(Self { lease, path, is_folder, is_contents: typed.ends_with("/.") }))
    }
}

/// The totals of a finished copy.
#[derive(Debug, Serialize)]
pub struct Copied {
    /// The lease that was copied to or from, unless that was a bucket.
    pub lease: Option<LeaseId>,
    /// The number of files and links.
    pub files: usize,
    /// Their total size.
    pub bytes: u64,
    /// The bytes that the destination already had.
    pub resumed_bytes: u64,
    /// The number of entries left out, such as special files and credentials.
    pub refused: usize,
}

impl Buyer {
    /// Copies the other `paths` to the last. A remote one is `LEASE:PATH`. A rerun resumes.
    pub fn copy(self: &Arc<Self>, paths: Vec<String>) -> Handle<Copied> {
        let buyer = self.clone();
        Handle::spawn(async move |events, stopper| {
            let copied = stopper.until_stopped(buyer.copy_paths(&paths, events)).await;
            copied.ok_or_else(|| ErrorKind::Stopped.because("the copy is not complete"))?
        })
    }

    async fn copy_paths(&self, paths: &[String], events: Events) -> anyhow::Result<Copied> {
        let (target, sources) = paths.split_last().context("there is no destination")?;
        if let [url] = sources
            && Location::is_url(url)
        {
            ensure!(
                RemotePath::parse(target)?.is_none(),
                "a checkpoint is copied to this machine; a job takes it with --data"
            );
            let place = Bucket::open(&url.parse()?, &Access::from_env()).await?;
            events.begin(Stage::Fetching, format!("the checkpoint in {place}"));
            let (files, bytes) = checkpoint::download(&place, target.as_ref()).await?;
            return Ok(Copied { lease: None, files, bytes, resumed_bytes: 0, refused: 0 });
        }
        let parsed = sources.iter().map(|source| RemotePath::parse(source));
        let from: Vec<RemotePath<'_>> =
            parsed.filter_map(Result::transpose).collect::<Result<_, _>>()?;
        let to = RemotePath::parse(target)?;
        let are_all_on =
            |lease: &str| from.iter().filter(|it| it.lease == lease).count() == sources.len();
        let wanted = match (&to, &from[..]) {
            (Some(to), []) => to.lease,
            (None, [first, ..]) if are_all_on(first.lease) => first.lease,
            _ => bail!(
                "copy from here to one lease, or from one lease to here: name it as LEASE:PATH"
            ),
        };
        let (lease, session) = self.connect(wanted).await?;
        if lease.record.is_volume {
            let is_absolute = paths.iter().any(|it| it.starts_with(&format!("{wanted}:/")));
            ensure!(!is_absolute, "a path in a volume starts at its top, with no `/`");
            let is_stopped =
                lease.record.name.as_ref().map_or(Ok(false), |it| self.is_stopped(it))?;
            ensure!(to.is_none() || !is_stopped, "a stopped box takes no files; start it first");
        }
        // A volume must not move while it is being written to.
        let name = lease.record.name.as_ref().filter(|_| lease.record.is_volume && to.is_some());
        let _volume = OptionFuture::from(name.map(|it| self.lock_volume(it))).await.transpose()?;
        let terms = self.terms(&lease)?;
        let digest = short_hash(&format!("{:?}{:?}", std::env::current_dir()?, paths));
        let copy = Copier {
            remote: Remote::of(&session.client),
            terms: &terms,
            events,
            session: &session,
            renames: session.file(&format!("cp-{digest}"))?,
        };
        let (files, bytes, refused) = match &to {
            Some(to) => copy.up(sources, to).await?,
            None => copy.down(&from, target.as_ref(), lease.record.is_volume).await?,
        };
        let resumed_bytes = copy.remote.resumed_bytes();
        Ok(Copied { lease: Some(session.id), files, bytes, resumed_bytes, refused })
    }
}

/// The numbers of files, bytes and refused entries.
type Totals = (usize, u64, usize);

struct Copier<'a> {
    remote: Remote<'a>,
    terms: &'a Terms,
    events: Events,
    session: &'a Session<'a>,
    /// A marker file that exists if an earlier run of this command created the destination.
    renames: PathBuf,
}

impl Copier<'_> {
    /// Whether a source goes inside the destination. As with `cp -r`, it does if that is a folder,
    /// unless an earlier run of this command created the folder: that copy is then resumed.
    fn goes_into(&self, is_there: bool, source_is_folder: bool) -> anyhow::Result<bool> {
        if source_is_folder && !is_there {
            std::fs::write(&self.renames, "")?;
        }
        Ok(is_there && !(source_is_folder && self.renames.exists()))
    }

    async fn up(&self, sources: &[String], to: &RemotePath<'_>) -> anyhow::Result<Totals> {
        let mut scan = Scan::new(&self.session.buyer.config.home, Vec::new(), Vec::new());
        let exists_as_folder = match &to.path {
            Some(path) if !to.is_folder => self.remote.is_folder(path).await?,
            _ => false,
        };
        for typed in sources {
            // `.` and `DIR/.` have no name, and mean the folder's contents.
            let source = Path::new(typed);
            let name = source.file_name().filter(|_| !typed.ends_with("/."));
            let is_into = to.is_folder
                || sources.len() > 1
                || self.goes_into(exists_as_folder, source.is_dir())?;
            let path = match (name.filter(|_| is_into), &to.path) {
                (Some(name), Some(folder)) => Some(format!("{folder}/{}", name.display()).parse()?),
                (Some(name), None) => Some(name.to_string_lossy().parse()?),
                (None, path) => path.clone(),
            };
            scan.add(source, path.as_ref(), false)?;
        }
        let named = scan.uploads.iter().filter(|it| it.entry.kind != FileKind::Folder);
        if sources.len() > 1 {
            check_distinct(named.map(|it| Path::new(it.entry.path.as_str())))?;
        }
        let (files, bytes, disk_mib) = (scan.files(), scan.bytes(), self.terms.limits.disk_mib);
        let fits = bytes <= disk_mib.saturating_mul(MIB);
        ensure!(fits, "{} is over the lease's disk of {disk_mib} MiB", human_bytes(bytes));
        for (topic, text) in scan.remarks("naming it as a source") {
            self.events.notice(topic, text);
        }
        let bar = self.events.begin_transfer(Stage::Uploading, amount(files, bytes), bytes);
        let sent = self.remote.upload(&scan.uploads, self.session.cache_key, &bar).await?;
        scan.remember(&sent);
        let copied = scan.uploads.iter().filter_map(|upload| match &upload.content {
            Content::Local(source) => Some((sent.get(&upload.entry.path)?, &**source)),
            Content::Memory(_) | Content::Remote(_) => None,
        });
        self.session.save_copied(copied)?;
        Ok((files, bytes, scan.refused.len() + scan.withheld.len()))
    }

    async fn down(
        &self,
        sources: &[RemotePath<'_>],
        target: &Path,
        is_volume: bool,
    ) -> anyhow::Result<Totals> {
        let is_folder = target.as_os_str().to_string_lossy().ends_with('/') || sources.len() > 1;
        let (mut out, mut wanted, mut refused) = (target.to_owned(), Vec::new(), 0);
        for RemotePath { path, is_contents, .. } in sources {
            let path = path.as_ref();
            let missing = || format!("the lease has no {}", path.map_or("", WorkPath::as_str));
            let listing = self.remote.list(path).await?.with_context(missing)?;
            let is_file = is_one_file(&listing, path);
            if listing.trimmed {
                let text = "the host has deleted some of the lease's files to make room";
                self.events.notice("note", text);
            }
            let (mut omitted, mut names) = (listing.omitted, listing.omitted_names);
            let mut base = PathBuf::new();
            if is_folder || self.goes_into(target.is_dir(), !is_file)? {
                base.extend(path.filter(|_| !is_contents).map(WorkPath::name));
            } else if is_file {
                // A link that the user names as the destination is followed.
                let target = target.canonicalize().unwrap_or(target.to_owned());
                base.push(target.file_name().context("the destination has no name")?);
                out = Path::new(".").join(target.parent().unwrap_or(&target));
            }
            // If the source is a file, ignore anything else that the provider lists.
            for file in listing.files.into_iter().take(if is_file { 1 } else { usize::MAX }) {
                let rest = path.map_or(Some(file.path.as_str()), |path| file.path.below(path));
                let to = rest.filter(|it| !it.is_empty()).map_or(base.clone(), |it| base.join(it));
                if file.kind == FileKind::Link && local_target(&file, &to).is_none() {
                    omitted = omitted.saturating_add(1);
                    names.push(file.path.to_string());
                } else {
                    wanted.push(Download { file, to, nearby: None });
                }
            }
            if omitted > 0 {
                self.events.notice("refused", format!("{}: {OMITTED}", some_of(&names, omitted)));
            }
            refused = omitted.saturating_add(refused);
        }
        let files = || wanted.iter().filter(|it| it.file.kind != FileKind::Folder);
        check_distinct(files().map(|download| &*download.to))?;
        ensure!(refused == 0 || !wanted.is_empty(), "not copied: {refused} {OMITTED}");
        let (files, bytes) = (files().count(), Download::total_bytes(&wanted));
        let bar = self.events.begin_transfer(Stage::Fetching, amount(files, bytes), bytes);
        // A volume's files can add up to more than its size, through hard links or an overshoot.
        let mut limits = self.terms.limits;
        limits.disk_mib = if is_volume { u64::MAX } else { limits.disk_mib };
        self.remote.download(&wanted, &limits, &out, Existing::Replace, &bar).await?;
        Ok((files, bytes, refused))
    }
}

/// Whether the listing of `path` shows a file or a link there, and not a folder.
fn is_one_file(listing: &RemoteListing, path: Option<&WorkPath>) -> bool {
    listing.files.first().is_some_and(|it| Some(&it.path) == path && it.kind != FileKind::Folder)
}

fn check_distinct<'a>(mut places: impl Iterator<Item = &'a Path>) -> anyhow::Result<()> {
    let mut taken = std::collections::HashSet::new();
    match places.find(|place| !taken.insert(*place)) {
        Some(place) => bail!("two files would both be copied to {}", place.display()),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leases_side_stays_in_its_work_folder() {
        let read = |text| {
            let remote = RemotePath::parse(text).unwrap();
            remote.map(|it| (it.path.map(|path| path.to_string()), it.is_folder))
        };
        assert_eq!(read("box:"), Some((None, true)));
        assert_eq!(read("box:./a//b/"), Some((Some("a/b".into()), true)));
        assert_eq!([read("./a:b"), read("plain")], [None, None]);
        for text in ["box:/etc/passwd", "box:~/x", "box:../x", "box:a/../../x"] {
            assert!(RemotePath::parse(text).is_err(), "{text}");
        }
    }
}
