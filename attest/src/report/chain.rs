//! Parses a certificate chain, leaf first, and validates its path with webpki.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use aws_lc_rs::{
    digest::{SHA256, digest},
    signature::{ECDSA_P384_SHA384_FIXED, UnparsedPublicKey},
};
use gpumart_protocol::B256;
use rustls_pki_types::{CertificateDer, UnixTime, pem::PemObject};
use webpki::{EndEntityCert, KeyUsage, anchor_from_trusted_cert, aws_lc_rs::ECDSA_P384_SHA384};
use x509_cert::{
    Certificate,
    der::{
        Decode, Reader, SliceReader, Tag, TagNumber, Tagged,
        asn1::{AnyRef, ObjectIdentifier},
    },
};

/// The firmware's certificate, the chip's, two NVIDIA intermediates, and the root.
pub(super) const DEVICE_LENGTH: usize = 5;
const MAX_LENGTH: usize = 8;
const HOPPER_FWID: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.23.133.5.4.1");
const BLACKWELL_FWIDS: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.23.133.5.4.1.1");
const FWID_BYTES: usize = 48;
const COMMON_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.3");
/// The code-signing extended key usage. NVIDIA's leaves list no usage. Any other usage is refused.
const CODE_SIGNING: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 3, 3];

pub(super) struct Cert {
    pub(super) der: CertificateDer<'static>,
    pub(super) parsed: Certificate,
}

impl Cert {
    pub(super) fn new(der: Vec<u8>) -> anyhow::Result<Self> {
        Ok(Self { parsed: Certificate::from_der(&der)?, der: der.into() })
    }

    pub(super) fn key(&self) -> &[u8] {
        self.parsed.tbs_certificate.subject_public_key_info.subject_public_key.raw_bytes()
    }

    pub(super) fn name(&self) -> String {
        let mut parts = self.parsed.tbs_certificate.subject.0.iter().flat_map(|part| part.0.iter());
        let name = parts.find(|part| part.oid == COMMON_NAME).map(|part| part.value.value());
        String::from_utf8_lossy(name.unwrap_or(b"a certificate with no name")).into_owned()
    }

    /// Validates the path from this certificate through `above`, in order. The last is the root.
    pub(super) fn verify(&self, above: &[&Self], usage: KeyUsage, at: u64) -> anyhow::Result<()> {
        for link in [self].iter().chain(above) {
            let (name, validity) = (link.name(), link.parsed.tbs_certificate.validity);
            let (from, until) = (validity.not_before, validity.not_after);
            ensure!(from.to_unix_duration().as_secs() <= at, "`{name}` is valid only from {from}");
            ensure!(at <= until.to_unix_duration().as_secs(), "`{name}` expired at {until}");
        }
        let (root, between) = above.split_last().context("it has only one certificate")?;
        let broken =
            |error| anyhow!("`{}` does not lead to `{}`: {error}", self.name(), root.name());
        let anchors = [anchor_from_trusted_cert(&root.der).map_err(broken)?];
        let between: Vec<_> = between.iter().map(|link| link.der.clone()).collect();
        let leaf = EndEntityCert::try_from(&self.der).map_err(broken)?;
        let time = UnixTime::since_unix_epoch(Duration::from_secs(at));
        let algorithms = [ECDSA_P384_SHA384];
        let path = leaf.verify_for_usage(&algorithms, &anchors, &between, time, usage, None, None);
        // Require the given order, or any certificate could sit in the slot that names the chip.
        let path = path.map_err(broken)?;
        let used = path.intermediate_certificates().map(|link| link.der());
        let is_in_order = used.eq(between.iter().cloned());
        ensure!(is_in_order, "its certificates are not each the issuer of the last");
        Ok(())
    }
}

/// The certificates, leaf first. Never empty.
pub(super) struct CertChain(pub(super) Vec<Cert>);

