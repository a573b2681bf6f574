//! `gpumart doctor`.

use std::{
    net::{Ipv4Addr, TcpListener},
    time::Duration,
};

use anyhow::{Context as _, ensure};
use clap::Args;
use futures::future::join_all;
use gpumart_attest::report::CheckOutcome;
use gpumart_buyer_cli::terminal::{check_line, hanging, note, print, print_json};
use gpumart_net::{
    Home, Network, Peer, Role,
    clock::{self, ClockError},
    is_not_admitted, node_client,
};
use gpumart_payments::{Chain, Secret};
use gpumart_protocol::Identity;
use gpumart_provider::{
    ControlCommand,
    doctor::{self, Diagnosis, TestRig},
};
use serde_json::json;
use tokio::time::timeout;

use crate::{
    daemon,
    provide::{DEFAULT_PORT, EngineFlags},
};

const DIAL_BACK_TIMEOUT: Duration = Duration::from_secs(4);

/// Check that this machine can provide, and say how to fix what it lacks
#[derive(Debug, Args)]
#[command(mut_args(|flag| match flag.get_id().as_str() {
    "gpu" | "no_slices" | "engine" | "cdi_dir" | "oci_runtime" | "allow_host_root" | "internet" => flag,
    _ => flag.hide(true),
}))]
pub(crate) struct Doctor {
    /// Also run a job and the challenges on each free card or a slice of it. No setting is changed
    #[arg(long)]
    gpu: bool,
    /// Leave out the cards in MIG mode, on each of which a slice is otherwise made and destroyed
    #[arg(long)]
    no_slices: bool,
    #[command(flatten)]
    containers: EngineFlags,
}

impl Doctor {
    /// Exits with 1 if a check has failed.
    pub(crate) async fn run(
        self,
        home: &Home,
        network: Option<Network>,
        json: bool,
    ) -> anyhow::Result<u8> {
        // Catch the signals, so that any slice that a check has made is destroyed before the exit.
        let stopped = daemon::stop_signal()?;
        tokio::select! {
            code = self.check(home, network, json) => code,
            () = stopped => Ok(130),
        }
    }

    async fn check(self, home: &Home, network: Option<Network>, json: bool) -> anyhow::Result<u8> {
        let mut all = Vec::new();
        let mut report = |diagnosis: Diagnosis| {
            let mut text = check_line(&diagnosis.check);
            if let Some(remedy) = &diagnosis.remedy {
                text += &format!("\n{}", hanging(&format!("{:24}", "  to mend it"), remedy));
            }
            match json {
                true => note(&text),
                false => _ = print(&text),
            }
            all.push(diagnosis);
        };
        let (folder, _only_one) = home.claim("doctor")?;
        let scratch = tempfile::tempdir_in(&folder)?;
        let (of_driver, inventory) = doctor::driver();
        of_driver.into_iter().for_each(&mut report);
        let cards = ControlCommand::Report.send(home).await.map(|running| running.cards).ok();
        report(doctor::health(cards.as_deref()));
        let worker = std::env::current_exe()?;
        let bench = inventory
            .map(|it| if self.no_slices { it.keep_sliced() } else { it })
            .map(|it| TestRig::open(it, cards.unwrap_or_default(), worker, &folder))
            .transpose()?;
        report(match self.containers.config(false, network.as_ref())? {
            Some(chosen) => TestRig::engine(bench.as_ref(), chosen, scratch.path()).await,
            None => Diagnosis::skipped("engine", "--engine is none"),
        });
        match &bench {
            Some(bench) => bench.cuda().await?.into_iter().for_each(&mut report),
            None => report(Diagnosis::skipped("cuda", "there is no NVIDIA driver")),
        }
        match &network {
            Some(network) => {
                check_peers(home, network).await?.into_iter().for_each(&mut report);
                check_chain(home, network).await?.into_iter().for_each(&mut report);
            }
            None => ["nodes", "port", "clock", "chain", "gas"].into_iter().for_each(|name| {
                report(Diagnosis::skipped(name, "no network is named: see --network"));
            }),
        }
        match bench.as_ref().filter(|_| self.gpu) {
            Some(bench) => bench.exercise(scratch.path(), &mut report).await?,
            None if self.gpu => report(Diagnosis::skipped("gpu", "there is no NVIDIA driver")),
            None => {}
        }

        let ok = all.iter().all(|diagnosis| diagnosis.check.result != CheckOutcome::Failed);
        if json {
            print_json(&json!({ "ok": ok, "checks": all }))?;
        }
        Ok((!ok).into())
    }
}

