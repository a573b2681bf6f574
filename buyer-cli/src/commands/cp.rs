//! `gpumart cp`.

use anyhow::ensure;
use clap::Args;
use gpumart_buyer::{Copied, amount, human_bytes};

use super::follow::follow;
use crate::{
    context::Context,
    terminal::{fields, note, print_json},
};

/// Copy files or folders to or from a lease's work folder. Run it again to resume
#[derive(Debug, Args)]
#[command(
    after_help = "Examples:\n  gpumart cp data/ model.py box:\n  gpumart cp box:checkpoints ."
)]
pub struct Cp {
    /// The sources, then the destination. A lease's side is LEASE:PATH, from its work folder.
    /// A source can also be the URL of a checkpoint in a bucket
    #[arg(required = true, num_args = 2.., value_name = "PATH")]
    paths: Vec<String>,
}

impl Cp {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let copied = follow(context.buyer().await?.copy(self.paths), context, None).await?.result?;
        let Copied { files, bytes, resumed_bytes, refused, .. } = copied;
        let earlier = (resumed_bytes > 0)
            .then(|| format!(", of which {} was there already", human_bytes(resumed_bytes)));
        note(&fields([("copied", amount(files, bytes) + &earlier.unwrap_or_default())]));
        if context.json {
            print_json(&copied)?;
        }
        ensure!(refused == 0, "{refused} of the paths were not copied; they are named above");
        Ok(())
    }
}
