//! The settings that `provide set` changes in a running daemon, and the file that keeps them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{self, Write},
    path::Path,
};

use anyhow::{Context, bail, ensure};
use gpumart_net::clock;
use gpumart_protocol::{Label, Usdc};
use serde::{Deserialize, Serialize};

use crate::prices::{Rates, auto::AutoPrice};

const FILE: &str = "settings.json";
const VERSION: u32 = 1;

/// The on-demand price of a whole card.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AskingPrice {
    /// It stays as it is.
    Fixed(Usdc),
    /// It follows the host's use and the market.
    Auto {
        /// The least that it can be.
        floor: Usdc,
    },
}

/// The settings that are both flags of the daemon and of `provide set`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// The price on demand.
    pub price: Option<AskingPrice>,
    /// The least spot bid.
    pub spot_price: Option<Usdc>,
    /// The price by reservation.
    pub reserved_price: Option<Usdc>,
    /// The UUIDs of the cards that are not sold.
    pub kept: BTreeSet<Label>,
    /// When the host leaves the market, in Unix seconds.
    pub until: Option<u64>,
}

impl Settings {
    /// An automatic price counts as its floor here.
    pub(crate) fn rates(&self) -> Rates {
        let price = self.price.map(|(AskingPrice::Fixed(it) | AskingPrice::Auto { floor: it })| it);
        Rates { price, spot: self.spot_price, reserved: self.reserved_price }
    }

    pub(crate) fn floor(&self) -> Option<Usdc> {
        if let Some(AskingPrice::Auto { floor }) = self.price { Some(floor) } else { None }
    }
}

/// One change of a setting.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Change {
    /// Goes back to the daemon's flags.
    Reset,
    Price(AskingPrice),
    /// Changes the floor of a price that is automatic already.
    Floor(Usdc),
    SpotPrice(Option<Usdc>),
    ReservedPrice(Option<Usdc>),
    /// Takes a card off the market, by its index or its UUID. Its leases end at the deadline.
    Keep {
        card: String,
        deadline: Option<u64>,
    },
    Sell(String),
    Until(Option<u64>),
}

/// All that the operator has set.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stored {
    version: u32,
    /// The flags of the daemon's latest start.
    flags: Settings,
    /// That start's `--until` as it was typed, since a length gives another time at each start.
    #[serde(default)]
    until_flag: String,
    pub(crate) current: Settings,
    /// When the leases on each kept card end.
    pub(crate) recalls: BTreeMap<Label, u64>,
    /// When the leases of a host that is being drained end.
    pub(crate) drain_deadline: Option<u64>,
    pub(crate) auto: BTreeMap<Label, AutoPrice>,
}

impl Stored {
    /// Reads the file in a provider's folder. A flag that differs from that of the last start is
    /// the operator's latest word, so it replaces what was set.
    pub(crate) fn open(folder: &Path, flags: Settings, until_flag: &str) -> anyhow::Result<Self> {
        let path = folder.join(FILE);
        let old = Self::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        fn pick<T: PartialEq + Clone>(flag: &T, old_flag: T, set: T) -> T {
            if *flag == old_flag { set } else { flag.clone() }
        }
        let Self { flags: was, current: set, .. } = old.clone();
        // A daemon that restarts after its time must still come up, to claim what it has earned.
        let is_new_and_past = flags.until != was.until && flags.until.is_some_and(has_passed);
        ensure!(!is_new_and_past, "the time of --until has passed");
        let is_until_set = set.until != was.until && !set.until.is_some_and(has_passed);
        let (added, removed) = (&flags.kept - &was.kept, &was.kept - &flags.kept);
        let current = Settings {
            price: pick(&flags.price, was.price, set.price),
            spot_price: pick(&flags.spot_price, was.spot_price, set.spot_price),
            reserved_price: pick(&flags.reserved_price, was.reserved_price, set.reserved_price),
            kept: &(&set.kept | &added) - &removed,
            until: match is_until_set && until_flag == old.until_flag {
                true => set.until,
                false => pick(&flags.until, was.until, set.until),
            },
        };
        if current != flags {
            let undo = "`gpumart provide set --reset` undoes that";
            tracing::warn!("what was set with `provide set` overrules the flags: {undo}");
        }
        let (old_floor, until_flag) = (old.current.floor(), until_flag.to_owned());
        let mut new = Self { version: VERSION, flags, until_flag, current, ..old };
        new.drop_unused(old_floor);
        Ok(new)
    }

