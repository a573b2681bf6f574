//! Finds cheaper hardware for a lease that has used only a part of its own.

use std::time::Duration;

use gpumart_market::{Demand, Listing, Model, Vendor, slice_share};
use gpumart_net::clock;
use gpumart_protocol::{Job, Label, LeaseId, MeanUtilization, PeakMemory, Receipt, Tenure};

use crate::{buyer::Buyer, client::within, text::describe};

/// A shorter job has too few readings to judge by.
const MIN_SECONDS: u64 = 10;
/// The other hardware must have this much of the memory and of the compute that were used, and
/// cost at most this much of the price, in percent.
const MEMORY_PERCENT: u64 = 120;
const COMPUTE_PERCENT: u64 = 150;
const PRICE_PERCENT: u64 = 85;
const MATCHES: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(3);

impl Buyer {
    /// Says which cheaper hardware on offer would have done, by what the lease's host reports of its
    /// use. `needs_mib` stands for its peak of memory, since vLLM fills whatever card it has.
    pub async fn cheaper_hardware(&self, lease: LeaseId, needs_mib: Option<u64>) -> Option<String> {
        within(TIMEOUT, self.find_cheaper(lease, needs_mib)).await.ok()?
    }

    async fn find_cheaper(
        &self,
        id: LeaseId,
        needs_mib: Option<u64>,
    ) -> anyhow::Result<Option<String>> {
        let lease = self.reload(id).await?;
        let (seconds, busy, peak_mib) = match self.receipt(&lease) {
            Some(receipt) => {
                let receipt = receipt.open::<Receipt>(&self.network().id)?;
                let busy = receipt.addition().map(|MeanUtilization(percent)| percent);
                (receipt.seconds, busy, receipt.addition().map(|PeakMemory(mib)| mib))
            }
            None => {
                let status = self.client_of(&lease).status(0, None).await?;
                (status.seconds, status.mean_utilization, status.peak_memory_mib)
            }
        };
        let terms = self.terms(&lease)?;
        let (Some(busy), Some(peak_mib), Some(model), MIN_SECONDS..) = (
            busy,
            needs_mib.or(peak_mib),
            Model::claimed_by(&terms.gpu).filter(|it| it.vendor == Vendor::Nvidia),
            seconds,
        ) else {
            return Ok(None);
        };
        let gflops = |model: &Model, slice: &Option<Label>| {
            slice_share(Some(model), model.gflops, slice.as_ref())
        };
        let least_gflops = gflops(model, &terms.slice) * u64::from(busy) * COMPUTE_PERCENT / 10_000;
        let least_mib = needs_mib.unwrap_or(peak_mib.saturating_mul(MEMORY_PERCENT) / 100).max(1);
        // A job may rely on Ampere's number formats.
        let (major, minor) = model.capability.min((8, 0));
        let mut query = format!("vram>={least_mib}MiB compute_cap>={major}{minor}0");
        query.extend(lease.record.image.is_some().then(|| format!(" runtime={}", Job::CONTAINER)));
        query.extend((terms.addition() == Some(Tenure::Spot)).then_some(" type=spot"));
        let limit = Some(terms.price_per_hour.share(PRICE_PERCENT, 100));
        let demand =
            Demand { query: query.parse()?, count: terms.count, limit, ..Demand::default() };
        let found = self.market.search(&demand, MATCHES).await?;
        let would_do = |Listing { offer, .. }: &Listing<'_>| {
            (&offer.gpu, &offer.slice) != (&terms.gpu, &terms.slice)
                && Model::claimed_by(&offer.gpu)
                    .is_some_and(|it| gflops(it, &offer.slice) >= least_gflops)
        };
        let advice = |Listing { offer, .. }: Listing<'_>| {
            let count = if terms.count > 1 { format!(":{}", terms.count) } else { String::new() };
            let slice = offer.slice.as_ref().map(|it| format!(" --slice {it}")).unwrap_or_default();
            let name = offer.gpu.replace(|it: char| !it.is_ascii_alphanumeric(), "-");
            format!(
                "it needed {:.1} GiB and was {busy}% busy, so {} would do, at {} an hour in place of {}: --gpu {name}{count}{slice}",
                peak_mib as f64 / 1024.0,
                describe(terms.count, &offer.gpu, offer.slice.as_ref()),
                offer.price_per_hour,
                terms.price_per_hour,
            )
        };
        Ok(found
            .book
            .matches(&demand, MATCHES, clock::now())
            .into_iter()
            .find(would_do)
            .map(advice))
    }
}
