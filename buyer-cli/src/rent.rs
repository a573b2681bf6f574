//! Getting a lease: a quote, a payment, and the next match if that fails.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use axum::http::Method;
use gpumart_market::Listing;
use gpumart_node::{Contact, clock, http::ApiError};
use gpumart_payments::{
    Channel, Entry,
    x402::{self, Header, PaymentRequired},
};
use gpumart_protocol::{
    B256, Job, Label, MIB, RequestedLimits, Signed, Terms, Usdc,
    api::{CreateLease, LeaseStatus},
};
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use crate::{
    budget::{Budget, Plan},
    buyer::{Buyer, Lease, Record},
    client::{Client, SHORT_PATIENCE, retry, within},
    terminal::{Stages, describe},
};

/// Payments that may be refused or lost before a buyer gives up.
pub(crate) const MAX_PAID_FAILURES: usize = 3;
const QUOTE_TIMEOUT: Duration = Duration::from_secs(25);

/// What to rent any match for.
pub(crate) struct Wish {
    pub(crate) job: Job,
    pub(crate) count: u32,
    pub(crate) name: Option<Label>,
    /// What will be uploaded, if the lease is to be held for that.
    pub(crate) upload_bytes: Option<u64>,
}

/// A lease that is paid for, on terms that were checked.
pub(crate) struct Rented {
    pub(crate) lease: Lease,
    pub(crate) terms: Signed<Terms>,
    pub(crate) plan: Plan,
    pub(crate) status: LeaseStatus,
    /// From before the payment left. The provider's meter cannot show more than has passed since.
    pub(crate) paid_at: Instant,
}

/// A match whose provider has quoted what its offer says. Nothing is signed yet.
struct Quoted<'a> {
    listing: Listing<'a>,
    client: Client,
    plan: Plan,
    body: Vec<u8>,
    amount: Usdc,
    channel: Channel,
}

/// Rents the first of `matches` that works out. `cancelled` is asked before each payment.
pub(crate) async fn rent(
    buyer: &Buyer,
    matches: &[Listing<'_>],
    wish: &Wish,
    budget: Usdc,
    stages: &Stages,
    cancelled: impl Fn() -> bool,
) -> anyhow::Result<Rented> {
    let (chain, address) = (buyer.chain().await?, buyer.wallet.address());
    let (mut budget, mut faults) = (Budget::new(budget), Vec::new());
    for &listing in matches {
        let what = describe(wish.count, &listing.offer.gpu, listing.offer.slice.as_ref());
        let attempt = async {
            let quoted = quote(buyer, listing, wish, budget.left(clock::now())).await?;
            let free = chain.balance(address).await?;
            let deposit =
                quoted.plan.deposit(Usdc::ZERO, quoted.amount, free).with_context(|| {
                    format!(
                        "the wallet has {free} USDC, and the first payment is {}",
                        quoted.amount
                    )
                })?;
            ensure!(!cancelled(), "interrupted before any payment");
            let price = listing.offer.price_per_hour;
            stages.begin("paying", &format!("{what} at {price} an hour, with {deposit} in escrow"));
            pay(buyer, quoted, wish, deposit, &mut budget).await
        };
        match attempt.await {
            Ok(rented) => return Ok(rented),
            Err(error) if cancelled() => return Err(error),
            Err(error) => {
                faults.push(format!("{what} at {}: {error:#}", listing.offer.price_per_hour))
            }
        }
        if budget.refusals() >= MAX_PAID_FAILURES {
            break;
        }
    }
    bail!("no matching offer could be rented\n  {}", faults.join("\n  "))
}

async fn quote<'a>(
    buyer: &Buyer,
    listing: Listing<'a>,
    wish: &Wish,
    budget: Usdc,
) -> anyhow::Result<Quoted<'a>> {
    let (offer, host) = (listing.offer, listing.host());
    let tariff = offer.tariff(host, wish.count);
    let plan = Plan::new(tariff, budget, wish.job.limits.seconds).with_context(|| {
        format!("the budget has {budget} USDC, and the least charge is {}", tariff.charge(1))
    })?;
    let limits = RequestedLimits { seconds: Some(plan.job_seconds), ..wish.job.limits };
    let disk_mib = limits.grant(offer, wish.count)?.disk_mib;
    let upload_mib = wish.upload_bytes.unwrap_or(0).div_ceil(MIB);
    ensure!(
        upload_mib <= disk_mib,
        "the upload is {upload_mib} MiB, over the --disk of {disk_mib} MiB"
    );

    let request = CreateLease {
        offer: offer.id,
        seconds: plan.first_seconds(),
        job: Job { limits, ..wish.job.clone() },
        count: wish.count,
        hold: wish.upload_bytes.is_some(),
    };
    let body = serde_json::to_vec(&request)?;
    let (peer, announcement) = (&buyer.visitor.peer, listing.announcement);
    let client = Client::of_provider(peer, announcement.signer(), Contact::of(announcement));
    let asking = client.send(client.request(Method::POST, ""), body.clone().into());
    let answer = within(QUOTE_TIMEOUT, asking).await?;
    let Some(header) = answer.headers().get(x402::PAYMENT_REQUIRED) else {
        ApiError::check(answer).await?;
        bail!("the provider gave no quote");
    };
    let quote =
        PaymentRequired::decode(header.as_bytes()).map_err(|why| anyhow!("bad quote: {why}"))?;

    let amount = tariff.payment(Usdc::ZERO, request.seconds);
    let channel = buyer.wallet.open(&quote, host.pay_to, amount, B256::new(rand::random()))?;
    Ok(Quoted { listing, client, plan, body, amount, channel })
}

