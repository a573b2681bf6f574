//! Sets up logging to standard error.

use std::{
    io::{self, IsTerminal},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use clap::ValueEnum;
use gpumart_buyer::Error;
use gpumart_buyer_cli::terminal::{error_file, note};
use serde_json::json;
use tracing_subscriber::{EnvFilter, fmt::writer::MakeWriterExt};

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

static IS_JSON: AtomicBool = AtomicBool::new(false);
static IS_MUTE: AtomicBool = AtomicBool::new(false);

#[cfg(feature = "provider")]
pub(crate) fn mute() {
    IS_MUTE.store(true, Relaxed);
}

/// Whether the log is JSON, in which case no plain text may go to standard error.
pub(crate) fn is_json() -> bool {
    IS_JSON.load(Relaxed)
}

/// Daemons log what they do, with times. Other commands only warn.
pub(crate) fn start(format: Format, is_daemon: bool) {
    let default = if is_daemon { "gpumart=info" } else { "gpumart=warn" };
    let asked = std::env::var("GPUMART_LOG").unwrap_or(default.to_owned());
    let logger = tracing_subscriber::fmt()
        // alloy logs the RPC server's whole URL, which can hold an API key.
        .with_env_filter(EnvFilter::new(format!("{asked},alloy=off")))
        .with_writer(io::stderr.with_filter(|_| !IS_MUTE.load(Relaxed)))
        .with_ansi(io::stderr().is_terminal())
        .log_internal_errors(false)
        .with_target(false);
    match format {
        Format::Json => {
            IS_JSON.store(true, Relaxed);
            logger.json().flatten_event(true).init();
        }
        Format::Text if is_daemon => logger.init(),
        Format::Text => logger.without_time().init(),
    }
}

pub(crate) fn fatal(error: Error) {
    match error_file() {
        Some(path) => _ = std::fs::write(path, json!(error).to_string()),
        None if is_json() => tracing::error!("{error}"),
        None => note(&format!("error: {error}")),
    }
}