impl CertChain {
    pub(super) fn from_pem(pem: &[u8]) -> anyhow::Result<Self> {
        let ders = CertificateDer::pem_slice_iter(pem).take(MAX_LENGTH + 1);
        let ders: Result<Vec<_>, _> = ders.map(|der| der.map(|der| der.to_vec())).collect();
        Self::from_der(ders.map_err(|error| anyhow!("it is not PEM: {error}"))?)
    }

    pub(super) fn from_der(ders: Vec<Vec<u8>>) -> anyhow::Result<Self> {
        ensure!(!ders.is_empty(), "it holds no certificate");
        ensure!(ders.len() <= MAX_LENGTH, "it has more than {MAX_LENGTH} certificates");
        let link = |(der, number)| {
            Cert::new(der).with_context(|| format!("certificate {number} cannot be read"))
        };
        Ok(Self(ders.into_iter().zip(1..).map(link).collect::<anyhow::Result<_>>()?))
    }

    pub(super) fn require_length(&self, length: usize) -> anyhow::Result<()> {
        ensure!(self.0.len() == length, "it has {} certificates, and not {length}", self.0.len());
        Ok(())
    }

    fn leaf(&self) -> &Cert {
        &self.0[0]
    }

    fn root(&self) -> &Cert {
        &self.0[self.0.len() - 1]
    }

    pub(super) fn verify(&self, root: B256, at: u64) -> anyhow::Result<()> {
        let (is_pinned, name) = (sha256(&self.root().der) == root, self.root().name());
        ensure!(is_pinned, "its root, which calls itself `{name}`, is not the pinned one");
        let above: Vec<&Cert> = self.0[1..].iter().collect();
        self.leaf().verify(&above, KeyUsage::required_if_present(CODE_SIGNING), at)
    }

    pub(super) fn describe(&self) -> String {
        format!("`{}` leads to the pinned `{}`", self.leaf().name(), self.root().name())
    }

    /// Verifies an ECDSA P-384 signature over SHA-384, encoded as r followed by s.
    pub(super) fn leaf_has_signed(&self, bytes: &[u8], signature: &[u8]) -> bool {
        let key = UnparsedPublicKey::new(&ECDSA_P384_SHA384_FIXED, self.leaf().key());
        key.verify(bytes, signature).is_ok()
    }

    /// Hashes the chip's public key. The chain must be a verified device chain.
    pub(super) fn chip(&self) -> B256 {
        sha256(self.0[1].key())
    }

    /// Returns the chip's family, such as `GH100`. The chain must be a verified device chain.
    pub(super) fn family(&self) -> String {
        self.0[1].name().split(' ').next().unwrap_or_default().to_owned()
    }

    /// The digest of the firmware that the leaf's key was made for.
    pub(super) fn fwid(&self) -> anyhow::Result<&[u8]> {
        let mut extensions = self.leaf().parsed.tbs_certificate.extensions.iter().flatten();
        let fwid = extensions.find_map(|extension| {
            let value = extension.extn_value.as_bytes();
            match extension.extn_id {
                HOPPER_FWID => Some(&value.last_chunk::<FWID_BYTES>()?[..]),
                BLACKWELL_FWIDS => first_fwid(value),
                _ => None,
            }
        });
        fwid.context("the leaf names no firmware")
    }
}

/// In a DICE `TcbInfo`, member 6 lists pairs of an algorithm and a digest.
fn first_fwid(tcb_info: &[u8]) -> Option<&[u8]> {
    let fwids = Tag::ContextSpecific { constructed: true, number: TagNumber::N6 };
    let list = members(AnyRef::from_der(tcb_info).ok()?).find(|member| member.tag() == fwids)?;
    Some(members(members(list).next()?).nth(1)?.value())
}

fn members(of: AnyRef<'_>) -> impl Iterator<Item = AnyRef<'_>> {
    let mut reader = SliceReader::new(of.value()).ok();
    std::iter::from_fn(move || reader.as_mut()?.decode().ok())
}

fn sha256(bytes: &[u8]) -> B256 {
    B256::from_slice(digest(&SHA256, bytes).as_ref())
}
