//! Finds what needs the operator's attention, and reports each change of that to a webhook.

use std::{collections::BTreeSet, sync::atomic::Ordering::Relaxed, time::Duration};

use gpumart_net::clock;
use reqwest::{Client, Url};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::sleep;

use super::monitor::Monitor;

const CHECK_EVERY: Duration = Duration::from_secs(1);
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Fault,
    LowGas,
    Unreachable,
}

/// Something that keeps a host from earning, or soon will.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Problem {
    kind: Kind,
    /// What is wrong, in words.
    pub text: String,
}

impl Monitor {
    pub(super) fn problems(&self) -> Vec<Problem> {
        let allocator = self.leases.allocator.borrow();
        let selling = &allocator.selling;
        let delisted = allocator.health.faults.iter();
        let delisted = delisted.map(|(at, why)| format!("{} is delisted: {why}", at.card));
        let broken = allocator.health.withheld.iter().filter(|it| it.1.is_fault);
        let broken = broken.map(|(card, it)| format!("{card} is held back: {}", it.why));
        let others = [
            selling.is_engine_down.then_some("its container engine does not answer"),
            selling.is_disk_full.then_some("its disk is full"),
            selling.cluster_fault,
        ];
        let faults = delisted.chain(broken).chain(others.into_iter().flatten().map(str::to_owned));

        let sender = self.leases.env.rail.sender().ok().filter(|_| selling.is_gas_low);
        let low = sender.map(|it| format!("gas is running low: send ETH to {}", it.address()));
        let gas = low.into_iter().chain(selling.paused.map(|why| format!("it has paused: {why}")));
        let unlisted = !self.visibility.is_listed.load(Relaxed);
        let unlisted = unlisted.then(|| "no node lists it as reachable".to_owned());
        let of = |kind| move |text| Problem { kind, text };
        let all = faults.map(of(Kind::Fault)).chain(gas.map(of(Kind::LowGas)));
        all.chain(unlisted.map(of(Kind::Unreachable))).collect()
    }

    /// Posts each problem when it begins and when it ends. A post that fails is tried again, for as
    /// long as it is still news.
    pub(crate) async fn keep_notifying(self, client: Client, url: Url) {
        let (mut told, mut pause) = (BTreeSet::new(), CHECK_EVERY);
        loop {
            sleep(pause).await;
            let now = BTreeSet::from_iter(self.problems());
            let news = now.difference(&told).chain(told.difference(&now)).next().cloned();
            let Some(problem) = news else {
                pause = CHECK_EVERY;
                continue;
            };
            let is_over = told.contains(&problem);
            let post = client.post(url.clone()).json(&self.message(&problem, is_over));
            match post.timeout(SEND_TIMEOUT).send().await.and_then(|it| it.error_for_status()) {
                Ok(_) if is_over => (_, pause) = (told.remove(&problem), CHECK_EVERY),
                Ok(_) => (_, pause) = (told.insert(problem), CHECK_EVERY),
                Err(error) => {
                    // The address is a secret.
                    let error = anyhow::Error::new(error.without_url());
                    tracing::warn!("the webhook of --notify has failed: {error:#}");
                    pause = MAX_RETRY_PAUSE.min(2 * pause);
                }
            }
        }
    }

    /// Slack and Mattermost show `text`, and Discord shows `content`.
    fn message(&self, Problem { kind, text }: &Problem, is_over: bool) -> serde_json::Value {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let line = format!("gpumart on {host}: {}{text}", if is_over { "resolved: " } else { "" });
        let provider = self.leases.seller.identity.key();
        json!({
            "event": kind, "resolved": is_over, "provider": provider, "host": host,
            "at": clock::now(), "text": line, "content": line,
        })
    }
}
