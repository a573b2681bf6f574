//! The servers on the rig's stand-in internet, as a test arranges and inspects them.

use std::{fs, path::Path};

use super::*;
use crate::harness::until;

pub(super) const SITE: &str = "http://198.51.100.7:8080";
pub(super) const S3: &str = "http://198.51.100.7:9000";
pub(super) const HUB: &str = "http://198.51.100.7:9001";
pub(super) const CDN: &str = "http://198.51.100.7:9002";
pub(super) const SECRET: &str = "owner-sesame";

fn curl(words: &[&str]) -> Option<Vec<u8>> {
    let output = Command::new("curl").args(["--silent", "--fail"]).args(words).output().unwrap();
    output.status.success().then_some(output.stdout)
}

/// Has the proxy at `server` spoil the next signed requests that contain `text`.
pub(super) fn spoil(server: &str, text: &str, fault: &str, times: u32) {
    let url = format!("{server}/control?match={text}&fault={fault}&times={times}");
    until("the proxy", || curl(&[&url]));
}

/// The signed requests that contain `text`, since the first call that named it.
pub(super) fn seen(server: &str, text: &str) -> u32 {
    let count = until("the proxy", || curl(&[&format!("{server}/control?match={text}")]));
    String::from_utf8(count).unwrap().parse().unwrap()
}

/// A new bucket.
pub(super) struct Bucket(pub(super) &'static str);

impl Bucket {
    pub(super) fn make(name: &'static str) -> Self {
        let bucket = Self(name);
        until("the S3 server", || bucket.call("", &["--request", "PUT"]));
        bucket
    }

    fn call(&self, key: &str, words: &[&str]) -> Option<Vec<u8>> {
        let (user, url) = (format!("owner:{SECRET}"), format!("{S3}/{}/{key}", self.0));
        let signing = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", &user];
        let unsigned = ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"];
        curl(&[&signing[..], &unsigned, words, &[&url]].concat())
    }

    pub(super) fn put(&self, key: &str, content: impl AsRef<[u8]>) {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, content).unwrap();
        until("an upload", || self.call(key, &["--upload-file", file.path().to_str().unwrap()]));
    }

    pub(super) fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.call(key, &[])
    }

    pub(super) fn keys(&self) -> Vec<String> {
        let listing = String::from_utf8(self.get("").unwrap()).unwrap();
        let keys = listing.split("<Key>").skip(1).map(|it| it.split('<').next().unwrap());
        let mut keys = Vec::from_iter(keys.filter(|it| !it.ends_with('/')).map(String::from));
        keys.sort();
        keys
    }
}

pub(super) fn publish_model(name: &str, files: &[(&str, &[u8])]) {
    for (path, content) in files {
        let path = Path::new(&rig("MODELS")).join(name).join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    until("the hub", || curl(&[&format!("{HUB}/api/models/{name}/revision/main")]));
}

impl Market {
    /// Gives `buyer` a home folder, with keys where AWS's own tools keep them.
    pub(super) fn give_keys(&mut self, user: &str) {
        let keys = format!("aws_access_key_id = {user}\naws_secret_access_key = {user}-sesame\n");
        self.write("user/.aws/credentials", format!("[default]\n{keys}"));
        self.write("user/.aws/config", format!("[default]\nendpoint_url = {S3}\n"));
        self.buyer_env.insert("HOME", self.path("user").display().to_string());
        self.buyer_env.insert("HF_ENDPOINT", HUB.into());
    }

    /// The files under a folder that contain some text.
    pub(super) fn files_holding(&self, folder: &str, text: &str) -> String {
        self.shell(&format!("grep -rlF -D skip {text} {folder} || true")).finish().stdout
    }
}
