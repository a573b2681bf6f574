//! Checks recorded OCSP responses for the certificates between a chain's leaf and its root.

use anyhow::{Context, bail, ensure};
use aws_lc_rs::{
    digest::{self, digest},
    signature::{ECDSA_P384_SHA384_ASN1, UnparsedPublicKey},
};
use webpki::KeyUsage;
use x509_cert::der::{Decode, Encode};
use x509_ocsp::{BasicOcspResponse, CertId, CertStatus, OcspResponse, OcspResponseStatus};

use super::chain::{Cert, CertChain};

const OCSP_SIGNING: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 3, 9];

/// Each certificate needs a response, and every response about it must be valid and say "good".
pub(super) fn check(chain: &CertChain, files: &[Vec<u8>], at: u64) -> anyhow::Result<String> {
    let read = |(der, number): (&Vec<u8>, usize)| {
        parse(der).with_context(|| format!("answer {number} cannot be read"))
    };
    let answers: Vec<_> = files.iter().zip(1..).map(read).collect::<anyhow::Result<_>>()?;
    for [subject, issuer] in chain.0[1..].array_windows() {
        check_one(subject, issuer, &answers, at)
            .with_context(|| format!("`{}`", subject.name()))?;
    }
    Ok(format!("none of the {} certificates below the root is revoked", chain.0.len() - 2))
}

fn parse(der: &[u8]) -> anyhow::Result<BasicOcspResponse> {
    let OcspResponse { response_status: status, response_bytes } = OcspResponse::from_der(der)?;
    let bytes = response_bytes.filter(|_| status == OcspResponseStatus::Successful);
    let bytes = bytes.with_context(|| format!("the responder said {status:?}"))?;
    Ok(BasicOcspResponse::from_der(bytes.response.as_bytes())?)
}

fn check_one(
    subject: &Cert,
    issuer: &Cert,
    answers: &[BasicOcspResponse],
    at: u64,
) -> anyhow::Result<()> {
    let mut is_answered = false;
    for answer in answers {
        let all = answer.tbs_response_data.responses.iter();
        for single in all.filter(|single| identifies(&single.cert_id, subject, issuer)) {
            let (from, until) = (single.this_update.0.to_date_time(), single.next_update);
            let until = until.context("its answer has no expiry time")?.0.to_date_time();
            let period = from.unix_duration().as_secs()..=until.unix_duration().as_secs();
            ensure!(period.contains(&at), "its answer holds only from {from} to {until}");
            check_signer(answer, issuer, at)?;
            match &single.cert_status {
                CertStatus::Good(_) => is_answered = true,
                CertStatus::Revoked(info) => {
                    bail!("it was revoked at {}", info.revocation_time.0.to_date_time())
                }
                CertStatus::Unknown(_) => bail!("its issuer does not know it"),
            }
        }
    }
    ensure!(is_answered, "no answer is about it");
    Ok(())
}

fn identifies(id: &CertId, subject: &Cert, issuer: &Cert) -> bool {
    let hash = match &*id.hash_algorithm.oid.to_string() {
        "1.3.14.3.2.26" => &digest::SHA1_FOR_LEGACY_USE_ONLY,
        "2.16.840.1.101.3.4.2.1" => &digest::SHA256,
        "2.16.840.1.101.3.4.2.2" => &digest::SHA384,
        _ => return false,
    };
    let name = issuer.parsed.tbs_certificate.subject.to_der().unwrap_or_default();
    id.serial_number == subject.parsed.tbs_certificate.serial_number
        && id.issuer_name_hash.as_bytes() == digest(hash, &name).as_ref()
        && id.issuer_key_hash.as_bytes() == digest(hash, issuer.key()).as_ref()
}

/// The signer must be the issuer, or a responder that the issuer has certified for OCSP signing.
fn check_signer(answer: &BasicOcspResponse, issuer: &Cert, at: u64) -> anyhow::Result<()> {
    let signed = answer.tbs_response_data.to_der()?;
    let has_signed = |link: &Cert| {
        let key = UnparsedPublicKey::new(&ECDSA_P384_SHA384_ASN1, link.key());
        key.verify(&signed, answer.signature.raw_bytes()).is_ok()
    };
    if has_signed(issuer) {
        return Ok(());
    }
    let mut enclosed =
        answer.certs.iter().flatten().filter_map(|it| Cert::new(it.to_der().ok()?).ok());
    let responder = enclosed.find(has_signed).context("its answer's signature is wrong")?;
    let certified = responder.verify(&[issuer], KeyUsage::required(OCSP_SIGNING), at);
    certified.context("its answer's signer is not its issuer's responder")
}
