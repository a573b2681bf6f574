//! Renders progress, tables and receipts. Results go to standard output, and everything else to
//! standard error.

mod job;
mod output;
mod receipt;
mod service;
mod stages;

use std::io::{self, Write};

use comfy_table::{Row, Table, presets};
use gpumart_attest::report::Check;
pub use gpumart_buyer::describe;
use gpumart_protocol::PeerKey;
use serde::Serialize;

pub(crate) use self::{
    job::{show_job, show_jobs, show_progress},
    output::{JsonLog, print_frame},
    receipt::show_receipt,
    service::show_status,
    stages::Stages,
};

/// Prints a result. A closed pipe, as after `head`, is not an error.
pub fn print(text: &str) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write the result"))
        }
        _ => Ok(()),
    }
}

/// Prints a result as one line of JSON.
pub fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    print(&serde_json::to_string(value)?)
}

/// Prints a line on standard error. Unlike `eprintln!`, it does not panic if that is closed.
pub fn note(text: &str) {
    let _ = stages::LIVE.suspend(|| writeln!(io::stderr(), "{text}"));
}

/// The file to which the Python package has a command's failure written, as JSON.
pub fn error_file() -> Option<std::ffi::OsString> {
    std::env::var_os("GPUMART_ERROR_FILE")
}

/// A [`note`] on what to type next, which a Python program has no use for.
pub(crate) fn hint(text: &str) {
    error_file().is_none().then(|| note(text));
}

/// Formats rows as aligned columns with no borders.
pub fn table(rows: impl IntoIterator<Item = impl Into<Row>>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// Puts the columns' names above the rows.
pub(crate) fn with_head<const N: usize>(
    head: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Vec<Vec<String>> {
    [head.map(str::to_owned)].into_iter().chain(rows).map(Vec::from).collect()
}

/// Like [`table`], but drops the `optional` columns in order until the table fits the terminal.
pub(crate) fn fitted_table(mut rows: Vec<Vec<String>>, optional: &[&str]) -> String {
    let room = terminal_columns().unwrap_or(usize::MAX);
    for head in optional {
        let is_wide = table(rows.clone()).lines().any(|line| line.chars().count() > room);
        if let Some(at) = rows[0].iter().position(|it| is_wide && it == head) {
            rows.iter_mut().for_each(|row| drop(row.remove(at)));
        }
    }
    table(rows)
}

fn terminal_columns() -> Option<usize> {
    columns_of(io::stdout())
}

fn columns_of(terminal: impl std::os::fd::AsFd) -> Option<usize> {
    let size = rustix::termios::tcgetwinsize(terminal).ok()?;
    Some(size.ws_col.into()).filter(|columns| *columns > 0)
}

/// Formats each name and its value as an indented line.
pub fn fields<'a>(rows: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let lines: Vec<_> =
        rows.into_iter().map(|(name, value)| format!("  {name:<10} {value}")).collect();
    lines.join("\n")
}

/// Like [`fields`], and leaves out those with no value.
pub(crate) fn known_fields<'a>(
    rows: impl IntoIterator<Item = (&'a str, Option<String>)>,
) -> String {
    fields(rows.into_iter().filter_map(|(name, value)| Some((name, value?))))
}

/// Formats a check's name, outcome and detail as one table row.
pub fn check_line(Check { name, result, detail }: &Check) -> String {
    hanging(&format!("{name:<13} {result:<9} "), detail)
}

/// Joins `head` and `text`. On a terminal, `text` wraps with a hanging indent.
pub fn hanging(head: &str, text: &str) -> String {
    let room = terminal_columns().map(|all| all.saturating_sub(head.len())).filter(|it| *it >= 20);
    let indent = " ".repeat(head.len());
    let options = textwrap::Options::new(room.map_or(usize::MAX, |room| room + head.len()));
    textwrap::fill(text, options.initial_indent(head).subsequent_indent(&indent))
}

/// Formats wei as a decimal amount of ETH.
pub fn eth(wei: u128) -> String {
    let fraction = format!("{:018}", wei % 10u128.pow(18));
    format!("{}.{:0<2}", wei / 10u128.pow(18), fraction.trim_end_matches('0'))
}

/// Shortens a peer id to its last characters, since all ids start with the same ones.
pub(crate) fn short_key(key: PeerKey) -> String {
    let id = key.to_string();
    format!("…{}", &id[id.len() - 8..])
}

pub(crate) fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}
