//! Gets a provider's quote for a match. Nothing here costs money.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use axum::http::Method;
use gpumart_market::{LeaseType, Listing};
use gpumart_net::{Contact, clock, http::ApiError};
use gpumart_payments::{
    Channel,
    x402::{self, Header, PaymentRequired},
};
use gpumart_protocol::{
    B256, Image, Job, Limits, MIB, RequestedLimits, Tariff, Tenure, Usdc, api::CreateLease,
};

use super::LeaseRequest;
use crate::{
    budget::PaymentPlan,
    buyer::Buyer,
    client::{LeaseClient, within},
    image,
};

const QUOTE_TIMEOUT: Duration = Duration::from_secs(25);
/// The time set aside for the quote and the payment when a job must end before a reservation.
const PAYING_S: u64 = 30;

/// A match whose provider has quoted what its offer says. Nothing is signed yet.
pub(super) struct Quoted<'a> {
    pub(super) listing: Listing<'a>,
    pub(super) plan: PaymentPlan,
    pub(super) tenure: Option<Tenure>,
    pub(super) limits: Limits,
    pub(super) body: Vec<u8>,
    pub(super) channel: Channel,
    pub(super) is_capped: bool,
    pub(super) answer_ms: u64,
    pub(super) image: Option<Image>,
}

pub(super) fn price(listing: Listing<'_>, wanted: &LeaseRequest) -> Usdc {
    let bid = wanted.bid.filter(|_| listing.sale.lease_type == LeaseType::Spot);
    bid.unwrap_or(listing.offer.price_per_hour)
}

/// The budget, and the longest job in seconds that the provider has said it allows.
type Allowance = (Usdc, Option<u64>);

fn plan(
    listing: Listing<'_>,
    count: u32,
    wanted: &LeaseRequest,
    (budget, most_s): Allowance,
) -> anyhow::Result<PaymentPlan> {
    let listed = listing.offer.tariff(listing.host(), count.saturating_mul(wanted.nodes));
    let tariff = Tariff { price_per_hour: price(listing, wanted), ..listed };
    if listing.sale.lease_type == LeaseType::Reserved {
        let window = wanted.window.context("a reservation needs --start and --for")?;
        let tariff = window.tariff(tariff, listing.sale.booking_percent);
        return PaymentPlan::reserve(tariff, budget, window)
            .map(|plan| PaymentPlan { is_fixed: true, grace_s: wanted.job.grace_s(), ..plan })
            .with_context(|| {
                let cost = tariff.charge(window.seconds);
                format!("--budget has {budget} USDC, and the reserved time comes to {cost}")
            });
    }
    let free_s = listing.reserved_from(count).map(|it| it.saturating_sub(clock::now() + PAYING_S));
    let wanted_s = wanted.job.limits.seconds.or(most_s.or(free_s).map(|seconds| seconds.max(1)));
    if let Some(seconds) = wanted.job.limits.seconds.filter(|_| wanted.needs_all_time) {
        let (cost, time) =
            (tariff.charge(seconds), humantime::format_duration(Duration::from_secs(seconds)));
        let grace_s = wanted.job.grace_s();
        let whole = tariff.charge(seconds.saturating_add(grace_s));
        // If a long job's budget covers its time but not its grace, the job stops that much sooner.
        let least = if grace_s * 20 <= seconds { cost } else { whole };
        let with_grace = if whole > cost {
            format!(", or {whole} with its {grace_s} s to stop")
        } else {
            String::new()
        };
        ensure!(
            least <= budget,
            "--for {time} comes to {cost} USDC{with_grace}, and --budget has {budget}: pass --budget {whole}"
        );
    }
    let plan = PaymentPlan::new(tariff, budget, wanted_s, wanted.prepay_s);
    plan.map(|it| it.with_grace(wanted.job.grace_s(), wanted.needs_all_time)).with_context(|| {
        let (least, what) = match wanted.prepay_s {
            0 => (tariff.charge(1), "the least charge is"),
            seconds => (tariff.charge(seconds), "--prepay comes to"),
        };
        format!("--budget has {budget} USDC, and {what} {least}")
    })
}

type QuoteRequest = (CreateLease, PaymentPlan, Limits);

