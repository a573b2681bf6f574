//! The buyer's volumes. Each has a record under its name, which says which lease holds its files.
//!
//! `payment` opens and renews those leases, `moving` replaces one by another, and `upkeep` does what
//! is due, in the engine. A record is changed only under its lock. A lease is deleted only once the
//! record lists it as discarded, so no crash and no lost file can make an only copy look like litter.

mod moving;
mod payment;
mod upkeep;

use std::{fs, io::ErrorKind::NotFound, path::PathBuf, time::Duration};

use anyhow::{Context, bail};
use gpumart_net::clock::{self, format_time};
use gpumart_protocol::{LeaseId, PeerKey, Usdc, printable, volume::KEEP_LAPSED_S};
use serde::{Deserialize, Serialize};

pub(crate) use self::payment::Offered;
pub use self::upkeep::VolumeView;
use crate::{
    buyer::Buyer,
    config::Config,
    files::{short_hash, write_durably},
    lock::Lock,
    spec::JobSpec,
    text::rough_time,
};

/// The size and the budget of a volume that a job names for the first time.
pub(crate) const DEFAULT_SIZE_MIB: u64 = 10 * 1024;
pub(crate) const DEFAULT_BUDGET: Usdc = Usdc::from_micros(10_000_000);
/// A volume is renewed well before this, so only one that cannot be is warned of.
const WARNING_S: u64 = 3 * 24 * 3600;
/// A host that has been silent for this long past the paid time is asked no more.
const GIVE_UP_S: u64 = 30 * 24 * 3600;
const LOCK_POLL: Duration = Duration::from_millis(50);

/// The limits of what a volume may cost.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct VolumeLimits {
    /// The most to spend on it in all.
    pub budget: Usdc,
    /// The time after which it is not renewed, in Unix seconds.
    pub until: Option<u64>,
}

/// It holds a stopped box's secrets, so it has no `Debug`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct VolumeRecord {
    pub(crate) name: String,
    /// The lease that holds its files. With none, the record is kept only for its `discarded`.
    pub(crate) lease: Option<LeaseId>,
    pub(crate) limits: VolumeLimits,
    /// How to start the box whose disk it is.
    pub(crate) stopped: Option<JobSpec>,
    /// The lease whose files have yet to move into that one.
    source: Option<LeaseId>,
    /// Each lease that counts toward its budget.
    paid: Vec<LeaseId>,
    /// The leases that are to be deleted.
    discarded: Vec<LeaseId>,
    paid_until: u64,
    lapsed_at: Option<u64>,
    /// Whether its host has ended it, so that it cannot be renewed.
    is_evicted: bool,
    /// Why its upkeep last failed.
    problem: Option<String>,
}

impl VolumeRecord {
    /// Whether the engine has work with it, now or later.
    pub(crate) fn is_open(&self, now: u64) -> bool {
        let until = self
            .lapsed_at
            .map_or(self.paid_until.saturating_add(GIVE_UP_S), |at| at + KEEP_LAPSED_S);
        !self.discarded.is_empty() || (self.lease.is_some() && now < until)
    }

    /// Whether some of that work is overdue.
    pub(crate) fn is_unsettled(&self, now: u64) -> bool {
        let is_running_out =
            self.lease.is_some() && self.lapsed_at.is_none() && self.paid_until < now + 60;
        !self.discarded.is_empty()
            || self.source.is_some()
            || (is_running_out && now < self.paid_until + 3600)
    }

    fn title(&self) -> String {
        let what = if self.stopped.is_some() { "the disk of box" } else { "volume" };
        format!("{what} `{}`", printable(&self.name))
    }

    /// Says that it has lapsed or soon will, and what can be done.
    fn warning(&self, now: u64) -> Option<String> {
        let (title, name) = (self.title(), printable(&self.name));
        let why = self.problem.as_ref().map(|it| format!(": {it}")).unwrap_or_default();
        let renew = format!("`gpumart volumes extend {name}` raises its --budget or its --for");
        let revive = if self.is_evicted { String::new() } else { format!(", and {renew}") };
        self.lease?;
        Some(match self.lapsed_at {
            None if self.paid_until > now + WARNING_S => return None,
            None if self.paid_until < now => {
                format!("{title} was paid for only until {}{why}", format_time(self.paid_until))
            }
            None => {
                format!("{title} lapses in {}{why}\n  {renew}", rough_time(self.paid_until - now))
            }
            Some(at) if now < at + KEEP_LAPSED_S => format!(
                "{title} lapsed at {}{why}\n  until {}, `gpumart cp {name}: DIR` fetches it{revive}",
                format_time(at),
                format_time(at + KEEP_LAPSED_S)
            ),
            Some(at) => format!(
                "{title} lapsed at {}, and its files are gone\n  `gpumart volumes delete {name}` frees its name",
                format_time(at)
            ),
        })
    }

