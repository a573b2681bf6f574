//! Choosing a container's processors, so that programs which count them see the lease's share.

use std::{
    fs::{self, File},
    io,
};

use crate::job::JobFolder;

const FILE: &str = "cpus";

/// Picks the CPUs that the fewest running containers use, as indices into the allowed CPUs.
pub(super) fn choose(folder: &JobFolder, cpu_millis: u32) -> io::Result<Vec<usize>> {
    let all = std::thread::available_parallelism()?.get();
    let leases = folder.path().with_file_name("");
    let turn = File::open(&leases)?;
    turn.lock()?;
    let others = fs::read_dir(leases)?.flatten().map(|it| JobFolder::at(it.path()));
    let others = others.filter(|it| it.container().exists());
    let taken = Vec::from_iter(others.filter_map(|it| it.read::<Vec<usize>>(FILE)).flatten());
    // Start at random, so that two daemons on one machine do not pick the same CPUs.
    let first = rand::random_range(0..all);
    let mut chosen = Vec::from_iter((first..all).chain(0..first));
    chosen.sort_by_cached_key(|number| taken.iter().filter(|it| *it == number).count());
    chosen.truncate(cpu_millis.div_ceil(1000).max(1) as usize);
    folder.replace(FILE, &chosen).map(|()| chosen)
}
