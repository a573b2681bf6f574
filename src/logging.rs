//! The log, on standard error.

use std::io::{self, IsTerminal};

use clap::ValueEnum;
use gpumart_buyer::terminal::note;
use tracing_subscriber::EnvFilter;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

/// Daemons log what they do, with times. Other commands only warn.
pub(crate) fn start(format: Format, is_daemon: bool) {
    let default = if is_daemon { "gpumart=info" } else { "gpumart=warn" };
    let asked = std::env::var("GPUMART_LOG").unwrap_or(default.to_owned());
    let logger = tracing_subscriber::fmt()
        // alloy logs the RPC server's whole address, which can hold a key.
        .with_env_filter(EnvFilter::new(format!("{asked},alloy=off")))
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .log_internal_errors(false)
        .with_target(false);
    match format {
        Format::Json => logger.json().flatten_event(true).init(),
        Format::Text if is_daemon => logger.init(),
        Format::Text => logger.without_time().init(),
    }
}

pub(crate) fn fatal(format: Format, error: &anyhow::Error) {
    match format {
        Format::Json => tracing::error!("{error:#}"),
        Format::Text => note(&format!("error: {error:#}")),
    }
}
