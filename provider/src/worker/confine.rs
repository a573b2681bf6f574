//! What a worker gives up before it runs a stranger's program.
//!
//! wasmtime confines the program. This confines the process, since a CUDA kernel is native code
//! that can reach the memory of the process that launched it.

use gpumart_protocol::{Limits, MIB};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::{
    job::{Hardware, JobFolder},
    site::Site,
};

/// The worker's own memory, mostly the compiler's, on top of the job's limit.
const OVERHEAD_BYTES: u64 = 4 << 30;
const MAX_OPEN_FILES: u64 = 1024;
/// Jobs yield the processor to the daemon, so that they cannot starve its payments.
const NICENESS: i32 = 10;

/// A limit that the daemon already has lower stays as it is.
fn limit(resource: Resource, most: u64) {
    let _ = setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) });
}

pub(super) fn yield_to_daemon() {
    // A core dump would hold the job's secrets.
    limit(Resource::Core, 0);
    limit(Resource::Nofile, MAX_OPEN_FILES);
    let _ = rustix::process::nice(NICENESS);
}

/// Bounds what wasmtime's own limits do not see, such as the compiler.
pub(super) fn limit_memory(limits: &Limits) {
    limit(Resource::Data, (limits.memory_mib * MIB).saturating_add(OVERHEAD_BYTES));
}

/// Leaves this thread and all that it starts with the lease's own files and devices, and no
/// network or privilege. Says whether the kernel could enforce that.
pub(super) fn enclose(
    folder: &JobFolder,
    hardware: &Hardware,
    site: &Site,
) -> anyhow::Result<bool> {
    let (uid, gid) = (rustix::process::geteuid(), rustix::process::getegid());
    // The folder may come from a container, whose user was another.
    crate::workdir::hand_over(&folder.work(), (uid.as_raw(), gid.as_raw()))?;
    let minors = hardware.devices.iter().filter_map(|device| *site.cards.get(device)?);
    let mut nodes: Vec<String> = minors.map(|minor| format!("/dev/nvidia{minor}")).collect();
    let of_slice = hardware.instance.iter().flat_map(|instance| &instance.nodes);
    nodes.extend(of_slice.map(|node| node.on_host.display().to_string()));
    if !nodes.is_empty() {
        nodes.extend(["/dev/nvidiactl", "/dev/nvidia-uvm"].map(str::to_owned));
    }
    Ok(kernel::enclose(folder, &nodes).inspect_err(|why| eprintln!("unconfined: {why:#}")).is_ok())
}

#[cfg(not(target_os = "linux"))]
mod kernel {
    pub(super) fn enclose(_: &super::JobFolder, _: &[String]) -> anyhow::Result<()> {
        anyhow::bail!("this is not Linux")
    }
}

#[cfg(target_os = "linux")]
mod kernel {
    use std::{env, io};

    use anyhow::ensure;
    use landlock::{
        ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
        Scope, make_bitflags, path_beneath_rules,
    };
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

    use super::JobFolder;

    /// What the driver's library reads.
    const SYSTEM: [&str; 7] =
        ["/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/proc", "/sys", "/dev/urandom"];
    /// Landlock covers neither connections to Unix sockets, such as the engine's, nor a file's
    /// mode and owner.
    const REFUSED_CALLS: &[i64] = &[
        libc::SYS_connect,
        libc::SYS_execve,
        libc::SYS_execveat,
        libc::SYS_fchmod,
        libc::SYS_fchmodat,
        libc::SYS_fchownat,
        libc::SYS_io_uring_setup,
        libc::SYS_kill,
        libc::SYS_listen,
        libc::SYS_lsetxattr,
        libc::SYS_sendto,
        libc::SYS_setxattr,
        libc::SYS_unshare,
        FCHMODAT2,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chmod,
    ];
    /// The same on every architecture.
    const FCHMODAT2: i64 = 452;

    pub(super) fn enclose(folder: &JobFolder, nodes: &[String]) -> anyhow::Result<()> {
        drop_capabilities()?;
        let all = AccessFs::from_all(ABI::V5);
        // No links or folders beside `work`, through which the daemon could be misled.
        let plain_files = make_bitflags!(AccessFs::{
            ReadFile | ReadDir | WriteFile | Truncate | MakeReg | RemoveFile
        });
        let libraries = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let readable = env::split_paths(&libraries).chain(SYSTEM.map(Into::into));
        // The driver names its threads through /proc/self.
        let devices = nodes.iter().map(String::as_str).chain(["/dev/null", "/proc/self"]);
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
            .add_rules(path_beneath_rules([&folder.0], plain_files))?
            .add_rules(path_beneath_rules([folder.work()], all))?
            .restrict_self()?;

        let calls = REFUSED_CALLS.iter().map(|call| (*call, Vec::new())).collect();
        let (refuse, arch) = (SeccompAction::Errno(libc::EPERM as u32), env::consts::ARCH);
        let filter = SeccompFilter::new(calls, SeccompAction::Allow, refuse, arch.try_into()?)?;
        Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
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
