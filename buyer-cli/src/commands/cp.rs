//! `gpumart cp`.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, bail, ensure};
use clap::Args;
use gpumart_protocol::{Job, MIB, Terms, WorkPath, api::FileKind, printable};
use indicatif::HumanBytes;
use serde_json::json;

use super::Context;
use crate::{
    buyer::Buyer,
    files::{Content, Download, Existing, Remote, Scan, local_target, manifest, short_hash},
    session::Session,
    terminal::{Stages, amount, facts, note, print_json, some_of},
};

const NOT_COPIED: &str = "links that lead outside, special files or odd names";

/// Copy files or folders to or from a lease's work folder. Run again, it resumes
#[derive(Debug, Args)]
#[command(
    after_help = "Examples:\n  gpumart cp data/ model.py box:\n  gpumart cp box:checkpoints ."
)]
pub struct Cp {
    /// The sources, then the destination. A lease's side is LEASE:PATH, from its work folder
    #[arg(required = true, num_args = 2.., value_name = "PATH")]
    paths: Vec<String>,
}

/// A place in a lease's work folder.
#[derive(Debug, PartialEq, Eq)]
struct There<'a> {
    lease: &'a str,
    /// `None` for the folder itself.
    path: Option<WorkPath>,
    is_folder: bool,
    /// Whether it ends in `/.`, and so stands for what is in it.
    is_contents: bool,
}

impl<'a> There<'a> {
    /// As for scp, a local name with a colon in it is written `./NAME`.
    fn parse(text: &'a str) -> anyhow::Result<Option<Self>> {
        let parts =
            text.split_once(':').filter(|(lease, _)| !lease.is_empty() && !lease.contains('/'));
        let Some((lease, typed)) = parts else { return Ok(None) };
        ensure!(
            !typed.starts_with(['/', '~']),
            "`{}` is absolute: paths start in the work folder, {}\n  scp reaches the rest: see `gpumart ssh --config`",
            printable(typed),
            Job::WORK_FOLDER
        );
        let names: Vec<_> = typed.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
        let path = (!names.is_empty()).then(|| names.join("/").parse()).transpose()?;
        Ok(Some(Self {
            lease,
            is_folder: path.is_none() || typed.ends_with('/'),
            is_contents: typed.ends_with("/."),
            path,
        }))
    }
}

/// What was copied, and how many things were not.
struct Copied {
    files: usize,
    bytes: u64,
    refused: usize,
}

impl Cp {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let (target, sources) = self.paths.split_last().context("there is no destination")?;
        let parsed = sources.iter().map(|source| There::parse(source));
        let from: Vec<There<'_>> =
            parsed.filter_map(Result::transpose).collect::<Result<_, _>>()?;
        let to = There::parse(target)?;
        let wanted = match (&to, &from[..]) {
            (Some(to), []) => to.lease,
            (None, [first, ..])
                if from.len() == sources.len() && from.iter().all(|it| it.lease == first.lease) =>
            {
                first.lease
            }
            _ => bail!(
                "copy from here to one lease, or from one lease to here: its side is LEASE:PATH"
            ),
        };
        let buyer = Buyer::open(&context.home, &context.network).await?;
        let (lease, session) = buyer.reach(wanted).await?;
        let terms = lease
            .record
            .terms
            .context("the lease has no terms")?
            .open::<Terms>(&context.network.id)?;
        let digest = short_hash(&format!("{:?}{:?}", std::env::current_dir()?, self.paths));
        let copy = Copy {
            remote: Remote::of(&session.client),
            terms: &terms,
            stages: Stages::default(),
            session: &session,
            renames: buyer.file(session.id, &format!("cp-{digest}"))?,
        };
        let Copied { files, bytes, refused } = match &to {
            Some(to) => copy.up(sources, to).await?,
            None => copy.down(&from, target.as_ref()).await?,
        };
        copy.stages.end();

        let resumed = copy.remote.resumed_bytes();
        let earlier =
            (resumed > 0).then(|| format!(", of which {} was there already", HumanBytes(resumed)));
        note(&facts([(
            "copied",
            format!("{}{}", amount(files, bytes), earlier.unwrap_or_default()),
        )]));
        if context.json {
            print_json(&json!({
                "lease": session.id, "files": files, "bytes": bytes, "resumed_bytes": resumed, "refused": refused,
            }))?;
        }
        ensure!(refused == 0, "not copied: {refused} of them, which are named above");
        Ok(())
    }
}

struct Copy<'a> {
    remote: Remote<'a>,
    terms: &'a Terms,
    stages: Stages,
    session: &'a Session<'a>,
    /// A file that is there if this same command once made its destination.
    renames: PathBuf,
}

