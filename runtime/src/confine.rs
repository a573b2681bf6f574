//! Drops a process's privileges before it runs an untrusted program.
//! wasmtime alone is not enough: a CUDA kernel is native code that can reach the process's memory.

use gpumart_guest::workdir;
use gpumart_protocol::{Limits, MIB};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::{
    config::RuntimeConfig,
    job::{Hardware, JobFolder},
};

/// The worker's own memory, mostly the compiler's, on top of the job's limit.
const OVERHEAD_BYTES: u64 = 4 << 30;
const MAX_OPEN_FILES: u64 = 1024;
/// Jobs run at a lower priority than the daemon, so that they cannot starve its payments.
const NICENESS: i32 = 10;

/// Errors are ignored, so an inherited limit that is already lower stays.
fn limit(resource: Resource, most: u64) {
    let _ = setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) });
}

pub(super) fn yield_to_daemon() {
    // A core dump would hold the job's secrets.
    limit(Resource::Core, 0);
    limit(Resource::Nofile, MAX_OPEN_FILES);
    let _ = rustix::process::nice(NICENESS);
}

/// Has the kernel end this process with the worker, so that no job runs unmetered.
pub(super) fn die_with_parent() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
}

/// Bounds what wasmtime's own limits do not see, such as the compiler.
pub(super) fn limit_memory(limits: &Limits) {
    limit(Resource::Data, (limits.memory_mib * MIB).saturating_add(OVERHEAD_BYTES));
}

/// Restricts this thread and its descendants to the lease's work folder and devices, with no
/// network or privileges. Returns whether the kernel could enforce that.
pub(super) fn restrict(
    folder: &JobFolder,
    hardware: &Hardware,
    config: &RuntimeConfig,
) -> anyhow::Result<bool> {
    let (uid, gid) = (rustix::process::geteuid(), rustix::process::getegid());
    // The folder may come from a container that ran as another user.
    workdir::chown_all(&folder.work(), (uid.as_raw(), gid.as_raw()))?;
    let minors = hardware.devices.iter().filter_map(|device| *config.cards.get(device)?);
    let node = |name: &str| config.driver_root.join("dev").join(name);
    let mut nodes = Vec::from_iter(minors.map(|minor| node(&format!("nvidia{minor}"))));
    let of_slice = hardware.instance.iter().flat_map(|instance| &instance.nodes);
    nodes.extend(of_slice.map(|node| node.on_host.clone()));
    if !nodes.is_empty() {
        nodes.extend(["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"].map(node));
    }
    Ok(kernel::restrict(folder, &nodes).inspect_err(|why| eprintln!("unconfined: {why:#}")).is_ok())
}

#[cfg(not(target_os = "linux"))]
mod kernel {
    pub(super) fn restrict(_: &super::JobFolder, _: &[std::path::PathBuf]) -> anyhow::Result<()> {
        anyhow::bail!("this is not Linux")
    }
}

#[cfg(target_os = "linux")]
mod kernel {
    use std::{
        collections::BTreeMap,
        env,
        fs::File,
        io,
        path::{Path, PathBuf},
    };

    use anyhow::ensure;
    use gpumart_guest::seccomp::refuse;
    use landlock::{
        ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
        Scope, make_bitflags, path_beneath_rules,
    };
    use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

    use super::JobFolder;

    /// What the driver's library reads.
    const SYSTEM: [&str; 7] =
        ["/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/proc", "/sys", "/dev/urandom"];
    /// Landlock covers neither connections to Unix sockets, such as the engine's, nor a file's
    /// mode and owner. The driver listens on a Unix socket, on which nothing need be accepted.
    const REFUSED_CALLS: &[i64] = &[
        libc::SYS_accept,
        libc::SYS_accept4,
        libc::SYS_execve,
        libc::SYS_execveat,
        libc::SYS_fchmod,
        libc::SYS_fchmodat,
        libc::SYS_fchownat,
        libc::SYS_io_uring_setup,
        libc::SYS_kill,
        libc::SYS_lsetxattr,
        libc::SYS_pidfd_open,
        libc::SYS_pidfd_send_signal,
        libc::SYS_rt_sigqueueinfo,
        libc::SYS_rt_tgsigqueueinfo,
        libc::SYS_sendmmsg,
        libc::SYS_sendmsg,
        libc::SYS_sendto,
        libc::SYS_setxattr,
        libc::SYS_tkill,
        libc::SYS_truncate,
        libc::SYS_unshare,
        FCHMODAT2,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chmod,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_fork,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_vfork,
    ];
    /// The syscall number is the same on every architecture.
    const FCHMODAT2: i64 = 452;
    const F_SETOWN_EX: u64 = 15;
    const FIOSETOWN: u64 = 0x8901;
    const SIOCSPGRP: u64 = 0x8902;
    const THREADS: &str = "/proc/self/task";

