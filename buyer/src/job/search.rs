//! Turns a job's needs into demands, and finds the offers that match them.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};
use futures::future::try_join_all;
use gpumart_jobfile::{GpuSpec, Placement};
use gpumart_jobs::ErrorKind;
use gpumart_market::{Demand, Listing, Model, Query, WHOLE_CARDS, matches_model};
use gpumart_net::{
    clock,
    node_client::{BidResults, MAX_OFFERS},
};
use gpumart_protocol::{Job, Level, PeerKey, Usdc};

use super::{locality::Locality, prepare::ResolvedJob};
use crate::{
    buyer::Buyer,
    model::{GROUPS, capability},
    selection::{SPOT, Selection, explain},
    spec::JobSpec,
};

/// How many offers to request for each kind of card: the best match and its fallbacks.
const MATCHES: usize = 16;
/// Nodes rank spot offers by their minimum bids, so a buyer with its own bid re-ranks more of them.
const MATCHES_FOR_A_BID: usize = 128;
/// Nodes rank by price alone, and a dearer host may have the job's data, or room for its volumes.
const MATCHES_FOR_DATA: usize = 64;
/// A host that leaves sooner is not worth a minimum charge.
const MIN_STAY_S: u64 = 60;

/// Alternative demands, any of which can run the job.
#[derive(Clone)]
pub(super) struct OfferSearch {
    pub(super) demands: Vec<Demand>,
    /// Whether the order of the demands takes precedence over price.
    ordered: bool,
    /// The price to pay, whatever an offer asks.
    bid: Option<Usdc>,
    runtime: &'static str,
    /// Whether the hardware must answer challenges, as only NVIDIA's can.
    is_challenged: bool,
    nodes: u32,
    /// Whether a dearer host may be the better one: for the job's volumes, or to spread its replicas.
    is_wide: bool,
    /// The conditions that the job's image implies, each with its reason.
    pub(super) implied: Vec<(String, String)>,
    /// The providers that have failed to start this job.
    pub(super) avoided: Vec<PeerKey>,
    pub(super) locality: Locality,
}

impl JobSpec {
    /// `by_priority` is set on a network where members' priorities decide pre-emption, not bids.
    pub(super) fn search(
        &self,
        resolved: &ResolvedJob,
        by_priority: bool,
    ) -> anyhow::Result<OfferSearch> {
        self.search_for(resolved, by_priority, None)
    }

    /// A service's replica is spot or not, as `is_spot` says, whatever the job's own choice.
    pub(super) fn search_for(
        &self,
        resolved: &ResolvedJob,
        by_priority: bool,
        is_spot: Option<bool>,
    ) -> anyhow::Result<OfferSearch> {
        let bid = self.bid.filter(|_| is_spot != Some(false));
        let file = &resolved.file;
        let query = self.query.as_deref().unwrap_or_default();
        let names_type = query.parse::<Query>()?.tests_type();
        ensure!(!names_type, "`type` is for `offers`: rent with --spot, --bid or --start");
        ensure!(
            !by_priority || self.bid.is_none(),
            "on this network your priority decides pre-emption, and no bid: use --spot"
        );
        let mut demands = Vec::new();
        let selection = |place: &Placement| {
            let own = self.selection.at(place.is_spot, place.country);
            Selection { spot: is_spot.unwrap_or(own.spot), ..own }
        };
        if let Some(model) = self.served_model() {
            let (own, query) =
                (selection(&Placement::default()), format!("{} {query}", capability(model.server)));
            let stated = own.demand(&query, true, None)?;
            let is_open = stated.count == 1
                && own.slice.is_none()
                && own.gpu.as_ref().is_none_or(|it| !it.contains(':'));
            let larger = GROUPS.into_iter().filter(|it| is_open && *it > 1);
            let larger = larger.filter_map(|it| own.demand(&query, true, Some(it)).ok());
            demands.extend([stated].into_iter().chain(larger).map(|it| (it, own.spot)));
        } else if self.selection.names_hardware() || file.gpus.is_empty() {
            for selection in file.places().iter().map(selection) {
                demands.push((selection.demand(query, true, None)?, selection.spot));
            }
        } else {
            for gpu in &file.gpus {
                let (selection, query) =
                    (selection(&gpu.place), format!("{} {query}", conditions(gpu)));
                demands.push((selection.demand(&query, true, Some(gpu.count))?, selection.spot));
            }
        }
        let spread = rand::random();
        for (demand, is_spot) in &mut demands {
            // An offer states its share of the host per card.
            let cards = u64::from(demand.count);
            let cpus = file.cpu_millis.map(|all| all.div_ceil(cards) as f64 / 1000.0);
            let mut more = Vec::from_iter(cpus.map(|cpus| format!("cpus>={cpus}")));
            if resolved.job.image.is_some() {
                let share = |field: &str, mib: u64| format!("{field}>={}MiB", mib.div_ceil(cards));
                more.extend(self.memory_mib.or(file.memory_mib).map(|mib| share("ram", mib)));
                more.extend(self.disk_mib.or(file.disk_mib).map(|mib| share("disk", mib)));
            }
            more.extend(resolved.needs_internet.then(|| "internet=true".to_owned()));
            let needs_reports = self.verify == Some(Level::Attested);
            more.extend(needs_reports.then(|| "confidential=true".to_owned()));
            let window = self.window(&resolved.job);
            match bid {
                Some(bid) if *is_spot => more.push(format!("price<={bid}")),
                Some(bid) => more.push(format!("{SPOT} price<={bid}")),
                // Two jobs that each bid the minimum would keep pre-empting each other.
                None if *is_spot && !by_priority => more.push("preempts=0".to_owned()),
                None => more.extend(window.map(|_| "type=reserved".to_owned())),
            }
            demand.query.and(more.join(" ").parse()?);
            let stay_s = window.map(|window| window.end().saturating_sub(clock::now()));
            demand.seconds = stay_s.or(resolved.job.limits.seconds).unwrap_or(MIN_STAY_S);
            demand.preferences.spread = spread;
            let of_file = file.max_hourly.filter(|_| demand.per.is_none());
            let each =
                |all: Usdc| Usdc::from_micros(all.micros() / cards / u64::from(resolved.nodes));
            demand.limit = demand.limit.or(of_file.map(each));
            if let Some(bid) = bid {
                ensure!(
                    demand.limit.is_none_or(|limit| demand.per.is_none() && bid <= limit)
                        && demand.query.allows_price(bid, demand.count),
                    "--bid is what you pay, so it must be within each limit on the price of an hour"
                );
            }
        }
        let mut demands = Vec::from_iter(demands.into_iter().map(|(demand, _)| demand));
        if let Some(stopped) = &self.restarts {
            let again = |(query, count, limit): &(String, _, _)| {
                anyhow::Ok(Demand {
                    query: query.parse()?,
                    count: *count,
                    limit: *limit,
                    ..demands[0].clone()
                })
            };
            demands = stopped.hardware.iter().map(again).collect::<anyhow::Result<_>>()?;
        }
        Ok(OfferSearch {
            demands,
            is_wide: self.has_volumes(resolved) || self.service.is_some(),
            ordered: file.ordered,
            bid,
            runtime: if resolved.nodes > 1 { Job::KUBERNETES } else { resolved.runtime },
            is_challenged: self.verify.is_some(),
            nodes: resolved.nodes,
            implied: Vec::new(),
            avoided: Vec::new(),
            locality: Locality::default(),
        })
    }
}

