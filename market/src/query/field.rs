//! Defines the fields that a query can test, and reads their values from a listing.

use gpumart_protocol::{Label, Level, OfferId, PeerKey};

use crate::{Listing, kind::OfferKind, name::GpuName};

/// A property of an offer or of its host.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Field {
    Type,
    Gpu,
    Vendor,
    Slice,
    Vram,
    Capability,
    Flops,
    Bandwidth,
    Confidential,
    Count,
    Rentable,
    Rented,
    Available,
    Preempts,
    Price,
    MinBid,
    Cpus,
    Ram,
    Disk,
    Interconnect,
    Arch,
    Cuda,
    Driver,
    Network,
    Internet,
    Country,
    Region,
    Duration,
    Evidence,
    Verified,
    Reliability,
    Runtime,
    Provider,
    Offer,
}

/// Each field's own name, followed by its aliases, such as Vast.ai's.
const PER_CARD_FIELDS: &[(Field, &[&str])] = &[
    (Field::Gpu, &["gpu", "gpu_name"]),
    (Field::Slice, &["slice", "mig"]),
    (Field::Vram, &["vram", "gpu_ram"]),
    (Field::Count, &["num_gpus"]),
    (Field::Price, &["price"]),
    (Field::Country, &["country", "geolocation"]),
    (Field::Region, &["region"]),
    (Field::Type, &["type"]),
    (Field::Available, &["available"]),
    (Field::Preempts, &["preempts"]),
    (Field::Cpus, &["cpus"]),
    (Field::Ram, &["ram"]),
    (Field::Disk, &["disk"]),
    (Field::Interconnect, &["interconnect"]),
    (Field::Confidential, &["confidential"]),
    (Field::Evidence, &["evidence"]),
    (Field::Verified, &["verified"]),
    (Field::Reliability, &["reliability", "reliability2"]),
    (Field::Runtime, &["runtime"]),
    (Field::Internet, &["internet"]),
    (Field::Provider, &["provider"]),
    (Field::Offer, &["offer"]),
    (Field::Duration, &["duration"]),
    (Field::Capability, &["compute_cap"]),
    (Field::Cuda, &["cuda_vers", "cuda_max_good", "cuda"]),
    (Field::Driver, &["driver_version", "driver"]),
    (Field::Bandwidth, &["gpu_mem_bw"]),
    (Field::Network, &["inet_down", "inet_up"]),
    (Field::Arch, &["cpu_arch"]),
    (Field::Vendor, &["gpu_arch"]),
    (Field::Rentable, &["rentable"]),
    (Field::Rented, &["rented"]),
];

/// Vast.ai's names for totals over all the cards of a lease.
const LEASE_TOTAL_FIELDS: &[(Field, &[&str])] = &[
    (Field::Price, &["dph", "dph_total"]),
    (Field::MinBid, &["min_bid"]),
    (Field::Vram, &["gpu_total_ram"]),
    (Field::Flops, &["total_flops"]),
    (Field::Cpus, &["cpu_cores", "cpu_cores_effective"]),
    (Field::Ram, &["cpu_ram"]),
    (Field::Disk, &["disk_space"]),
];

/// The value of a field that an offer leaves empty, as in `slice=none`.
pub(crate) const NONE: &str = "none";

/// A field as a query names it: per card, or as a lease's total.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FieldRef {
    pub(crate) field: Field,
    /// Whether it is the sum over a lease's cards.
    pub(crate) is_total: bool,
}

impl FieldRef {
    pub(crate) fn find(name: &str) -> Result<Self, String> {
        let name = name.to_ascii_lowercase();
        for (table, is_total) in [(PER_CARD_FIELDS, false), (LEASE_TOTAL_FIELDS, true)] {
            if let Some((field, _)) = table.iter().find(|(_, names)| names.contains(&&*name)) {
                return Ok(Self { field: *field, is_total });
            }
        }
        let all = || PER_CARD_FIELDS.iter().chain(LEASE_TOTAL_FIELDS).map(|(_, names)| *names);
        let distances = all().flatten().map(|it| (strsim::osa_distance(it, &name), it));
        let hint = match distances.min() {
            _ if name == "bw_nvlink" => "links are not timed, so try interconnect=nvlink".into(),
            Some((0..=2, near)) if name.len() > 2 => format!("did you mean `{near}`?"),
            _ => format!("the fields are {}", Vec::from_iter(all().map(|it| it[0])).join(", ")),
        };
        Err(format!("there is no field `{}`; {hint}", gpumart_protocol::printable(&name)))
    }

