//! The JSON bodies of the lease API.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

pub use crate::tree::{FileEntry, FileKind};
use crate::{B256, Document, Hidden, Job, Label, LeaseId, Login, OfferId, Usdc, Window, WorkPath};

/// The most standard input that one job can be sent.
pub const MAX_STDIN_BYTES: u64 = 256 << 20;
/// The most standard input in one request.
pub const MAX_STDIN_CHUNK_BYTES: usize = 1 << 20;

/// Asks for a lease.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateLease {
    /// The offer to take.
    pub offer: OfferId,
    /// How much time the first payment buys.
    pub seconds: u64,
    /// What to run.
    pub job: Job,
    /// How many cards, on each host.
    #[serde(default = "one")]
    pub count: u32,
    /// How many hosts: the offer's own, and others like it in the same cluster.
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub nodes: u32,
    /// Whether to wait for uploads before the job starts.
    #[serde(default)]
    pub hold: bool,
    /// For a spot lease, what it pays for an hour of each card.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bid: Option<Usdc>,
    /// For a reserved lease, the time to reserve.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reserve: Option<Window>,
    /// The version of this API that the buyer needs. A host with an older one gives no quote.
    #[serde(default = "one")]
    pub min_api_version: u32,
}

impl CreateLease {
    /// This API's version, which rises when a route is added that a paid lease may need.
    pub const API_VERSION: u32 = 4;
    /// The most hosts of one lease.
    pub const MAX_NODES: u32 = 16;
    /// Names the wallet that would pay, so that the buyer learns of a refusal before it signs.
    pub const PAYER_HEADER: &str = "gpumart-payer";
    /// Gives the minimum charge that the buyer saw announced, which applies even if it has risen.
    pub const MIN_CHARGE_HEADER: &str = "gpumart-min-charge";
    /// Gives the image's compressed size, so that a host too slow to pull it gives no quote.
    pub const IMAGE_BYTES_HEADER: &str = "gpumart-image-bytes";

    /// Gives a reservation's upload size, so that a host with no room to store it gives no quote.
    pub const UPLOAD_BYTES_HEADER: &str = "gpumart-upload-bytes";

    /// How many cards in all.
    pub fn cards(&self) -> u32 {
        self.count.saturating_mul(self.nodes)
    }
}

fn one() -> u32 {
    1
}

fn is_one(count: &u32) -> bool {
    *count == 1
}

/// Buys more time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExtendLease {
    /// How many seconds to add.
    pub seconds: u64,
}

/// Raises a job's time limit. The time must still be paid for.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RaiseLimit {
    /// The new limit, from the job's start.
    pub seconds: u64,
}

/// Derives a lease's keeper token from its token. That one can only read the status and extend.
pub fn keeper_token(token: &str) -> String {
    hex::encode(Sha256::new().chain_update("gpumart keeper token\0").chain_update(token).finalize())
}

/// One run of the job of a lease that `runs_tasks`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TaskRequest {
    /// Its place among the lease's tasks, from 1. A request that repeats a number starts nothing.
    pub number: u64,
    /// Added to the job's environment.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Its time limit. A task that passes it ends the lease.
    #[serde(default)]
    pub seconds: Option<u64>,
}

/// A lease's newest task.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TaskStatus {
    /// Its number, or 0 before the first has started.
    pub number: u64,
    /// Where its output begins in the framed log.
    pub log_offset: u64,
    /// Its exit code, once it has run to its end. A task that the lease's end cut short has none.
    pub exit_code: Option<i32>,
    /// How long it ran, once it has an exit code.
    pub ms: u64,
}

impl TaskStatus {
    /// The exit code of a task that passed its time limit, as from `timeout(1)`.
    pub const TIMED_OUT: i32 = 124;
}

/// A lease's state. It only moves forward through these values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[derive(strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum LeaseState {
    /// Waiting for uploads.
    Held,
    /// Compiling the program, or pulling the image.
    Starting,
    /// The job is running, and its time is billed.
    Running,
    /// The hardware is free again. A receipt follows.
    Ended,
}

/// A lease, as its provider reports it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LeaseStatus {
    /// The lease.
    pub id: LeaseId,
    /// The bearer token for all later calls. Only the response that creates the lease has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    /// The lease's state.
    pub state: LeaseState,
    /// The metered time.
    pub seconds: u64,
    /// The time that has been paid for.
    pub paid_seconds: u64,
    /// Whether it is waiting for its reserved time, or for a pre-empted spot job to end.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub waiting: bool,
    /// Whether it is a spot lease that has been given notice.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub preempted: bool,
    /// When the host's owner will end it, in Unix seconds, as for maintenance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ends_at: Option<u64>,
    /// The progress of the image pull, while one is running.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pull: Option<Pull>,
    /// The share of the job's time so far in which its devices were busy, in percent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mean_utilization: Option<u8>,
    /// The most memory that any one of its devices has had in use so far.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_memory_mib: Option<u64>,
    /// The lease that is using it, if it is a volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub writer: Option<LeaseId>,
    /// The signed [`Terms`](crate::Terms).
    pub terms: Document,
    /// The signed [`Receipt`](crate::Receipt), once the lease is settled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub receipt: Option<Document>,
}

