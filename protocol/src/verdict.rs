//! Defines the verdict, in which a verifier reports its audit of a host's hardware.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    B256, Evidence, Invalid, Label, Message, MessageError, PeerKey, printable, require,
    signed::{check_lifetime, check_validity},
};

/// How strong the evidence for a device is, from weakest to strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[derive(strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Level {
    /// The card is simulated.
    Simulated,
    /// Reported by NVML, and signed by the provider.
    Reported,
    /// The device did timed work, which was checked.
    Challenged,
    /// The device passed the challenge, and its chip signed a report that chains to NVIDIA's root.
    Attested,
}

impl Level {
    /// Each level, lowest first.
    pub const ALL: [Self; 4] = [Self::Simulated, Self::Reported, Self::Challenged, Self::Attested];
}

impl From<Evidence> for Level {
    fn from(evidence: Evidence) -> Self {
        match evidence {
            Evidence::Simulated => Self::Simulated,
            Evidence::Reported => Self::Reported,
        }
    }
}

impl FromStr for Level {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_named = |level: &Self| level.to_string().eq_ignore_ascii_case(text.trim());
        let why = "the levels are simulated, reported, challenged and attested";
        Self::ALL.into_iter().find(is_named).ok_or_else(|| Invalid(why.to_owned()))
    }
}

/// The result of one audit. It counts only for buyers who trust its signer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Verdict {
    /// Of one verifier's verdicts on one host, the one with the higher number wins.
    pub sequence: u64,
    /// In Unix seconds.
    pub issued_at: u64,
    /// In Unix seconds.
    pub expires_at: u64,
    /// The host's provider.
    pub provider: PeerKey,
    /// The host's name.
    pub host: Label,
    /// The devices that were checked, all at the same time.
    pub findings: Vec<Finding>,
    /// Why the host failed. The findings then only repeat the host's own claims.
    pub failure: Option<String>,
}

/// Devices of one shape.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Finding {
    /// The model that they were offered as.
    pub gpu: Label,
    /// The MIG profile, or none for whole cards.
    pub slice: Option<Label>,
    /// The memory that each was offered with.
    pub vram_mib: u64,
    /// How many devices.
    pub count: u32,
    /// The evidence level that they reached.
    pub level: Level,
    /// A lower bound on each device's billions of int8 operations a second, as the verifier timed.
    pub gops: u64,
    /// For attested cards, the SHA-256 of each chip's own public key.
    #[schema(value_type = Vec<String>)]
    pub chips: Vec<B256>,
}

impl Verdict {
    /// The maximum lifetime.
    pub const MAX_LIFETIME_S: u64 = 7 * 24 * 3600;
    /// The most findings.
    pub const MAX_FINDINGS: usize = 64;

    /// Checks that the verdict is valid at `now`.
    pub fn check_validity(&self, now: u64) -> Result<(), MessageError> {
        check_validity(self.issued_at, self.expires_at, now)
    }

    /// The chips of all its findings.
    pub fn chips(&self) -> impl Iterator<Item = B256> {
        self.findings.iter().flat_map(|finding| finding.chips.iter().copied())
    }
}

impl Message for Verdict {
    const KIND: u8 = 5;

    fn validate(&self) -> Result<(), Invalid> {
        check_lifetime(self.issued_at, self.expires_at, Self::MAX_LIFETIME_S)?;
        require((1..=Self::MAX_FINDINGS).contains(&self.findings.len()), || {
            format!("it does not have 1 to {} findings", Self::MAX_FINDINGS)
        })?;
        let is_printable = self.failure.as_ref().is_none_or(|why| *why == printable(why));
        require(is_printable, || "its failure is not one printable line")?;
        self.findings.iter().try_for_each(|finding| {
            let chips = if finding.level == Level::Attested { finding.count as usize } else { 0 };
            let names_all = finding.chips.len() == chips;
            require(names_all, || "a finding does not name one chip for each attested card")
        })
    }
}
