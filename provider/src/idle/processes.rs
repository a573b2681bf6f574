//! Finds an idle job's processes in `/proc`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
};

use rustix::process::{Pid, Signal, kill_process};

fn all() -> io::Result<impl Iterator<Item = Pid>> {
    let pid_of = |entry: fs::DirEntry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
    Ok(fs::read_dir("/proc")?.flatten().filter_map(pid_of))
}

fn read(pid: Pid, file: &str) -> Option<String> {
    let bytes = fs::read(format!("/proc/{}/{file}", pid.as_raw_pid())).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

pub(super) fn descendants(ancestors: &[Pid]) -> io::Result<Vec<Pid>> {
    let parent_of = |pid| -> Option<i32> {
        // The process's name is in brackets, and may hold anything.
        read(pid, "stat")?.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()
    };
    let mut children = BTreeMap::<_, Vec<_>>::new();
    for (parent, pid) in all()?.filter_map(|pid| Some((parent_of(pid)?, pid))) {
        children.entry(parent).or_default().push(pid);
    }
    let (mut found, mut next) = (ancestors.to_vec(), 0);
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(&parent.as_raw_pid()).unwrap_or_default());
        next += 1;
    }
    Ok(found.split_off(ancestors.len()))
}

/// Kills each process that was started with all of these variables, and its descendants.
pub(super) fn kill_marked(variables: &[(&str, String)]) -> io::Result<()> {
    let marks = Vec::from_iter(variables.iter().map(|(name, value)| format!("{name}={value}")));
    let has_marks =
        |environ: String| marks.iter().all(|it| environ.split('\0').any(|its| its == it));
    let mut killed = BTreeSet::new();
    // One of them may fork while the list is read.
    loop {
        let mut found =
            Vec::from_iter(all()?.filter(|it| read(*it, "environ").is_some_and(has_marks)));
        found.extend(descendants(&found)?);
        found.retain(|it| killed.insert(it.as_raw_pid()));
        if found.is_empty() {
            return Ok(());
        }
        found.into_iter().for_each(|it| _ = kill_process(it, Signal::KILL));
    }
}
