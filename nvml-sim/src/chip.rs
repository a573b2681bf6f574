//! Simulates a chip that signs attestation reports in NVIDIA's format, under a test root.

use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CustomExtension, DistinguishedName, DnType,
    IsCa, KeyPair, PKCS_ECDSA_P384_SHA384,
};
use ring::{
    digest::{SHA256, digest},
    rand::SystemRandom,
    signature::{ECDSA_P384_SHA384_FIXED_SIGNING, EcdsaKeyPair},
};
use serde::{Deserialize, Serialize};

const FWID: [u8; 48] = [0xf1; 48];
const FWID_FIELD: u16 = 20;
const FWID_EXTENSION: [u64; 6] = [2, 23, 133, 5, 4, 1];

type Issuer = (Certificate, KeyPair);

/// A root CA and two intermediate CAs, which issue chips' certificates.
pub struct ChipIssuer([Issuer; 3]);

/// A chip's certificates and its firmware's key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Chip {
    /// Five certificates in PEM, leaf first.
    pub chain: String,
    /// The firmware digest that the chip's reports include, if any.
    pub fwid: Option<Vec<u8>>,
    /// A fixed report to return for every nonce, to simulate a replay attack.
    pub replay: Option<Vec<u8>>,
    key: Vec<u8>,
}

fn certify(name: &str, is_ca: bool, by: Option<&Issuer>) -> Issuer {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    if is_ca {
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    } else {
        let fwid = CustomExtension::from_oid_content(&FWID_EXTENSION, FWID.into());
        params.custom_extensions.push(fwid);
    }
    let key = KeyPair::generate_for(&PKCS_ECDSA_P384_SHA384).expect("ring has P-384");
    let certificate = match by {
        Some((issuer, issuers_key)) => params.signed_by(&key, issuer, issuers_key),
        None => params.self_signed(&key),
    };
    (certificate.expect("the parameters are sound"), key)
}

/// The root has the same name as NVIDIA's, but a fresh key.
impl Default for ChipIssuer {
    fn default() -> Self {
        let root = certify("NVIDIA Device Identity CA", true, None);
        let family = certify("Simulated Identity", true, Some(&root));
        Self([certify("Simulated Provisioner", true, Some(&family)), family, root])
    }
}

impl ChipIssuer {
    /// The SHA-256 of its root.
    pub fn root(&self) -> [u8; 32] {
        digest(&SHA256, self.0[2].0.der()).as_ref().try_into().expect("it has 32 bytes")
    }

    /// A new chip of a family such as `GH100`.
    pub fn chip(&self, family: &str) -> Chip {
        self.chain(family, true)
    }

    /// A new chip whose leaf certificate was issued by a certificate that is not a CA.
    pub fn chip_with_non_ca_issuer(&self, family: &str) -> Chip {
        self.chain(family, false)
    }

    fn chain(&self, family: &str, may_issue: bool) -> Chip {
        let own = certify(&format!("{family} simulated BROM"), may_issue, Some(&self.0[0]));
        let leaf = certify(&format!("{family} simulated FMC"), false, Some(&own));
        let chain = [&leaf, &own].into_iter().chain(&self.0).map(|(link, _)| link.pem()).collect();
        Chip { chain, fwid: Some(FWID.into()), replay: None, key: leaf.1.serialize_der() }
    }
}

impl Chip {
    /// Builds a report: an SPDM request with `nonce`, and a signed response with one measurement.
    pub fn report(&self, nonce: &[u8; 32]) -> Vec<u8> {
        if let Some(recorded) = &self.replay {
            return recorded.clone();
        }
        let length_prefixed = |bytes: &[u8]| [&(bytes.len() as u16).to_le_bytes(), bytes].concat();
        let block = [&[1, 1, 51, 0, 1][..], &length_prefixed(&[0xd1; 48])].concat();
        let field = |fwid: &[u8]| [&FWID_FIELD.to_le_bytes()[..], &length_prefixed(fwid)].concat();
        let fields = length_prefixed(&self.fwid.as_deref().map(field).unwrap_or_default());
        let request = [&[0x11, 0xe0, 1, 0xff][..], nonce, &[0]].concat();
        let header = [0x11, 0x60, 0, 0, 1, block.len() as u8, 0, 0];
        let signed = [&request[..], &header, &block, &[7; 32], &fields].concat();

        let random = SystemRandom::new();
        let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P384_SHA384_FIXED_SIGNING, &self.key, &random);
        let signature = key.expect("it is our own key").sign(&random, &signed);
        [&signed, signature.expect("there is randomness").as_ref()].concat()
    }
}