fn conditions(gpu: &GpuSpec) -> String {
    let form = gpu.form.as_ref().map(|form| format!("-{form}")).unwrap_or_default();
    let model = gpu.model.as_ref().map(|model| format!("gpu={}{form}", model.replace(' ', "_")));
    let model = model.or(gpu.is_amd.then(|| "gpu_arch=amd".to_owned()));
    let Some(share_millis) = gpu.share_millis else {
        let vram = gpu.vram_mib.map(|mib| format!("vram>={mib}MiB"));
        return Vec::from_iter(model.into_iter().chain(vram).chain([WHOLE_CARDS.into()])).join(" ");
    };
    let variants = Model::all()
        .iter()
        .filter(|it| gpu.model.as_ref().is_some_and(|name| matches_model(it.name, name)));
    // A slice has a little less than its share of its card's memory.
    let whole_mib = gpu.vram_mib.or(variants.map(|it| it.vram_mib).min());
    let part = whole_mib.map_or(WHOLE_CARDS.into(), |mib| {
        format!("vram>={}MiB", (mib * share_millis / 1000 * 9 / 10).max(1))
    });
    Vec::from_iter(model.into_iter().chain([part])).join(" ")
}

pub(super) struct SearchResults<'a> {
    search: &'a OfferSearch,
    /// The search's demands with the added conditions.
    asked: Vec<Demand>,
    found: Vec<BidResults>,
}

impl OfferSearch {
    pub(super) fn describe(&self) -> String {
        let more = Some(self.demands.len() - 1).filter(|more| *more > 0);
        let more = more.map(|more| format!(", or {more} other kinds")).unwrap_or_default();
        format!("{}{more}", self.demands[0].query)
    }

    pub(super) fn asked(&self, provider: Option<PeerKey>) -> anyhow::Result<Vec<Demand>> {
        let mut more = vec![format!("runtime={}", self.runtime)];
        more.extend(provider.map(|key| format!("provider={key}")));
        more.extend(self.avoided.iter().map(|key| format!("provider!={key}")));
        more.extend(self.implied.iter().map(|(condition, _)| condition.clone()));
        let more: Query = more.join(" ").parse()?;
        let mut asked = self.demands.clone();
        for demand in &mut asked {
            demand.query.and(more.clone());
            // An image that does not say what it is for will most likely install CUDA's packages.
            let is_image = [Job::CONTAINER, Job::KUBERNETES].contains(&self.runtime);
            if self.is_challenged || (is_image && !demand.query.names_hardware()) {
                demand.query.and("gpu_arch=nvidia".parse()?);
            }
        }
        Ok(asked)
    }

