//! `gpumart jobs` and `extend`.

use std::time::Duration;

use clap::Args;
use gpumart_buyer::{Extension, rough_time};
use gpumart_protocol::Usdc;

use super::{leases::listed_since, parse_duration};
use crate::{
    context::Context,
    terminal::{print, print_json, show_job, show_jobs},
};

/// List your open jobs, queued ones too, and those that ended in the last day
#[derive(Debug, Args)]
pub struct Jobs {
    /// Show only this job, with its tasks
    name: Option<String>,
    /// List every job
    #[arg(short, long, conflicts_with = "name")]
    all: bool,
    /// First wait until that job has ended, and its outputs are saved
    #[arg(short, long, requires = "name")]
    wait: bool,
}

impl Jobs {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let buyer = context.buyer().await?;
        let jobs = match &self.name {
            Some(name) if self.wait => vec![buyer.wait_for(name).await?],
            Some(name) => vec![buyer.job(name).await?],
            None => buyer.jobs(listed_since(self.all)).await?,
        };
        match &jobs[..] {
            _ if context.json => print_json(&jobs),
            [job] if self.name.is_some() => print(&show_job(job)),
            all => print(&show_jobs(all)),
        }
    }
}

/// Raise the limits of a job or a box that has not ended
#[derive(Debug, Args)]
#[command(after_help = "Example:\n  gpumart extend train --budget 80 --for 20h")]
pub struct Extend {
    /// The job's name or id, or the start of a lease's id
    name: String,
    /// The most USDC to spend, counting what it has cost so far
    #[arg(long, value_name = "USDC", allow_negative_numbers = true)]
    budget: Option<Usdc>,
    /// The time limit, counting from the job's start
    #[arg(long = "for", value_name = "TIME", value_parser = parse_duration)]
    time: Option<Duration>,
}

impl Extend {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let seconds = self.time.map(|it| it.as_secs());
        let extension = Extension { budget: self.budget, seconds };
        let job = context.buyer().await?.extend(&self.name, extension).await?;
        if context.json {
            return print_json(&job);
        }
        let is_sweep = job.tasks.iter().any(|it| !it.env.is_empty());
        let who = if is_sweep { "run each task that has not begun yet" } else { "run" };
        let time =
            seconds.map(|it| format!(", and {who} for {}", rough_time(it))).unwrap_or_default();
        print(&format!(
            "{} may now spend {} USDC in all{time}.",
            job.name.unwrap_or(job.job),
            job.budget
        ))
    }
}
