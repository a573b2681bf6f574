//! Works out a job's resource limits from its request and the offer.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Invalid, Job, Offer, require};

/// The limits that a buyer asks for. An omitted limit takes its default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs, reason = "the fields are those of `Limits`")]
pub struct RequestedLimits {
    pub seconds: Option<u64>,
    pub memory_mib: Option<u64>,
    pub disk_mib: Option<u64>,
    pub output_mib: Option<u64>,
}

/// The limits that a job runs under. Past any of them, it ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Running time.
    pub seconds: u64,
    /// All of its wasm memories and tables, or all of its container's memory.
    pub memory_mib: u64,
    /// Its work folder, and what it adds to its image.
    pub disk_mib: u64,
    /// Standard output and standard error together.
    pub output_mib: u64,
}

impl Limits {
    /// The longest lease: 30 days.
    pub const MAX_SECONDS: u64 = 30 * 24 * 3600;
    /// The most files and folders in a WASI job's work folder.
    pub const MAX_FILES: usize = 10_000;
    /// The most files and folders in a container's work folder, which may hold a data set.
    pub const MAX_CONTAINER_FILES: usize = 2_000_000;
}

/// All that a 32-bit program can address.
const WASM_MEMORY_MIB: u64 = 4096;
const WASM_DISK_MIB: u64 = 1024;
const WASM_OUTPUT_MIB: u64 = 64;
const CONTAINER_DISK_MIB: u64 = 256 * 1024;
/// An engine cannot start a container in less.
const MIN_CONTAINER_MEMORY_MIB: u64 = 32;
/// A container's log may take the lease's disk divided by this, up to `MAX_OUTPUT_MIB`.
const DISK_TO_OUTPUT_RATIO: u64 = 16;
const MAX_OUTPUT_MIB: u64 = 4096;

impl Job {
    /// Returns the job's limits on `count` of an offer's cards, capped by their share of the host.
    pub fn grant(&self, offer: &Offer, count: u32) -> Result<Limits, Invalid> {
        let grant = |name: &str, asked: Option<u64>, default: u64, least: u64, most: u64| {
            let limit = asked.unwrap_or(default.min(most));
            require((least..=most).contains(&limit), || {
                format!("a limit of {limit} {name} is outside this offer's {least} to {most}")
            })?;
            Ok(limit)
        };
        let [ram, disk] = [offer.ram_mib, offer.disk_mib].map(|n| n.saturating_mul(count.into()));
        let (memory, least_memory, default_disk, output) = match self.image {
            None => (WASM_MEMORY_MIB, 1, WASM_DISK_MIB, WASM_OUTPUT_MIB),
            Some(_) => {
                let output = (disk / DISK_TO_OUTPUT_RATIO).clamp(WASM_OUTPUT_MIB, MAX_OUTPUT_MIB);
                (ram, MIN_CONTAINER_MEMORY_MIB, CONTAINER_DISK_MIB, output)
            }
        };
        let (asked, time) = (self.limits, Limits::MAX_SECONDS);
        Ok(Limits {
            seconds: grant("seconds", asked.seconds, time, 1, time)?,
            memory_mib: grant("MiB of memory", asked.memory_mib, memory, least_memory, ram)?,
            disk_mib: grant("MiB of disk", asked.disk_mib, default_disk, 1, disk)?,
            output_mib: grant("MiB of output", asked.output_mib, output, 1, output)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sample;

    #[test]
    fn a_container_gets_the_leases_share_and_a_wasi_job_a_small_default() {
        let offer = sample::offer("H100", None, "2");
        let mib = |job: &Job, count| {
            job.grant(&offer, count).map(|l| [l.memory_mib, l.disk_mib, l.output_mib])
        };
        let mut job = Job::default();
        assert_eq!(mib(&job, 2), Ok([4096, 1024, 64]));
        job.image = "ubuntu".parse().ok();
        assert_eq!(mib(&job, 1), Ok([16_384, 102_400, 4096]));
        assert_eq!(mib(&job, 4), Ok([65_536, 262_144, 4096]));
        job.limits.memory_mib = Some(16_385);
        assert!(mib(&job, 1).unwrap_err().to_string().contains("32 to 16384"));
    }
}
