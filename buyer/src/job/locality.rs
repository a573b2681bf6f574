//! Counts the time that a host would take to get a job's image, models and files, as a cost.
//!
//! Waiting is valued at the offer's own price, so offers rank by what finishing the job comes to. A
//! host's word for what it holds is not checked, so that can make up for only a little of its price.

use std::collections::BTreeSet;

use gpumart_market::Listing;
use gpumart_net::clock;
use gpumart_protocol::{Holdings, Job, PeerKey, Receipt, Usdc};

use super::prepare::ResolvedJob;
use crate::{
    buyer::{Buyer, Lease},
    image,
    text::{human_bytes, rough_time},
};

/// The speed of a host that has announced none: 100 Mbit/s. One that has is believed within bounds.
const PULL_BYTES_PER_S: u64 = 12_500_000;
const PULL_BOUNDS: [u64; 2] = [1_000_000, 125_000_000];
/// The speed of a home's line, 20 Mbit/s.
const UPLOAD_BYTES_PER_S: u64 = 2_500_000;
/// The length of a job that has no time limit and has not run before, and of such a box.
const UNKNOWN_JOB_S: u64 = 300;
const UNKNOWN_BOX_S: u64 = 3600;
/// The most that waiting adds to a price, in thousandths, if the job's length is known and if not.
const MOST_ADDED: [u64; 2] = [250, 100];
/// Less data than this is not worth a wider search.
const LEAST_BYTES: u64 = 16 << 20;
/// How long a host keeps a buyer's uploads, and how many of the newest leases are looked through.
const CACHE_S: u64 = 7 * 24 * 3600;
const LEASES_READ: usize = 200;

/// What a job needs on its host.
#[derive(Clone, Default)]
pub(super) struct Locality {
    job: Job,
    has_default_image: bool,
    image_bytes: u64,
    upload_bytes: u64,
    /// The providers that have lately been sent the job's folder.
    uploaded_to: BTreeSet<PeerKey>,
    /// How long the job is expected to run, if anything says so.
    known_s: Option<u64>,
}

impl Locality {
    pub(super) async fn of(
        buyer: &Buyer,
        resolved: &ResolvedJob,
        upload_bytes: u64,
        image_bytes: Option<u64>,
        time_s: Option<u64>,
    ) -> Self {
        let mut locality = Self {
            job: Job {
                models: resolved.job.shared_models().cloned().collect(),
                image: resolved.job.image.clone(),
                keep_alive: resolved.job.keep_alive,
                ..Job::default()
            },
            has_default_image: resolved.has_default_image,
            image_bytes: image_bytes.unwrap_or(0),
            upload_bytes,
            uploaded_to: BTreeSet::new(),
            known_s: time_s,
        };
        let Some(workdir) = resolved.workdir.as_ref().filter(|_| locality.matters()) else {
            return locality;
        };
        let recent: Vec<Lease> =
            buyer.ledger.list(clock::now().saturating_sub(CACHE_S)).await.unwrap_or_default();
        let mut longest_s = 0;
        for lease in recent.iter().rev().take(LEASES_READ) {
            if buyer.workdir_of(lease.channel.lease()).as_ref() == Some(workdir) {
                locality.uploaded_to.insert(lease.record.provider);
                let receipt = lease
                    .record
                    .receipt
                    .as_ref()
                    .and_then(|it| it.open::<Receipt>(&buyer.network().id).ok());
                longest_s = longest_s.max(receipt.map_or(0, |it| it.seconds));
            }
        }
        // A short run may have been a failure, and so says nothing of the next.
        locality.known_s = time_s.or((longest_s > UNKNOWN_JOB_S).then_some(longest_s));
        locality
    }

    pub(super) fn matters(&self) -> bool {
        let models = self.job.models.iter().map(|it| it.bytes);
        models.chain([self.image_bytes, self.upload_bytes]).any(|bytes| bytes >= LEAST_BYTES)
    }

