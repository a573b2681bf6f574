//! Finds a model's sellers, and ranks them for a call by price and by this buyer's own experience.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use axum::http::StatusCode;
use gpumart_inference::{Call, Sort, Speed, scores};
use gpumart_market::{TokenDemand, TokenListing};
use gpumart_net::{Peer, clock, node_client};
use gpumart_protocol::{PeerKey, Usdc, printable};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::Instant;

use crate::error::CallError;

/// A model's offers are fetched again in the background after the first time, and before a call after the second.
const STALE_AFTER: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(60)];
const MAX_OFFERS: usize = 200;
const MAX_MODELS: usize = 256;
const MAX_SELLERS: usize = 4096;
/// Between this many conversations and twice as many are remembered.
const MAX_CONVERSATIONS: usize = 50_000;
/// A seller that has failed is tried last, for twice as long after each failure, up to this.
const MAX_COOLING_S: u64 = 300;
/// With no `--max-price`, no seller may ask more than this many times the lowest price that has been
/// paid, or before that the lowest that is asked.
const MAX_MARKUP: u64 = 10;
const LEAST_USUAL_PRICE: Usdc = Usdc::from_micros(10_000);
const DOUBLES_AFTER_S: u64 = 600;

/// A call's `provider` parameter, in OpenRouter's words.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Steering {
    only: Vec<PeerKey>,
    ignore: Vec<PeerKey>,
    order: Vec<PeerKey>,
    sort: Option<Sort>,
    quantizations: Vec<String>,
    max_price: MaxPrice,
}

/// USDC for a million tokens.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct MaxPrice {
    prompt: Option<f64>,
    completion: Option<f64>,
}

impl Steering {
    pub(super) fn of(call: &Call) -> Result<Self, CallError> {
        let read =
            call.steering.as_ref().map_or(Ok(Self::default()), |it| serde_json::from_str(it.get()));
        read.map_err(|why| {
            CallError::new(
                StatusCode::BAD_REQUEST,
                "invalid_value",
                format!("`provider` cannot be read: {why}"),
            )
        })
    }

    fn allows(&self, listing: &TokenListing) -> bool {
        let (key, offer) = (listing.announcement.signer(), &listing.offer);
        let is_within = |price: Usdc, most: Option<f64>| {
            most.is_none_or(|it| price.micros() as f64 <= (it * 1e6).round())
        };
        (self.only.is_empty() || self.only.contains(&key))
            && !self.ignore.contains(&key)
            && offer.is_stored_as(&self.quantizations)
            && is_within(offer.prices.input_price, self.max_price.prompt)
            && is_within(offer.prices.output_price, self.max_price.completion)
    }
}

/// This buyer's experience of one seller.
#[derive(Default)]
struct Standing {
    speed: Speed,
    has_answered: bool,
    failures: u32,
    cools_until: u64,
    in_flight: u32,
}

struct Offers {
    listings: Arc<[TokenListing]>,
    fetched_at: Instant,
    is_fetching: bool,
    lowest_paid: Option<Paid>,
}

/// A price at which a call was answered.
#[derive(Clone, Copy)]
struct Paid {
    price: Usdc,
    since: u64,
}

impl Paid {
    /// It doubles as it ages, or a seller could answer once for nothing and so shut out all others.
    fn at(self, now: u64) -> Usdc {
        self.price
            .max(LEAST_USUAL_PRICE)
            .share(1 << (now.saturating_sub(self.since) / DOUBLES_AFTER_S).min(32), 1)
    }
}

#[derive(Default)]
struct State {
    /// Only models that have had a seller.
    offers: BTreeMap<String, Offers>,
    standings: BTreeMap<PeerKey, Standing>,
    /// The seller of each conversation's last turn: the newer half, and the older.
    conversations: [HashMap<u64, PeerKey>; 2],
}

/// The sellers that a proxy may buy from.
pub(super) struct Sellers {
    pub(super) peer: Peer,
    demand: TokenDemand,
    max_price: Option<Usdc>,
    pub(super) max_latency: Option<Duration>,
    state: Mutex<State>,
}

/// Counts a call as in flight at a seller, while it lives.
pub(super) struct InFlight<'a>(&'a Sellers, PeerKey);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.with(self.1, |it| it.in_flight -= 1);
    }
}

fn no_seller(model: &str, why: impl std::fmt::Display) -> CallError {
    CallError::unavailable("no_seller", format!("no seller of {} is left: {why}", printable(model)))
}

/// Keeps the listings that pass a test, or says `why` none does.
fn keep(
    found: &mut Vec<TokenListing>,
    model: &str,
    why: impl FnOnce(&TokenListing) -> String,
    test: impl Fn(&TokenListing) -> bool,
) -> Result<(), CallError> {
    match found.first() {
        Some(best) if !found.iter().any(&test) => Err(no_seller(model, why(best))),
        _ => {
            found.retain(test);
            Ok(())
        }
    }
}

