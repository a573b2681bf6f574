//! The `gpumart` binary: it parses the command line, and wires the crates up.

mod daemon;
#[cfg(feature = "provider")]
mod demo;
#[cfg(feature = "provider")]
mod devnet;
#[cfg(feature = "provider")]
mod doctor;
mod help;
mod logging;
mod manual;
mod network;
mod node;
#[cfg(feature = "provider")]
mod provide;
mod proxy;
mod report;
mod sell;
mod selling;

use std::{path::PathBuf, process};

use anyhow::{Context as _, anyhow};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use gpumart_buyer::ErrorKind;
use gpumart_buyer_cli::{
    commands::{
        Attach, Audit, Compare, Context, Cp, Down, EngineCommand, Exec, Extend, FAILURE_EXIT_CODE,
        Forward, Jobs, Logs, Mcp, Models, Offers, Ps, Rent, Run, Serve, Share, Size, Ssh, Start,
        Stop, Top, Verify, Volumes, WalletCommand,
    },
    terminal::{error_file, note},
};
use gpumart_net::{Home, Network};
use gpumart_payments::Endpoints;
use libp2p::Multiaddr;

use crate::report::{ReportFlags, Side};

#[cfg(feature = "provider")]
use crate::provide::ProvideCommand;

/// A GPU marketplace with no operator
#[derive(Parser)]
#[command(version)]
#[cfg_attr(
    feature = "provider",
    command(after_help = "`gpumart demo` shows a whole market on this machine.")
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as one JSON value, and all else on standard error
    #[arg(long, global = true, help_heading = "Everywhere")]
    json: bool,
    /// The network file [default: the private network that this home has joined]
    #[arg(long, global = true, help_heading = "Everywhere", value_name = "FILE")]
    #[arg(env = "GPUMART_NETWORK")]
    network: Option<PathBuf>,
    /// The folder for keys and stores [default: gpumart in your data folder]
    #[arg(long, global = true, help_heading = "Everywhere", value_name = "DIR")]
    #[arg(env = "GPUMART_HOME")]
    home: Option<PathBuf>,
    /// Your own RPC servers, comma-separated, in place of the network's [env: GPUMART_RPC].
    /// `devnet` reads only the flag, and uses them in place of its own chain
    #[arg(long, global = true, help_heading = "Everywhere", value_name = "URL")]
    rpc: Option<Endpoints>,
    /// A first node, beside the network file's: /dns/NAME/tcp/PORT/p2p/ID [env: GPUMART_PEER]
    #[arg(long, global = true, help_heading = "Everywhere", value_name = "MULTIADDR")]
    #[arg(value_delimiter = ',')]
    peer: Vec<Multiaddr>,
    /// How to log, on standard error
    #[arg(long, global = true, help_heading = "Everywhere", value_name = "FORMAT")]
    #[arg(env = "GPUMART_LOG_FORMAT", default_value = "text")]
    log_format: logging::Format,
}

#[derive(Subcommand)]
enum Command {
    #[cfg(feature = "provider")]
    Demo(demo::Demo),
    Offers(Offers),
    Run(Box<Run>),
    Rent(Box<Rent>),
    Serve(Box<Serve>),
    Size(Size),
    Models(Models),
    Proxy(Box<proxy::Proxy>),
    Compare(Box<Compare>),
    Attach(Attach),
    Jobs(Jobs),
    Ps(Ps),
    Logs(Logs),
    Exec(Exec),
    Ssh(Ssh),
    Cp(Cp),
    Forward(Forward),
    Share(Share),
    Top(Top),
    Extend(Extend),
    Stop(Stop),
    Start(Start),
    Down(Down),
    Volumes(Volumes),
    Engine(EngineCommand),
    Audit(Audit),
    Verify(Verify),
    Wallet(WalletCommand),
    /// Sum what your leases and tokens have cost
    Costs(ReportFlags),
    Mcp(Mcp),
    #[cfg(feature = "provider")]
    Provide(Box<ProvideCommand>),
    Sell(Box<sell::Sell>),
    /// Sum what this home has earned from leases and tokens, and its gas
    Earnings(ReportFlags),
    #[cfg(feature = "provider")]
    Doctor(doctor::Doctor),
    Node(node::NodeCommand),
    /// Start a network of your own, join a private one, or manage its members
    #[command(subcommand)]
    Network(network::NetworkCommand),
    #[cfg(feature = "provider")]
    Devnet(devnet::DevnetCommand),
    Completions(manual::Completions),
    #[command(hide = true)]
    Manpages(manual::Manpages),
    #[cfg(feature = "provider")]
    /// Run one lease's job. Only a provider starts this
    #[command(hide = true)]
    Worker {
        folder: PathBuf,
        task: Option<gpumart_runtime::WorkerTask>,
    },
    #[cfg(feature = "provider")]
    /// Be a container's first process. Only a worker starts this
    #[command(hide = true)]
    Inside {
        task: Option<gpumart_guest::init::InitTask>,
    },
    #[cfg(feature = "provider")]
    /// Supervise a host's idle job. Only a provider starts this
    #[command(hide = true)]
    IdleJob {
        job: String,
    },
}

