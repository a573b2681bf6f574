//! Generates shell completions and man pages from the command line's definition.

use std::{fs, path::PathBuf};

use anyhow::Context;
use clap::{Args, Command};
use clap_complete::Shell;
use gpumart_buyer_cli::terminal::{print, print_json};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Print a shell's completions
#[derive(Debug, Args)]
pub(crate) struct Completions {
    shell: Shell,
}

impl Completions {
    pub(crate) fn run(self, command: Command, json: bool) -> anyhow::Result<()> {
        // The generators would offer the hidden commands too.
        let visible = command.get_subcommands().filter(|it| !it.is_hide_set()).cloned();
        let top = Command::new("gpumart").version(VERSION).args(command.get_arguments());
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut top.subcommands(visible), "gpumart", &mut script);
        let script = String::from_utf8(script)?;
        if json { print_json(&serde_json::json!({ "script": script })) } else { print(&script) }
    }
}

/// Write a man page for each command
#[derive(Debug, Args)]
pub(crate) struct Manpages {
    dir: PathBuf,
}

impl Manpages {
    pub(crate) fn run(self, command: Command) -> anyhow::Result<()> {
        let written = fs::create_dir_all(&self.dir)
            .and_then(|()| clap_mangen::generate_to(command.propagate_version(true), &self.dir));
        written.with_context(|| format!("cannot write to {}", self.dir.display()))
    }
}