    /// Its lease, unless that has lapsed.
    pub(crate) fn usable(&self) -> anyhow::Result<LeaseId> {
        match (self.lease, self.lapsed_at) {
            (None, _) => bail!(
                "you have no volume `{}`\n  `gpumart volumes` lists them",
                printable(&self.name)
            ),
            (_, Some(_)) => bail!("{}", self.warning(clock::now()).unwrap_or_default()),
            (Some(lease), None) => Ok(lease),
        }
    }
}

impl Config {
    fn volume_file(&self, name: &str) -> anyhow::Result<PathBuf> {
        let folder = self.jobs_folder()?.join("volumes");
        fs::create_dir_all(&folder)?;
        Ok(folder.join(short_hash(name)).with_extension("json"))
    }

    /// Reads a record without its lock.
    pub(crate) fn volume(&self, name: &str) -> anyhow::Result<Option<VolumeRecord>> {
        read(&self.volume_file(name)?)
    }

    /// The records that can be read, by name.
    pub(crate) fn volumes(&self) -> Vec<VolumeRecord> {
        let files = self.jobs_folder().ok().and_then(|it| fs::read_dir(it.join("volumes")).ok());
        let paths = files.into_iter().flatten().flatten().map(|it| it.path());
        let paths = paths.filter(|it| it.extension().is_some_and(|it| it == "json"));
        let load = |path: PathBuf| read(&path).inspect_err(|why| tracing::warn!("{why:#}")).ok()?;
        let mut all = Vec::from_iter(paths.filter_map(load));
        all.sort_by(|one, other| one.name.cmp(&other.name));
        all
    }

    pub(crate) fn has_open_volumes(&self) -> bool {
        self.volumes().iter().any(|it| it.is_open(clock::now()))
    }

    /// A sentence for each volume that is about to lapse, or has lapsed and can still be saved.
    pub fn volume_warnings(&self) -> Vec<String> {
        let now = clock::now();
        self.volumes()
            .iter()
            .filter(|it| it.is_open(now))
            .filter_map(|it| it.warning(now))
            .collect()
    }
}

fn read(path: &std::path::Path) -> anyhow::Result<Option<VolumeRecord>> {
    match fs::read(path) {
        Err(error) if error.kind() == NotFound => Ok(None),
        // A parser's own message could quote a secret.
        text => serde_json::from_slice(&text?)
            .ok()
            .with_context(|| format!("{} is damaged", path.display())),
    }
}

/// A volume's record, under its lock.
pub(crate) struct Volume<'a> {
    buyer: &'a Buyer,
    pub(crate) record: VolumeRecord,
    /// Only one that is just looked at has none.
    _lock: Option<Lock>,
}

impl Buyer {
    fn try_lock_volume(&self, name: &str) -> anyhow::Result<Option<Volume<'_>>> {
        let _lock @ Some(_) = Lock::take(&self.config.volume_file(name)?.with_extension("lock"))?
        else {
            return Ok(None);
        };
        let record = self.config.volume(name)?.unwrap_or_else(|| VolumeRecord {
            name: name.into(),
            lease: None,
            limits: VolumeLimits { budget: DEFAULT_BUDGET, until: None },
            stopped: None,
            source: None,
            paid: Vec::new(),
            discarded: Vec::new(),
            paid_until: 0,
            lapsed_at: None,
            is_evicted: false,
            problem: None,
        });
        Ok(Some(Volume { buyer: self, record, _lock }))
    }

    /// Waits for a name's lock. Its record has no lease if there is no such volume.
    pub(crate) async fn lock_volume(&self, name: &str) -> anyhow::Result<Volume<'_>> {
        loop {
            match self.try_lock_volume(name)? {
                Some(volume) => return Ok(volume),
                None => tokio::time::sleep(LOCK_POLL).await,
            }
        }
    }

    /// Whether a name is that of a stopped box.
    pub(crate) fn is_stopped(&self, name: &str) -> anyhow::Result<bool> {
        Ok(self.config.volume(name)?.is_some_and(|it| it.lease.is_some() && it.stopped.is_some()))
    }
}

impl Volume<'_> {
    fn save(&self) -> anyhow::Result<()> {
        let path = self.buyer.config.volume_file(&self.record.name)?;
        if self.record.lease.is_none() && self.record.discarded.is_empty() {
            return fs::remove_file(path).or_else(|error| {
                if error.kind() == NotFound { Ok(()) } else { Err(error.into()) }
            });
        }
        write_durably(&path, &self.record)
    }

    /// Gives up its files.
    fn discard(&mut self) -> anyhow::Result<()> {
        let VolumeRecord { lease, discarded, stopped, source, lapsed_at, paid, limits, .. } =
            &mut self.record;
        discarded.extend(lease.take());
        (*stopped, *source, *lapsed_at, *paid) = Default::default();
        *limits = VolumeLimits { budget: DEFAULT_BUDGET, until: None };
        self.save()
    }

    /// Its provider and its size.
    pub(crate) async fn place(&self) -> anyhow::Result<(PeerKey, u64)> {
        let lease = self.buyer.reload(self.record.usable()?).await?;
        Ok((lease.record.provider, self.buyer.terms(&lease)?.limits.disk_mib))
    }
}