    fn read(path: &Path) -> anyhow::Result<Self> {
        let value: serde_json::Value = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            bytes => serde_json::from_slice(&bytes?)?,
        };
        let version = &value["version"];
        ensure!(*version == VERSION, "it has version {version}, and this gpumart reads {VERSION}");
        Ok(serde_json::from_value(value)?)
    }

    /// Syncs the file, since a card that was taken back must not be sold again after a power cut.
    pub(crate) fn save(&self, folder: &Path) -> anyhow::Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(&serde_json::to_vec_pretty(self)?)?;
        draft.as_file().sync_all()?;
        draft.persist(folder.join(FILE))?;
        Ok(fs::File::open(folder)?.sync_all()?)
    }

    /// `uuid_of` finds a card by its index or its UUID.
    pub(crate) fn change(
        &mut self,
        change: Change,
        uuid_of: impl Fn(&str) -> anyhow::Result<Label>,
    ) -> anyhow::Result<()> {
        let (old_floor, current) = (self.current.floor(), &mut self.current);
        match change {
            Change::Reset => {
                // Going back to a time that has passed would end every lease with no notice.
                let is_past = self.flags.until.is_some_and(has_passed);
                let until = if is_past { current.until } else { self.flags.until };
                *current = Settings { until, ..self.flags.clone() };
            }
            Change::Price(price) => current.price = Some(price),
            Change::Floor(floor) if current.floor().is_some() => {
                current.price = Some(AskingPrice::Auto { floor });
            }
            Change::Floor(_) => bail!("a floor is for an automatic price: add --price auto"),
            Change::SpotPrice(price) => current.spot_price = price,
            Change::ReservedPrice(price) => current.reserved_price = price,
            Change::Keep { card, deadline } => {
                let uuid = uuid_of(&card)?;
                self.recalls.extend(deadline.map(|at| (uuid.clone(), at)));
                current.kept.insert(uuid);
            }
            Change::Sell(card) => _ = current.kept.remove(&uuid_of(&card)?),
            Change::Until(time) => current.until = time,
        }
        self.drop_unused(old_floor);
        Ok(())
    }

    /// A price that only a higher floor held up, as after a typo, starts anew.
    fn drop_unused(&mut self, old_floor: Option<Usdc>) {
        self.recalls.retain(|card, _| self.current.kept.contains(card));
        let floor = self.current.floor();
        let lowered = old_floor.filter(|old| Some(*old) > floor);
        self.auto.retain(|_, it| floor.is_some() && !lowered.is_some_and(|old| it.rests_on(old)));
    }
}

fn has_passed(time: u64) -> bool {
    time <= clock::now()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(price: &str) -> Option<AskingPrice> {
        Some(AskingPrice::Fixed(price.parse().unwrap()))
    }

    #[test]
    fn a_change_outlasts_a_restart_unless_its_flag_has_changed() {
        let folder = tempfile::tempdir().unwrap();
        let start = |price| {
            let flags = Settings { price: at(price), ..Settings::default() };
            let stored = Stored::open(folder.path(), flags, "").unwrap();
            stored.save(folder.path()).map(|()| stored).unwrap()
        };
        let (mut stored, named) = (start("1"), |name: &str| Ok(Label::lossy(name)));
        stored.change(Change::Price(at("2").unwrap()), named).unwrap();
        stored.change(Change::Keep { card: "a".into(), deadline: Some(9) }, named).unwrap();
        stored.save(folder.path()).unwrap();
        assert_eq!(start("1"), stored);

        let mut changed = start("3");
        assert_eq!((changed.current.price, changed.current.kept.len()), (at("3"), 1));
        assert_eq!(start("3"), changed);
        changed.change(Change::Reset, named).unwrap();
        assert!(changed.current.kept.is_empty() && changed.recalls.is_empty());

        fs::write(folder.path().join(FILE), r#"{"version": 2}"#).unwrap();
        let error = Stored::open(folder.path(), Settings::default(), "").unwrap_err();
        assert!(format!("{error:#}").contains("it has version 2"));
    }

    /// Starts with these flags, makes the changes, and returns what then holds.
    fn run(folder: &Path, flags: Settings, until: &str, changes: &[Change]) -> Stored {
        let mut stored = Stored::open(folder, flags, until).unwrap();
        for change in changes {
            stored.change(change.clone(), |name| Ok(Label::lossy(name))).unwrap();
        }
        stored.save(folder).map(|()| stored).unwrap()
    }

    #[test]
    fn a_time_to_leave_counts_from_each_start_unless_it_was_set_and_never_goes_back() {
        let (folder, soon) = (tempfile::tempdir().unwrap(), clock::now() + 999);
        let leaving = |at| Settings { until: Some(at), ..Settings::default() };
        let until =
            |at, text, changes| run(folder.path(), leaving(at), text, changes).current.until;
        assert_eq!(until(soon, "12h", &[]), Some(soon));
        assert_eq!(until(soon + 1, "12h", &[]), Some(soon + 1));
        assert_eq!(until(soon + 2, "12h", &[Change::Until(None)]), None);
        assert_eq!(until(soon + 3, "12h", &[]), None);
        assert_eq!(until(soon + 4, "6h", &[Change::Until(Some(1))]), Some(1));
        assert_eq!(until(soon + 5, "6h", &[]), Some(soon + 5));

        assert!(Stored::open(folder.path(), leaving(1), "1970-01-01").is_err());
        let mut left = Stored::read(&folder.path().join(FILE)).unwrap();
        (left.flags, left.current) = (leaving(1), leaving(1));
        left.save(folder.path()).unwrap();
        assert_eq!(until(1, "1970-01-01", &[]), Some(1));
        assert_eq!(until(1, "1970-01-01", &[Change::Until(None), Change::Reset]), None);
    }

    #[test]
    fn a_card_that_was_taken_back_stays_so_with_its_deadline() {
        let folder = tempfile::tempdir().unwrap();
        let cards = |names: &str| BTreeSet::from_iter(names.split(',').map(Label::lossy));
        let keeping = |names| Settings { kept: cards(names), ..Settings::default() };
        let twice = [Some(9), None].map(|deadline| Change::Keep { card: "b".into(), deadline });
        run(folder.path(), keeping("a"), "", &twice);
        let stored = run(folder.path(), keeping("c"), "", &[]);
        assert_eq!(stored.current.kept, cards("b,c"));
        assert_eq!(stored.recalls, [(Label::lossy("b"), 9)].into());
    }
}
