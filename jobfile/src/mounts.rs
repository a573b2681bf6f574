//! SkyPilot's `file_mounts`: where each is uploaded, and how it then gets to its place.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, ensure};
use gpumart_protocol::{Job, WorkPath, printable};

use super::JobFile;

/// The folder inside the work folder that mounts are uploaded to.
pub const MOUNTS: &str = ".gpumart-mounts";
/// Where a task runs as root. Any other user gets a link to the work folder in its home.
pub const SKY_WORKDIR: &str = "/root/sky_workdir";
/// Folders that an image needs. A mount would hide their contents, so files are moved in instead.
const SYSTEM_FOLDERS: [&str; 14] = [
    "/bin",
    "/etc",
    "/home",
    "/lib",
    "/opt",
    "/root",
    "/sbin",
    "/tmp",
    "/usr",
    "/usr/bin",
    "/usr/lib",
    "/usr/local",
    "/usr/local/bin",
    "/var",
];

/// Expands `$NAME` and `${NAME}`, and leaves an unknown name as it is.
fn fill(text: &str, env: &BTreeMap<String, String>) -> String {
    let mut parts = text.split('$');
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |filled, part| {
        let is_end = |c: char| !c.is_ascii_alphanumeric() && c != '_';
        let braced = part.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let (name, rest) = braced.unwrap_or(part.split_at(part.find(is_end).unwrap_or(part.len())));
        filled + &env.get(name).map_or(format!("${part}"), |value| format!("{value}{rest}"))
    })
}

impl JobFile {
    pub(crate) fn place_mounts(&mut self, env: &BTreeMap<String, String>) -> anyhow::Result<()> {
        let sources = self.file_mounts.iter_mut().map(|(source, _)| source);
        for path in self.workdir.iter_mut().chain(sources) {
            *path = path.to_str().map_or(path.clone(), |text| fill(text, env).into());
        }
        let all = self.file_mounts.drain(..).map(|(source, typed)| (source, fill(&typed, env)));
        let mut all = Vec::from_iter(all.enumerate());
        // A nested mount is uploaded into its parent mount, so parents come first.
        all.sort_by_key(|(_, (_, target))| Path::new(target).components().count());
        let mut placed = Vec::<(String, WorkPath)>::new();
        for (number, (source, target)) in all {
            let cannot =
                || format!("`file_mounts` cannot put anything at `{}`", printable(&target));
            let names = Vec::from_iter(target.split('/').filter(|name| !matches!(*name, "" | ".")));
            let upload: WorkPath = format!("{MOUNTS}/{number}").parse()?;
            let inside = match (target.starts_with('/'), &names[..]) {
                (true, ["work", rest @ ..] | ["root", "sky_workdir", rest @ ..])
                | (false, ["~", "sky_workdir", rest @ ..]) => Some(rest),
                (true, _) | (false, ["~", ..]) => None,
                (false, all) => Some(all),
            };
            if let Some(inside) = inside {
                ensure!(!inside.is_empty(), "{}: name that folder as `workdir`", cannot());
                self.mounts.push((source, inside.join("/").parse().with_context(cannot)?));
                continue;
            }
            let plain =
                format!("{}{}", if target.starts_with('/') { "/" } else { "" }, names.join("/"));
            let below = |(outer, upload): &(String, WorkPath)| {
                Some(format!("{upload}/{}", plain.strip_prefix(outer)?.strip_prefix('/')?))
            };
            if let Some(within) = placed.iter().find_map(below) {
                self.mounts.push((source, within.parse().with_context(cannot)?));
                continue;
            }
            placed.push((plain.clone(), upload.clone()));
            // The start script moves these: only it knows `~`, and it can write to all of them.
            let is_writable = ["~", "/tmp/", "/dev/shm"].iter().any(|it| plain.starts_with(it));
            if is_writable || SYSTEM_FOLDERS.contains(&&*plain) {
                self.command.extend([format!("{}/{upload}", Job::WORK_FOLDER), plain]);
            } else {
                self.mounted.insert(plain, upload.clone());
            }
            self.mounts.push((source, upload));
        }
        Ok(())
    }
}
