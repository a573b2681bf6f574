//! Recognizes credential files by their names and contents.
//!
//! Only the formats that tools write count, so source code that mentions a key is still sent.

use std::path::Path;

const FOLDERS: [&str; 11] = [
    ".aws",
    ".azure",
    ".config/gcloud",
    ".config/gh",
    ".config/rclone",
    ".gnupg",
    ".kube",
    ".oci",
    ".password-store",
    ".sky",
    ".ssh",
];
const FILES: [&str; 29] = [
    ".boto",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".docker/config.json",
    ".env",
    ".envrc",
    ".git-credentials",
    ".mcp.json",
    ".modal.toml",
    ".netrc",
    ".pgpass",
    ".pypirc",
    ".s3cfg",
    ".streamlit/secrets.toml",
    ".vast_api_key",
    ".vault-token",
    "_netrc",
    "claude_desktop_config.json",
    "containers/auth.json",
    "huggingface/stored_tokens",
    "huggingface/token",
    ".huggingface/token",
    "id_dsa",
    "id_ecdsa",
    "id_ed25519",
    "id_rsa",
    "kaggle.json",
    "mcp.json",
    "rclone.conf",
];
const EXTENSIONS: [&str; 6] = ["env", "jks", "p12", "pfx", "ppk", "tfstate"];
/// Words that mark a template with no secret values, as in `.env.example`.
const TEMPLATES: [&str; 6] = ["defaults", "dist", "example", "sample", "template", "tmpl"];
const BACKUPS: [&str; 6] = [".backup", ".bak", ".old", ".orig", ".save", ".swp"];
/// A key, with its certificates, is smaller than this.
pub(super) const MAX_BYTES: u64 = 64 * 1024;

pub(super) fn is_credential_folder(path: &Path) -> bool {
    FOLDERS.iter().any(|end| path.ends_with(end))
}

/// Whether a user who names this folder must mean to send the credentials in it.
pub(super) fn is_for_credentials(path: &Path) -> bool {
    is_credential_folder(path)
        || [".docker", ".huggingface", ".kaggle"].iter().any(|end| path.ends_with(end))
}

/// Strips backup and copy suffixes, such as `.bak` or ` copy 2`, from a file name.
fn original(name: &str) -> String {
    let name = match name.split_once(" copy") {
        Some((stem, rest)) => {
            format!("{stem}{}", rest.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit()))
        }
        None => name.to_owned(),
    };
    let name = name.trim_end_matches('~');
    BACKUPS.iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name).to_owned()
}

/// `content` is empty for a file of over [`MAX_BYTES`].
pub(super) fn is_credential(path: &Path, content: &[u8]) -> bool {
    let own_name = path.file_name().unwrap_or_default().to_string_lossy();
    let usual = path.with_file_name(original(&own_name));
    let name = original(&own_name).to_lowercase();
    let is_dotenv = [".env.", ".env-", ".env_"].iter().any(|start| name.starts_with(start));
    let has_extension = name.rsplit_once('.').is_some_and(|(_, it)| EXTENSIONS.contains(&it));
    let is_template = name.split(['.', '-', '_']).any(|part| TEMPLATES.contains(&part));
    let is_listed = FILES.iter().any(|end| usual.ends_with(end));
    is_listed
        || ((is_dotenv || has_extension) && !is_template)
        || (is_text(content) && looks_secret(&name, &encoding_rs::UTF_8.decode(content).0))
}

/// Decoding a data set's binary files would take longer than sending them.
fn is_text(content: &[u8]) -> bool {
    encoding_rs::Encoding::for_bom(content).is_some() || !content.contains(&0)
}

fn looks_secret(name: &str, text: &str) -> bool {
    let is_content = |line: &&str| !line.is_empty() && !line.starts_with(['#', ';']);
    let first = text.lines().map(str::trim).find(is_content).unwrap_or_default();
    let begins = |starts: &[&str]| starts.iter().any(|start| first.starts_with(start));
    let has_line = |start: &str| text.lines().any(|line| line.trim_start().starts_with(start));
    let has_keys = |keys: &[&str]| keys.iter().all(|key| text.contains(&format!("\"{key}\"")));
    let is_pem = begins(&["-----BEGIN ", "Bag Attributes"]) && text.contains("PRIVATE KEY");
    // These are gpumart's own handoff, key and invitation files.
    let is_ours = (begins(&["{"])
        && (has_keys(&["version", "voucher_key"])
            || text.len() < 256 && has_keys(&["version", "secret"])))
        || (begins(&["version = "]) && has_line("key = ") && has_line("membership = "));
    // These are a wallet's keystore, and Google's service account and OAuth client files.
    let json_keys: [&[&str]; 3] = [
        &["ciphertext", "kdfparams", "mac"],
        &["private_key", "client_email"],
        &["client_secret", "client_id"],
    ];
    let is_json =
        begins(&["{"]) && !name.ends_with(".ipynb") && json_keys.iter().any(|keys| has_keys(keys));
    let is_aws = (begins(&["["]) && has_line("aws_secret_access_key"))
        || first.contains("Access key ID,Secret access key");
    let is_kubeconfig = has_line("client-key-data:") && has_line("clusters:");
    let has_password = |line: &str| {
        let host = line.split_once("://").and_then(|(_, rest)| rest.split('/').next());
        host.is_some_and(|it| it.contains('@') && !it.starts_with("git@"))
    };
    let is_login = match name {
        ".npmrc" => text.contains("_auth"),
        "config" if has_line("[core]") => text.lines().any(has_password) || has_line("extraheader"),
        _ => false,
    };
    let is_age = begins(&["AGE-SECRET-KEY-"]);
    is_pem || is_age || is_ours || is_json || is_aws || is_kubeconfig || is_login
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_told_from_files_that_only_speak_of_them() {
        for (name, content, expected) in [
            (".env.local", "A=1", true),
            ("prod.env", "A=1", true),
            (".env~", "", true),
            ("prod copy.env", "", true),
            ("kaggle copy 2.json", "", true),
            (".env copy 2", "", true),
            (".netrc.bak", "", true),
            ("terraform.tfstate.backup", "", true),
            ("train.py.bak", "", false),
            ("me_accessKeys.csv", "Access key ID,Secret access key\r\n", true),
            ("age.txt", "# created\nAGE-SECRET-KEY-1", true),
            ("aws", "# mine\n[default]\naws_secret_access_key = k", true),
            (".env.example", "A=", false),
            ("deploy", "\u{feff}-----BEGIN OPENSSH PRIVATE KEY-----\r\n", true),
            ("bundle.pem", "-----BEGIN CERTIFICATE-----\n-----BEGIN PRIVATE KEY-----\n", true),
            ("ca.pem", "-----BEGIN CERTIFICATE-----\n", false),
            ("id_ed25519.pub", "ssh-ed25519 AAAA", false),
            (
                "parse.py",
                "START = '-----BEGIN PRIVATE KEY-----'\naws_secret_access_key = env()",
                false,
            ),
            ("sa.json", "{\n \"private_key\": \"k\",\n \"client_email\": \"e\"}", true),
            ("tokenizer.json", "{\"version\": \"1.0\", \"vocab\": {\"mac\": 1}}", false),
            ("creds", "[default]\naws_secret_access_key = k", true),
            (".npmrc", "fund=false", false),
            ("config", "[core]\n[remote]\nurl = https://me:token@example.org/a", true),
            ("config", "[core]\n[remote]\nurl = ssh://git@example.org/a", false),
        ] {
            assert_eq!(
                is_credential(name.as_ref(), content.as_bytes()),
                expected,
                "{name}: {content}"
            );
        }
    }
}
