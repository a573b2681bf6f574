//! Verifies NVIDIA's reference manifests (RIM): signed XML that lists a report's allowed digests.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, bail, ensure};
use aws_lc_rs::digest::{SHA384, digest};
use base64::{Engine, prelude::BASE64_STANDARD};
use bergshamra_c14n::{C14nMode, canonicalize_doc};
use bergshamra_xml::NodeSet;
use gpumart_protocol::B256;
use uppsala::{Document, NodeId, Parser};

use super::{chain::CertChain, spdm::SpdmReport};

const SWID: &str = "http://standards.iso.org/iso/19770/-2/2015/schema.xsd";
const DSIG: &str = "http://www.w3.org/2000/09/xmldsig#";
const MAX_DEPTH: u32 = 16;
/// The index of the video decoder's firmware, which is not measured when the decoder is off.
const NVDEC0_INDEX: usize = 35;

pub(super) struct ReferenceManifest {
    /// The driver or VBIOS version.
    version: String,
    /// The digests that each active index may have.
    allowed: BTreeMap<usize, Vec<Vec<u8>>>,
}

pub(super) fn open_all(
    files: &[Vec<u8>],
    root: B256,
    at: u64,
) -> anyhow::Result<Vec<ReferenceManifest>> {
    let open = |(xml, number): (&Vec<u8>, usize)| {
        open(&super::encoding::text(xml), root, at).with_context(|| format!("manifest {number}"))
    };
    files.iter().zip(1..).map(open).collect()
}

pub(super) fn describe(manifests: &[ReferenceManifest]) -> String {
    let versions: Vec<&str> = manifests.iter().map(|manifest| &*manifest.version).collect();
    format!("signed under the pinned root: {}", versions.join(", "))
}

fn open(xml: &str, root: B256, at: u64) -> anyhow::Result<ReferenceManifest> {
    let parser = Parser::new().with_forbid_dtd(true).with_max_depth(MAX_DEPTH);
    let document = parser.parse(xml).map_err(|error| anyhow!("it is not XML: {error}"))?;
    let top = document.document_element().context("it is empty")?;
    check_signature(&document, top, root, at)?;

    // Read only the root's children: the signature covers them, but not its own subtree.
    let attribute = |element, name: &str| {
        document.get_attribute(element, name).with_context(|| format!("it lacks a `{name}`"))
    };
    let (payload, mut allowed) = (only_child(&document, top, SWID, &["Payload"])?, BTreeMap::new());
    for resource in document.child_elements_by_name_ns(payload, SWID, "Resource") {
        if attribute(resource, "active")?.eq_ignore_ascii_case("true") {
            let hash = |number| Ok(hex::decode(attribute(resource, &format!("Hash{number}"))?)?);
            let hashes = (0..attribute(resource, "alternatives")?.parse::<u8>()?).map(hash);
            let index = attribute(resource, "index")?.parse::<u8>()?.into();
            allowed.insert(index, hashes.collect::<anyhow::Result<_>>()?);
        }
    }
    let version = attribute(only_child(&document, top, SWID, &["Meta"])?, "colloquialVersion")?;
    Ok(ReferenceManifest { version: version.to_owned(), allowed })
}

/// Follows `path` down from `from`, and fails unless each step matches exactly one child.
fn only_child(
    document: &Document<'_>,
    from: NodeId,
    space: &str,
    path: &[&str],
) -> anyhow::Result<NodeId> {
    path.iter().try_fold(from, |parent, name| {
        match document.child_elements_by_name_ns(parent, space, name)[..] {
            [child] => Ok(child),
            _ => bail!("it does not have exactly one `{name}`"),
        }
    })
}

/// Ignores the algorithms that the file declares, and applies the only ones that NVIDIA uses:
/// Canonical XML 1.1 of the whole document without its signature, SHA-384 and ECDSA P-384.
fn check_signature(
    document: &Document<'_>,
    top: NodeId,
    root: B256,
    at: u64,
) -> anyhow::Result<()> {
    let signature = only_child(document, top, DSIG, &["Signature"])?;
    let part = |path: &[&str]| only_child(document, signature, DSIG, path);
    let bytes = |element| {
        let text: String = document.text_content_deep(element).split_whitespace().collect();
        BASE64_STANDARD.decode(text).context("its signature holds something that is not base64")
    };
    let canonical = |nodes: &NodeSet| {
        canonicalize_doc::<&str>(document, C14nMode::Inclusive11, Some(nodes), &[])
            .map_err(|error| anyhow!("it has no canonical form: {error}"))
    };

    let certificates = part(&["KeyInfo", "X509Data"])?;
    let certificates = document.child_elements_by_name_ns(certificates, DSIG, "X509Certificate");
    let chain =
        CertChain::from_der(certificates.into_iter().map(bytes).collect::<Result<_, _>>()?)?;
    chain.verify(root, at)?;

    let signed = canonical(&NodeSet::tree_without_comments(part(&["SignedInfo"])?, document))?;
    let value = bytes(part(&["SignatureValue"])?)?;
    ensure!(chain.leaf_has_signed(&signed, &value), "its signature is wrong");
    let content = NodeSet::all_without_comments(document)
        .subtract(&NodeSet::tree_with_comments(signature, document));
    let expected = bytes(part(&["SignedInfo", "Reference", "DigestValue"])?)?;
    let found = digest(&SHA384, &canonical(&content)?);
    ensure!(found.as_ref() == expected, "it was changed after it was signed");
    Ok(())
}

/// A manifest's index i is the report's block i + 1.
pub(super) fn compare(
    report: &SpdmReport<'_>,
    manifests: &[ReferenceManifest],
) -> anyhow::Result<String> {
    let mut compared = 0;
    for (what, version) in [("driver", report.driver()), ("VBIOS", report.vbios())] {
        let version = version.with_context(|| format!("the report names no {what}"))?;
        let manifest = manifests.iter().find(|it| it.version.eq_ignore_ascii_case(&version));
        let manifest = manifest.with_context(|| format!("no manifest is for {what} {version}"))?;
        ensure!(!manifest.allowed.is_empty(), "the {what}'s manifest has no digest");
        for (index, allowed) in &manifest.allowed {
            if *index == NVDEC0_INDEX && report.is_nvdec0_off() {
                continue;
            }
            let measured = report.digests.get(&(index + 1));
            let is_allowed = measured.is_some_and(|it| allowed.iter().any(|digest| digest == it));
            ensure!(is_allowed, "measurement {index} is not one that the {what}'s manifest allows");
            compared += 1;
        }
    }
    Ok(format!("all {compared} measurements in the manifests match"))
}
