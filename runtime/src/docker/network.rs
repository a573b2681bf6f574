//! A lease's internet access: its own bridge, with a firewall on the host's side.
//!
//! The rules are in a table of their own. nftables drops what any table drops, so they hold beside
//! the engine's rules and the operator's, and under a runtime with its own network stack.

use std::{fmt::Write, process::Stdio};

use anyhow::{Context, ensure};
use bollard::models::{Ipam, IpamConfig, NetworkCreateRequest};
use ipnet::Ipv4Net;
use tokio::{io::AsyncWriteExt, process::Command};

use super::{Engine, engine_name, ignore_404};
use crate::container::{Internet, blocked_ranges};

/// A subnet is picked at random, and another lease may have it.
const SUBNET_TRIES: usize = 6;

/// An interface name is limited to 15 bytes.
fn bridge(name: &str) -> String {
    format!("gm{name:.13}")
}

/// A script that removes the table, whether or not it exists.
fn removal(name: &str) -> String {
    format!("table inet gpumart_{name}\ndelete table inet gpumart_{name}\n")
}

fn rules(name: &str, internet: &Internet, closed: &[Ipv4Net]) -> String {
    let [from, to] = ["iifname", "oifname"].map(|side| format!("{side} \"{}\"", bridge(name)));
    let mut forward = format!("{from} meta nfproto ipv6 reject\n");
    for range in closed {
        let _ = writeln!(forward, "{from} ip daddr {range} reject");
    }
    // Spam from a job would have the provider's address blocked.
    let _ = writeln!(forward, "{from} tcp dport 25 reject");
    let _ = writeln!(forward, "{to} ct state {{ new, invalid, untracked }} drop");
    if let Some(bytes) = internet.mbps.map(|mbps| u64::from(mbps) * 125_000) {
        for side in [&from, &to] {
            let _ = writeln!(forward, "{side} limit rate over {bytes} bytes/second drop");
        }
    }
    let chain = |hook: &str, rules: &str| {
        format!("chain {hook} {{\ntype filter hook {hook} priority -10;\n{rules}}}\n")
    };
    let chains = chain("input", &format!("{from} reject\n")) + &chain("forward", &forward);
    format!("{}table inet gpumart_{name} {{\n{chains}}}\n", removal(name))
}

async fn nft(script: &str) -> anyhow::Result<()> {
    let mut command = Command::new("nft");
    command.args(["-f", "-"]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn().context("cannot run `nft`, from nftables")?;
    child.stdin.take().context("nft has no input")?.write_all(script.as_bytes()).await?;
    let output = child.wait_with_output().await?;
    ensure!(output.status.success(), "nft: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

impl Engine {
    /// Installs a lease's firewall if it is missing. Reloading the host's firewall can remove it.
    pub(crate) async fn ensure_firewall(&self, name: &str) -> anyhow::Result<()> {
        let Some(internet) = &self.config.settings.internet else { return Ok(()) };
        if nft(&format!("list chain inet gpumart_{name} input")).await.is_ok() {
            return Ok(());
        }
        nft(&rules(name, internet, &blocked_ranges())).await
    }

    pub(crate) async fn create_network(&self, name: &str) -> anyhow::Result<()> {
        if self.config.settings.internet.is_none() {
            return Ok(());
        }
        let (guarded, bridged) = tokio::join!(self.ensure_firewall(name), self.create_bridge(name));
        guarded.and(bridged).context("cannot make its network")
    }

    async fn create_bridge(&self, name: &str) -> anyhow::Result<()> {
        let mut tries = 0;
        loop {
            // An engine's default pools fit about 30 networks, but a host can have 56 slices.
            let [high, low] = rand::random::<[u8; 2]>();
            let subnet = Some(format!("198.19.{high}.{}/29", low & !7));
            let config = Some(vec![IpamConfig { subnet, ..Default::default() }]);
            let request = NetworkCreateRequest {
                name: engine_name(name),
                driver: Some("bridge".to_owned()),
                enable_ipv6: Some(false),
                ipam: Some(Ipam { config, ..Default::default() }),
                options: Some([("com.docker.network.bridge.name".into(), bridge(name))].into()),
                ..Default::default()
            };
            tries += 1;
            match self.docker.create_network(request).await {
                Err(_) if tries < SUBNET_TRIES => {}
                made => return Ok(made.map(drop)?),
            }
        }
    }

    /// Checks the name that the rules match on, and restores rules lost during a long pull.
    pub(super) async fn check_bridge(&self, name: &str) -> anyhow::Result<()> {
        let (devices, bridge) = (tokio::fs::read_to_string("/proc/net/dev").await?, bridge(name));
        ensure!(devices.contains(&bridge), "its bridge {bridge} is not on this host's network");
        self.ensure_firewall(name).await
    }

    pub(super) async fn remove_network(&self, name: &str) -> anyhow::Result<()> {
        ignore_404(self.docker.remove_network(&engine_name(name)).await)?;
        // With the bridge gone, rules that stay do no harm.
        let _ = nft(&removal(name)).await;
        Ok(())
    }
}
