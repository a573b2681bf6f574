//! Verifies an attestation report signed by an NVIDIA chip, offline.
//!
//! `spdm` parses the report and `chain` validates its certificates. `manifest` compares its
//! measurements with NVIDIA's reference values, and `ocsp` checks for revocation. `encoding`
//! decodes the file formats in which tools save these inputs.

mod chain;
pub mod encoding;
mod manifest;
mod ocsp;
mod spdm;

use anyhow::{Context, ensure};
use gpumart_protocol::{B256, PeerKey, b256, printable};
use serde::Serialize;

use self::{chain::CertChain, spdm::SpdmReport};

/// The trusted root certificates, pinned by the SHA-256 of their DER.
#[derive(Debug, Clone, Copy)]
pub struct Roots {
    /// The root for chips' certificates.
    pub device: B256,
    /// The root for the signers of reference manifests.
    pub manifest: B256,
}

impl Roots {
    /// "NVIDIA Device Identity CA" and "NVIDIA CoRIM signing Root CA".
    pub const NVIDIA: Self = Self {
        device: b256!("102bf659d5419614c9d8e6aecebc80454eb26b1df6a769ac720b9a690b167b48"),
        manifest: b256!("12977b5115acb0381179279fffeb5a8c4d264971ebb32298023a465fa41df5d1"),
    };
}

/// A report and the inputs needed to verify it.
#[derive(Debug, Clone, Copy)]
pub struct ReportBundle<'a> {
    /// The request and the signed response.
    pub report: &'a [u8],
    /// Five certificates in PEM, leaf first.
    pub chain: &'a [u8],
    /// The nonce that the verifier sent.
    pub nonce: B256,
    /// The driver's and the VBIOS's reference manifests, in XML. May be empty.
    pub manifests: &'a [Vec<u8>],
    /// OCSP responses in DER, for the three certificates between leaf and root. May be empty.
    pub revocations: &'a [Vec<u8>],
}

/// The outcome of a check.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum CheckOutcome {
    #[strum(to_string = "passed")]
    Passed,
    #[strum(to_string = "FAILED")]
    Failed,
    #[strum(to_string = "skipped")]
    NotMade,
}

/// One check.
#[derive(Debug, Clone, Serialize)]
pub struct Check {
    /// The check's name.
    pub name: &'static str,
    /// The check's outcome.
    pub result: CheckOutcome,
    /// The finding, or the reason why the check failed or was skipped, as one printable line.
    pub detail: String,
}

impl Check {
    /// Records a check that ran, and passed or failed.
    pub fn ran(name: &'static str, found: anyhow::Result<String>) -> Self {
        let (result, detail) = match found {
            Ok(detail) => (CheckOutcome::Passed, detail),
            Err(error) => (CheckOutcome::Failed, format!("{error:#}")),
        };
        Self { name, result, detail: printable(&detail) }
    }

    /// Records a check that was skipped.
    pub fn skipped(name: &'static str, why: &str) -> Self {
        Self { name, result: CheckOutcome::NotMade, detail: printable(why) }
    }
}

/// All checks of a report, and the overall result.
#[derive(Debug, Clone, Serialize)]
pub struct Verification {
    /// Whether no check failed. If so, a check was skipped only if its files were not supplied.
    pub ok: bool,
    /// The checks, in a fixed order.
    pub checks: Vec<Check>,
    /// If `ok`, the SHA-256 of the chip's own public key, which firmware updates do not change.
    pub chip: Option<B256>,
    /// If `ok`, the kind of chip, such as `GH100`.
    pub family: Option<String>,
}

impl Verification {
    /// The first check that failed.
    pub fn failure(&self) -> Option<&Check> {
        self.checks.iter().find(|check| check.result == CheckOutcome::Failed)
    }
}

