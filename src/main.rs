//! The `gpumart` binary: it reads the command line, and wires the crates up.

mod daemon;
mod demo;
mod devnet;
mod node;
mod provide;

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    process,
};

use anyhow::Context as _;
use clap::{CommandFactory, Parser, Subcommand};
use gpumart_buyer::{
    commands::{Context, Down, FAILURE_EXIT_CODE, Logs, Offers, Ps, Run, WalletCommand},
    terminal::note,
};
use gpumart_node::{Home, Network};
use tracing_subscriber::EnvFilter;

/// A GPU marketplace with no operator
#[derive(Parser)]
#[command(version, after_help = "`gpumart demo` shows a whole market on this machine.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as one JSON value, and all else on standard error
    #[arg(long, global = true, help_heading = "Everywhere")]
    json: bool,
    /// The network file
    #[arg(long, global = true, help_heading = "Everywhere", value_name = "FILE")]
    #[arg(env = "GPUMART_NETWORK")]
    network: Option<PathBuf>,
    /// The folder for keys and stores [default: gpumart in your data folder]
    #[arg(long, global = true, help_heading = "Everywhere", value_name = "DIR")]
    #[arg(env = "GPUMART_HOME")]
    home: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::Demo),
    Offers(Offers),
    Run(Box<Run>),
    Ps(Ps),
    Logs(Logs),
    Down(Down),
    Wallet(WalletCommand),
    Provide(provide::Provide),
    Node(node::NodeCommand),
    Devnet(devnet::DevnetCommand),
    /// Run one lease's job. Only a provider starts this
    #[command(hide = true)]
    Worker {
        folder: PathBuf,
    },
}

fn main() {
    let cli = Cli::try_parse().unwrap_or_else(|error| {
        let _ = error.print();
        // A script must be able to tell a bad flag of `run` from a job that exits with 2.
        let named = Cli::command().ignore_errors(true).try_get_matches();
        let is_run = named.is_ok_and(|matches| matches.subcommand_name() == Some("run"));
        let failed = is_run && error.use_stderr();
        process::exit(if failed { FAILURE_EXIT_CODE.into() } else { error.exit_code() })
    });
    if let Command::Worker { folder } = &cli.command {
        gpumart_provider::worker::run(folder);
    }
    start_logging(&cli.command);

    let failure = if matches!(cli.command, Command::Run(_)) { FAILURE_EXIT_CODE } else { 1 };
    let finished = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let finished = runtime.block_on(cli.run());
        // A read of standard input may never return, and must not hold up the exit.
        runtime.shutdown_background();
        finished
    });
    let code = finished.unwrap_or_else(|error| {
        note(&format!("error: {error:#}"));
        failure
    });
    process::exit(code.into())
}

impl Cli {
    async fn run(self) -> anyhow::Result<u8> {
        let Self { command, json, network, home } = self;
        let context = || {
            let path = network.context(
                "no network is named\n  pass --network FILE or set GPUMART_NETWORK; `gpumart devnet \
                 --dir DIR` starts a local one",
            )?;
            anyhow::Ok(Context { network: Network::load(&path)?, home: Home::new(home)?, json })
        };
        match command {
            Command::Run(run) => return run.run(&context()?).await,
            Command::Demo(demo) => demo.run(json).await,
            Command::Offers(offers) => offers.run(&context()?).await,
            Command::Ps(ps) => ps.run(&context()?).await,
            Command::Logs(logs) => logs.run(&context()?).await,
            Command::Down(down) => down.run(&context()?).await,
            Command::Wallet(wallet) => wallet.run(&context()?).await,
            Command::Provide(provide) => provide.run(&context()?).await,
            Command::Node(node) => node.run(&context()?).await,
            Command::Devnet(devnet) => devnet.run(json).await,
            Command::Worker { .. } => unreachable!("a worker never starts the runtime"),
        }
        .map(|()| 0)
    }
}

/// Daemons log what they do, with times. Other commands only warn.
fn start_logging(command: &Command) {
    let is_daemon = matches!(command, Command::Provide(_) | Command::Node(_) | Command::Devnet(_));
    let default = if is_daemon { "gpumart=info" } else { "gpumart=warn" };
    let logger = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_env("GPUMART_LOG").unwrap_or_else(|_| default.into()))
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .log_internal_errors(false)
        .with_target(false);
    if is_daemon { logger.init() } else { logger.without_time().init() }
}