    pub(super) fn restrict(folder: &JobFolder, nodes: &[PathBuf]) -> anyhow::Result<()> {
        drop_capabilities()?;
        let all = AccessFs::from_all(ABI::V5);
        let libraries = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let readable = env::split_paths(&libraries).chain(SYSTEM.map(Into::into));
        let devices = nodes.iter().map(PathBuf::as_path).chain([Path::new("/dev/null")]);
        // The driver names its threads there. A Landlock rule on /proc lapses once the kernel
        // evicts the inode, so the folder is held open.
        std::mem::forget(File::open(THREADS)?);
        let naming = make_bitflags!(AccessFs::{WriteFile | Truncate});
        Ruleset::default()
            // Without this right, from Linux 5.19, a job could not move a file between folders.
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(AccessFs::Refer)?
            .set_compatibility(CompatLevel::BestEffort)
            .handle_access(all)?
            .scope(Scope::from_all(ABI::V6))?
            .create()?
            .add_rules(path_beneath_rules(readable, AccessFs::from_read(ABI::V5)))?
            .add_rules(path_beneath_rules(devices, all))?
            .add_rules(path_beneath_rules([THREADS], naming))?
            .add_rules(path_beneath_rules([folder.work()], all))?
            .restrict_self()?;

        let mut calls = BTreeMap::from_iter(REFUSED_CALLS.iter().map(|call| (*call, Vec::new())));
        let rule = |argument, test, value: u64| {
            let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?;
            anyhow::Ok(SeccompRule::new(vec![condition])?)
        };
        let is = |at, value| rule(at, SeccompCmpOp::Eq, value);
        let is_not = |at, value| rule(at, SeccompCmpOp::Ne, value);
        calls.extend([
            (libc::SYS_socket, vec![is_not(0, libc::AF_UNIX as u64)?]),
            // Forbid forks, so that the worker has only one process to kill.
            (libc::SYS_clone, vec![rule(0, SeccompCmpOp::MaskedEq(libc::CLONE_THREAD as u64), 0)?]),
            (libc::SYS_prctl, vec![is(0, libc::PR_SET_PDEATHSIG as u64)?]),
            // Before Linux 6.12, Landlock leaves these ways of ending another process.
            (libc::SYS_tgkill, vec![is_not(0, std::process::id().into())?]),
            (libc::SYS_prlimit64, vec![is_not(0, 0)?]),
            (libc::SYS_fcntl, vec![is(1, libc::F_SETOWN as u64)?, is(1, F_SETOWN_EX)?]),
            (libc::SYS_ioctl, vec![is(1, FIOSETOWN)?, is(1, SIOCSPGRP)?]),
        ]);
        // seccomp cannot read `clone3`'s flags. On `ENOSYS`, the C library falls back to `clone`.
        refuse([(libc::SYS_clone3, Vec::new())].into(), libc::ENOSYS)?;
        refuse(calls, libc::EPERM)?;
        // The driver looks for an MPS server, and goes on if there is no such socket.
        refuse([(libc::SYS_connect, Vec::new())].into(), libc::ENOENT)
    }

    #[allow(unsafe_code)]
    fn drop_capabilities() -> anyhow::Result<()> {
        const VERSION_3: u32 = 0x2008_0522;
        let (mut header, sets) = ([VERSION_3, 0], [0u32; 6]);
        // SAFETY: these have the layout of the call's header and of its two sets of three words.
        let result = unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()) };
        ensure!(result == 0, "cannot drop capabilities: {}", io::Error::last_os_error());
        Ok(())
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_job_that_has_taken_over_its_process_reaches_only_its_work_folder() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = JobFolder::at(scratch.path().to_owned());
        fs::create_dir(folder.work()).unwrap();
        let trusted = ["status.json", "site.json", "spec.json", "worker.lock", "paid"]
            .map(|name| folder.join(name));
        trusted.iter().for_each(|file| fs::write(file, "true").unwrap());
        // Landlock and seccomp restrict only the calling thread.
        let job = || {
            kernel::restrict(&folder, &[]).unwrap();
            fs::write(folder.work().join("result"), "r").unwrap();
            for file in &trusted {
                assert!(fs::write(file, "false").is_err(), "{file:?}");
                assert!(fs::remove_file(file).is_err(), "{file:?}");
            }
            assert!(fs::write(folder.container(), "").is_err());
            assert!(rustix::process::set_parent_process_death_signal(None).is_err());
            std::thread::spawn(|| ()).join().unwrap();
        };
        std::thread::scope(|scope| scope.spawn(job).join().unwrap());
        assert!(trusted.iter().all(|file| fs::read(file).unwrap() == b"true"));
    }
}