/// Derives the nonce that a provider sends to its chip. It depends on the provider's key, so that
/// another provider cannot reuse an honest provider's report.
pub fn nonce_for(provider: PeerKey, salt: B256) -> B256 {
    let material = [provider.to_string().as_bytes(), salt.as_slice()].concat();
    B256::new(blake3::derive_key("gpumart report nonce 1", &material))
}

/// Runs every check that the inputs allow, as of the Unix time `at`.
pub fn verify(bundle: &ReportBundle<'_>, roots: &Roots, at: u64) -> Verification {
    let (report, chain) = (SpdmReport::parse(bundle.report), CertChain::from_pem(bundle.chain));
    let trusted = chain.as_ref().map_err(clone_error).and_then(|chain| {
        chain.require_length(chain::DEVICE_LENGTH)?;
        chain.verify(roots.device, at).map(|()| chain)
    });
    let (read, both) = (report.as_ref().ok(), report.as_ref().ok().zip(chain.as_ref().ok()));
    let check = |name, found: Option<anyhow::Result<String>>, lacking| match found {
        Some(found) => Check::ran(name, found),
        None => Check::skipped(name, lacking),
    };
    let no_report = "the report cannot be read";
    let no_pair = "the report or the chain cannot be read";

    let mut checks = vec![
        Check::ran("format", report.as_ref().map(SpdmReport::describe).map_err(clone_error)),
        check("nonce", read.map(|report| check_nonce(report, bundle.nonce)), no_report),
        Check::ran("chain", trusted.as_ref().map(|chain| chain.describe()).map_err(clone_error)),
        check("signature", both.map(|(report, chain)| check_signature(report, chain)), no_pair),
        check("fwid", both.map(|(report, chain)| check_fwid(report, chain)), no_pair),
    ];
    if bundle.manifests.is_empty() {
        let skipped = |name| Check::skipped(name, "no reference manifest was supplied");
        checks.extend(["manifests", "measurements"].map(skipped));
    } else {
        let manifests = manifest::open_all(bundle.manifests, roots.manifest, at);
        let compared = read.zip(manifests.as_ref().ok()).map(|(it, to)| manifest::compare(it, to));
        checks.push(Check::ran("manifests", manifests.map(|all| manifest::describe(&all))));
        checks.push(check("measurements", compared, "it needs a report and valid manifests"));
    }
    checks.push(match (bundle.revocations, &trusted) {
        ([], _) => Check::skipped("revocation", "no OCSP answer was supplied"),
        (_, Err(_)) => Check::skipped("revocation", "the chain is not valid"),
        (answers, Ok(chain)) => Check::ran("revocation", ocsp::check(chain, answers, at)),
    });

    let ok = checks.iter().all(|check| check.result != CheckOutcome::Failed);
    let chain = trusted.ok().filter(|_| ok);
    let (chip, family) = (chain.map(CertChain::chip), chain.map(CertChain::family));
    Verification { ok, checks, chip, family }
}

fn clone_error(error: &anyhow::Error) -> anyhow::Error {
    anyhow::anyhow!("{error:#}")
}

fn check_nonce(report: &SpdmReport<'_>, asked: B256) -> anyhow::Result<String> {
    let answered = hex::encode(report.nonce);
    ensure!(report.nonce == asked.as_slice(), "the report answers another nonce: {answered}");
    Ok("the report answers this nonce".to_owned())
}

fn check_signature(report: &SpdmReport<'_>, chain: &CertChain) -> anyhow::Result<String> {
    ensure!(
        chain.leaf_has_signed(report.signed, report.signature),
        "the chain's leaf did not sign these bytes: the report is changed, or is another chip's"
    );
    Ok("the chain's leaf signed the report".to_owned())
}

fn check_fwid(report: &SpdmReport<'_>, chain: &CertChain) -> anyhow::Result<String> {
    let reported = report.field(spdm::FWID).context("the report names no firmware")?;
    ensure!(reported == chain.fwid()?, "the report and the leaf name different firmware");
    Ok("the report and the leaf name the same firmware".to_owned())
}
