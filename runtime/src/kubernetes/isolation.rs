//! Tests that the cluster enforces network policies. Any cluster accepts one, but many ignore it.
//!
//! Two pods are created like a lease's. The server accepts all traffic. The client has a lease's
//! policy and must not reach it. The client is then allowed through and must connect, and is then
//! blocked again, which shows that the policy was what blocked it.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde_json::{Value, json};
use tokio::{io::AsyncReadExt, time::sleep};

use super::{
    Cluster,
    manifest::{self, KEEPER, LEASE_LABEL},
};

const PORT: u16 = 8080;
const APPLY_TIMEOUT: Duration = Duration::from_secs(15);
const START_TIMEOUT: Duration = Duration::from_secs(180);
const POLL: Duration = Duration::from_millis(250);

struct IsolationTest<'a> {
    cluster: &'a Cluster,
    /// The fake lease ids of the two pods.
    server: String,
    client: String,
    opening: [String; 2],
}

impl Cluster {
    /// Runs the test on `node`. `id` distinguishes this provider's pods, and survives a crash.
    pub async fn prove_isolation(&self, node: &str, id: &str) -> anyhow::Result<()> {
        let [server, client, by_range, by_any] =
            ["server", "client", "range", "any"].map(|it| format!("proof-{id}-{it}"));
        let proof = IsolationTest { cluster: self, server, client, opening: [by_range, by_any] };
        proof.clear().await?;
        let proved = proof.run(node).await;
        proof.clear().await.and(proved)
    }
}

impl IsolationTest<'_> {
    async fn run(&self, node: &str) -> anyhow::Result<()> {
        let (cluster, settings) = (self.cluster, &self.cluster.settings);
        let anyone = json!({ "policyTypes": ["Ingress"], "ingress": [{}] });
        for (lease, policy) in [
            (&self.server, manifest::policy_of(&self.server, &self.server, anyone)?),
            (&self.client, manifest::policy(settings, &self.client)?),
        ] {
            let owner = cluster.create(&policy, false).await?;
            let script = format!("trap exit TERM; httpd -f -p {PORT} -h /etc & wait");
            let pod = manifest::helper_pod(settings, lease, node, &script, &owner)?;
            cluster.create(&pod, false).await?;
        }
        let (address, _) =
            tokio::try_join!(self.address(&self.server), self.address(&self.client))?;
        self.expect_blocked(&address).await?;

        let range = json!([{ "protocol": "TCP", "port": PORT - 1, "endPort": PORT + 1 }]);
        if self.try_allow(&self.opening[0], range, &address).await? {
            return self.expect_blocked(&address).await;
        }
        let is_sound = self.try_allow(&self.opening[1], json!([]), &address).await?;
        ensure!(is_sound, "two pods cannot connect although a network policy allows it");
        ensure!(
            settings.containers.internet.is_none(),
            "this cluster's network plugin ignores `endPort`, so its jobs cannot have --internet"
        );
        self.expect_blocked(&address).await
    }

    async fn expect_blocked(&self, address: &str) -> anyhow::Result<()> {
        self.delete_policies(&self.opening).await?;
        ensure!(
            self.await_reachable(address, false).await?,
            "this cluster does not enforce network policies, so a job could reach its whole \
             network\n  install a plugin that does, such as Calico or Cilium, or pass \
             --allow-open-network"
        );
        Ok(())
    }

    /// Allows the client to reach the server's `ports`, and returns whether it then connects.
    async fn try_allow(&self, name: &str, ports: Value, address: &str) -> anyhow::Result<bool> {
        let server = json!({ "podSelector": { "matchLabels": { LEASE_LABEL: self.server } } });
        let rules =
            json!({ "policyTypes": ["Egress"], "egress": [{ "to": [server], "ports": ports }] });
        self.cluster.create(&manifest::policy_of(name, &self.client, rules)?, false).await?;
        self.await_reachable(address, true).await
    }

    /// Returns whether the server's reachability from the client becomes `wanted` in time.
    async fn await_reachable(&self, address: &str, wanted: bool) -> anyhow::Result<bool> {
        let (began, pod) = (Instant::now(), manifest::pod_name(&self.client, 0));
        let script =
            format!("if timeout 2 nc {address} {PORT} -e true; then echo yes; else echo no; fi");
        while began.elapsed() < APPLY_TIMEOUT {
            let command = ["sh", "-c", &script].map(str::to_owned).into();
            let mut process = self.cluster.exec(&pod, KEEPER, command).await?;
            let mut output = process.stdout().context("it has no output")?;
            let mut said = String::new();
            tokio::time::timeout(APPLY_TIMEOUT, output.read_to_string(&mut said)).await??;
            if said.trim() == if wanted { "yes" } else { "no" } {
                return Ok(true);
            }
            sleep(POLL).await;
        }
        Ok(false)
    }

    async fn address(&self, lease: &str) -> anyhow::Result<String> {
        let began = Instant::now();
        while began.elapsed() < START_TIMEOUT {
            let pod = self.cluster.pods(lease).await?.pop();
            let status = pod.and_then(|pod| pod.status).unwrap_or_default();
            match (status.phase.as_deref(), status.pod_ip) {
                (Some("Running"), Some(address)) => return Ok(address),
                (Some("Failed" | "Succeeded"), _) => {
                    bail!("a pod of the helper image exited right after it started")
                }
                _ => sleep(POLL).await,
            }
        }
        bail!("a pod of the helper image does not start, so the network policy cannot be tested")
    }

    async fn clear(&self) -> anyhow::Result<()> {
        self.cluster.delete_pods(&self.server, 0).await?;
        self.cluster.delete_pods(&self.client, 0).await?;
        self.delete_policies([&self.server, &self.client].into_iter().chain(&self.opening)).await
    }

    async fn delete_policies(&self, ids: impl IntoIterator<Item = &String>) -> anyhow::Result<()> {
        for name in Vec::from_iter(ids.into_iter().map(|id| manifest::name(id))) {
            self.cluster.delete::<NetworkPolicy>(&name, None).await?;
        }
        Ok(())
    }
}
