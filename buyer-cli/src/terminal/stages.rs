//! Shows the progress of a run.

use std::{
    io::{self, IsTerminal},
    sync::LazyLock,
    time::Duration,
};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::note;

/// Holds a live table, above which other lines are printed.
pub(super) static LIVE: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Prints one line per stage. On a terminal, the current stage has a spinner.
#[derive(Default)]
pub(crate) struct Stages {
    spinner: Option<ProgressBar>,
    /// A sweep's live table, which only a terminal shows.
    table: Option<ProgressBar>,
}

impl Stages {
    pub(crate) fn begin(&mut self, stage: &str, detail: &str) {
        self.end();
        let line = format!("{stage:<10} {detail}");
        let spinner = ProgressBar::new_spinner().with_message(line.clone());
        if spinner.is_hidden() || !io::stderr().is_terminal() {
            return note(&format!("  {line}"));
        }
        if let Ok(style) = ProgressStyle::with_template("{spinner:.cyan} {wide_msg} {elapsed:.dim}")
        {
            spinner.set_style(style);
        }
        spinner.enable_steady_tick(Duration::from_millis(80));
        self.spinner = Some(spinner);
    }

    /// Turns the spinner into a bar.
    pub(crate) fn advance(&self, bytes: u64, total_bytes: u64) {
        const BAR: &str = "{spinner:.cyan} {wide_msg} {bar:16.cyan/dim} \
                           {percent:>3}% {bytes_per_sec:>12.dim} {eta:>3.dim}";
        if let (Some(bar), Ok(style)) = (&self.spinner, ProgressStyle::with_template(BAR)) {
            if bar.length().is_none() {
                bar.set_style(style.progress_chars("━╸─"));
            }
            bar.set_length(total_bytes);
            bar.set_position(bytes);
        }
    }

    /// Whether a table has taken the place of the stages.
    pub(crate) fn has_table(&self) -> bool {
        self.table.is_some()
    }

    /// Draws `text` over the table that is there.
    pub(crate) fn show_table(&mut self, text: String) {
        let plain =
            ProgressStyle::with_template("{msg}").unwrap_or(ProgressStyle::default_spinner());
        let table =
            self.table.get_or_insert_with(|| LIVE.add(ProgressBar::no_length().with_style(plain)));
        table.set_message(text);
    }

    /// Leaves the current stage as a plain line, so that other output can follow it.
    pub(crate) fn end(&mut self) {
        if let Some(spinner) = self.spinner.take() {
            spinner.finish_and_clear();
            note(&format!("  {}", spinner.message()));
        }
    }
}

impl Drop for Stages {
    fn drop(&mut self) {
        self.table.take().inspect(|it| it.finish_and_clear());
        self.end();
    }
}
