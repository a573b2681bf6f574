//! What an operator tells a provider that is running.

use std::time::Duration;

use clap::Subcommand;
use gpumart_buyer::terminal::{note, print, print_json, table};
use gpumart_node::Home;
use gpumart_protocol::{LeaseId, api::LeaseState};
use gpumart_provider::{Instruction, OpenLease, Report};

const POLL: Duration = Duration::from_millis(200);

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    /// List the running provider's open leases
    Leases,
    /// Stop selling, and let the open leases finish
    Drain {
        /// Return only when the last one is settled
        #[arg(long)]
        wait: bool,
    },
    /// Sell again after a drain
    Resume,
    /// End a lease. It is billed for the time that it ran
    Evict {
        lease: LeaseId,
        /// Words for its receipt
        #[arg(long, default_value = "the provider ended the lease")]
        reason: String,
    },
}

impl Action {
    pub(crate) async fn run(self, home: &Home, json: bool) -> anyhow::Result<()> {
        let is_awaited = |open: &OpenLease| match &self {
            Self::Drain { wait } => *wait,
            Self::Evict { lease, .. } => open.lease == *lease && open.state != LeaseState::Ended,
            _ => false,
        };
        let instruction = match &self {
            Self::Leases => Instruction::Report,
            Self::Drain { .. } => Instruction::Drain(true),
            Self::Resume => Instruction::Drain(false),
            Self::Evict { lease, reason } => {
                Instruction::Evict { lease: *lease, reason: reason.clone() }
            }
        };
        let mut report = instruction.give(home).await?;
        while report.leases.iter().any(is_awaited) {
            tokio::time::sleep(POLL).await;
            report = Instruction::Report.give(home).await?;
        }
        if json { print_json(&report) } else { show(report) }
    }
}

fn show(Report { draining, leases }: Report) -> anyhow::Result<()> {
    if draining {
        note("This host is not selling, until `gpumart provide resume`.");
    }
    let head = ["LEASE", "STATE", "SECONDS", "PAYER", "DEVICES", "IMAGE"].map(str::to_owned);
    let row = |OpenLease { lease, state, payer, devices, image, seconds }| {
        let devices: Vec<&str> = devices.iter().map(|device| &**device).collect();
        let image = image.map_or("-".to_owned(), |image| image.to_string());
        [
            lease.to_string(),
            state.to_string(),
            seconds.to_string(),
            payer.to_string(),
            devices.join(","),
            image,
        ]
    };
    print(&table([head].into_iter().chain(leases.into_iter().map(row))))
}
