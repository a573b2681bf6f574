//! Summarises the book by GPU model: cards and prices.
//!
//! Amounts of hardware are thousandths of a card, and a slice's price is scaled up to its card's.

use std::collections::BTreeMap;

use gpumart_protocol::{CardUse, Job, Label, Layout, PartState, PeerKey, Usdc};

use crate::{
    Book, HostKey, LeaseType, Model, catalogue::whole_compute, compute_parts, host::HostEntry,
};

/// Providers can invent models, so their number is capped. Catalogue models are always counted.
const MAX_MODELS: usize = 256;
const MAX_NEW_MODELS_PER_PROVIDER: usize = 8;
/// The most of one model that counts for one host, however much the host claims.
pub(crate) const MAX_HOST_MILLIS: u64 = 64_000;
/// Hosts per call of [`Census::count`], which bounds how long the book stays locked.
const HOSTS_PER_BATCH: usize = 256;

/// The totals for one model.
#[derive(Debug, Default)]
pub struct ModelTotals {
    /// How many providers have the model.
    pub providers: usize,
    /// How many hosts have the model.
    pub hosts: usize,
    /// The total amount on those hosts.
    pub millis: u64,
    /// The amount that is unleased and for sale.
    pub free_millis: u64,
    /// The amount that is leased.
    pub leased_millis: u64,
    /// The amount available on demand at each price, rounded to three significant digits.
    pub asks: BTreeMap<Usdc, u64>,
    /// Whether any host sells it in slices.
    pub(crate) is_sliced: bool,
    /// Each provider's lowest price.
    lows: BTreeMap<PeerKey, Usdc>,
    last_provider: Option<PeerKey>,
    /// How many compute slices a whole card has.
    compute: u64,
}

impl ModelTotals {
    /// The lowest, the median and the highest of the providers' lowest prices. A provider counts
    /// once, so that none can move the median by listing many hosts.
    pub fn prices(&self) -> Option<[Usdc; 3]> {
        let mut lows = Vec::from_iter(self.lows.values().copied());
        lows.sort_unstable();
        let (low, high) = (*lows.first()?, *lows.last()?);
        let [below, above] = [lows.len() - 1, lows.len()].map(|it| lows[it / 2].micros());
        Some([low, Usdc::from_micros(below.midpoint(above)), high])
    }

    fn parts(&self, slice: Option<&Label>) -> u64 {
        slice.map_or(self.compute, |_| u64::from(compute_parts(slice)).min(self.compute))
    }

    fn add(&mut self, gpu: &Label, host: &HostEntry, cards: &[CardUse]) {
        let provider = host.announcement.signer();
        self.providers += usize::from(self.last_provider.replace(provider) != Some(provider));
        self.hosts += 1;

        // A host's offers share its cards, so take the largest offer and not their sum.
        let on_demand = host.listings().filter(|it| it.sale.lease_type == LeaseType::OnDemand);
        let (mut low, mut on_sale) = (None::<Usdc>, 0);
        for offer in on_demand.map(|it| it.offer).filter(|it| it.gpu == *gpu) {
            let parts = self.parts(offer.slice.as_ref());
            let price = offer.price_per_hour.share(self.compute, parts);
            low = Some(low.map_or(price, |low| low.min(price)));
            on_sale = on_sale.max(u64::from(offer.available) * 1000 * parts / self.compute);
        }
        let on_sale = on_sale.min(MAX_HOST_MILLIS);
        if let Some(low) = low {
            *self.asks.entry(level(low)).or_default() += on_sale;
            self.lows.entry(provider).and_modify(|it| *it = low.min(*it)).or_insert(low);
        }

        let (mut all, mut taken, mut leased) = (if cards.is_empty() { on_sale } else { 0 }, 0, 0);
        for card in cards.iter().filter(|it| it.gpu == *gpu) {
            self.is_sliced |= card.size > 1 || card.slice.is_some();
            let millis = 1000 * self.parts(card.slice.as_ref()) / self.compute;
            let share = |states: &[PartState]| {
                let size: u64 = states.iter().map(|state| card.size_in(*state)).sum();
                (millis * size / u64::from(card.size.max(1))).min(millis)
            };
            if all + millis <= MAX_HOST_MILLIS {
                all += millis;
                taken += share(&[PartState::Leased, PartState::Withheld]);
                leased += share(&[PartState::Leased]);
            }
        }
        self.millis += all;
        self.free_millis += all - taken;
        self.leased_millis += leased;
    }
}