    /// Each thing that a host lacks, with its size and the milliseconds that it would take to get.
    fn lacks(&self, listing: &Listing<'_>) -> Vec<(String, u64, u64)> {
        let Holdings { ids, bytes_per_s } = listing.announcement.addition().unwrap_or_default();
        let speed =
            bytes_per_s.map_or(PULL_BYTES_PER_S, |it| it.clamp(PULL_BOUNDS[0], PULL_BOUNDS[1]));
        let image = if self.has_default_image {
            image::default_for(listing).ok()
        } else {
            self.job.image.clone()
        };
        let image =
            image.map(|it| (Holdings::image_id(&it), "the image".to_owned(), self.image_bytes));
        let models =
            self.job.models.iter().map(|it| (Holdings::model_id(it), it.name.clone(), it.bytes));
        let pulled = image
            .into_iter()
            .chain(models)
            .filter(|it| !ids.contains(&it.0))
            .map(|(_, name, bytes)| (name, bytes, speed));
        let has_files = self.uploaded_to.contains(&listing.announcement.signer());
        let files =
            (!has_files).then(|| ("your files".to_owned(), self.upload_bytes, UPLOAD_BYTES_PER_S));
        let all = pulled.chain(files).filter(|it| it.1 >= LEAST_BYTES);
        all.map(|(name, bytes, speed)| (name, bytes, bytes.saturating_mul(1000) / speed)).collect()
    }

    pub(super) fn wait_ms(&self, listing: &Listing<'_>) -> u64 {
        self.lacks(listing).iter().fold(0, |all, it| all.saturating_add(it.2))
    }

    /// A price, with the cost of waiting `wait_ms` where the readiest host takes `least_ms`.
    pub(super) fn weigh(&self, price: Usdc, wait_ms: u64, least_ms: u64) -> Usdc {
        let unknown_s = if self.job.keep_alive { UNKNOWN_BOX_S } else { UNKNOWN_JOB_S };
        let whole_ms =
            self.known_s.unwrap_or(unknown_s).saturating_mul(1000).saturating_add(least_ms).max(1);
        let most_ms =
            whole_ms.saturating_mul(MOST_ADDED[usize::from(self.known_s.is_none())]) / 1000;
        price.saturating_add(price.share(wait_ms.saturating_sub(least_ms).min(most_ms), whole_ms))
    }

    /// Says why an offer was put before a cheaper one.
    pub(super) fn explain(&self, chosen: &Listing<'_>, cheaper: &Listing<'_>) -> Option<String> {
        let (price, least) = (chosen.offer.price_per_hour, cheaper.offer.price_per_hour);
        let saved_s = self
            .wait_ms(cheaper)
            .checked_sub(self.wait_ms(chosen))
            .filter(|_| price > least)?
            .div_ceil(1000);
        let own = self.lacks(chosen);
        let held = self.lacks(cheaper).into_iter().filter(|it| own.iter().all(|own| own.0 != it.0));
        let held =
            Vec::from_iter(held.map(|(name, bytes, _)| format!("{name} ({})", human_bytes(bytes))));
        let why = if held.is_empty() {
            "downloads faster".to_owned()
        } else {
            format!("has {}", held.join(" and "))
        };
        Some(format!(
            "a host at {price} an hour over one at {least}: it {why}, which saves about {}",
            rough_time(saved_s)
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_counts_for_less_in_a_long_job_and_never_for_much() {
        let weigh = |known_s, wait_s: u64| {
            let locality = Locality { known_s, ..Locality::default() };
            locality.weigh(Usdc::from_micros(1000), wait_s * 1000, 0).micros()
        };
        assert_eq!([0, 15, 800].map(|wait_s| weigh(None, wait_s)), [1000, 1050, 1100]);
        assert_eq!([36_000, 8000, 60].map(|job_s| weigh(Some(job_s), 800)), [1023, 1100, 1250]);
    }
}