    pub(super) async fn ask(
        &self,
        buyer: &Buyer,
        provider: Option<PeerKey>,
    ) -> anyhow::Result<SearchResults<'_>> {
        let asked = self.asked(provider)?;
        let most = match (self.nodes, self.bid) {
            (2.., _) => MAX_OFFERS,
            (_, Some(_)) => MATCHES_FOR_A_BID,
            (_, None) if self.locality.matters() || self.is_wide => MATCHES_FOR_DATA,
            (_, None) => MATCHES,
        };
        let found = try_join_all(asked.iter().map(|it| buyer.market.search(it, most))).await?;
        Ok(SearchResults { search: self, asked, found })
    }

    fn blame_image(&self, found: &BidResults) -> Option<String> {
        let failed = found.miss.as_ref()?.condition.as_ref()?;
        let (_, why) = self.implied.iter().find(|(condition, _)| condition == failed)?;
        Some(format!("\n  the image {why}; name another, or pass --no-image-check"))
    }
}

/// An offer, and the number of its devices to rent.
pub(super) type Match<'a> = (Listing<'a>, u32);

impl SearchResults<'_> {
    /// Lists the matching offers, best first. Says why, if the first is not the cheapest.
    pub(super) fn matches(&self) -> anyhow::Result<(Vec<Match<'_>>, Option<String>)> {
        let (search, mut all) = (self.search, Vec::new());
        for (demand, found) in self.asked.iter().zip(&self.found) {
            let mut matches = found.book.matches(demand, MAX_OFFERS, clock::now());
            if search.bid.is_some() {
                matches.sort_by_key(|listing| demand.lease_rank(listing, search.bid));
            }
            // Keep all matches, or one node's dead offers could crowd out another's live ones.
            all.extend(matches.into_iter().map(|listing| (listing, demand)));
        }
        if all.is_empty() {
            let all = search.demands.iter().zip(&self.asked).zip(&self.found);
            let misses = all.map(|((shown, asked), found)| {
                explain(shown, asked, found) + &search.blame_image(found).unwrap_or_default()
            });
            bail!(ErrorKind::NoMatch.because(misses.collect::<Vec<_>>().join("\n")));
        }
        let first_flag = all[0].0.standing.flag;
        all.retain(|(listing, _)| listing.standing.flag.is_none());
        if let Some(flag) = first_flag.filter(|_| all.is_empty()) {
            let why = "a verifier that you trust has flagged each offer that matches";
            bail!(ErrorKind::NoMatch.because(format!("{why}: {flag}\n  see `gpumart offers`")));
        }
        if search.nodes > 1 {
            keep_clusters(&mut all, search.nodes)?;
        }
        if !search.ordered && self.found.len() > 1 {
            all.sort_by_key(|(listing, demand)| demand.lease_rank(listing, search.bid));
        }
        let (cheapest, locality) = (all[0].0, &search.locality);
        let waits = Vec::from_iter(all.iter().map(|it| locality.wait_ms(&it.0)));
        if let Some(least_ms) =
            waits.iter().min().filter(|least| waits.iter().any(|it| it != *least))
        {
            all.sort_by_cached_key(|(listing, demand)| {
                let price = search.bid.unwrap_or(listing.offer.price_per_hour);
                let price = locality.weigh(price, locality.wait_ms(listing), *least_ms);
                let choice =
                    self.asked.iter().position(|it| search.ordered && std::ptr::eq(it, *demand));
                (choice, demand.lease_rank(listing, Some(price)))
            });
        }
        let why = locality.explain(&all[0].0, &cheapest).filter(|_| search.bid.is_none());
        Ok((all.into_iter().map(|(listing, demand)| (listing, demand.count)).collect(), why))
    }
}

/// Keeps the first few matches of each provider that has room for all `nodes` on hosts of one kind
/// and price. The provider chooses the other hosts itself.
fn keep_clusters(all: &mut Vec<(Listing<'_>, &Demand)>, nodes: u32) -> anyhow::Result<()> {
    const TRIES: u32 = 2;
    let kind = |(Listing { announcement, offer, .. }, demand): &(Listing<'_>, &Demand)| {
        (announcement.signer(), offer.gpu.clone(), offer.price_per_hour, demand.count)
    };
    let (mut hosts, mut kept) = (BTreeMap::<_, u32>::new(), BTreeMap::<_, u32>::new());
    all.retain(|(listing, _)| listing.offer.slice.is_none());
    all.iter()
        .for_each(|it| *hosts.entry(kind(it)).or_default() += it.0.offer.available / it.1.count);
    all.retain(|it| {
        let place = kept.entry(kind(it)).and_modify(|place| *place += 1).or_default();
        hosts[&kind(it)] >= nodes && *place < TRIES
    });
    let most = hosts.values().max().unwrap_or(&0);
    let why = format!("no cluster has whole cards free for {nodes} such nodes: the most is {most}");
    ensure!(!all.is_empty(), ErrorKind::NoMatch.because(why));
    Ok(())
}