async fn pay(
    buyer: &Buyer,
    mut quoted: Quoted<'_>,
    wish: &Wish,
    deposit: Usdc,
    budget: &mut Budget,
) -> anyhow::Result<Rented> {
    let (announcement, offer) = (quoted.listing.announcement, quoted.listing.offer);
    let (chain_time, now) = (buyer.chain().await?.time(clock::now()).await?, clock::now());
    let payment = buyer.wallet.pay(&mut quoted.channel, quoted.amount, deposit, chain_time);
    let record = Record {
        name: wish.name.clone(),
        provider: announcement.signer(),
        addresses: Contact::of(announcement).addresses,
        gpu: offer.gpu.clone(),
        slice: offer.slice.clone(),
        tariff: quoted.plan.tariff,
        token: None,
        terms: None,
        receipt: None,
    };
    let mut lease =
        Entry { opened_at: now, channel: quoted.channel.clone(), record, settled: None };
    buyer.ledger.write(&lease, None).await?;

    let paid_at = Instant::now();
    let opened = async {
        let status =
            retry(SHORT_PATIENCE, || quoted.client.pay("", &quoted.body, &payment)).await?;
        lease.record.token = Some(status.token.clone().context("the provider gave no token")?);
        lease.record.terms = Some(status.terms.clone());
        buyer.ledger.write(&lease, None).await?;
        let terms = status.terms.open(&buyer.network().id)?;
        check_terms(&terms, &quoted)?;
        anyhow::Ok((terms, status))
    };
    match opened.await {
        Ok((terms, status)) => Ok(Rented { lease, terms, plan: quoted.plan, status, paid_at }),
        Err(error) => {
            if lease.record.token.is_some() {
                let _ = Client::of_lease(&buyer.visitor.peer, &lease).end().await;
            }
            // Unless the chain shows the deposit unused, the payment is spent for good.
            let holdings = buyer.chain().await?.holdings(&lease.channel).await;
            let unused = holdings.is_ok_and(|held| held.payers_view().deposited == Usdc::ZERO);
            let life_s = lease.channel.authorized_until().saturating_sub(chain_time);
            budget.count_refused(quoted.amount, if unused { now + life_s } else { u64::MAX });
            Err(error)
        }
    }
}

/// The provider must have signed for the hardware that was matched, and for the job that was sent.
fn check_terms(terms: &Signed<Terms>, quoted: &Quoted<'_>) -> anyhow::Result<()> {
    let offer = quoted.listing.offer;
    let hardware = (&terms.gpu, &terms.slice, terms.evidence, terms.devices.len());
    let count = quoted.plan.tariff.count as usize;
    let checks = [
        ("signer", terms.signer() == quoted.listing.announcement.signer()),
        ("channel", (terms.channel, terms.lease) == (quoted.channel.id(), quoted.channel.lease())),
        ("hardware", hardware == (&offer.gpu, &offer.slice, offer.evidence, count)),
        ("price", terms.tariff() == quoted.plan.tariff),
        ("job", terms.request_sha256[..] == Sha256::digest(&quoted.body)[..]),
    ];
    match checks.iter().find(|(_, holds)| !holds) {
        Some((what, _)) => bail!("the provider's terms name another {what} than was agreed"),
        None => Ok(()),
    }
}
