//! What the daemons do alike: say that they are ready, and wait to be told to stop.

use gpumart_buyer_cli::terminal::{note, print_json};
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};

/// Prints the ready line, and words for people unless only JSON is wanted. The future that it
/// gives ends at Ctrl-C or `SIGTERM`, even if that comes right after the line.
pub(crate) fn ready(
    line: &Value,
    words: &str,
    json: bool,
) -> anyhow::Result<impl Future<Output = ()> + use<>> {
    let stopped = stop_signal()?;
    print_json(line)?;
    if !json && !crate::logging::is_json() {
        note(&format!("\n{words}\n"));
    }
    Ok(stopped)
}

/// Catches Ctrl-C and `SIGTERM` from now on. The future ends at the first.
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

/// A path as one word of a shell command.
pub(crate) fn shell_word(path: &std::path::Path) -> String {
    let text = path.to_string_lossy();
    shlex::try_quote(&text).map_or_else(|_| text.to_string(), Into::into)
}

/// Reads the address of a proxy. Tokens travel to it, so it must have TLS unless it is local.
pub(crate) fn public_url(text: &str) -> anyhow::Result<url::Url> {
    let url: url::Url = text.parse()?;
    let is_local = matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
    let is_safe = url.scheme() == "https" || (url.scheme() == "http" && is_local);
    anyhow::ensure!(is_safe, "leases' tokens would travel in the clear: use https");
    anyhow::ensure!(
        url.query().is_none() && url.fragment().is_none(),
        "routes are added to its end"
    );
    Ok(url)
}
