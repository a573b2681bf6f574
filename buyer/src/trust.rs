//! This home's key as a verifier. Its own verdicts are always trusted.

use std::path::PathBuf;

use anyhow::ensure;
use gpumart_market::Demand;
use gpumart_net::Home;
use gpumart_payments::Secret;
use gpumart_protocol::Identity;

fn key_file(home: &Home) -> PathBuf {
    home.path().join("buyer/verifier.key")
}

/// The key that signs this home's verdicts. It is made at the first audit.
pub(crate) fn verifier(home: &Home) -> anyhow::Result<Identity> {
    home.folder("buyer")?;
    Ok(Identity::from_seed(Secret::load_or_create(&key_file(home))?.bytes()))
}

pub(crate) fn add_own(demand: &mut Demand, home: &Home) -> anyhow::Result<()> {
    if key_file(home).exists() {
        demand.trust.push(verifier(home)?.key());
    }
    demand.trust.sort();
    demand.trust.dedup();
    let (count, most) = (demand.trust.len(), Demand::MAX_TRUSTED);
    ensure!(count <= most, "at most {most} verifiers can be trusted, your own among them");
    Ok(())
}
