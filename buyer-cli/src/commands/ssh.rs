//! `gpumart ssh`: runs OpenSSH's client over a tunnel to a lease's container.

use std::{os::unix::process::CommandExt, path::Path};

use anyhow::{Context as _, ensure};
use axum::{body::Body, http::Method};
use clap::Args;
use serde_json::json;
use tokio::io::{self, AsyncWriteExt, BufReader};

use super::{Context, warning::keep_warning};
use crate::{
    interrupt::first_signal,
    terminal::{note, print, print_json},
};

const SUFFIX: &str = ".gpumart";
const BUFFER_BYTES: usize = 64 * 1024;
/// Host keys are not checked: the tunnel authenticates the provider, and each key is new.
const OPTIONS: [&str; 4] = [
    "StrictHostKeyChecking no",
    "UserKnownHostsFile /dev/null",
    "LogLevel ERROR",
    // The host is untrusted, and could use the agent's keys.
    "ForwardAgent no",
];

/// Log in to a lease's container. Its image needs no sshd
#[derive(Debug, Args)]
pub struct Ssh {
    /// The lease's name, or the start of its id
    #[arg(required_unless_present = "config")]
    lease: Option<String>,
    /// ssh's own options, and a command
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<String>,
    /// Print lines for ~/.ssh/config, by which ssh, scp, rsync and VS Code reach LEASE.gpumart
    #[arg(long, conflicts_with = "stdio")]
    config: bool,
    /// Be the ProxyCommand: join standard input and output to the container's SSH server
    #[arg(long)]
    stdio: bool,
}

impl Ssh {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let proxy = proxy_command(context)?;
        let options =
            || [format!("ProxyCommand {proxy}")].into_iter().chain(OPTIONS.map(str::to_owned));
        if self.config {
            let config =
                options().fold(format!("Host *{SUFFIX}"), |all, line| format!("{all}\n  {line}"));
            if context.json {
                return print_json(&json!({ "config": config, "proxy_command": proxy }));
            }
            note(&format!(
                "With these lines in ~/.ssh/config, a lease is the host NAME{SUFFIX}:\n"
            ));
            return print(&config);
        }
        ensure!(!context.json, "ssh has no JSON result: use `gpumart exec --json`");

        let (buyer, wanted) = (context.buyer().await?, self.lease.unwrap_or_default());
        let session = buyer.connect_running(wanted.strip_suffix(SUFFIX).unwrap_or(&wanted)).await?;
        if !self.stdio {
            let mut ssh = std::process::Command::new("ssh");
            ssh.args(options().flat_map(|option| ["-o".to_owned(), option]));
            let failed = ssh.arg(format!("{}{SUFFIX}", session.id)).args(self.args).exec();
            return Err(failed).context("cannot run `ssh`; `gpumart exec` works without it");
        }
        let (from, mut to) =
            io::split(session.client.tunnel(Method::GET, "/ssh", Body::empty()).await?);
        let send = async {
            io::copy_buf(&mut BufReader::with_capacity(BUFFER_BYTES, io::stdin()), &mut to).await?;
            to.shutdown().await
        };
        let (mut from, mut output) = (BufReader::with_capacity(BUFFER_BYTES, from), io::stdout());
        // Errors are ignored, since ssh itself reports a broken connection.
        tokio::select! {
            _ = io::copy_buf(&mut from, &mut output) => {}
            Err(_) = send => {}
            // ssh ends its proxy with `SIGHUP`.
            _ = first_signal()? => {}
            never = keep_warning(&buyer, session.id) => never,
        }
        buyer.hang_up().await;
        Ok(())
    }
}

/// Builds the `ProxyCommand`, which ssh runs in a shell after replacing `%n` with the host name.
fn proxy_command(context: &Context) -> anyhow::Result<String> {
    let word = |path: &Path| {
        let text = path.to_str().filter(|text| !text.contains(char::is_control));
        let text = text.with_context(|| format!("ssh cannot be given the path {path:?}"))?;
        anyhow::Ok(shlex::try_quote(text)?.replace('%', "%%"))
    };
    let [program, home, network] =
        [&std::env::current_exe()?, context.home.path(), &context.network_file].map(word);
    Ok(format!("{} --home {} --network {} ssh --stdio -- '%n'", program?, home?, network?))
}