/// Builds the request for a provider. It fails only for local reasons, such as the budget.
pub(super) fn order(
    listing: Listing<'_>,
    count: u32,
    wanted: &LeaseRequest,
    means: Allowance,
) -> anyhow::Result<QuoteRequest> {
    let (offer, plan) = (listing.offer, plan(listing, count, wanted, means)?);
    let limits = RequestedLimits { seconds: Some(plan.job_seconds), ..wanted.job.limits };
    let mut job = Job { limits, ..wanted.job.clone() };
    if wanted.has_default_image {
        job.image = Some(image::default_for(&listing)?);
    }
    let limits = job.grant(offer, count)?;
    let (upload_mib, disk_mib) = (wanted.upload_bytes.unwrap_or(0).div_ceil(MIB), limits.disk_mib);
    ensure!(
        upload_mib <= disk_mib,
        "the upload is {upload_mib} MiB, over the --disk of {disk_mib} MiB"
    );

    // Offers change with the host's free disk, so the request pins the size that was offered.
    if !listing.host().runtimes.iter().any(|it| **it == *Job::KUBERNETES) {
        job.limits.disk_mib = Some(disk_mib);
    }
    let request = CreateLease {
        offer: offer.id,
        seconds: plan.first_seconds,
        job,
        count,
        nodes: wanted.nodes,
        hold: wanted.upload_bytes.is_some(),

        bid: (listing.sale.lease_type == LeaseType::Spot).then_some(plan.tariff.price_per_hour),
        reserve: plan.starts_at.and(wanted.window),
    };
    Ok((request, plan, limits))
}

fn client(buyer: &Buyer, Listing { announcement, .. }: Listing<'_>) -> LeaseClient {
    LeaseClient::of_provider(&buyer.lanes, announcement.signer(), Contact::of(announcement))
}

/// Checks that a provider is reachable. Even an error response counts.
pub(super) async fn ping(buyer: &Buyer, listing: Listing<'_>) -> anyhow::Result<()> {
    let client = client(buyer, listing);
    within(QUOTE_TIMEOUT, client.send(client.request(Method::GET, ""), ().into())).await.map(drop)
}

/// Gets a quote, and shortens a job with no time limit of its own to what a quota allows.
pub(super) async fn fitted_quote<'a>(
    buyer: &Buyer,
    (listing, wanted): (Listing<'a>, &LeaseRequest),
    order: QuoteRequest,
    shorter: impl Fn(u64) -> anyhow::Result<QuoteRequest>,
) -> anyhow::Result<Quoted<'a>> {
    let (asked_s, quoted) = (order.1.job_seconds, quote(buyer, (listing, wanted), order).await);
    let refusal = quoted.as_ref().err().and_then(anyhow::Error::downcast_ref::<ApiError>);
    match refusal.and_then(|refusal| refusal.most_seconds) {
        Some(most_s) if most_s < asked_s && wanted.job.limits.seconds.is_none() => Ok(Quoted {
            is_capped: true,
            ..quote(buyer, (listing, wanted), shorter(most_s)?).await?
        }),
        _ => quoted,
    }
}

async fn quote<'a>(
    buyer: &Buyer,
    (listing, wanted): (Listing<'a>, &LeaseRequest),
    (request, plan, limits): QuoteRequest,
) -> anyhow::Result<Quoted<'a>> {
    let tenure = request.bid.map(|_| Tenure::Spot).or(request.reserve.map(Tenure::Reserved));
    let body = serde_json::to_vec(&request)?;
    let client = client(buyer, listing);
    let mut asking = client
        .request(Method::POST, "")
        .header(CreateLease::PAYER_HEADER, buyer.wallet.address().to_string())
        .header(CreateLease::MIN_CHARGE_HEADER, plan.tariff.min_charge.to_string());
    if let Some(bytes) = wanted.image_bytes {
        asking = asking.header(CreateLease::IMAGE_BYTES_HEADER, bytes);
    }
    if let Some(bytes) = request.reserve.and(wanted.upload_bytes) {
        asking = asking.header(CreateLease::UPLOAD_BYTES_HEADER, bytes);
    }
    let asking = client.send(asking, body.clone().into());
    let began = std::time::Instant::now();
    let answer = within(QUOTE_TIMEOUT, asking).await?;
    let Some(header) = answer.headers().get(x402::PAYMENT_REQUIRED) else {
        ApiError::check(answer).await?;
        bail!("the provider gave no quote");
    };
    let quote =
        PaymentRequired::decode(header.as_bytes()).map_err(|why| anyhow!("bad quote: {why}"))?;

    let channel = buyer.wallet.open(
        &quote,
        listing.host().pay_to,
        plan.first_payment(),
        B256::new(rand::random()),
    )?;
    Ok(Quoted {
        listing,
        plan,
        tenure,
        limits,
        body,
        channel,
        is_capped: false,
        answer_ms: began.elapsed().as_millis() as u64,
        image: request.job.image,
    })
}