fn main() {
    let parsed = help::by_role(Cli::command()).try_get_matches();
    let cli = parsed.and_then(|it| Cli::from_arg_matches(&it)).unwrap_or_else(|error| {
        if error_file().is_some() && error.use_stderr() {
            let text = error.to_string();
            let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            logging::fatal(ErrorKind::InvalidSpec.because(cause).into());
            process::exit(error.exit_code());
        }
        let unknown = error.get(clap::error::ContextKind::InvalidSubcommand);
        if let Some(name @ ("demo" | "devnet" | "doctor" | "provide")) =
            unknown.map(ToString::to_string).as_deref().filter(|_| !cfg!(feature = "provider"))
        {
            note(&format!(
                "error: this is the buyer's build of gpumart, which has no `{name}`\n  \
                 the full one is for Linux: install the .deb, or run `cargo install --locked --path .`"
            ));
            process::exit(error.exit_code());
        }
        let _ = error.print();
        // A script must be able to tell a bad flag of `run` from a job that exits with 2.
        let named = Cli::command().ignore_errors(true).try_get_matches();
        let is_run = named.is_ok_and(|matches| {
            matches!(matches.subcommand_name(), Some("run" | "rent" | "start" | "attach" | "exec"))
        });
        let failed = is_run && error.use_stderr();
        if failed && error.kind() == clap::error::ErrorKind::UnknownArgument {
            note("A job's own command and flags go after `--`.");
        }
        process::exit(if failed { FAILURE_EXIT_CODE.into() } else { error.exit_code() })
    });
    match &cli.command {
        #[cfg(feature = "provider")]
        Command::Worker { folder, task } => gpumart_runtime::run(folder, *task),
        #[cfg(feature = "provider")]
        Command::Inside { task } => gpumart_guest::init::run(*task),
        #[cfg(feature = "provider")]
        Command::IdleJob { job } => {
            let ended = gpumart_provider::supervise_idle_job(job);
            process::exit(ended.inspect_err(|error| note(&error.to_string())).map_or(1, i32::from))
        }
        #[cfg(feature = "provider")]
        Command::Provide(_) | Command::Devnet(_) => logging::start(cli.log_format, true),
        Command::Engine(engine) => logging::start(cli.log_format, engine.is_daemon()),
        command => logging::start(
            cli.log_format,
            matches!(command, Command::Node(_) | Command::Sell(_) | Command::Proxy(_)),
        ),
    }

    let failure = match cli.command {
        Command::Run(_)
        | Command::Rent(_)
        | Command::Start(_)
        | Command::Attach(_)
        | Command::Exec(_) => FAILURE_EXIT_CODE,
        _ => 1,
    };
    let finished = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let finished = runtime.block_on(cli.run());
        // A read of standard input may never return, and must not hold up the exit.
        runtime.shutdown_background();
        finished
    });
    let code = finished.unwrap_or_else(|error| {
        logging::fatal(error.into());
        failure
    });
    process::exit(code.into())
}

