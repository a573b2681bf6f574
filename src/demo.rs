//! `gpumart demo`: a whole market on loopback, with one lease and one call on it.
//!
//! Each step prints a command and runs it in this process, so the demo also shows the commands.

mod crowd;
mod stand_in;
mod tokens;

use std::{fs, path::PathBuf};

use anyhow::ensure;
use clap::{Args, Command};
use gpumart_buyer::JobResult;
use gpumart_buyer_cli::{
    commands::{Context, Offers, Run, WalletCommand},
    terminal::{fields, note, print_json},
};
use gpumart_net::Home;
use gpumart_payments::Chain;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    daemon::{self, shell_quote},
    devnet::Devnet,
    provide::Provide,
};

const PROGRAM: &[u8] = include_bytes!("../examples/mandelbrot/mandelbrot.wasm");
const PROVIDERS: [&str; 3] = [
    "--simulate H100 --mig --price 2.10 --country DE",
    "--simulate A100-80GB:2 --mig --price 1.26 --country US",
    "--simulate RTX4090:4 --price 0.34 --country SE",
];
const HARDWARE_FLAGS: &str = "--vram 9GB";

/// Start a market on this machine, and rent from it
#[derive(Debug, Args)]
pub(crate) struct Demo {
    /// Keep a busy market running until Ctrl-C, to watch in the explorer and to try commands on
    #[arg(long)]
    keep: bool,
    /// Where to save the picture
    #[arg(long, value_name = "DIR", default_value = "gpumart-out")]
    out: PathBuf,
}

impl Demo {
    pub(crate) async fn run(self, json: bool) -> anyhow::Result<()> {
        let scratch = tempfile::Builder::new().prefix("gpumart-demo-").tempdir()?;
        let home = |name: &str| Home::new(Some(scratch.path().join(name)));
        note("A GPU market on this machine. The cards are simulated, and the money is not real.\n");
        note("$ gpumart devnet");
        let devnet = Devnet::start(home("devnet")?.path(), None, Default::default(), None).await?;
        let mut providers = Vec::new();
        for (number, flags) in PROVIDERS.iter().enumerate() {
            let provide: Provide = echo_and_parse("provide", flags)?;
            let home = home(&format!("host-{number}"))?;
            providers.push(provide.start(&home, &devnet.network).await?.0);
        }
        let (network, network_file) = (devnet.network.clone(), devnet.file.clone());
        let buyer = Context { home: home("buyer")?, network, network_file, json };
        let before = echo_and_parse::<WalletCommand>("wallet", "fund 5")?.apply(&buyer).await?;

        note("");
        let offers: Offers = echo_and_parse("offers", &format!("{HARDWARE_FLAGS} --limit 6"))?;
        note(&(offers.table(&offers.find(&buyer).await?) + "\n"));

        let program = scratch.path().join("mandelbrot.wasm");
        fs::write(&program, PROGRAM)?;
        note(&format!("$ gpumart run {HARDWARE_FLAGS} mandelbrot.wasm"));
        let paths = ["--out".into(), self.out, program.clone()];
        let run = parse::<Run>(HARDWARE_FLAGS, &paths)?.finish(&buyer).await?;
        let (JobResult::Finished(finished), exit_code) = run else {
            anyhow::bail!("the run was detached")
        };
        let after = parse::<WalletCommand>("", &[])?.apply(&buyer).await?;
        let chain = Chain::connect(devnet.network.require_chain()?).await?;
        let seller = providers.iter().find(|provider| provider.key() == finished.receipt.signer());
        let earned =
            chain.balance(seller.map(|seller| seller.pay_to()).unwrap_or_default()).await?;
        note("\nBalances, read back from the chain");
        note(&fields([
            ("buyer", format!("{} USDC before, and {} now", before.free, after.free)),
            ("provider", format!("{earned} USDC")),
            ("in escrow", format!("{} USDC", after.escrowed)),
        ]));
        ensure!(exit_code == 0, "the demo's job failed");
        let token_seller = tokens::sell_and_buy(&home("seller")?, &buyer).await?;

        if self.keep {
            let (sellers, mut crowd) = crowd::start(scratch.path(), &devnet).await?;
            providers.extend(sellers);
            let mut line = serde_json::to_value(&finished)?;
            line["network"] = json!(devnet.file);
            line["home"] = json!(buyer.home.path());
            line["http"] = json!(devnet.http);
            let banner = format!(
                "The market stays up until Ctrl-C, with simulated buyers and sellers. \
                 Watch it at\n  {}/\n\
                 To buy from it, run in another terminal:\n  \
                 export GPUMART_NETWORK={} GPUMART_HOME={}\n  cp {} job.wasm",
                devnet.http,
                shell_quote(&devnet.file),
                shell_quote(buyer.home.path()),
                shell_quote(&program)
            );
            let stopped = daemon::ready(&line, &banner, json)?;
            let mut hangup = signal(SignalKind::hangup())?;
            tokio::select! {
                () = stopped => {}
                _ = hangup.recv() => {}
            }
            // Stopping the simulated buyers aborts their leases, which would log useless warnings.
            crate::logging::mute();
            crowd.shutdown().await;
        } else if json {
            print_json(&finished)?;
        }
        futures::future::join_all(providers.into_iter().map(|provider| provider.stop())).await;
        token_seller.stop().await;
        devnet.node.stop().await;
        Ok(())
    }
}

/// Prints a command as if a user had typed it, and parses its flags.
fn echo_and_parse<T: Args>(command: &str, flags: &str) -> anyhow::Result<T> {
    note(format!("$ gpumart {command} {flags}").trim_end());
    parse(flags, &[])
}

fn parse<T: Args>(flags: &str, paths: &[PathBuf]) -> anyhow::Result<T> {
    let words = flags.split_whitespace().map(PathBuf::from).chain(paths.iter().cloned());
    let command = T::augment_args(Command::new("gpumart").no_binary_name(true));
    Ok(T::from_arg_matches(&command.try_get_matches_from(words)?)?)
}
