//! Serves the providers, with their hosts and the verdicts on those.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use axum::{
    Json,
    extract::{Path, State, rejection::PathRejection},
};
use gpumart_market::{Book, VerdictView};
use gpumart_net::{
    clock::now,
    http::{ApiError, Params},
    node_api::MAX_PAGE,
};
use gpumart_protocol::{
    Announcement, CardUse, Evidence, Label, Layout, PeerKey, Signed, Simulated, Verdict, api::Page,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Explorer;
use crate::api::{Answer, Paging, page_size, run_scan};

/// The most models, countries or verdicts shown for one provider.
const MAX_SHOWN: usize = 64;

/// A summary of a provider.
#[derive(Serialize, ToSchema)]
pub(super) struct ProviderSummary {
    provider: PeerKey,
    /// Whether the node has reached it.
    reachable: bool,
    host_count: usize,
    /// The models that it offers on demand now.
    gpus: BTreeSet<Label>,
    countries: BTreeSet<Label>,
    /// The weakest evidence that it claims. A simulated host says so even while it is full.
    evidence: Option<Evidence>,
    /// The number of verdicts on its hosts, by any verifier.
    verdict_count: usize,
    failure_count: usize,
}

fn evidence<'a>(hosts: impl Iterator<Item = &'a Signed<Announcement>>) -> Option<Evidence> {
    let claims = hosts.flat_map(|host| {
        let when_full = host.addition().map(|Simulated| Evidence::Simulated);
        host.offers.iter().map(|it| it.evidence).chain(when_full)
    });
    claims.min_by_key(|it| *it != Evidence::Simulated)
}

fn verdicts_on<'a>(book: &'a Book, hosts: &[&Signed<Announcement>]) -> Vec<&'a Signed<Verdict>> {
    let on = |it: &&Signed<Announcement>| {
        Vec::from_iter(book.verdicts().on(&(it.signer(), it.host.name.clone())))
    };
    hosts.iter().flat_map(on).filter(|it| it.expires_at > now()).collect()
}

fn summary(book: &Book, provider: PeerKey) -> ProviderSummary {
    let hosts = Vec::from_iter(book.hosts_of(provider, now()));
    let few = |all: BTreeSet<&Label>| all.into_iter().take(MAX_SHOWN).cloned().collect();
    let verdicts = verdicts_on(book, &hosts);
    ProviderSummary {
        provider,
        reachable: book.is_established(provider),
        host_count: hosts.len(),
        gpus: few(hosts.iter().flat_map(|it| &it.offers).map(|it| &it.gpu).collect()),
        countries: few(hosts.iter().flat_map(|it| &it.host.country).collect()),
        evidence: evidence(hosts.iter().copied()),
        verdict_count: verdicts.len(),
        failure_count: verdicts.iter().filter(|it| it.failure.is_some()).count(),
    }
}

/// The providers, in the order of their keys.
#[utoipa::path(get, path = "/v1/providers", operation_id = "providers", params(Paging), responses((status = OK, body = Page<ProviderSummary>)))]
pub(super) async fn list(
    State(explorer): State<Arc<Explorer>>,
    Params(paging): Params<Paging>,
) -> Answer<Page<ProviderSummary>> {
    let after = paging.after(|cursor| cursor.parse::<PeerKey>().ok())?;
    let size = page_size(paging.limit)?;
    run_scan(move || {
        let (book, mut last) = (explorer.store.book(), after);
        let start = after.map(|key| (key, Label::lossy(" ")));
        let keys = book.announcements(start, now()).map(Signed::signer);
        let keys = keys.filter(|key| last.replace(*key) != Some(*key)).take(size);
        let items = Vec::from_iter(keys.map(|key| summary(&book, key)));
        Json(Page { next: items.get(size - 1).map(|it| it.provider.to_string()), items })
    })
    .await
}

/// A host, as it last announced itself.
#[derive(Serialize, ToSchema)]
struct HostView {
    name: Label,
    country: Option<Label>,
    arch: Label,
    driver: Option<Label>,
    cuda: Option<Label>,
    runtimes: Vec<Label>,
    internet: bool,
    relayed: bool,
    /// Whether it has stopped, as opposed to being full or paused.
    withdrawn: bool,
    expires_at: u64,
    evidence: Option<Evidence>,
    /// The use of each card. Empty if the host does not announce it.
    cards: Vec<CardUse>,
    /// The announcement, in base64.
    signed: String,
}

impl HostView {
    fn of(it: &Signed<Announcement>, book: &Book) -> Self {
        let (host, Layout(cards)) = (it.host.clone(), it.addition().unwrap_or_default());
        Self {
            withdrawn: book.has_withdrawn(&(it.signer(), host.name.clone())),
            name: host.name,
            country: host.country,
            arch: host.arch,
            driver: host.driver,
            cuda: host.cuda,
            runtimes: host.runtimes,
            internet: host.internet,
            relayed: host.relayed,
            expires_at: it.expires_at,
            evidence: evidence([it].into_iter()),
            cards,
            signed: it.base64(),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct ProviderView {
    provider: PeerKey,
    /// Newest first.
    hosts: Vec<HostView>,
    reachable: bool,
    /// The newest verdicts on those hosts. Anyone can sign one.
    verdicts: Vec<VerdictView>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Newest {
    /// The most hosts to list.
    limit: Option<usize>,
}

/// One provider. Its announcements say where it is even while it offers nothing.
#[utoipa::path(
    get, path = "/v1/providers/{provider}", operation_id = "provider",
    params(("provider" = PeerKey, Path), Newest),
    responses((status = OK, body = ProviderView)),
)]
pub(super) async fn one(
    State(explorer): State<Arc<Explorer>>,
    key: Result<Path<PeerKey>, PathRejection>,
    Params(Newest { limit }): Params<Newest>,
) -> Answer<ProviderView> {
    let Path(key) = key.map_err(|error| ApiError::bad_request("bad_parameter", error))?;
    let (book, size) = (explorer.store.book(), page_size(limit.or(Some(MAX_PAGE)))?);
    let mut hosts = Vec::from_iter(book.hosts_of(key, now()));
    hosts.sort_by_key(|host| Reverse(host.sequence));
    hosts.truncate(size);
    let mut verdicts = verdicts_on(&book, &hosts);
    verdicts.sort_by_key(|it| Reverse(it.issued_at));
    let verdicts = verdicts.into_iter().take(MAX_SHOWN).map(VerdictView::from).collect();
    let hosts = hosts.into_iter().map(|it| HostView::of(it, &book)).collect();
    Ok(Json(ProviderView { provider: key, hosts, reachable: book.is_established(key), verdicts }))
}