/// A pull's progress, over the layers whose sizes are known so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Pull {
    /// The bytes downloaded so far.
    pub bytes: u64,
    /// The bytes to download in all.
    pub total_bytes: u64,
}

/// Asks each of a lease's cards for a signed report.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AskReports {
    /// A fresh random value. The nonce is derived from it and the provider's key.
    #[schema(value_type = String, pattern = "^0x[0-9a-f]{64}$")]
    pub salt: B256,
}

/// The reports of a lease's cards, in the order of its terms.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Reports {
    /// One for each card.
    pub reports: Vec<SignedReport>,
}

/// What a chip in confidential-compute mode has signed.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SignedReport {
    /// The SPDM request and response.
    #[serde(with = "hex")]
    #[schema(value_type = String)]
    pub report: Vec<u8>,
    /// The chip's certificates, in PEM.
    pub chain: String,
}

/// What a lease's devices are doing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Metrics {
    /// One reading for each device, in the order of the terms.
    pub devices: Vec<Reading>,
    /// The mean utilization over the job's running time so far, in percent.
    pub mean_utilization: Option<u8>,
}

/// One device's latest figures. A figure that the driver does not report is null, never 0.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Reading {
    /// The device, as the terms name it.
    pub device: Label,
    /// The share of the latest sample period in which it was busy, in percent.
    pub utilization: Option<u8>,
    /// Its memory in use.
    pub memory_used_mib: Option<u64>,
    /// All of its memory.
    pub memory_mib: Option<u64>,
    /// The power draw of its whole card.
    pub power_watts: Option<u32>,
    /// The temperature of its whole card.
    pub temperature_celsius: Option<u32>,
}

impl Reading {
    /// The mean utilization of some devices, if that is known for each.
    pub fn mean_utilization(readings: &[Self]) -> Option<u8> {
        let all: Option<usize> = readings.iter().map(|it| it.utilization.map(usize::from)).sum();
        Some(all?.checked_div(readings.len())? as u8)
    }

    /// Creates a reading with no figures.
    pub fn unknown(device: Label) -> Self {
        let (utilization, memory_used_mib, memory_mib, power_watts, temperature_celsius) =
            Default::default();
        Self { device, utilization, memory_used_mib, memory_mib, power_watts, temperature_celsius }
    }
}

/// Asks for the files of another lease on the same host.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TakeWork {
    /// The lease.
    pub lease: LeaseId,
    /// Its token.
    pub token: String,
}

/// Asks for a public route to one of a container's ports.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateShare {
    /// The container's port.
    pub port: u16,
}

/// A route to one port of a container, which needs no token.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Share {
    /// The container's port.
    pub port: u16,
    /// The secret in its route, `/v1/shares/{key}/`.
    pub key: String,
}

/// A job's variables and registry login, sent separately by a buyer who checks the hardware first.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobSecrets {
    /// As a job's `secrets`.
    pub secrets: BTreeMap<String, Hidden>,
    /// As a job's `env`.
    pub env: BTreeMap<String, String>,
    /// As a job's `registry`.
    pub registry: Option<Login>,
}

impl<T> Default for Page<T> {
    fn default() -> Self {
        Self { items: Vec::new(), next: None }
    }
}

/// One page of a list.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Page<T> {
    /// This page's items.
    pub items: Vec<T>,
    /// What to pass as `cursor` for the next page, if there is one.
    pub next: Option<String>,
}

/// A page of a work folder's manifest.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct FileList {
    /// The entries. A WASI job's entries always fit on one page.
    #[serde(flatten)]
    pub page: Page<FileEntry>,
    /// How many are left out: special files, names that no [`WorkPath`] can hold, and without
    /// `tree`, links.
    pub omitted: usize,
    /// The first few of those, made printable.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub omitted_names: Vec<String>,
    /// Whether the host has deleted some of an ended lease's files, to make room.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub trimmed: bool,
}

/// Changes a work folder's structure and metadata, but not the content of its files.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ChangeTree {
    /// The paths to delete first. A folder is deleted only if it is empty.
    pub remove: Vec<WorkPath>,
    /// Folders and links to create, and existing files, in order. Each gets its mode and time.
    pub entries: Vec<FileEntry>,
}

impl ChangeTree {
    /// The most paths in one request.
    pub const MAX_PATHS: usize = 1000;
}

impl Share {
    /// The header in which a service's gateway states the URL that its client used for the share.
    pub const BASE_HEADER: &str = "gpumart-share-url";

    /// Whether some text could be a share's key, and so is safe as a part of a URL.
    pub fn is_key(text: &str) -> bool {
        text.len() <= 128 && text.bytes().all(|it| it.is_ascii_alphanumeric())
    }
}
