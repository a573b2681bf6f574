//! Helpers that the daemons share: printing the ready line, and waiting for a stop signal.

use anyhow::ensure;
use gpumart_buyer_cli::terminal::{note, print_json};
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};

/// Prints the JSON ready line, and `banner` too unless the output or the log is JSON. The returned
/// future ends at Ctrl-C or `SIGTERM`, even if that comes right after the line.
pub(crate) fn ready(
    line: &Value,
    banner: &str,
    json: bool,
) -> anyhow::Result<impl Future<Output = ()> + use<>> {
    let stopped = stop_signal()?;
    print_json(line)?;
    if !json && !crate::logging::is_json() {
        note(&format!("\n{banner}\n"));
    }
    Ok(stopped)
}

/// Starts catching Ctrl-C and `SIGTERM`. The returned future ends at the first of them.
pub(crate) fn stop_signal() -> anyhow::Result<impl Future<Output = ()> + use<>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Quotes a path for a shell command.
pub(crate) fn shell_quote(path: &std::path::Path) -> String {
    let text = path.to_string_lossy();
    shlex::try_quote(&text).map_or_else(|_| text.to_string(), Into::into)
}

/// Parses a proxy's URL. Tokens are sent to it, so it must use TLS unless it is local.
pub(crate) fn public_url(text: &str) -> anyhow::Result<url::Url> {
    let url: url::Url = text.parse()?;
    let is_local = matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
    let is_safe = url.scheme() == "https" || (url.scheme() == "http" && is_local);
    ensure!(is_safe, "leases' tokens would travel in the clear: use https");
    let is_bare = url.query().is_none() && url.fragment().is_none();
    ensure!(is_bare, "it cannot have a query or a fragment, since routes are appended to it");
    Ok(url)
}
