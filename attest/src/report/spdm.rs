//! Parses a report: an SPDM 1.1 request for measurements, and the chip's signed response.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};

/// The types of the response's opaque fields.
const DRIVER_VERSION: u16 = 3;
const VBIOS_VERSION: u16 = 6;
const NVDEC0_STATUS: u16 = 11;
pub(super) const FWID: u16 = 20;
const NVDEC0_OFF: u8 = 0x55;

/// Version 1.1, GET_MEASUREMENTS, with a signature, of all blocks.
const REQUEST: [u8; 4] = [0x11, 0xe0, 0x01, 0xff];
/// Version 1.1, MEASUREMENTS.
const RESPONSE: [u8; 2] = [0x11, 0x60];
const NONCE_BYTES: usize = 32;
/// ECDSA P-384's r and s.
const SIGNATURE_BYTES: usize = 96;

pub(super) struct SpdmReport<'a> {
    pub(super) nonce: &'a [u8],
    /// Each block's digest, by the block's own number, from 1.
    pub(super) digests: BTreeMap<usize, &'a [u8]>,
    fields: BTreeMap<u16, &'a [u8]>,
    pub(super) signed: &'a [u8],
    pub(super) signature: &'a [u8],
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, bytes: usize, what: &str) -> anyhow::Result<&'a [u8]> {
        let taken = self.0.split_off(..bytes);
        taken.with_context(|| format!("the report is truncated: it ends inside {what}"))
    }

    /// Reads a little-endian integer.
    fn number(&mut self, bytes: usize, what: &str) -> anyhow::Result<usize> {
        Ok(self.take(bytes, what)?.iter().rfold(0, |high, low| high << 8 | usize::from(*low)))
    }

    /// Reads a length-prefixed byte string.
    fn length_prefixed(&mut self, length_bytes: usize, what: &str) -> anyhow::Result<&'a [u8]> {
        let length = self.number(length_bytes, what)?;
        self.take(length, what)
    }
}

impl<'a> SpdmReport<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> anyhow::Result<Self> {
        let mut all = Reader(bytes);
        let request = all.take(REQUEST.len(), "the request")?;
        ensure!(request == REQUEST, "it does not begin as an SPDM 1.1 request for measurements");
        let nonce = all.take(NONCE_BYTES, "the nonce")?;
        all.take(1, "the request")?;
        let header = all.take(4, "the response's header")?;
        ensure!(header.starts_with(&RESPONSE), "no SPDM 1.1 response follows the request");

        let count = all.number(1, "the response's header")?;
        let mut record = Reader(all.length_prefixed(3, "the measurements")?);
        all.take(NONCE_BYTES, "the chip's nonce")?;
        let mut opaque = Reader(all.length_prefixed(2, "the opaque fields")?);
        let signed = &bytes[..bytes.len() - all.0.len()];
        let signature = all.take(SIGNATURE_BYTES, "the signature")?;
        ensure!(all.0.is_empty(), "{} bytes follow the signature", all.0.len());

        let (mut digests, mut fields) = (BTreeMap::new(), BTreeMap::new());
        while !record.0.is_empty() {
            let number = usize::from(record.take(2, "a measurement")?[0]);
            let mut block = Reader(record.length_prefixed(2, "a measurement")?);
            block.take(1, "a measurement")?;
            let digest = block.length_prefixed(2, "a measurement")?;
            ensure!(
                digests.insert(number, digest).is_none(),
                "measurement {number} is there twice"
            );
        }
        ensure!(digests.len() == count, "it has {} measurements, but says {count}", digests.len());
        while !opaque.0.is_empty() {
            let kind = opaque.number(2, "a field")? as u16;
            let value = opaque.length_prefixed(2, "a field")?;
            ensure!(fields.insert(kind, value).is_none(), "field {kind} is there twice");
        }
        Ok(Self { nonce, digests, fields, signed, signature })
    }

    pub(super) fn field(&self, kind: u16) -> Option<&'a [u8]> {
        self.fields.get(&kind).copied()
    }

    pub(super) fn driver(&self) -> Option<String> {
        Some(String::from_utf8_lossy(self.field(DRIVER_VERSION)?).trim_end_matches('\0').to_owned())
    }

    /// Formats the VBIOS version as NVIDIA does, such as `96.00.9F.00.01`.
    pub(super) fn vbios(&self) -> Option<String> {
        let &[a, b, c, d, oem] = self.field(VBIOS_VERSION)?.first_chunk()?;
        Some([d, c, b, a, oem].map(|byte| format!("{byte:02X}")).join("."))
    }

    pub(super) fn is_nvdec0_off(&self) -> bool {
        self.field(NVDEC0_STATUS) == Some(&[NVDEC0_OFF])
    }

    pub(super) fn describe(&self) -> String {
        let [driver, vbios] =
            [self.driver(), self.vbios()].map(|it| it.unwrap_or("unnamed".into()));
        format!("{} measurements, of driver {driver} and VBIOS {vbios}", self.digests.len())
    }
}
