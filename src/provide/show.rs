//! Prints a running provider's report.

use gpumart_buyer_cli::terminal::{describe, fields, hanging, note, print, table};
use gpumart_net::clock::{self, format_time};
use gpumart_protocol::Usdc;
use gpumart_provider::{AskingPrice, CardState, MarketStatus, OpenLease, PriceRow, Report};

pub(super) fn status(standing: MarketStatus, mut report: Report) -> anyhow::Result<()> {
    /// Longer lists are left out, since a cluster can have thousands of cards.
    const MAX_CARDS: usize = 16;

    let MarketStatus { peer_id, network, paused, reach, earned_today, earned, problems } = standing;
    let cards = std::mem::take(&mut report.cards);
    let count = |is: fn(&CardState) -> bool| cards.iter().filter(|card| is(card)).count();
    let (leased, held_back) = (count(|it| it.leases > 0), count(|it| it.held_back.is_some()));
    let rows = fields([
        ("selling", paused.map_or("yes".to_owned(), |why| format!("no: {why}"))),
        ("reachable", reach),
        ("earned", format!("{earned_today} USDC today, and {earned} in all")),
        ("cards", format!("{}: {leased} in use, {held_back} held back", cards.len())),
        ("leases", format!("{} open", report.leases.len())),
    ]);
    print(&format!("Provider {peer_id}, on {network}\n{rows}"))?;
    problems.iter().try_for_each(|it| print(&hanging("Problem: ", &it.text)))?;
    if cards.len() <= MAX_CARDS {
        print("").and_then(|()| self::cards(cards))?;
    }
    if !report.leases.is_empty() {
        print("").and_then(|()| leases(false, report.leases))?;
    }
    Ok(())
}

pub(super) fn cards(cards: Vec<CardState>) -> anyhow::Result<()> {
    let head = ["CARD", "GPU", "MIG", "LEASES", "UUID"].map(str::to_owned);
    let row = |CardState { index, uuid, gpu, mig, leases, .. }: &CardState| {
        let mig = if *mig { "on" } else { "off" };
        [index.to_string(), gpu.to_string(), mig.to_owned(), leases.to_string(), uuid.to_string()]
    };
    let mut text = table([head].into_iter().chain(cards.iter().map(row)));
    // Each node of a cluster numbers its cards from 0, so name those by UUID.
    let is_cluster = cards.iter().skip(1).any(|it| it.index == 0);
    let name = |it: &CardState| if is_cluster { it.uuid.to_string() } else { it.index.to_string() };
    for alike in cards.chunk_by(|a, b| a.held_back == b.held_back && a.index + 1 == b.index) {
        let which = match alike {
            [first, .., last] => format!("Each of cards {} to {}", name(first), name(last)),
            _ => format!("Card {}", name(&alike[0])),
        };
        let line = |why| format!("\n{}", hanging(&format!("{which} is held back: "), why));
        text.extend(alike[0].held_back.as_deref().map(line));
    }
    let idle = Vec::from_iter(cards.iter().filter(|it| it.idle_job).map(name));
    if !idle.is_empty() {
        text += &format!("\nYour idle job is running on: {}", idle.join(", "));
    }
    print(&text)
}

pub(super) fn leases(draining: bool, leases: Vec<OpenLease>) -> anyhow::Result<()> {
    if draining {
        note("This host is not selling, until `gpumart provide resume`.");
    }
    if leases.is_empty() {
        return print("No lease is open.");
    }
    warn_of_reservations(&leases);
    let head =
        ["LEASE", "STATE", "SECONDS", "USDC/H", "SO FAR", "ENDS BY", "PAYER", "DEVICES", "IMAGE"];
    let row = |it: OpenLease| {
        let volume = it.volume_mib.map(|mib| format!("a volume of {mib} MiB"));
        let devices = it.devices.iter().map(|device| &**device).chain(volume.as_deref());
        [
            it.lease.to_string(),
            it.starts_at.map_or(it.state.to_string(), |at| format!("from {}", format_time(at))),
            it.seconds.to_string(),
            it.price_per_hour.to_string(),
            it.charged.to_string(),
            it.ends_by.map_or("-".to_owned(), format_time),
            it.member.map_or(it.payer.to_string(), |member| member.to_string()),
            Vec::from_iter(devices).join(","),
            it.image.map_or("-".to_owned(), |image| image.to_string()),
        ]
    };
    print(&table([head.map(str::to_owned)].into_iter().chain(leases.into_iter().map(row))))
}

fn warn_of_reservations(leases: &[OpenLease]) {
    for it in leases {
        if let Some(end) = it.ends_by.filter(|end| it.starts_at.is_some_and(|start| *end < start)) {
            let (lease, end) = (it.lease, format_time(end));
            note(&format!(
                "Reservation {lease} is cancelled at {end}, unless its cards are for sale again by then."
            ));
        }
    }
}

/// Shows what `set` can change.
pub(super) fn settings(report: &Report) -> anyhow::Result<()> {
    warn_of_reservations(&report.leases);
    let row = |it: &PriceRow| {
        let shown = |price: Option<Usdc>| price.map_or("-".to_owned(), |it| it.to_string());
        let what = describe(1, &it.gpu, it.slice.as_ref());
        [what, shown(it.price), shown(it.spot_price), shown(it.reserved_price)]
    };
    let head = ["HARDWARE", "USDC/H", "SPOT", "RESERVED"].map(str::to_owned);
    let mut lines = vec![match report.prices.is_empty() {
        true => "No card is for sale.".to_owned(),
        false => table([head].into_iter().chain(report.prices.iter().map(row))),
    }];
    if let Some(AskingPrice::Auto { floor }) = report.settings.price {
        lines.push(format!("The price is automatic, with a floor of {floor}."));
    }
    for card in report.cards.iter().filter(|it| report.settings.kept.contains(&it.uuid)) {
        let is_on_card = |it: &&OpenLease| {
            it.devices.iter().any(|device| device.split('@').next() == Some(&card.uuid))
        };
        let last = report.leases.iter().filter(is_on_card).filter_map(|it| it.ends_by).max();
        let when = |end| format!("its leases end by {}", format_time(end));
        let state = last.map_or("it has no lease".to_owned(), when);
        lines.push(format!("Card {} is kept, and {state}.", card.index));
    }
    let leaving = |until| match until > clock::now() {
        true => format!("The host leaves the market at {}.", format_time(until)),
        false => "The host has left the market, until `gpumart provide resume`.".to_owned(),
    };
    lines.extend(report.settings.until.map(leaving));
    print(&lines.join("\n"))
}
