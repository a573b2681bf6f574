//! Decodes reports, certificate chains and OCSP responses that tools saved raw, in hex or base64.

use base64::{
    Engine,
    prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD},
};

const PEM_START: &str = "-----BEGIN";

/// Decodes UTF-8, or UTF-16 if the file has a byte order mark.
pub fn text(file: &[u8]) -> String {
    encoding_rs::UTF_8.decode(file).0.into_owned()
}

/// Decodes a hex or base64 file. Any other file is returned unchanged.
pub fn binary(file: &[u8]) -> Vec<u8> {
    let text: String = text(file).split_whitespace().collect();
    let text = text.trim_matches('"');
    let digits = text.trim_start_matches("0x").trim_start_matches("0X");
    if digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        // Drop an odd last digit, which means that the file was truncated.
        return hex::decode(&digits[..digits.len() & !1]).unwrap_or_default();
    }
    let bare = text.trim_end_matches('=');
    let decoded =
        BASE64_STANDARD_NO_PAD.decode(bare).or_else(|_| BASE64_URL_SAFE_NO_PAD.decode(bare));
    decoded.unwrap_or_else(|_| file.to_vec())
}

/// Normalizes PEM, which may be indented or wrapped in another layer of base64.
pub fn pem(file: &[u8]) -> Vec<u8> {
    let text = Some(text(file)).filter(|text| text.contains(PEM_START));
    let text = text.unwrap_or_else(|| self::text(&binary(file)));
    let lines = text.split(['\r', '\n', '\0']).map(str::trim).filter(|line| !line.is_empty());
    lines.flat_map(|line| [line, "\n"]).collect::<String>().into_bytes()
}
