//! What an agent is allowed, and what each call of a tool has to check that with.

use std::{collections::BTreeMap, fs::File, sync::Arc};

use anyhow::Context as _;
use gpumart_buyer::{Buyer, JobView, TokenProxy};
use gpumart_net::clock;
use gpumart_protocol::{Hidden, Label, PeerKey, Usdc, printable};
use gpumart_tokens::TokenizerFolder;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::{Mutex, MutexGuard, OnceCell};

use super::folders::Folders;
use crate::context::Context;

/// The key of the label that counts a job or a tab against an agent's budget.
const LABEL: &str = "mcp";
/// Clients give up on a call after a minute.
pub(super) const MAX_WAIT_S: u64 = 50;
/// Limits each text of an answer, so that none can flood the agent's context.
pub(super) const MAX_TEXT_BYTES: usize = 16 * 1024;
pub(super) const MAX_LISTED: usize = 50;
/// As in a job's log, a shorter secret is not masked.
const LEAST_MASKED_BYTES: usize = 6;

/// A tool's answer. One with an `error` is a failure, whatever else it has.
pub(super) type Answer = anyhow::Result<Value>;

/// The owner's settings for an agent, and what its calls share.
pub(super) struct Agent {
    pub(super) context: Context,
    pub(super) name: Label,
    pub(super) budget: Usdc,
    pub(super) folders: Folders,
    pub(super) secrets: BTreeMap<String, Hidden>,
    pub(super) tokenizer: Vec<TokenizerFolder>,
    pub(super) trust: Vec<PeerKey>,
    pub(super) no_keeper: bool,
    /// Held while a call commits money.
    pub(super) spending: Mutex<()>,
    pub(super) proxy: OnceCell<(Arc<Buyer>, TokenProxy)>,
}

/// One call of a tool. Each has a new buyer, with the wallet as it is now and a new peer key.
#[derive(Clone)]
pub(super) struct ToolCall {
    pub(super) agent: Arc<Agent>,
    pub(super) buyer: Arc<Buyer>,
}

/// The right to commit up to `left`. Only one call has it at a time, across all servers of a home.
pub(super) struct Turn<'a> {
    pub(super) left: Usdc,
    _locks: (MutexGuard<'a, ()>, File),
}

impl ToolCall {
    pub(super) fn labels(&self) -> BTreeMap<Label, Label> {
        [(Label::lossy(LABEL), self.agent.name.clone())].into()
    }

    pub(super) fn owns(&self, job: &JobView) -> bool {
        job.labels.get(&Label::lossy(LABEL)) == Some(&self.agent.name)
    }

    /// Looks up one of this agent's jobs. The owner's other jobs are hidden from it.
    pub(super) async fn own_job(&self, wanted: &str) -> anyhow::Result<JobView> {
        let found = self.buyer.job(wanted).await.ok().filter(|it| self.owns(it));
        found.with_context(|| {
            format!("this agent has no job or lease `{}`: see list_jobs", printable(wanted))
        })
    }

    pub(super) async fn budget_left(&self) -> anyhow::Result<Usdc> {
        let spent = self.buyer.spent_under(&Label::lossy(LABEL), &self.agent.name).await?;
        Ok(self.agent.budget.saturating_sub(spent))
    }

    pub(super) async fn take_turn(&self) -> anyhow::Result<Turn<'_>> {
        let own = self.agent.spending.lock().await;
        let lock = File::create(self.agent.context.home.folder("buyer")?.join("mcp.lock"))?;
        let lock = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await??;
        Ok(Turn { left: self.budget_left().await?, _locks: (own, lock) })
    }

    /// Has the ledger learn of the leases that have been settled, whose budgets are then free again.
    pub(super) async fn refresh_leases(&self) -> anyhow::Result<()> {
        Ok(self.buyer.leases(clock::now()).await.map(drop)?)
    }

    /// What came from a container, as text with the owner's secrets masked.
    pub(super) fn shown(&self, bytes: &[u8]) -> String {
        let secrets = self.agent.secrets.values().filter(|it| it.0.len() >= LEAST_MASKED_BYTES);
        secrets.fold(String::from_utf8_lossy(bytes).into(), |text, it| text.replace(&it.0, "***"))
    }
}

/// Adds to a stream's output, of which only the end is kept.
pub(super) fn keep_end(tail: &mut Vec<u8>, bytes: &[u8]) {
    tail.extend(bytes);
    tail.drain(..tail.len().saturating_sub(MAX_TEXT_BYTES));
}

/// The named fields of a value, less those that are null. A model has no use for signed bytes.
pub(super) fn pick(value: &impl Serialize, names: &[&str]) -> Value {
    let mut all = json!(value);
    let picked = names.iter().filter_map(|name| Some((*name, all.get_mut(name)?.take())));
    picked.filter(|it| !it.1.is_null()).collect()
}
