//! `gpumart mcp`: the buyer as an MCP server, within a budget and folders that the agent cannot widen.
//!
//! `tools` lists what the agent can call. Each call is a `ToolCall`, which can `start` a job, `watch`
//! it, `reach` into it, or buy `tokens`. Local `files` are checked against the agent's `folders`.
//!
//! Jobs are detached, so their leases are still paid for after the server exits. Spending is read
//! from the ledger, so a restart of the server does not reset the budget.

mod call;
mod files;
mod folders;
mod reach;
mod start;
mod tokens;
mod tools;
mod watch;

use std::{path::PathBuf, sync::Arc};

use clap::Args;
use gpumart_protocol::{Hidden, Label, Usdc};
use gpumart_tokens::TokenizerFolder;
use rmcp::ServiceExt;
use tokio::signal::unix::{SignalKind, signal};

use self::{call::Agent, folders::Folders, tools::McpServer};
use super::{
    Context,
    selection::{Verifiers, verifiers},
    values::parse_variable,
};

/// Serve an AI agent over MCP, on standard input and output
#[derive(Debug, Args)]
pub struct Mcp {
    /// The most USDC that the agent can ever spend under this name
    #[arg(long, value_name = "USDC", allow_negative_numbers = true)]
    budget: Usdc,
    /// The name to count spending under, as the label mcp=NAME
    #[arg(long, default_value = "agent")]
    name: Label,
    /// A folder whose files the agent may read, change and upload, except credentials
    #[arg(long, value_name = "DIR")]
    folder: Vec<PathBuf>,
    /// Save each job's files in a folder under this one [default: gpumart-out, in the first --folder or here]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// A secret that the agent may give to its jobs by name. With no value, yours is passed on
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = parse_variable)]
    secret: Vec<(String, String)>,
    /// As for `proxy`: the tokenizer to check bills for tokens by [default: from Hugging Face]
    #[arg(long, value_name = "[MODEL=]DIR")]
    tokenizer: Vec<TokenizerFolder>,
    /// Trust this verifier's verdicts. Your own audits always count
    #[arg(long, value_name = "PEER_ID", env = "GPUMART_TRUST", value_parser = verifiers)]
    trust: Vec<Verifiers>,
    /// Deposit little, and pay only from this machine. Leases end if the machine sleeps
    #[arg(long)]
    no_keeper: bool,
}

impl Mcp {
    /// Serves until the client disconnects or sends `SIGTERM`.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let agent = Arc::new(Agent {
            context: context.clone(),
            name: self.name,
            budget: self.budget,
            folders: Folders::new(&self.folder, self.out, &context.home, &context.network_file)?,
            secrets: self.secret.into_iter().map(|(name, value)| (name, Hidden(value))).collect(),
            tokenizer: self.tokenizer,
            trust: self.trust.into_iter().flat_map(|Verifiers(keys)| keys).collect(),
            no_keeper: self.no_keeper,
            spending: Default::default(),
            proxy: Default::default(),
        });
        let (server, mut terminate) = (McpServer(agent.clone()), signal(SignalKind::terminate())?);
        let serve =
            async { anyhow::Ok(server.serve(rmcp::transport::stdio()).await?.waiting().await?) };
        let served = tokio::select! {
            served = serve => served.map(drop),
            _ = terminate.recv() => Ok(()),
        };
        if let Some((buyer, proxy)) = agent.proxy.get() {
            buyer.stop_proxy(proxy).await?;
        }
        // A job that is starting is driven by this process, until the engine has it.
        drop(agent.spending.lock().await);
        served
    }
}