impl Copy<'_> {
    /// As for `cp -r`, a source goes into a folder that is there. But if this command made that
    /// folder, it is the copy, to be resumed.
    fn goes_into(&self, is_there: bool, source_is_folder: bool) -> anyhow::Result<bool> {
        if source_is_folder && !is_there {
            std::fs::write(&self.renames, "")?;
        }
        Ok(is_there && !(source_is_folder && self.renames.exists()))
    }

    async fn up(&self, sources: &[String], to: &There<'_>) -> anyhow::Result<Copied> {
        let (mut scan, mut present) =
            (Scan::new(&self.session.buyer.home, Vec::new(), Vec::new()), Vec::new());
        let exists_as_folder = !to.is_folder
            && self.remote.list(to.path.as_ref()).await?.is_some_and(|there| {
                there.files.first().is_none_or(|file| {
                    Some(&file.path) != to.path.as_ref() || file.kind == FileKind::Folder
                })
            });
        for typed in sources {
            // `.` and `DIR/.` have no name, and stand for what is in them.
            let source = Path::new(typed);
            let name = source
                .file_name()
                .filter(|_| !typed.ends_with("/."))
                .map(|it| it.to_string_lossy());
            let is_into = to.is_folder
                || sources.len() > 1
                || self.goes_into(exists_as_folder, source.is_dir())?;
            let path = match (name.as_deref().filter(|_| is_into), &to.path) {
                (Some(name), Some(folder)) => Some(format!("{folder}/{name}").parse()?),
                (Some(name), None) => Some(name.parse()?),
                (None, path) => path.clone(),
            };
            scan.add(source, path.as_ref(), false)?;
            present
                .extend(self.remote.list(path.as_ref()).await?.into_iter().flat_map(|it| it.files));
        }
        check_apart(
            scan.uploads
                .iter()
                .filter(|it| it.entry.kind != FileKind::Folder)
                .map(|it| Path::new(it.entry.path.as_str())),
        )?;
        let (files, bytes, disk_mib) = (scan.files(), scan.bytes(), self.terms.limits.disk_mib);
        ensure!(
            bytes <= disk_mib.saturating_mul(MIB),
            "{} is over the lease's disk of {disk_mib} MiB",
            HumanBytes(bytes)
        );
        scan.remarks("naming it as a source").into_iter().for_each(|remark| note(&facts([remark])));
        let bar = self.stages.begin_bar("uploading", &amount(files, bytes), bytes);
        let sent = self.remote.upload(&scan.uploads, &manifest(present), &bar).await?;
        self.session.keep_copied(scan.uploads.iter().filter_map(
            |upload| match &upload.content {
                Content::Local(source) => Some((sent.get(&upload.entry.path)?, &**source)),
                Content::Memory(_) => None,
            },
        ))?;
        Ok(Copied { files, bytes, refused: scan.refused.len() + scan.withheld.len() })
    }

    async fn down(&self, sources: &[There<'_>], target: &Path) -> anyhow::Result<Copied> {
        let is_folder = target.as_os_str().to_string_lossy().ends_with('/') || sources.len() > 1;
        let (mut out, mut wanted, mut refused) = (target.to_owned(), Vec::new(), 0);
        for There { path, is_contents, .. } in sources {
            let listing = self.remote.list(path.as_ref()).await?;
            let listing = listing.with_context(|| {
                format!("the lease has no {}", path.as_ref().map_or("", WorkPath::as_str))
            })?;
            let is_file = listing.files.first().is_some_and(|file| {
                Some(&file.path) == path.as_ref() && file.kind != FileKind::Folder
            });
            if listing.trimmed {
                note(&facts([(
                    "note",
                    "the host has deleted some of the lease's files to make room".to_owned(),
                )]));
            }
            let (mut omitted, mut names) = (listing.omitted, listing.omitted_names);
            let mut base = PathBuf::new();
            if is_folder || self.goes_into(target.is_dir(), !is_file)? {
                base.extend(path.as_ref().filter(|_| !is_contents).map(WorkPath::name));
            } else if is_file {
                // A link that the user names is the user's own to follow.
                let target = target.canonicalize().unwrap_or(target.to_owned());
                base.push(target.file_name().context("the destination has no name")?);
                out = Path::new(".").join(target.parent().unwrap_or(&target));
            }
            // Whatever else is listed beside a file is not that file.
            for file in listing.files.into_iter().take(if is_file { 1 } else { usize::MAX }) {
                let rest =
                    path.as_ref().map_or(Some(file.path.as_str()), |path| file.path.below(path));
                let to = rest
                    .filter(|rest| !rest.is_empty())
                    .map_or(base.clone(), |rest| base.join(rest));
                if file.kind == FileKind::Link && local_target(&file, &to).is_none() {
                    omitted = omitted.saturating_add(1);
                    names.push(file.path.to_string());
                } else {
                    wanted.push(Download { file, to, nearby: None });
                }
            }
            if omitted > 0 {
                note(&facts([("refused", format!("{}: {NOT_COPIED}", some_of(&names, omitted)))]));
            }
            refused = omitted.saturating_add(refused);
        }
        let files = || wanted.iter().filter(|it| it.file.kind != FileKind::Folder);
        check_apart(files().map(|download| &*download.to))?;
        ensure!(refused == 0 || !wanted.is_empty(), "not copied: {refused} {NOT_COPIED}");
        let (files, bytes) = (files().count(), Download::total_bytes(&wanted));
        let bar = self.stages.begin_bar("fetching", &amount(files, bytes), bytes);
        self.remote.download(&wanted, &self.terms.limits, (&out, Existing::Replace), &bar).await?;
        Ok(Copied { files, bytes, refused })
    }
}

fn check_apart<'a>(mut places: impl Iterator<Item = &'a Path>) -> anyhow::Result<()> {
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
            There::parse(text).unwrap().map(|it| (it.path.map(|p| p.to_string()), it.is_folder))
        };
        assert_eq!(read("box:"), Some((None, true)));
        assert_eq!(read("box:./a//b/"), Some((Some("a/b".into()), true)));
        assert_eq!([read("./a:b"), read("plain")], [None, None]);
        for text in ["box:/etc/passwd", "box:~/x", "box:../x", "box:a/../../x"] {
            assert!(There::parse(text).is_err(), "{text}");
        }
    }
}