impl Sellers {
    pub(super) fn new(peer: Peer, mut demand: TokenDemand, max_latency: Option<Duration>) -> Self {
        // The nodes are not told the price, so that a refusal can say what the cheapest seller asks.
        Self {
            peer,
            max_price: demand.max_price.take(),
            demand,
            max_latency,
            state: Mutex::default(),
        }
    }

    fn with<T>(&self, seller: PeerKey, work: impl FnOnce(&mut Standing) -> T) -> T {
        let standings = &mut self.state.lock().standings;
        if standings.len() >= MAX_SELLERS {
            standings.retain(|_, it| it.has_answered || it.in_flight > 0);
        }
        work(standings.entry(seller).or_default())
    }

    /// Asks the nodes for one model's offers, or for all.
    pub(super) async fn search(&self, model: Option<&str>) -> Result<Vec<TokenListing>, CallError> {
        let mut demand = self.demand.clone();
        demand.model = model.map(Into::into);
        let most = if model.is_some() { MAX_OFFERS } else { node_client::MAX_OFFERS };
        let found = node_client::token_offers(&self.peer, &demand, most).await;
        found.map_err(|why| {
            CallError::unavailable("no_node", format!("the market cannot be searched: {why:#}"))
        })
    }

    pub(super) fn is_affordable(&self, listing: &TokenListing) -> bool {
        self.max_price.is_none_or(|it| listing.offer.prices.highest() <= it)
    }

    async fn fetch(&self, model: &str) -> Result<Arc<[TokenListing]>, CallError> {
        let (found, offers) = (self.search(Some(model)).await, &mut self.state.lock().offers);
        let known = offers.remove(model);
        let lowest_paid = known.as_ref().and_then(|it| it.lowest_paid);
        let listings = match (found, known) {
            (Ok(found), None) if found.is_empty() => {
                return Err(CallError::no_model(format!(
                    "nobody sells the model `{}` within this proxy's filters; see `gpumart models`",
                    printable(model)
                )));
            }
            (Ok(found), _) => found.into(),
            // Sellers go on answering while the nodes are away.
            (Err(_), Some(known)) => known.listings,
            (Err(error), None) => return Err(error),
        };
        if offers.len() >= MAX_MODELS {
            offers.pop_first();
        }
        offers.insert(
            model.into(),
            Offers {
                listings: listings.clone(),
                fetched_at: Instant::now(),
                is_fetching: false,
                lowest_paid,
            },
        );
        Ok(listings)
    }

    /// A model's offers, which are a few seconds old unless they `must_be_new`.
    pub(super) async fn offers(
        self: &Arc<Self>,
        model: &str,
        must_be_new: bool,
    ) -> Result<Arc<[TokenListing]>, CallError> {
        if let Some(known) = self
            .state
            .lock()
            .offers
            .get_mut(model)
            .filter(|it| !must_be_new && it.fetched_at.elapsed() < STALE_AFTER[1])
        {
            if known.fetched_at.elapsed() >= STALE_AFTER[0]
                && !std::mem::replace(&mut known.is_fetching, true)
            {
                let (own, model) = (self.clone(), model.to_owned());
                tokio::spawn(async move { own.fetch(&model).await.map(drop) });
            }
            return Ok(known.listings.clone());
        }
        self.fetch(model).await
    }