/// Rounds to three significant digits, which bounds the number of price levels.
pub(crate) fn level(price: Usdc) -> Usdc {
    let unit = 10_u64.pow(price.micros().checked_ilog10().unwrap_or(0).saturating_sub(2));
    Usdc::from_micros((price.micros() + unit / 2) / unit * unit)
}

/// The totals of one pass over the book.
#[derive(Debug, Default)]
pub struct Census {
    /// How many providers have a host that has not withdrawn.
    pub providers: usize,
    /// How many hosts are announced and have not withdrawn.
    pub hosts: usize,
    /// How many of those run containers.
    pub container_hosts: usize,
    /// How many offers there are, of all lease types.
    pub offers: usize,
    /// The totals by model. If any provider is established, only established ones are counted.
    pub models: BTreeMap<Label, ModelTotals>,
    last: Option<HostKey>,
    last_provider: Option<PeerKey>,
    /// How many models outside the catalogue the current provider has added.
    new_models: usize,
}

impl Census {
    /// Counts the next batch of hosts. Returns `false` once none is left.
    pub fn count(&mut self, book: &Book, now: u64) -> bool {
        let mut last = None;
        for host in book.hosts_after(self.last.take(), now).take(HOSTS_PER_BATCH) {
            last = Some(&host.announcement);
            if host.has_withdrawn() {
                continue;
            }
            let signer = host.announcement.signer();
            if self.last_provider.replace(signer) != Some(signer) {
                (self.providers, self.new_models) = (self.providers + 1, 0);
            }
            (self.hosts, self.offers) = (self.hosts + 1, self.offers + host.len());
            let runtimes = &host.announcement.host.runtimes;
            self.container_hosts += usize::from(runtimes.iter().any(|it| &**it == Job::CONTAINER));
            if host.is_established || book.established.is_empty() {
                self.add(host);
            }
        }
        self.last = last.map(|it| (it.signer(), it.host.name.clone()));
        last.is_some()
    }

