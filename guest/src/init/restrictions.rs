//! Restrictions that init applies to itself, and that every process it starts inherits.

#[cfg(not(target_os = "linux"))]
pub(super) fn apply(_: &[usize], _: bool) -> anyhow::Result<()> {
    anyhow::bail!("this is not Linux")
}

/// NCCL preallocates its buffers in `/dev/shm`, some tens of MiB each, and fails if it cannot.
#[cfg(target_os = "linux")]
const MOST_PREALLOCATED: u64 = 256 << 20;

/// Call it on the thread that starts the job. `processors` are indices into its allowed CPUs.
#[cfg(target_os = "linux")]
pub(super) fn apply(processors: &[usize], may_preallocate: bool) -> anyhow::Result<()> {
    use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

    pin(processors);
    if may_preallocate {
        return Ok(());
    }
    // One large `fallocate` can fill a disk between two measurements. On `EOPNOTSUPP`, callers fall
    // back to writing, which takes time. Punching a hole only frees space, so it is allowed.
    let is_large =
        SeccompCondition::new(3, SeccompCmpArgLen::Qword, SeccompCmpOp::Gt, MOST_PREALLOCATED)?;
    let punches = SeccompCmpOp::MaskedEq(libc::FALLOC_FL_PUNCH_HOLE as u64);
    let allocates = SeccompCondition::new(1, SeccompCmpArgLen::Dword, punches, 0)?;
    let rule = SeccompRule::new(vec![allocates, is_large])?;
    crate::seccomp::refuse([(libc::SYS_fallocate, vec![rule])].into(), libc::EOPNOTSUPP)
}

/// Errors are ignored: the engine's CPU quota still applies, and the job just sees more CPUs.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn pin(processors: &[usize]) {
    // SAFETY: a set is plain bits, each call gets its true size, and each index is within it.
    unsafe {
        let [mut allowed, mut chosen]: [libc::cpu_set_t; 2] = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&allowed), &raw mut allowed);
        let possible = 0..8 * size_of_val(&allowed);
        let all = Vec::from_iter(possible.filter(|cpu| libc::CPU_ISSET(*cpu, &allowed)));
        let wanted = processors.iter().filter_map(|number| all.get(number % all.len().max(1)));
        wanted.for_each(|cpu| libc::CPU_SET(*cpu, &mut chosen));
        libc::sched_setaffinity(0, size_of_val(&chosen), &raw const chosen);
    }
}