    /// The sellers to try for a call whose longest prompt has `longest` tokens, best first. `cost` is
    /// what it is likely to cost at each.
    pub(super) fn rank(
        &self,
        offers: &[TokenListing],
        (call, steering, longest): (&Call, &Steering, [u64; 2]),
        accusation: impl Fn(PeerKey) -> Option<String>,
        cost: impl Fn(&TokenListing) -> f64,
    ) -> Result<Vec<TokenListing>, CallError> {
        let (mut found, model, now) = (offers.to_vec(), &*call.model, clock::now());
        let key = |it: &TokenListing| it.announcement.signer();
        if found.is_empty() {
            return Err(no_seller(model, "it is not on offer now"));
        }
        keep(
            &mut found,
            model,
            |_| "none is within the call's `provider`".into(),
            |it| steering.allows(it),
        )?;
        let why = |it: &TokenListing| {
            format!("{} inflates its bills: {}", key(it), accusation(key(it)).unwrap_or_default())
        };
        keep(&mut found, model, why, |it| accusation(key(it)).is_none())?;
        keep(
            &mut found,
            model,
            |it| format!("{} has failed an audit", key(it)),
            |it| !it.has_failed() || steering.only.contains(&key(it)),
        )?;
        call.limit(longest, found.iter().map(|it| it.offer.context).max().unwrap_or(0))?;
        found.retain(|it| call.limit(longest, it.offer.context).is_ok());
        let why = |it: &TokenListing| {
            format!(
                "the cheapest asks {} USDC for a million tokens, over --max-price",
                it.offer.prices.highest()
            )
        };
        keep(&mut found, model, why, |it| self.is_affordable(it))?;

        let costs = BTreeMap::from_iter(found.iter().map(|it| (key(it), cost(it))));
        let (state, unknown) = (self.state.lock(), Standing::default());
        let standing = |it: &TokenListing| state.standings.get(&key(it)).unwrap_or(&unknown);
        if self.max_price.is_none() && steering.only.is_empty() {
            let listed = found
                .iter()
                .filter(|it| standing(it).failures == 0)
                .min_by_key(|it| (!it.is_established, it.offer.prices.blended()));
            let paid = state.offers.get(model).and_then(|it| it.lowest_paid).map(|it| it.at(now));
            let usual = paid.or(listed.map(|it| it.offer.prices.blended()));
            let cap = usual.map_or(Usdc::MAX, |it| it.max(LEAST_USUAL_PRICE).share(MAX_MARKUP, 1));
            let why = |_: &TokenListing| {
                format!(
                    "all ask over {MAX_MARKUP} times what another did, which only --max-price allows"
                )
            };
            keep(&mut found, model, why, |it| it.offer.prices.blended() <= cap)?;
        }
        let p95_s = |it: &TokenListing| standing(it).speed.times(now).p95_s.unwrap_or(0.0);
        if let Some(most) = self.max_latency {
            let why = |it: &TokenListing| {
                format!(
                    "the cheapest has lately taken {:.2} s to begin, over --max-latency",
                    p95_s(it)
                )
            };
            keep(&mut found, model, why, |it| p95_s(it) <= most.as_secs_f64())?;
        }

        let earlier =
            call.turns().1.and_then(|turn| state.conversations.iter().find_map(|it| it.get(&turn)));
        let measured =
            Vec::from_iter(found.iter().map(|it| (costs[&key(it)], standing(it).speed.times(now))));
        let mut ranked = Vec::from_iter(
            found.into_iter().zip(scores(&measured, steering.sort)).map(|(it, score)| {
                let (own, place) =
                    (standing(&it), steering.order.iter().position(|named| *named == key(&it)));
                let is_doubtful = own.cools_until > now || !(it.is_established || own.has_answered);
                let rounds = own.in_flight / it.offer.concurrency;
                (
                    (is_doubtful, place.unwrap_or(usize::MAX), earlier != Some(&key(&it)), rounds),
                    score,
                    it,
                )
            }),
        );
        ranked.sort_by(|one, other| one.0.cmp(&other.0).then(one.1.total_cmp(&other.1)));
        Ok(ranked.into_iter().map(|it| it.2).collect())
    }

    pub(super) fn begin(&self, seller: PeerKey) -> InFlight<'_> {
        self.with(seller, |it| it.in_flight += 1);
        InFlight(self, seller)
    }

    pub(super) fn has_answered(&self, seller: PeerKey) -> bool {
        self.with(seller, |it| it.has_answered)
    }

    /// Notes how long a call took. See [`Speed::note`].
    pub(super) fn note_time(
        &self,
        seller: PeerKey,
        first_token_s: Option<f64>,
        whole_s: f64,
        tokens: u64,
    ) {
        self.with(seller, |it| it.speed.note(first_token_s, whole_s, tokens, clock::now()));
    }

    /// Notes an answer, so that the next turn of its conversation goes to the same seller.
    pub(super) fn note_answer(&self, listing: &TokenListing, call: &Call) {
        let (seller, paid) = (
            listing.announcement.signer(),
            Paid { price: listing.offer.prices.blended(), since: clock::now() },
        );
        self.with(seller, |it| (it.has_answered, it.failures, it.cools_until) = (true, 0, 0));
        let State { offers, conversations: [newer, older], .. } = &mut *self.state.lock();
        if let Some(Offers { lowest_paid, .. }) = offers.get_mut(&call.model) {
            *lowest_paid = lowest_paid.filter(|it| it.at(paid.since) < paid.price).or(Some(paid));
        }
        if newer.len() >= MAX_CONVERSATIONS {
            *older = std::mem::take(newer);
        }
        newer.insert(call.turns().0, seller);
    }

    /// Has a seller tried last for a while. Calls that fail together count once.
    pub(super) fn note_failure(&self, seller: PeerKey, error: &CallError) {
        let now = clock::now();
        self.with(seller, |it| {
            if it.cools_until <= now {
                tracing::info!(
                    "seller {seller} is tried last for now: {} {}",
                    error.status.as_u16(),
                    error.code
                );
                it.failures += u32::from(error.status != StatusCode::TOO_MANY_REQUESTS);
                it.cools_until = now + (2 << it.failures.min(10)).min(MAX_COOLING_S);
            }
        });
    }
}
