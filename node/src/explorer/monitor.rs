//! A node's metrics.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use axum::extract::State;
use gpumart_market::Model;
use gpumart_net::metrics::Scrape;

use super::{Explorer, figures::Capacity};

/// The node's metrics, for Prometheus.
#[utoipa::path(get, path = "/metrics", operation_id = "metrics", responses((status = OK, body = String, content_type = "text/plain")))]
pub(super) async fn scrape(State(explorer): State<Arc<Explorer>>) -> Scrape {
    let (metrics, figures, Explorer { peer, store, .. }) =
        (Scrape::default(), explorer.figures(), &*explorer);
    let Capacity { providers, hosts, offers, bids, .. } = figures.capacity;
    for (name, help, count) in [
        ("book_providers", "Providers with an unexpired announcement.", providers),
        ("book_hosts", "Hosts with an unexpired announcement.", hosts),
        ("book_offers", "Offers of every type.", offers),
        ("book_bids", "Standing bids.", bids),
        ("node_neighbours", "Nodes that this one is connected to.", peer.neighbours().len()),
        ("node_listeners", "Open event streams.", store.feed.listeners()),
    ] {
        metrics.one(name, help, count as f64);
    }
    let cards = figures.models.iter().flat_map(|it| {
        let withheld = (it.cards - it.free - it.leased).max(0.0);
        let states = [("free", it.free), ("leased", it.leased), ("withheld", withheld)];
        // Providers can make up model names, which would create unboundedly many series.
        let gpu = if Model::is_listed(&it.gpu) { &*it.gpu } else { "other" };
        states.map(|(state, cards)| ([gpu, state], (cards * 1000.0).round() / 1000.0))
    });
    let help = "Cards of each model. A slice counts as a fraction of one.";
    metrics.each("book_cards", help, ["gpu", "state"], cards);

    let listed = figures.models.iter().filter(|it| Model::is_listed(&it.gpu));
    let prices = listed.filter_map(|it| Some(([&*it.gpu], it.index?.micros() as f64 / 1e6)));
    let help = "The median of the providers' lowest prices for a card-hour.";
    metrics.each("price_index_usdc", help, ["gpu"], prices);

    let [taken, refused] = store.judged.each_ref().map(|count| count.load(Relaxed) as f64);
    let outcomes = [(["taken"], taken), (["refused"], refused)];
    metrics.each("messages_total", "Signed messages that peers have sent.", ["outcome"], outcomes);
    let help = "Gossip messages received or published, counting duplicates.";
    metrics.one("gossip_copies_total", help, peer.gossip_copies() as f64);
    let help = "Body bytes of its reconciliation requests and their answers.";
    metrics.one("reconciled_bytes_total", help, store.reconciled_bytes.load(Relaxed) as f64);
    metrics
}
