//! A buyer against a provider that lies about its files, or does not get them.

use std::{fs, os::unix::fs::symlink, path::Path};

use axum::{
    Json, Router,
    body::Bytes,
    extract::Request,
    routing::{get, post},
};
use gpumart_net::{Contact, Network, Peer, Role, http};
use gpumart_payments::Secret;
use gpumart_protocol::{
    Identity,
    batch::{Got, Missing, write_frame},
};
use serde_json::{Value, json};

use super::*;
use crate::lanes::Lanes;

/// Returns a client of a provider that answers with `router`.
async fn client_of(router: Router) -> (LeaseClient, Peer) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "version = 1\nid = 'test'\nloopback_only = true\npeers = []").unwrap();
    let (network, key) = (Network::load(file.path()).unwrap(), Secret::random());
    let listen = ["/ip4/127.0.0.1/tcp/0".parse().unwrap()];
    let (provider, inbox) = Peer::start(&network, &key, Role::Provider, &listen).await.unwrap();
    tokio::spawn(inbox.streams.serve(router));

    let (peer, _) = Peer::start(&network, &Secret::random(), Role::Buyer, &[]).await.unwrap();
    let contact = Contact { peer: provider.id(), addresses: provider.addresses() };
    let signer = Identity::from_seed(key.bytes()).key();
    (LeaseClient::of_provider(&Lanes::new(peer).into(), signer, contact), provider)
}

#[tokio::test]
async fn an_upload_that_the_provider_saw_stall_is_sent_again() {
    let entry = FileEntry::new("a".parse().unwrap(), FileKind::File, 1, 0, 0o644);
    let tries = Arc::new(AtomicU64::new(0));
    let counted = tries.clone();
    let receive = async move |_: Bytes| match counted.fetch_add(1, Ordering::Relaxed) {
        0 => Err(ApiError::interrupted("no more of it arrived")),
        _ => Ok(Json(Missing::default())),
    };
    let (client, _provider) =
        client_of(Router::new().route("/v1/leases/batch", post(receive))).await;
    let uploads = [Upload::new(entry, Content::Memory(b"x".to_vec().into()))];
    Remote::of(&client).upload(&uploads, B256::ZERO, &ByteCounter::default()).await.unwrap();
    assert_eq!(tries.load(Ordering::Relaxed), 2);
}

/// Downloads `a` into `out` from a provider that lists `listed` and answers with `body`.
async fn fetch(listed: Value, body: Vec<u8>, out: &Path) -> Result<Vec<String>, String> {
    let list = json!({ "items": listed, "next": null, "omitted": 0 });
    // A body with no checksum is the answer to a batch.
    let batch = if body.ends_with(b"framed") { Ok(body.clone()) } else { Err(ApiError::ended()) };
    let router = Router::new()
        .route("/v1/leases/fetch", post(async move |_: Bytes| batch))
        .route("/v1/leases/files", get(async move || Json(list)))
        .route("/v1/leases/transfers/{*path}", get(async move |_: Request| body));
    let (client, _provider) = client_of(router).await;
    let remote = Remote::of(&client);
    let fetch = async {
        let files = remote.list(Some(&"a".parse()?)).await?.unwrap().files;
        let wanted: Vec<_> = files.into_iter().map(Download::of).collect();
        let limits = Limits { seconds: 1, memory_mib: 1, disk_mib: 1, output_mib: 1 };
        remote.download(&wanted, &limits, out, Existing::Replace, &ByteCounter::default()).await?;
        anyhow::Ok(wanted.iter().map(|it| it.file.path.to_string()).collect())
    };
    fetch.await.map_err(|error| format!("{error:#}"))
}

fn listing(files: &[(&str, u64)]) -> Value {
    let entry =
        |&(path, bytes): &(&str, u64)| json!({ "path": path, "bytes": bytes, "modified_us": 0 });
    files.iter().map(entry).collect()
}

async fn checked(content: &[u8]) -> Vec<u8> {
    let mut file = tempfile::tempfile().unwrap();
    std::io::Write::write_all(&mut file, content).unwrap();
    let part = http::transfer::FileRange { offset: 0, end: content.len() as u64, checked: true };
    axum::body::to_bytes(http::transfer::send(file, part, drop), usize::MAX).await.unwrap().into()
}

fn files_in(folder: &Path) -> Vec<String> {
    let all =
        walkdir::WalkDir::new(folder).into_iter().flatten().filter(|it| it.file_type().is_file());
    all.map(|it| it.path().strip_prefix(folder).unwrap().display().to_string()).collect()
}

#[tokio::test]
async fn nothing_is_written_that_a_provider_should_not_have_sent() {
    let scratch = tempfile::tempdir().unwrap();
    let (out, outside) = (scratch.path().join("out"), scratch.path().join("outside"));
    fs::create_dir_all(out.join("a")).and(fs::create_dir(&outside)).unwrap();
    symlink(&outside, out.join("a/link")).unwrap();
    let (hello, absolute) = (checked(b"hello").await, outside.join("x").display().to_string());
    let forged = [b"jello", &hello[5..]].concat();
    let mut framed = Vec::new();
    write_frame(&mut framed, &Got::Content, &[&[0; 3 << 19][..], b"framed"].concat());
    for (files, body, why) in [
        (&[("a/../../outside/x", 5)][..], &hello, "not a plain path"),
        (&[(&*absolute, 5)], &hello, "not a plain path"),
        (&[("a/\x1b]0;owned\x07", 5)], &hello, "control character"),
        (&[("a/link/x", 5)], &hello, "cannot fetch a/link/x"),
        (&[("a/1", 600_000), ("a/2", 600_000)], &hello, "over the lease's 1 MiB"),
        (&[("a/1", u64::MAX), ("a/2", 2)], &hello, "over the lease's 1 MiB"),
        (&[("a/x", 5)], &checked(&vec![0; 2 << 20]).await, "longer than it was listed"),
        (&[("a/x", 5)], &framed, "longer than it was listed"),
        (&[("a/x", 5)], &forged, "checksum is wrong"),
    ] {
        let error = fetch(listing(files), body.clone(), &out).await.unwrap_err();
        assert!(error.contains(why) && !error.contains(char::is_control), "{error:?}");
        assert_eq!(files_in(scratch.path()), [""; 0], "{why}");
    }

    let fetched = fetch(listing(&[("a/x", 5), (".bashrc", 5), ("ab", 5)]), hello, &out).await;
    assert_eq!(fetched.unwrap(), ["a/x"]);
    assert_eq!(files_in(scratch.path()), ["out/a/x"]);
}
