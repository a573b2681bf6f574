//! Opens a volume's leases, and pays for them a week at a time.

use anyhow::{Context, anyhow, bail, ensure};
use axum::http::Method;
use gpumart_net::{Contact, clock, http::ApiError, node_client, payer::pay_until};
use gpumart_payments::{
    PaymentPlan,
    x402::{self, Header, PaymentRequired},
};
use gpumart_protocol::{
    Announcement, B256, Label, LeaseId, MIB, Paused, PeerKey, Signed, Tariff, Terms, Usdc,
    api::CreateLease,
    volume::{CreateVolume, HARDWARE, Storage},
};

use super::{Volume, VolumeLimits};
use crate::{
    buyer::{Buyer, Lease, RentalRecord},
    client::{ANSWER_TIMEOUT, LeaseClient, within},
    event::Events,
    payer,
    session::Session,
    text::{human_bytes, rough_time},
};

const WEEK_S: u64 = 7 * 24 * 3600;
/// A week is added once less than this is left, so a volume outlasts a holiday of that length.
const RENEW_BELOW_S: u64 = 6 * 24 * 3600;

/// A host that sells storage.
pub(crate) struct Offered {
    host: Signed<Announcement>,
    pub(crate) storage: Storage,
}

impl Offered {
    pub(crate) fn by(host: &Signed<Announcement>) -> anyhow::Result<Self> {
        Ok(Self {
            storage: host.addition().context("its host sells no storage")?,
            host: host.clone(),
        })
    }

    pub(crate) async fn at(buyer: &Buyer, provider: PeerKey) -> anyhow::Result<Self> {
        let listed = node_client::provider(&buyer.market.peer, provider).await?;
        Self::by(&listed.newest.context("its host is not on the market now")?)
    }

    /// Refuses a volume that the host has no room for, or that the budget or the wallet cannot pay for.
    pub(crate) fn check(
        &self,
        size_mib: u64,
        limits: VolumeLimits,
        free: Usdc,
    ) -> anyhow::Result<u64> {
        if let Some(Paused(why)) = self.host.addition() {
            bail!("its host is not selling now: {why}");
        }
        let (tariff, free_mib) = (self.tariff(size_mib), self.storage.free_mib);
        let seconds = first_period(&tariff, limits)?;
        let cost = tariff.charge(seconds);
        ensure!(cost <= free, "the wallet has {free} USDC, and its storage needs {cost}");
        // The host's word is only roughly current.
        ensure!(
            size_mib <= free_mib.saturating_add(free_mib / 9),
            "its host has {free_mib} MiB of storage, and {size_mib} are needed"
        );
        Ok(seconds)
    }

    pub(crate) fn tariff(&self, size_mib: u64) -> Tariff {
        self.storage.tariff(size_mib, self.host.host.min_charge)
    }
}

/// The seconds that the charge for `seconds` buys: more, if it is the minimum.
fn covered(tariff: &Tariff, seconds: u64) -> u64 {
    tariff.seconds_for(tariff.charge(seconds))
}

/// The time that a new lease is paid for, if the budget has that much.
fn first_period(
    tariff: &Tariff,
    VolumeLimits { budget, until }: VolumeLimits,
) -> anyhow::Result<u64> {
    let seconds = until.map_or(WEEK_S, |it| it.saturating_sub(clock::now()).clamp(1, WEEK_S));
    let cost = tariff.charge(seconds);
    ensure!(
        cost <= budget,
        "storage for {} comes to {cost} USDC, and its --budget has {budget}",
        rough_time(seconds)
    );
    Ok(covered(tariff, seconds))
}

fn plan(tariff: Tariff, seconds: u64) -> PaymentPlan {
    let (starts_at, grace_s, is_fixed, is_kept) = Default::default();
    let budget = tariff.charge(seconds);
    PaymentPlan {
        tariff,
        budget,
        job_seconds: seconds,
        first_seconds: seconds,
        starts_at,
        grace_s,
        is_fixed,
        is_kept,
    }
}

