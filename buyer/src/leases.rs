//! Lists a buyer's leases, reads their logs, and ends them.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use gpumart_payments::{OnChainState, Statement};
use gpumart_protocol::{
    EndReason, Image, Label, LeaseId, PeerKey, Receipt, Signed, Terms, Usdc, api::LeaseState,
};
use serde::Serialize;

use crate::{
    buyer::{Buyer, Lease},
    client::{RESTART_TIMEOUT, SHORT_TIMEOUT, retry},
    error::Error,
    handle::Handle,
    settle::{Probes, Recovered},
    stdio,
};

const PROVIDERS_AT_ONCE: usize = 16;

/// A lease, as `gpumart ps` lists it.
#[derive(Debug, Serialize)]
pub struct LeaseRow {
    /// The lease's id.
    pub lease: LeaseId,
    /// The name that the buyer gave it.
    pub name: Option<Label>,
    /// The labels that its cost is reported under.
    pub labels: BTreeMap<Label, Label>,
    /// The lease's state, or `unknown` if its provider does not answer.
    pub state: String,
    /// When a reservation begins, in Unix seconds.
    pub starts_at: Option<u64>,
    /// The provider's key.
    pub provider: PeerKey,
    /// The GPU model.
    pub gpu: Label,
    /// The MIG profile, for a slice.
    pub slice: Option<Label>,
    /// The job's image, if it is a container.
    pub image: Option<Image>,
    /// The number of devices.
    pub count: u32,
    /// The price of one device for an hour.
    pub price_per_hour: Usdc,
    /// The metered time, if it is known.
    pub seconds: Option<u64>,
    /// The final charge, once the lease is settled.
    pub charged: Option<Usdc>,
    /// Why the lease ended, from its receipt.
    pub end_reason: Option<EndReason>,
    /// The job's exit code, from the receipt.
    pub exit_code: Option<i32>,
}

impl Buyer {
    /// Refreshes and lists the leases that are open, or were settled at `since` or later.
    pub async fn leases(&self, since: u64) -> Result<Vec<LeaseRow>, Error> {
        let all = recover_all(self, since).await?;
        Ok(all.into_iter().map(|(lease, found)| row(self, lease, found)).collect())
    }

    /// Refreshes one lease from its provider and the chain.
    pub async fn refresh(&self, mut lease: Lease) -> Result<LeaseRow, Error> {
        let found = self.recover_quickly(&mut lease, &Probes::default()).await?;
        Ok(row(self, lease, found))
    }

    /// A statement for each settled lease that this wallet paid for.
    pub async fn costs(&self) -> Result<Vec<Statement>, Error> {
        let statement = |(lease, _): (Lease, _)| {
            let settled = lease.settled.filter(|_| lease.record.voucher_key.is_none())?;
            let terms = lease.record.terms.as_ref().map(|it| it.open::<Terms>(&self.network().id));
            Some(Statement {
                tenant: terms.and_then(|terms| terms.ok()?.addition()),
                opened_at: lease.opened_at,
                seconds: receipt_of(self, &lease).map_or(0, |receipt| receipt.seconds),
                party: lease.record.provider.to_string(),
                gpu: lease.record.gpu,
                slice: lease.record.slice,
                labels: lease.record.labels,
                charged: settled.money.charged,
                gas_wei: 0,
            })
        };
        Ok(recover_all(self, 0).await?.into_iter().filter_map(statement).collect())
    }

    /// The most that the leases with this label can cost in total, according to the ledger alone.
    pub async fn spent_under(&self, key: &Label, value: &Label) -> Result<Usdc, Error> {
        let most = |lease: &Lease| match lease.settled {
            Some(settled) => settled.money.charged,
            None if lease.record.token.is_some() => lease.record.plan.budget,
            None => lease.channel.signed(),
        };
        let all: Vec<Lease> = self.ledger.list(0).await.map_err(anyhow::Error::from)?;
        Ok(all.iter().filter(|it| it.record.labels.get(key) == Some(value)).map(most).sum())
    }

    /// Yields what a lease's job has printed, as [`Event::Output`](crate::Event::Output).
    pub fn logs(self: &Arc<Self>, lease: String, follow: bool) -> Handle<()> {
        let buyer = self.clone();
        Handle::spawn(async move |events, stopper| {
            let (lease, session) = buyer.connect(&lease).await?;
            let is_live = follow && lease.settled.is_none();
            let timeout = if is_live { RESTART_TIMEOUT } else { SHORT_TIMEOUT };
            let print = async |frame| events.output(frame).await;
            let reading = stdio::read_log(&session.client, follow, timeout, print);
            stopper.until_stopped(reading).await.unwrap_or(Ok(()))
        })
    }

    /// Ends a lease, by its name or the start of its id, and returns its checked receipt.
    pub async fn end(&self, lease: &str) -> Result<Signed<Receipt>, Error> {
        let (lease, session) = self.connect(lease).await?;
        if lease.record.receipt.is_none() {
            session.cancel()?;
            let id = session.id;
            let unheard =
                format!("lease {id} is paid for no further, and ends when its paid time does");
            retry(SHORT_TIMEOUT, || session.client.end()).await.context(unheard)?;
        }
        Ok(session.finish().await?)
    }
}

/// Refreshes leases for listing, and leaves out payments that never became a lease.
async fn recover_all(buyer: &Buyer, since: u64) -> anyhow::Result<Vec<(Lease, Recovered)>> {
    let probes = Probes::default();
    let recovering = stream::iter(buyer.ledger.list(since).await?).map(|mut lease: Lease| async {
        let found = buyer.recover_quickly(&mut lease, &probes).await?;
        let money =
            found.holdings.as_ref().map(OnChainState::flows).or(lease.settled.map(|s| s.money));
        let is_lease =
            lease.record.token.is_some() || money.is_some_and(|m| m.deposited > Usdc::ZERO);
        anyhow::Ok(is_lease.then_some((lease, found)))
    });
    let all: Vec<_> = recovering.buffered(PROVIDERS_AT_ONCE).try_collect().await?;
    Ok(all.into_iter().flatten().collect())
}

fn receipt_of(buyer: &Buyer, lease: &Lease) -> Option<Signed<Receipt>> {
    lease.record.receipt.as_ref()?.open(&buyer.network().id).ok()
}

fn row(buyer: &Buyer, lease: Lease, Recovered { status, .. }: Recovered) -> LeaseRow {
    let (receipt, record) = (receipt_of(buyer, &lease), lease.record);
    let charged = lease.settled.map(|s| s.money.charged).or(receipt.as_ref().map(|r| r.charged));
    let state = charged.map(|_| LeaseState::Ended).or(status.as_ref().map(|status| status.state));
    LeaseRow {
        lease: lease.channel.lease(),
        name: record.name,
        labels: record.labels,
        state: state.map_or("unknown".to_owned(), |state| state.to_string()),
        starts_at: record.plan.starts_at,
        provider: record.provider,
        gpu: record.gpu,
        slice: record.slice,
        image: record.image,
        count: record.plan.tariff.count,
        price_per_hour: record.plan.tariff.price_per_hour,
        seconds: receipt.as_ref().map(|r| r.seconds).or(status.map(|status| status.seconds)),
        charged,
        end_reason: receipt.as_ref().map(|receipt| receipt.end_reason.clone()),
        exit_code: receipt.and_then(|receipt| receipt.exit_code),
    }
}