impl Cli {
    async fn run(self) -> anyhow::Result<u8> {
        let Self { command, json, network, home, rpc, peer, .. } = self;
        let home = || Home::new(home.clone());
        let context = || context(network.clone(), home()?, rpc.clone(), &peer, json);
        let any_context = || {
            let named = network.clone().or_else(|| network::joined_file(&home().ok()?));
            named.map(|_| context()).transpose()
        };
        let run = async |run: Run| match run.is_dry() {
            true => run.show(&home()?, json).await.map(|()| 0),
            false => run.run(&context()?).await,
        };
        match command {
            Command::Run(job) => return run(*job).await,
            Command::Rent(rent) => return run((*rent).into()).await,
            Command::Compare(compare) => return compare.run(&context()?).await,
            Command::Exec(exec) => return exec.run(&context()?).await,
            Command::Audit(audit) => return audit.run(&context()?).await,
            Command::Verify(verify) => return verify.run(json),
            #[cfg(feature = "provider")]
            Command::Doctor(doctor) => {
                return doctor.run(&home()?, any_context()?.map(|it| it.network), json).await;
            }
            Command::Serve(serve) if serve.is_dry() => serve.show(&home()?, json).await,
            Command::Serve(serve) => serve.run(&context()?).await,
            Command::Size(size) => size.run(any_context()?.as_ref(), json).await,
            Command::Top(top) => top.run(&context()?).await,
            Command::Ssh(ssh) => ssh.run(&context()?).await,
            Command::Cp(cp) => cp.run(&context()?).await,
            Command::Forward(forward) => forward.run(&context()?).await,
            Command::Share(share) => share.run(&context()?).await,
            Command::Attach(attach) => return attach.run(&context()?).await,
            Command::Engine(engine) => engine.run(&context()?).await,
            Command::Jobs(jobs) => jobs.run(&context()?).await,
            Command::Extend(extend) => extend.run(&context()?).await,
            Command::Mcp(mcp) => mcp.run(&context()?).await,
            Command::Costs(report) => {
                report.print(&context()?.buyer().await?.costs().await?, Side::Buyer, json)
            }
            Command::Earnings(flags) => {
                flags.print(&report::earnings(&context()?).await?, Side::Provider, json)
            }
            Command::Models(models) => models.run(&context()?).await,
            Command::Proxy(proxy) => proxy.run(&context()?).await,
            Command::Sell(sell) => sell.run(&context()?).await,
            Command::Network(command) => command.run(&home()?, context, json).await,
            #[cfg(feature = "provider")]
            Command::Demo(demo) => demo.run(json).await,
            Command::Offers(offers) => offers.run(&context()?).await,
            Command::Ps(ps) => ps.run(&context()?).await,
            Command::Logs(logs) => logs.run(&context()?).await,
            Command::Stop(stop) => stop.run(&context()?).await,
            Command::Start(start) => return start.run(&context()?).await,
            Command::Volumes(volumes) => volumes.run(&context()?).await,
            Command::Down(down) => down.run(&context()?).await,
            Command::Wallet(wallet) => wallet.run(&context()?).await,
            #[cfg(feature = "provider")]
            Command::Provide(provide) => match *provide {
                ProvideCommand { action: Some(action), .. } => action.run(&home()?, json).await,
                ProvideCommand { daemon, .. } => daemon.run(&context()?).await,
            },
            Command::Completions(completions) => completions.run(Self::command(), json),
            Command::Manpages(manpages) => manpages.run(Self::command()),
            Command::Node(node) => node.run(&context()?).await,
            #[cfg(feature = "provider")]
            Command::Devnet(devnet) => devnet.run(rpc, json).await,
            #[cfg(feature = "provider")]
            Command::Worker { .. } | Command::Inside { .. } | Command::IdleJob { .. } => {
                unreachable!("they start no runtime")
            }
        }
        .map(|()| 0)
    }
}

fn no_network() -> anyhow::Error {
    let devnet = match cfg!(feature = "provider") {
        true => "`gpumart devnet --dir DIR` starts one",
        false => "`gpumart devnet` starts one, in a build that can provide",
    };
    ErrorKind::NoNetwork.because(format!(
        "no network is named\n  \
         a public market: get its network.toml from whoever runs one of its nodes, and set GPUMART_NETWORK to that file, or pass --network FILE\n  \
         a private one: `gpumart network join FILE` takes its owner's invitation\n  \
         a trial on this machine, with test money: {devnet}"
    ))
}

fn context(
    file: Option<PathBuf>,
    home: Home,
    rpc: Option<Endpoints>,
    peers: &[Multiaddr],
    json: bool,
) -> anyhow::Result<Context> {
    let file = file.or_else(|| network::joined_file(&home)).ok_or_else(no_network)?;
    let mut network = Network::load(&file)?;
    let from_env = std::env::var("GPUMART_RPC").ok().filter(|url| !url.is_empty());
    let parse = |url: String| url.parse().map_err(|why| anyhow!("in GPUMART_RPC, {why}"));
    let from_env = from_env.map(parse).transpose()?;
    if let (Some(chain), Some(own)) = (&mut network.chain, rpc.or(from_env)) {
        chain.rpc = own;
    }
    let from_env = std::env::var("GPUMART_PEER").unwrap_or_default();
    for text in from_env.split(',').map(str::trim).filter(|text| !text.is_empty()).rev() {
        network.add_peer(text.parse().with_context(|| format!("GPUMART_PEER has `{text}`"))?)?;
    }
    for peer in peers.iter().rev().filter(|peer| !peer.is_empty()) {
        network.add_peer(peer.clone())?;
    }
    network.attach_home(&home)?;
    Ok(Context { network, network_file: std::path::absolute(file)?, home, json })
}