impl Volume<'_> {
    /// What its leases can have cost, but for one.
    pub(super) async fn spent(&self, but: Option<LeaseId>) -> anyhow::Result<Usdc> {
        let mut spent = Usdc::ZERO;
        for id in self.record.paid.iter().filter(|it| Some(**it) != but) {
            let Some(lease): Option<Lease> = self.buyer.ledger.get(*id).await? else { continue };
            spent = spent.saturating_add(
                lease.settled.map_or(lease.channel.signed(), |it| it.money.charged),
            );
        }
        Ok(spent)
    }

    /// Pays for a new, empty lease. It counts as discarded until [`Self::switch_to`] is called.
    pub(super) async fn open_lease(
        &mut self,
        offered: &Offered,
        size_mib: u64,
        events: &Events,
    ) -> anyhow::Result<Lease> {
        let (buyer, host, tariff) = (self.buyer, &offered.host, offered.tariff(size_mib));
        let budget = self.record.limits.budget.saturating_sub(self.spent(None).await?);
        let limits = VolumeLimits { budget, ..self.record.limits };
        let seconds = offered.check(size_mib, limits, buyer.free().await?)?;
        let plan = plan(tariff, seconds);

        let (body, contact) =
            (serde_json::to_vec(&CreateVolume { size_mib, seconds })?, Contact::of(host));
        let client = LeaseClient::of_provider(&buyer.lanes, host.signer(), contact.clone());
        let asking = client
            .request(Method::POST, "/volume")
            .header(CreateLease::MIN_CHARGE_HEADER, tariff.min_charge.to_string());
        let answer = within(ANSWER_TIMEOUT, client.send(asking, body.clone().into())).await?;
        let Some(header) = answer.headers().get(x402::PAYMENT_REQUIRED) else {
            ApiError::check(answer).await?;
            bail!("the provider gave no quote");
        };
        let quote = PaymentRequired::decode(header.as_bytes())
            .map_err(|why| anyhow!("bad quote: {why}"))?;
        let channel =
            buyer.wallet.open(&quote, host.host.pay_to, plan.budget, B256::new(rand::random()))?;
        let record = RentalRecord {
            name: Some(Label::lossy(&self.record.name)),
            is_volume: true,
            ..RentalRecord::new(host.signer(), contact.addresses, Label::lossy(HARDWARE), plan)
        };
        let mut lease = Lease { opened_at: clock::now(), channel, record, settled: None };
        let session = Session::new(buyer, &lease)?;
        let _lock = buyer.lock_lease(session.id)?;
        self.record.paid.push(session.id);
        self.record.discarded.push(session.id);
        self.save()?;
        session.save_request(&body)?;
        let status = payer::open(&session, &mut lease, plan.budget).await?;
        session.forget_request();

        let terms = status.terms.open::<Terms>(&buyer.network().id)?;
        let agreed = (host.signer(), lease.channel.id(), tariff, size_mib);
        let signed = (terms.signer(), terms.channel, terms.tariff(), terms.limits.disk_mib);
        ensure!(signed == agreed, "the provider's terms are not those that were agreed");
        let (size, daily) =
            (human_bytes(size_mib.saturating_mul(MIB)), tariff.price_per_hour.share(24, 1));
        let paid = format!("{} is paid for {}", plan.budget, rough_time(seconds));
        events.notice(
            "volume",
            format!("{} has {size} at {daily} USDC a day; {paid}", self.record.title()),
        );
        Ok(lease)
    }

    /// Makes a lease the one that holds its files, or will once they have come from `source`.
    pub(super) fn switch_to(
        &mut self,
        lease: &Lease,
        source: Option<LeaseId>,
    ) -> anyhow::Result<()> {
        let (id, record) = (lease.channel.lease(), &mut self.record);
        record.discarded.retain(|it| *it != id);
        record.discarded.extend(record.lease.replace(id).filter(|old| Some(*old) != source));
        record.paid_until = lease.opened_at + lease.record.plan.first_seconds;
        (record.source, record.lapsed_at, record.is_evicted, record.problem) =
            (source, None, false, None);
        self.save()
    }

    /// Pays for another week if that is due, as far as its limits allow.
    pub(super) async fn renew(&mut self, mut lease: Lease, paid_s: u64) -> anyhow::Result<()> {
        let (tariff, opened_at, limits) =
            (lease.record.plan.tariff, lease.opened_at, self.record.limits);
        let paid_s = paid_s.min(tariff.seconds_for(lease.channel.signed()));
        self.record.paid_until = opened_at.saturating_add(paid_s);
        let passed_s = clock::now().saturating_sub(opened_at);
        let wanted_s = paid_s
            .max(passed_s)
            .saturating_add(WEEK_S)
            .min(limits.until.unwrap_or(u64::MAX).saturating_sub(opened_at));
        if paid_s >= wanted_s.min(passed_s + RENEW_BELOW_S) {
            return Ok(());
        }
        let budget = limits.budget.saturating_sub(self.spent(self.record.lease).await?);
        let target_s = covered(&tariff, wanted_s).min(tariff.seconds_for(budget));
        ensure!(target_s > paid_s, "its --budget of {} USDC is spent", limits.budget);
        lease.record.plan = PaymentPlan {
            first_seconds: lease.record.plan.first_seconds,
            ..plan(tariff, target_s)
        };
        let session = Session::find(self.buyer, &lease).await?;
        pay_until(&session, &mut lease, paid_s, target_s).await?;
        self.record.paid_until = opened_at.saturating_add(target_s);
        Ok(())
    }
}
