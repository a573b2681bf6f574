//! Volumes: storage that outlasts leases. A volume is itself a lease, with a folder and no hardware.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Addition, Announcement, Hidden, LeaseId, Tariff, Usdc};

/// How long a host keeps the files of a volume that has lapsed.
pub const KEEP_LAPSED_S: u64 = 3 * 24 * 3600;
/// What terms and receipts name in the place of a GPU.
pub const HARDWARE: &str = "storage";

/// The storage that a host sells.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Storage {
    /// The price of 1,024 MiB for a day.
    pub price_per_gb_day: Usdc,
    /// About how much is unsold.
    pub free_mib: u64,
    /// Whether a box can be stopped into a volume here, and started from one.
    pub keeps_boxes: bool,
}

impl Addition for Storage {
    type Of = Announcement;
    const TAG: u16 = 15;
}

impl Storage {
    /// The price of one volume, rounded up to a millionth of a USDC an hour.
    pub fn tariff(&self, size_mib: u64, min_charge: Usdc) -> Tariff {
        let price_per_hour = self.price_per_gb_day.share(size_mib, 1024 * 24);
        Tariff { price_per_hour: price_per_hour.max(Usdc::from_micros(1)), count: 1, min_charge }
    }
}

/// Asks for a volume.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateVolume {
    /// The most that it may hold.
    pub size_mib: u64,
    /// How much time the first payment buys.
    pub seconds: u64,
}

/// Gives a held lease the use of a volume on the same host.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AttachVolume {
    /// The volume.
    pub volume: LeaseId,
    /// Its token.
    pub token: Hidden,
    /// Where to mount it. With none, it holds a stopped box, whose disk the container gets.
    pub path: Option<String>,
}

/// A box's disk, once its changes to its image have been saved.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct SavedDisk {
    /// The size of those changes and of its work folder.
    pub bytes: u64,
    /// The digest of its image.
    pub digest: Option<String>,
    /// Why nothing was saved.
    pub failure: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gb_day_costs_its_price_and_no_volume_is_free() {
        let price_per_gb_day = "0.006".parse().unwrap();
        let storage = Storage { price_per_gb_day, free_mib: 0, keeps_boxes: false };
        let charge = |mib, days: u64| storage.tariff(mib, Usdc::ZERO).charge(days * 24 * 3600);
        assert_eq!(
            [charge(1024, 1), charge(100 << 10, 7), charge(1, 1)].map(Usdc::micros),
            [6000, 4_200_000, 24]
        );
    }
}