    fn add(&mut self, host: &HostEntry) {
        let Layout(cards) = host.announcement.addition().unwrap_or_default();
        let offered = host.announcement.offers.iter().map(|it| &it.gpu);
        let mut gpus = Vec::from_iter(offered.chain(cards.iter().map(|it| &it.gpu)));
        gpus.sort_unstable();
        gpus.dedup();
        for gpu in gpus {
            let has_room =
                self.models.len() < MAX_MODELS && self.new_models < MAX_NEW_MODELS_PER_PROVIDER;
            if !self.models.contains_key(gpu) && (has_room || Model::is_listed(gpu)) {
                self.new_models += usize::from(!Model::is_listed(gpu));
                let compute = whole_compute(Model::claimed_by(gpu)).into();
                self.models.insert(gpu.clone(), ModelTotals { compute, ..ModelTotals::default() });
            }
            if let Some(tally) = self.models.get_mut(gpu) {
                tally.add(gpu, host, &cards);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use gpumart_protocol::{
        Additions, Offer, Part, Signed,
        sample::{self, NOW},
    };

    use super::*;

    const GPU: &str = "H100 SXM 80GB";

    fn put(book: &mut Book, seed: u8, host: usize, offer: Offer, layout: Option<&Layout>) {
        let mut it = sample::announcement(1, vec![offer]);
        it.host.name = Label::lossy(&host.to_string());
        let more = Additions::default().and(layout);
        let signed = Signed::sign_with(&it, more, &sample::network(), &sample::identity(seed));
        book.insert(signed.unwrap(), NOW).unwrap();
    }

    fn census(book: &Book) -> Census {
        let mut census = Census::default();
        while census.count(book, NOW) {}
        census
    }

    #[test]
    fn made_up_models_hide_no_real_one() {
        let mut book = Book::new(false);
        for (seed, host) in (0..40).flat_map(|seed| (0..10).map(move |host| (seed, host))) {
            put(&mut book, seed, host, sample::offer(&format!("X{seed} {host}"), None, "1"), None);
            let counted = census(&book).models.len();
            assert!(counted <= MAX_MODELS.min(usize::from(seed + 1) * MAX_NEW_MODELS_PER_PROVIDER));
        }
        (40..60).for_each(|seed| put(&mut book, seed, 0, sample::offer(GPU, None, "2"), None));
        assert_eq!(census(&book).models[&Label::lossy(GPU)].providers, 20);
    }

    #[test]
    fn neither_of_two_providers_sets_the_index_alone() {
        let mut book = Book::new(false);
        put(&mut book, 1, 0, sample::offer(GPU, None, "1"), None);
        put(&mut book, 2, 0, sample::offer(GPU, None, "3"), None);
        let prices = census(&book).models[&Label::lossy(GPU)].prices().unwrap();
        assert_eq!(prices.map(|it| it.to_string()), ["1.00", "2.00", "3.00"]);
    }

    #[test]
    fn a_host_that_has_withdrawn_is_not_counted() {
        let mut book = Book::new(false);
        put(&mut book, 1, 0, sample::offer(GPU, None, "1"), None);
        let gone = sample::announcement(1, Vec::new());
        let gone = Signed::sign(&gone, &sample::network(), &sample::identity(2)).unwrap();
        book.insert(gone, NOW).unwrap();
        let all = census(&book);
        assert_eq!([all.providers, all.hosts], [1, 1]);
    }

    #[test]
    fn hosts_that_run_containers_are_counted_apart() {
        let mut book = Book::new(false);
        put(&mut book, 1, 0, sample::offer(GPU, None, "1"), None);
        let mut it = sample::announcement(1, vec![sample::offer(GPU, None, "1")]);
        it.host.runtimes.push(Label::lossy(Job::CONTAINER));
        book.insert(Signed::sign(&it, &sample::network(), &sample::identity(2)).unwrap(), NOW)
            .unwrap();
        let all = census(&book);
        assert_eq!([all.hosts, all.container_hosts], [2, 1]);
    }

    #[test]
    fn many_hosts_do_not_move_the_index_and_a_slice_counts_as_its_share() {
        let mut book = Book::new(false);
        let card = |price| Offer { available: 1, ..sample::offer(GPU, None, price) };
        (0..600).for_each(|host| put(&mut book, 1, host, card("0.10"), None));
        put(&mut book, 2, 0, card("3"), None);
        let part = |start, size, state| Part { start, size, slice: None, state };
        let parts = vec![part(0, 4, PartState::Leased), part(4, 2, PartState::Withheld)];
        let layout = Layout(vec![CardUse { gpu: Label::lossy(GPU), slice: None, size: 8, parts }]);
        let slice = Offer { available: 1, ..sample::offer(GPU, Some("1g.10gb"), "0.30") };
        put(&mut book, 3, 0, slice, Some(&layout));

        let all = census(&book);
        let tally = &all.models[&Label::lossy(GPU)];
        assert_eq!([all.providers, all.hosts, tally.providers], [3, 602, 3]);
        assert_eq!(tally.prices().unwrap().map(|it| it.to_string()), ["0.10", "2.10", "3.00"]);
        assert_eq!([tally.millis, tally.free_millis, tally.leased_millis], [602_000, 601_250, 500]);
        assert_eq!(Vec::from_iter(tally.asks.values().copied()), [600_000, 142, 1000]);

        book.establish(sample::identity(2).key(), true);
        assert_eq!(census(&book).models[&Label::lossy(GPU)].millis, 1000);
    }
}