async fn check_peers(home: &Home, network: &Network) -> anyhow::Result<[Diagnosis; 3]> {
    let peer = Peer::sibling(network, false).await?;
    let nodes = network.bootstrap_nodes();
    let answers = join_all(nodes.iter().map(|node| node_client::clock_error(&peer, node))).await;
    let reached = answers.iter().flatten().count();
    let error = answers.iter().flatten().flatten().copied().min_by_key(|it| it.0.unsigned_abs());
    let found = match answers.into_iter().find_map(Result::err) {
        Some(error) if reached == 0 => Err(error.context("no first node answers")),
        None if reached == 0 => Err(anyhow::anyhow!("the network file lists no peers")),
        _ => Ok(format!("{reached} of {} first nodes answer", nodes.len())),
    };
    let reach = match &found {
        Err(error) if is_not_admitted(error) => "ask the network's owner for an invitation",
        _ => "start the node, or open the firewall for its ports; the network file names them",
    };
    let clock = match error {
        Some(error) => {
            let text = format!("it is {error} the nearest node's");
            let found = if error.is_harmless() { Ok(text) } else { Err(anyhow::anyhow!(text)) };
            let remedy = "turn on time synchronization: `timedatectl set-ntp true`";
            Diagnosis::ran("clock", found, remedy)
        }
        None => Diagnosis::skipped("clock", "no node reported its time"),
    };
    Ok([Diagnosis::ran("nodes", found, reach), check_port(home, &peer).await, clock])
}

async fn check_port(home: &Home, asker: &Peer) -> Diagnosis {
    if asker.network().loopback_only {
        return Diagnosis::skipped("port", "on this network, any free port of loopback is used");
    }
    let found = match ControlCommand::Report.send(home).await {
        Ok(_) => listed_reach(home, asker).await,
        Err(_) => probe_reach(asker.network()).await,
    };
    let remedy = format!(
        "free TCP and UDP port {DEFAULT_PORT} and forward them, or name a node that relays with --peer"
    );
    Diagnosis::ran("port", found, &remedy)
}

/// Asks the nodes whether this home's running provider is reachable.
async fn listed_reach(home: &Home, asker: &Peer) -> anyhow::Result<String> {
    let key = Secret::load_or_create(&home.folder("provider")?.join("identity.key"))?;
    let listed = node_client::provider(asker, Identity::from_seed(key.bytes()).key()).await?;
    let host = &listed.newest.as_ref().context("no node lists this home's provider")?.host;
    ensure!(listed.is_reachable, "no node gets through to this home's provider");
    let how = if host.relayed { "through relays, or by hole punching" } else { "directly" };
    Ok(format!("this home's provider is reachable {how}"))
}

/// Listens as a provider would, and has the nodes dial back.
async fn probe_reach(network: &Network) -> anyhow::Result<String> {
    let free = TcpListener::bind((Ipv4Addr::UNSPECIFIED, DEFAULT_PORT)).map(drop);
    free.with_context(|| format!("cannot listen on port {DEFAULT_PORT}"))?;
    let (key, listen) = (Secret::random(), network.default_listen(DEFAULT_PORT));
    let (peer, _) = Peer::start(network, &key, Role::Provider, &listen).await?;
    let _ = timeout(DIAL_BACK_TIMEOUT, peer.reach().wait_for(|it| !it.confirmed.is_empty())).await;
    let reach = peer.reach().borrow().clone();
    ensure!(reach.is_known(), "no node gets through to port {DEFAULT_PORT}, and none relays");
    Ok(format!("a provider would be reachable {reach}"))
}

async fn check_chain(home: &Home, network: &Network) -> anyhow::Result<[Diagnosis; 2]> {
    if network.is_chainless() {
        return Ok(["chain", "gas"].map(|it| Diagnosis::skipped(it, "this network has no chain")));
    }
    let connected = async {
        let chain = Chain::connect(network.require_chain()?).await?;
        let ahead_s = chain.time(0).await?.saturating_sub(clock::now());
        let is_harmless = ClockError(ahead_s.cast_signed()).is_harmless();
        ensure!(is_harmless, "its newest block is dated {ahead_s} s ahead of this clock");
        let (id, height) = (chain.spec().id, chain.height().await?);
        Ok((chain, format!("chain {id} has the escrow and the token, at block {height}")))
    };
    let remedy = "check the network file's [chain], or name a server of your own with --rpc";
    let (chain, text) = match connected.await {
        Ok(both) => both,
        Err(error) => {
            let skipped = Diagnosis::skipped("gas", "the chain cannot be read");
            return Ok([Diagnosis::ran("chain", Err(error), remedy), skipped]);
        }
    };
    let key = Secret::load_or_create(&home.folder("provider")?.join("wallet.key"))?.address();
    let is_given =
        network.faucet.is_some() && chain.gas_balance(key).await.is_ok_and(|it| it.is_zero());
    let gas = match is_given {
        true => Diagnosis::skipped("gas", "the network's faucet gives it when the provider starts"),
        false => doctor::gas(&chain, key).await,
    };
    Ok([Diagnosis::ran("chain", Ok(text), remedy), gas])
}