    /// What one card's number is multiplied by.
    pub(crate) fn scale(self, count: u32) -> u64 {
        if self.is_total { count.into() } else { 1 }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum FieldValue<'a> {
    /// An unknown number (`None`) fails every range test.
    Number(Option<u64>),
    Word(&'a str),
    Words(&'a [Label]),
    Model(&'a Label, &'a GpuName),
    Key(PeerKey),
    Id(OfferId),
    /// All levels from the offer's own claim up to the level that verdicts support.
    Levels(Level, Level),
}

fn truth(is: bool) -> FieldValue<'static> {
    FieldValue::Word(if is { "true" } else { "false" })
}

fn word(label: &Option<Label>) -> FieldValue<'_> {
    FieldValue::Word(label.as_deref().unwrap_or(NONE))
}

/// Reads `12.4` or `550.90.07` as one number, with three digits for each of its later parts.
pub(crate) fn version(text: &str) -> Option<u64> {
    let mut parts = text.split('.').map(|part| part.parse::<u16>().ok());
    let major = u64::from(parts.next()??);
    let mut next = || parts.next().unwrap_or(Some(0)).filter(|part| *part < 1000).map(u64::from);
    let number = (major * 1000 + next()?) * 1000 + next()?;
    parts.next().is_none().then_some(number)
}

impl Field {
    /// Returns the value that all listings of a kind share, or `None` for a per-listing field.
    pub(crate) fn of_kind(self, kind: &OfferKind, count: u32) -> Option<FieldValue<'_>> {
        let shape = &kind.shape;
        Some(match self {
            Self::Type => FieldValue::Word(shape.lease_type.into()),
            Self::Gpu => FieldValue::Model(&shape.gpu, &kind.name),
            Self::Vendor => FieldValue::Word(&shape.vendor),
            Self::Slice => word(&shape.slice),
            Self::Vram => FieldValue::Number(Some(shape.vram_mib)),
            Self::Capability => FieldValue::Number(kind.capability),
            Self::Flops => FieldValue::Number(kind.gflops),
            Self::Bandwidth => FieldValue::Number(kind.memory_gbs.map(|gbs| gbs * 1000)),
            Self::Confidential => truth(shape.confidential),
            Self::Count => FieldValue::Number(Some(count.into())),
            Self::Rentable => truth(true),
            Self::Rented => truth(false),
            _ => return None,
        })
    }

    /// Returns one listing's value, or `None` for a per-kind field.
    pub(crate) fn of<'a>(
        self,
        listing: &Listing<'a>,
        count: u32,
        now: u64,
    ) -> Option<FieldValue<'a>> {
        let (offer, host) = (listing.offer, listing.host());
        let number = |number: u64| FieldValue::Number(Some(number));
        Some(match self {
            Self::Available => number(offer.available.into()),
            Self::Preempts => number(listing.sale.preempts.into()),
            Self::Price => number(offer.price_per_hour.micros()),
            Self::MinBid => FieldValue::Number(listing.sale.min_bid.map(|bid| bid.micros())),
            Self::Cpus => number(offer.cpu_millis.into()),
            Self::Ram => number(offer.ram_mib),
            Self::Disk => number(offer.disk_mib),
            Self::Interconnect => word(&offer.interconnect),
            Self::Arch => FieldValue::Word(&host.arch),
            Self::Cuda => FieldValue::Number(host.cuda.as_deref().and_then(version)),
            Self::Driver => FieldValue::Number(host.driver.as_deref().and_then(version)),
            Self::Network => FieldValue::Number(host.network_mbps.map(|it| u64::from(it) * 1000)),
            Self::Internet => truth(host.internet),
            Self::Country | Self::Region => word(&host.country),
            Self::Duration => {
                number(listing.until(count).map_or(u64::MAX, |until| until.saturating_sub(now)))
            }
            Self::Evidence => FieldValue::Levels(offer.evidence.into(), listing.standing.level),
            Self::Verified => truth(listing.standing.level >= Level::Challenged),
            Self::Reliability => FieldValue::Number(listing.reliability.map(u64::from)),
            Self::Runtime => FieldValue::Words(&host.runtimes),
            Self::Offer => FieldValue::Id(offer.id),
            Self::Provider => FieldValue::Key(listing.announcement.signer()),
            _ => return None,
        })
    }
}
