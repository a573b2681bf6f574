//! The subcommands of `provide`, with which an operator controls a running provider.

use std::time::Duration;

use clap::Subcommand;
use gpumart_buyer_cli::terminal::{fields, hanging, note, print, print_json, table};
use gpumart_net::Home;
use gpumart_protocol::{LeaseId, api::LeaseState};
use gpumart_provider::{CardState, ControlCommand, MarketStatus, OpenLease, Report};

const POLL: Duration = Duration::from_millis(200);

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    /// Show how the running provider is doing: its reachability, earnings, cards and leases
    Status,
    /// List the running provider's open leases
    Leases,
    /// List its cards, and why any is not for sale
    Cards,
    /// Sell a card again that a fault has delisted, once you have reset it
    Relist {
        /// Its index or its UUID
        card: String,
    },
    /// Stop selling, and let the open leases finish
    Drain {
        /// Return only when the last one is settled. Volumes stay
        #[arg(long)]
        wait: bool,
    },
    /// Sell again after a drain
    Resume,
    /// End a lease. It is billed for the time that it ran
    Evict {
        lease: LeaseId,
        /// The reason to put on its receipt
        #[arg(long, default_value = "the provider ended the lease")]
        reason: String,
    },
}

impl Action {
    pub(crate) async fn run(self, home: &Home, json: bool) -> anyhow::Result<()> {
        let is_awaited = |open: &OpenLease| match &self {
            Self::Drain { wait } => *wait && open.volume_mib.is_none(),
            Self::Evict { lease, .. } => open.lease == *lease && open.state != LeaseState::Ended,
            _ => false,
        };
        let instruction = match &self {
            Self::Status => ControlCommand::Status,
            Self::Leases | Self::Cards => ControlCommand::Report,
            Self::Relist { card } => ControlCommand::Relist(card.clone()),
            Self::Drain { .. } => ControlCommand::Drain(true),
            Self::Resume => ControlCommand::Drain(false),
            Self::Evict { lease, reason } => {
                ControlCommand::Evict { lease: *lease, reason: reason.clone() }
            }
        };
        let mut report = instruction.send(home).await?;
        while report.leases.iter().any(is_awaited) {
            tokio::time::sleep(POLL).await;
            report = ControlCommand::Report.send(home).await?;
        }
        match self {
            _ if json => print_json(&report),
            Self::Cards | Self::Relist { .. } => show_cards(report.cards),
            Self::Status if let Some(standing) = report.standing.take() => {
                show_status(standing, report)
            }
            Self::Resume => print("The host sells again."),
            _ => show(report),
        }
    }
}

fn show_status(standing: MarketStatus, mut report: Report) -> anyhow::Result<()> {
    /// Longer lists are left out, since a cluster can have thousands of cards.
    const MAX_CARDS: usize = 16;

    let MarketStatus { peer_id, network, paused, reach, earned_today, earned } = standing;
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
    if cards.len() <= MAX_CARDS {
        print("").and_then(|()| show_cards(cards))?;
    }
    if !report.leases.is_empty() {
        print("").and_then(|()| show(Report { draining: false, ..report }))?;
    }
    Ok(())
}

fn show_cards(cards: Vec<CardState>) -> anyhow::Result<()> {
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
    print(&text)
}

fn show(Report { draining, leases, .. }: Report) -> anyhow::Result<()> {
    if draining {
        note("This host is not selling, until `gpumart provide resume`.");
    }
    let head = ["LEASE", "STATE", "SECONDS", "PAYER", "DEVICES", "IMAGE"].map(str::to_owned);
    let row = |OpenLease { lease, state, payer, member, devices, volume_mib, image, seconds }| {
        let volume = volume_mib.map(|mib| format!("a volume of {mib} MiB"));
        let devices =
            Vec::from_iter(devices.iter().map(|device| &**device).chain(volume.as_deref()));
        let image = image.map_or("-".to_owned(), |image| image.to_string());
        let payer = member.map_or(payer.to_string(), |member| member.to_string());
        [lease.to_string(), state.to_string(), seconds.to_string(), payer, devices.join(","), image]
    };
    print(&table([head].into_iter().chain(leases.into_iter().map(row))))
}
