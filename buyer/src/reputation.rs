//! How this buyer's own leases went, with each provider.

use std::{collections::BTreeMap, fs, path::PathBuf};

use gpumart_net::{Home, Network, clock};
use gpumart_payments::Ledger;
use gpumart_protocol::{EndReason, LeaseId, Outcomes, PeerKey, Receipt};

use crate::{buyer::Lease, config::Config};

/// Only a provider's newest leases count, so that its record can recover or decline.
const LEASES_REMEMBERED: u8 = 20;
const MAX_AGE_S: u64 = 30 * 24 * 3600;
/// A bid has room for this many providers.
const MAX_PROVIDERS: usize = 256;

fn mark(home: &Home, lease: LeaseId) -> PathBuf {
    home.path().join(format!("buyer/leases/{lease}.failed"))
}

/// Notes a failure that no receipt will show: the provider vanished, cheated or failed a check.
pub(crate) fn note_failure(home: &Home, lease: LeaseId) {
    if let Err(error) = fs::write(mark(home, lease), "") {
        tracing::warn!("cannot note the failure of lease {lease}: {error}");
    }
}

fn is_provider_fault(reason: &EndReason) -> bool {
    matches!(reason, EndReason::ProviderFailed | EndReason::HardwareFault | EndReason::Evicted)
}

/// Returns `None` for a lease that shows nothing either way, as when it is open or never ran.
fn went_well(lease: &Lease, home: &Home, network: &Network) -> Option<bool> {
    if mark(home, lease.channel.lease()).exists() {
        return Some(false);
    }
    let Some(receipt) = &lease.record.receipt else {
        // With no receipt and no charge, the deposit had to be reclaimed.
        let is_reclaimed = lease.settled.is_some_and(|it| it.money.charged.micros() == 0);
        return (lease.record.token.is_some() && is_reclaimed).then_some(false);
    };
    let receipt = receipt.open::<Receipt>(&network.id).ok()?;
    if is_provider_fault(&receipt.end_reason) {
        return Some(false);
    }
    (receipt.seconds > 0).then_some(true)
}

pub(crate) async fn record(config: &Config) -> anyhow::Result<BTreeMap<PeerKey, Outcomes>> {
    let Config { home, network, .. } = config;
    let (path, mut all) = (home.path().join("buyer/ledger.sqlite"), BTreeMap::new());
    if !path.exists() {
        return Ok(all);
    }
    let since = clock::now().saturating_sub(MAX_AGE_S);
    let leases: Vec<Lease> = Ledger::open(&path, &network.id)?.list(since).await?;
    for lease in leases.iter().rev().filter(|lease| lease.opened_at >= since) {
        let known: Option<&Outcomes> = all.get(&lease.record.provider);
        let has_room =
            known.map_or(all.len() < MAX_PROVIDERS, |it| it.good + it.bad < LEASES_REMEMBERED);
        if let Some(is_good) = has_room.then(|| went_well(lease, home, network)).flatten() {
            let outcomes = all.entry(lease.record.provider).or_default();
            *if is_good { &mut outcomes.good } else { &mut outcomes.bad } += 1;
        }
    }
    Ok(all)
}
