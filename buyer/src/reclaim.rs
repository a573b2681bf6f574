//! Withdraws deposits from the escrow without the provider's help.

use std::sync::Arc;

use futures::future::join_all;
use gpumart_jobs::Error;
use gpumart_net::{
    clock::{self, format_time},
    payer::{PayerEnv, RESTART_TIMEOUT_S},
};
use gpumart_protocol::{Terms, Usdc, api::LeaseState};
use gpumart_tokens::buy::{self, TabEntry, TabPayerEnv};

use crate::{
    buyer::{Buyer, Lease},
    payer,
    session::Session,
    settle::Recovered,
    tabs::TabEnv,
    withdrawal::{Reclaim, step},
};

/// These take about ten seconds.
const TAB_STEPS: u32 = 12;

impl Buyer {
    /// Takes the next withdrawal step for each lease that is not being served, or for the `named`
    /// lease whatever its provider says. With `since_block`, it includes channels that are on the
    /// chain but not in the ledger. `skipped` gets the reason for each lease that is left alone.
    pub async fn reclaim(
        self: &Arc<Self>,
        named: Option<&str>,
        since_block: Option<u64>,
        skipped: impl Fn(&str),
    ) -> Result<Vec<Reclaim>, Error> {
        let (chain, address) = (self.chain()?, self.wallet.address());
        let mut leases = match named {
            Some(name) => vec![self.find(name).await?],
            None => self.open_leases().await?,
        };
        leases.retain(|lease| lease.channel.payer() == address);
        let mut unknown = match since_block {
            Some(block) => chain.channels_of(address, block).await.map_err(anyhow::Error::from)?,
            None => Vec::new(),
        };
        unknown.retain(|channel| leases.iter().all(|lease| lease.channel.id() != channel.id()));

        let mut tabs = if named.is_none() { self.tabs(u64::MAX).await? } else { Vec::new() };
        tabs.retain(|tab| tab.settled.is_none() && tab.channel.payer() == address);
        unknown.retain(|channel| tabs.iter().all(|tab| tab.channel.id() != channel.id()));
        let (env, skipped) = (TabEnv::find(self)?, &skipped);
        let tabs = env
            .iter()
            .flat_map(|env| tabs.iter().map(move |it| reclaim_tab(self, env, it.clone(), skipped)));
        let known = leases.into_iter().map(|it| reclaim_lease(self, it, named.is_some(), skipped));
        let found =
            unknown.iter().map(async |it| step(self, it, &self.wallet.voucher_key(it)).await);
        // Join them all, so that one failure does not cancel the others.
        let (known, found, tabs) = tokio::join!(join_all(known), join_all(found), join_all(tabs));
        let all = known.into_iter().chain(found).chain(tabs).filter_map(Result::transpose);
        Ok(all.collect::<anyhow::Result<_>>()?)
    }
}

async fn reclaim_lease(
    buyer: &Buyer,
    mut lease: Lease,
    is_named: bool,
    skipped: impl Fn(&str),
) -> anyhow::Result<Option<Reclaim>> {
    let Recovered { status, holdings } = buyer.recover(&mut lease).await?;
    let (id, plan) = (lease.channel.lease(), lease.record.plan);
    let is_opening = lease.record.token.is_none() && buyer.lock_lease(id)?.is_none();
    let is_served = is_opening || status.as_ref().is_some_and(|it| it.state != LeaseState::Ended);
    if is_served && !is_named {
        skipped(&format!("Lease {id} is being served, and is left alone unless you name it."));
        return Ok(None);
    }
    // A withdrawal makes a provider end the lease, and this one may only be restarting.
    let payable = if plan.is_kept { lease.channel.authorized() } else { lease.channel.signed() };
    let paid_s = plan.tariff.seconds_for(payable).min(plan.job_seconds + plan.grace_s);
    let paid_until = plan.starts_at.unwrap_or(0).max(lease.opened_at).saturating_add(paid_s);
    let ends_by = paid_until + Terms::STARTUP_ALLOWANCE_S + RESTART_TIMEOUT_S;
    let is_untouched = holdings.is_none_or(|it| {
        it.withdrawal_begun_at.is_none()
            && it.locked() > Usdc::ZERO
            && it.time.max(clock::now()) < ends_by
    });
    let is_silent =
        status.is_none() && lease.record.token.is_some() && lease.record.receipt.is_none();
    let session = Session::new(buyer, &lease)?;
    if is_silent && is_untouched && !is_named && session.cancelled_at().is_none() {
        let until = format_time(ends_by);
        skipped(&format!(
            "The provider of lease {id} does not answer, and its job may run on until {until}.\n  \
             It is left alone until then, unless you name it."
        ));
        return Ok(None);
    }
    let reclaim = step(buyer, &lease.channel, &session.voucher_key).await?;
    payer::reconcile(&session, &mut lease).await?;
    Ok(reclaim)
}

/// Gives a tab's seller a moment to settle it, and then takes the next step of its withdrawal.
async fn reclaim_tab(
    buyer: &Buyer,
    env: &TabEnv,
    mut tab: TabEntry,
    skipped: impl Fn(&str),
) -> anyhow::Result<Option<Reclaim>> {
    if env.is_in_use(&tab) {
        skipped(&format!("Tab {} is in use by a proxy, and is left alone.", tab.channel.lease()));
        return Ok(None);
    }
    let steps = if env.close(&tab).await.is_ok() { TAB_STEPS } else { 0 };
    for number in 0..steps {
        if buy::refresh(env, &mut tab).await? {
            break;
        }
        tokio::time::sleep(buy::pause(&tab, number)).await;
    }
    step(buyer, &tab.channel, &buyer.wallet.voucher_key(&tab.channel)).await
}
