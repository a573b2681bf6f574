//! Chooses the providers to audit: one by its id, or each in turn at random times.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use gpumart_jobs::ErrorKind;
use gpumart_market::{Demand, Listing, Vendor};
use gpumart_net::{clock, node_client};
use gpumart_protocol::{Offer, PeerKey, TokenOffer, Usdc, Verdict};
use rand::seq::IteratorRandom;
use serde::{Deserialize, Serialize};

use crate::{
    audit::{Auditor, least_cost, named},
    budget::{Account, Budget},
    buyer::Buyer,
    event::{AuditReport, Event},
    handle::Handle,
    trust,
};

/// Whom to audit.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum AuditTarget {
    /// One provider, by its peer id or a suffix of it.
    Provider(String),
    /// Each provider whose offers match a query, at this mean interval, until the budget is spent.
    Market(String, Duration),
}

impl Buyer {
    /// Briefly rents providers' free cards, checks them, and publishes verdicts that are valid for
    /// `ttl_s`. Returns the newest report on each provider.
    pub fn audit(
        self: &Arc<Self>,
        target: AuditTarget,
        budget: Usdc,
        ttl_s: u64,
    ) -> Handle<Vec<AuditReport>> {
        let buyer = self.clone();
        Handle::spawn(async move |events, stopper| {
            let is_valid = (1..=Verdict::MAX_LIFETIME_S).contains(&ttl_s);
            ensure!(is_valid, ErrorKind::InvalidSpec.because("a verdict lasts from 1 s to 7 days"));
            stopper.commit();
            let verifier = trust::verifier(&buyer.config.home)?;
            let any = Demand { trust: vec![verifier.key()], ..Demand::default() };
            let budget = Budget::new(budget);
            let mut auditor = Auditor { buyer: &buyer, verifier, budget, ttl_s, events, stopper };
            match target {
                AuditTarget::Provider(wanted) => {
                    let all = async || Ok(providers(&buyer, &any).await?.into_keys().collect());
                    Ok(vec![audit(&mut auditor, named(&wanted, all, "offers").await?).await?])
                }
                AuditTarget::Market(query, every) => {
                    watch(&mut auditor, &Demand { query: query.parse()?, ..any }, every).await
                }
            }
        })
    }
}

/// Audits each provider once per round, in random order. Returns the newest report on each.
async fn watch(
    auditor: &mut Auditor<'_>,
    demand: &Demand,
    every: Duration,
) -> anyhow::Result<Vec<AuditReport>> {
    let (mut newest, mut visited, mut is_due) = (BTreeMap::new(), BTreeSet::new(), true);
    while !auditor.stopper.is_stopped() {
        let (market, is_spent) = match affordable(auditor, demand).await {
            Ok(found) => found,
            Err(error) if newest.is_empty() => return Err(error),
            Err(error) => {
                tracing::warn!("{error:#}");
                Default::default()
            }
        };
        if let Some(why) = is_spent {
            auditor.events.say(why);
            break;
        }
        if !std::mem::take(&mut is_due) {
            is_due = true;
            // An exponential delay keeps providers from predicting the next audit.
            let pause = every.mul_f64(-(1.0 - rand::random::<f64>()).ln());
            auditor.events.say(format!("The next audit is in {} s.", pause.as_secs()));
            let _ = tokio::time::timeout(pause, auditor.stopper.stopped()).await;
            continue;
        }
        if market.is_subset(&visited) {
            visited.clear();
        }
        let Some(provider) = market.difference(&visited).copied().choose(&mut rand::rng()) else {
            auditor.events.say("No offer matches now.");
            continue;
        };
        visited.insert(provider);
        match audit(auditor, provider).await {
            Ok(row) => drop(newest.insert(provider, row)),
            Err(error) => tracing::warn!("{provider} is not audited: {error:#}"),
        }
    }
    Ok(newest.into_values().collect())
}

/// Lists the matching providers that are affordable to audit, or a reason to stop if none is.
async fn affordable(
    auditor: &Auditor<'_>,
    demand: &Demand,
) -> anyhow::Result<(BTreeSet<PeerKey>, Option<String>)> {
    let (buyer, budget) = (auditor.buyer, auditor.budget.left());
    let (all, free) = (providers(buyer, demand).await?, buyer.free().await?);
    let (what, left) = if free < budget { ("wallet", free) } else { ("budget", budget) };
    let found: BTreeSet<_> =
        all.iter().filter(|(_, cost)| **cost <= left).map(|(key, _)| *key).collect();
    let is_spent = found.is_empty() && (!all.is_empty() || left == Usdc::ZERO);
    let why = format!("The {what} has {left} USDC left, which pays for no more audits.");
    Ok((found, is_spent.then_some(why)))
}

async fn providers(buyer: &Buyer, demand: &Demand) -> anyhow::Result<BTreeMap<PeerKey, Usdc>> {
    let found = buyer.market.ask(demand, node_client::MAX_OFFERS).await?;
    let cost = |it: Listing<'_>| (it.announcement.signer(), least_cost(it.announcement));
    let all = found.book.matches(demand, usize::MAX, clock::now()).into_iter();
    Ok(all.filter(|it| Vendor::of(&it.offer.gpu) == Vendor::Nvidia).map(cost).collect())
}

async fn audit(auditor: &mut Auditor<'_>, provider: PeerKey) -> anyhow::Result<AuditReport> {
    let hosts = node_client::hosts(&auditor.buyer.market.peer, provider).await?;
    let sells_tokens = hosts.iter().any(|host| host.addition::<TokenOffer>().is_some());
    ensure!(
        !sells_tokens,
        "{provider} sells tokens: name a server of the same model, with --reference"
    );
    let offers = || hosts.iter().flat_map(|host| &host.offers);
    let is_nvidias = |offer: &Offer| Vendor::of(&offer.gpu) == Vendor::Nvidia;
    let can_answer = offers().next().is_none() || offers().any(is_nvidias);
    ensure!(can_answer, "{provider} sells AMD cards, for which there are no challenges");
    let chosen =
        hosts.iter().filter(|it| it.offers.iter().any(is_nvidias)).choose(&mut rand::rng());
    let host = chosen.with_context(|| format!("provider {provider} has nothing on offer now"))?;
    let report = auditor.audit(host).await?;
    auditor.events.send(Event::Audited(report.clone().into()));
    Ok(report)
}
