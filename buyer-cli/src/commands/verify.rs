//! `gpumart verify`.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, bail};
use clap::Args;
use gpumart_attest::report::{Check, ReportBundle, Roots, encoding, verify};
use gpumart_net::{clock, read_bytes};
use gpumart_protocol::B256;
use serde_json::Value;

use super::parse_time;
use crate::terminal::{check_line, print, print_json};

/// This is forty times the largest real file.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Check a report that an NVIDIA chip has signed. It needs no network
#[derive(Debug, Args)]
pub struct Verify {
    /// The report: raw, hex, base64, or NVIDIA's evidence JSON
    #[arg(long, value_name = "FILE")]
    report: PathBuf,
    /// The chip's five certificates in PEM, or the same JSON
    #[arg(long, value_name = "FILE")]
    chain: PathBuf,
    /// The 32-byte nonce that was sent to the chip
    #[arg(long, value_name = "HEX", value_parser = nonce)]
    nonce: B256,
    /// A reference manifest (RIM). Give the driver's and the VBIOS's
    #[arg(long, value_name = "FILE", num_args = 1..)]
    manifest: Vec<PathBuf>,
    /// An OCSP response, raw or base64. Give one for each of the chain's middle three certificates
    #[arg(long, value_name = "FILE", num_args = 1..)]
    ocsp: Vec<PathBuf>,
    /// Check as of this time in UTC, such as 2025-08-21T12:00Z [default: now]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    at: Option<u64>,
}

fn nonce(text: &str) -> anyhow::Result<B256> {
    text.trim().parse().ok().context("a nonce is 64 hex digits")
}

impl Verify {
    /// Runs the command, which exits with 1 if a check has failed.
    pub fn run(self, json: bool) -> anyhow::Result<u8> {
        let all = |paths: &[PathBuf]| {
            paths.iter().map(|path| read(path)).collect::<anyhow::Result<Vec<_>>>()
        };
        let bundle = ReportBundle {
            report: &encoding::binary(&read_field(&self.report, "evidence")?),
            chain: &encoding::pem(&read_field(&self.chain, "certificate")?),
            nonce: self.nonce,
            manifests: &all(&self.manifest)?,
            revocations: &Vec::from_iter(all(&self.ocsp)?.iter().map(|it| encoding::binary(it))),
        };
        let found = verify(&bundle, &Roots::NVIDIA, self.at.unwrap_or_else(clock::now));
        if json {
            print_json(&found)?;
        } else {
            let is_dated = |it: &Check| {
                ["expired at", "holds only"].iter().any(|words| it.detail.contains(words))
            };
            let end = match found.chip.zip(found.family.as_ref()) {
                Some((chip, family)) => {
                    format!("A real {family} signed this report. Its chip is\n{chip}.")
                }
                None if !found.checks.iter().any(is_dated) => "It is not verified.".to_owned(),
                None => {
                    "It is not verified. For files that have expired since, see --at.".to_owned()
                }
            };
            let lines: Vec<String> = found.checks.iter().map(check_line).collect();
            print(&format!("{}\n\n{end}", lines.join("\n")))?;
        }
        Ok((!found.ok).into())
    }
}

fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    read_bytes(path, MAX_FILE_BYTES).with_context(|| format!("cannot read {}", path.display()))
}

/// Reads a file, or only its field `name` if it is the evidence JSON that NVIDIA's tools save.
fn read_field(path: &Path, name: &str) -> anyhow::Result<Vec<u8>> {
    let file = read(path)?;
    let text = encoding::text(&file);
    if !text.trim_start().starts_with(['[', '{']) {
        return Ok(file);
    }
    let shown = path.display();
    let card = match serde_json::from_str(&text).with_context(|| format!("{shown} is not JSON"))? {
        Value::Array(mut cards) if cards.len() == 1 => cards.remove(0),
        Value::Array(cards) => bail!("{shown} has {} cards' evidence: give one", cards.len()),
        card => card,
    };
    Ok(card[name].as_str().with_context(|| format!("{shown} has no `{name}`"))?.into())
}
