//! The subcommands of `provide`, with which an operator controls a running provider.

use std::time::Duration;

use anyhow::Context;
use clap::Subcommand;
use gpumart_buyer_cli::terminal::{note, print, print_json};
use gpumart_net::{Home, clock::format_time};
use gpumart_protocol::{LeaseId, Usdc, api::LeaseState};
use gpumart_provider::{ControlCommand, HostPage, OpenLease};
use serde_json::json;

use super::{
    set::{SetFlags, parse_deadline},
    show,
};
use crate::daemon;

const POLL: Duration = Duration::from_millis(200);
const STOPPED_MEANWHILE: &str = "the provider took the command, and then stopped; once it runs again, repeat the command to wait";

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    /// Show how the running provider is doing: its reachability, earnings, cards and leases
    Status,
    /// Serve a page on this machine with its cards, earnings, prices and the demand that it misses
    Page {
        /// The port on 127.0.0.1 [default: any that is free]
        #[arg(long)]
        port: Option<u16>,
        /// What you pay for a kilowatt-hour, in USDC
        #[arg(long, value_name = "USDC", value_parser = Usdc::parse_price)]
        power_price: Option<Usdc>,
    },
    /// Change its prices, its kept cards or its time to leave, with no restart
    Set(SetFlags),
    /// List its open leases, with their prices and ends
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
        /// Return only when the last one is settled. Volumes and later reservations stay
        #[arg(long)]
        wait: bool,
        /// End those that are left at this time, and tell their tenants now: 2h, or 2027-01-31T18:00Z
        #[arg(long, value_name = "TIME", value_parser = parse_deadline)]
        deadline: Option<u64>,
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
            Self::Drain { wait, .. } => {
                *wait && open.volume_mib.is_none() && open.starts_at.is_none()
            }
            Self::Evict { lease, .. } => open.lease == *lease && open.state != LeaseState::Ended,
            _ => false,
        };
        let instruction = match &self {
            Self::Status => ControlCommand::Status,
            Self::Leases | Self::Cards => ControlCommand::Report,
            Self::Relist { card } => ControlCommand::Relist(card.clone()),
            Self::Page { port, power_price } => {
                return serve_page(home, port.unwrap_or(0), *power_price, json).await;
            }
            Self::Set(flags) => ControlCommand::Set(flags.changes()?),
            Self::Drain { deadline, .. } => {
                deadline.map_or(ControlCommand::Drain(true), ControlCommand::DrainBy)
            }
            Self::Resume => ControlCommand::Drain(false),
            Self::Evict { lease, reason } => {
                ControlCommand::Evict { lease: *lease, reason: reason.clone() }
            }
        };
        let (mut report, mut told) = (instruction.send(home).await?, 0);
        while let open @ [_, ..] =
            &Vec::from_iter(report.leases.iter().filter(|it| is_awaited(it)))[..]
        {
            if matches!(self, Self::Drain { .. })
                && std::mem::replace(&mut told, open.len()) != told
            {
                note(&drain_progress(open));
            }
            tokio::time::sleep(POLL).await;
            report = ControlCommand::Report.send(home).await.context(STOPPED_MEANWHILE)?;
        }
        match self {
            _ if json => print_json(&report),
            Self::Cards | Self::Relist { .. } => show::cards(report.cards),
            Self::Set(_) => show::settings(&report),
            Self::Status if let Some(standing) = report.standing.take() => {
                show::status(standing, report)
            }
            Self::Resume => print("The host sells again."),
            _ => show::leases(report.draining, report.leases),
        }
    }
}

/// Says how many leases a drain still waits for, and by when they end.
fn drain_progress(open: &[&OpenLease]) -> String {
    let leases =
        if open.len() == 1 { "1 lease".to_owned() } else { format!("{} leases", open.len()) };
    match open.iter().filter_map(|it| it.ends_by).max() {
        Some(end) => format!("Waiting for {leases} to end, by {} at the latest.", format_time(end)),
        None => format!("Waiting for {leases} to be settled."),
    }
}

async fn serve_page(
    home: &Home,
    port: u16,
    power_price: Option<Usdc>,
    json: bool,
) -> anyhow::Result<()> {
    let (url, serving) = HostPage::open(home.clone(), port, power_price).await?;
    let stopped = daemon::stop_signal()?;
    match json {
        true => print_json(&json!({ "url": url })),
        false => print(&format!("Until Ctrl-C, the host's page is at {url}")),
    }?;
    tokio::select! {
        () = serving => anyhow::bail!("the page's port takes no more connections"),
        () = stopped => Ok(()),
    }
}
