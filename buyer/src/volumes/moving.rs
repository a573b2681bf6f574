//! Gives a volume a new lease: an empty one, a larger one on its host, or one on another host.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use axum::{
    body::{Body, Bytes},
    http::Method,
};
use futures::TryStreamExt;
use gpumart_net::http::{ApiError, read_json};
use gpumart_protocol::{
    LeaseId,
    api::{FileEntry, FileKind, TakeWork},
};

use super::{Offered, Volume};
use crate::{
    buyer::Lease,
    client::{RESTART_TIMEOUT, SHORT_TIMEOUT, has_code, retry},
    event::{Events, Stage},
    files::Remote,
    session::Session,
    text::{human_bytes, some_of},
};

const STALL_TIME: Duration = Duration::from_secs(300);
const PROGRESS_EVERY: Duration = Duration::from_millis(250);
const MAX_NAMES_BYTES: usize = 1 << 20;

impl Volume<'_> {
    /// Makes the volume. It is empty, until [`Self::fill`] brings the files of `source`.
    pub(crate) async fn create(
        &mut self,
        offered: &Offered,
        size_mib: u64,
        source: Option<LeaseId>,
        events: &Events,
    ) -> anyhow::Result<()> {
        let lease = self.open_lease(offered, size_mib, events).await?;
        self.switch_to(&lease, source)
    }

    /// Moves its files to a new lease on their host, for a volume that has lapsed or is to grow.
    pub(crate) async fn reopen(&mut self, size_mib: u64, events: &Events) -> anyhow::Result<()> {
        let old = self.buyer.reload(self.record.lease.context("it has no lease")?).await?;
        let session = Session::find(self.buyer, &old).await?;
        if let Some(writer) = retry(SHORT_TIMEOUT, || session.client.status(0, None)).await?.writer
        {
            bail!("lease {writer} is using it");
        }
        let offered = Offered::at(self.buyer, old.record.provider).await?;
        self.create(&offered, size_mib, Some(session.id), events).await?;
        self.fill().await
    }

    /// Has its host move in the files that it waits for. If that is refused, nothing has changed.
    pub(crate) async fn fill(&mut self) -> anyhow::Result<()> {
        let Some((id, source)) = self.record.lease.zip(self.record.source) else { return Ok(()) };
        let (own, source) = (self.buyer.reload(id).await?, self.buyer.reload(source).await?);
        let (session, from) = (Session::find(self.buyer, &own).await?, source.channel.lease());
        let is_ending = Session::new(self.buyer, &source)?.is_cancelled();
        let take = TakeWork { lease: from, token: source.record.token.unwrap_or_default() };
        let body = Bytes::from(serde_json::to_vec(&take)?);
        let filled =
            retry(SHORT_TIMEOUT, || session.client.call(Method::POST, "/fill", body.clone())).await;
        let is_refused = |error: &anyhow::Error| {
            error.downcast_ref().is_some_and(|it: &ApiError| it.status.is_client_error())
        };
        // A box that has been told to end is waited for. Any other is still its user's to work in.
        match (&filled, source.record.is_volume) {
            (Err(error), _)
                if !is_refused(error) || (is_ending && has_code(error, "not_ended")) =>
            {
                return filled.map(drop);
            }
            (Ok(_), is_volume) => self.record.discarded.extend(is_volume.then_some(from)),
            (Err(_), true) => self.record.discarded.extend(self.record.lease.replace(from)),
            (Err(_), false) => self.discard()?,
        }
        self.record.source = None;
        self.save().and(filled.map(drop))
    }

    /// Copies its files to another host, through this machine. They stay where they are until the
    /// two listings agree.
    pub(crate) async fn move_to(
        &mut self,
        offered: &Offered,
        size_mib: u64,
        events: &Events,
    ) -> anyhow::Result<()> {
        let old = self.buyer.reload(self.record.usable()?).await?;
        let (from, title) = (Session::find(self.buyer, &old).await?, self.record.title());
        let moving = async {
            retry(SHORT_TIMEOUT, || from.client.status(0, None)).await?;
            let before = listing(&from).await?;
            let new: Lease = self.open_lease(offered, size_mib, events).await?;
            let (to, bytes) = (
                Session::new(self.buyer, &new)?,
                before.iter().fold(0, |all, it| it.bytes.saturating_add(all)),
            );
            events.begin(
                Stage::Moving,
                format!("{title}, {}, through this machine", human_bytes(bytes)),
            );
            let left_out = copy(&from, &to, |done| events.progress(done.min(bytes), bytes)).await?;
            ensure!(left_out.is_empty(), "{} cannot be copied", some_of(&left_out, left_out.len()));
            ensure!(
                listing(&to).await? == before && listing(&from).await? == before,
                "the copy differs from it"
            );
            self.switch_to(&new, None)
        };
        let moved = moving.await;
        self.delete_discarded().await;
        moved.with_context(|| format!("cannot move {title}, which stays where it is"))
    }
}

/// A copy keeps no more than this of each entry.
async fn listing(session: &Session<'_>) -> anyhow::Result<Vec<FileEntry>> {
    let files = Remote::of(&session.client).manifest(None, &[]).await?.files;
    let bare = |it: FileEntry| FileEntry {
        modified_us: if it.kind == FileKind::File { it.modified_us } else { 0 },
        mode: None,
        ..it
    };
    Ok(files.into_iter().map(bare).collect())
}

async fn copy(
    from: &Session<'_>,
    to: &Session<'_>,
    progress: impl Fn(u64),
) -> anyhow::Result<Vec<String>> {
    let get = || async {
        let answer = from.client.get("/archive").await;
        // A copy that was cut off takes a moment to end.
        answer.map_err(|it| if has_code(&it, "busy") { anyhow::anyhow!("{it}") } else { it })
    };
    let (archive, copied) = (retry(RESTART_TIMEOUT / 10, get).await?, Arc::new(AtomicU64::new(0)));
    let counted = copied.clone();
    let pieces = archive
        .into_body()
        .into_data_stream()
        .inspect_ok(move |it| _ = counted.fetch_add(it.len() as u64, Relaxed));
    let sending = async {
        let answer =
            to.client.send(to.client.request(Method::PUT, "/archive"), Body::from_stream(pieces));
        read_json(answer.await?, MAX_NAMES_BYTES).await
    };
    let watching = async {
        let (mut last, mut still) = (0, Duration::ZERO);
        while still < STALL_TIME {
            tokio::time::sleep(PROGRESS_EVERY).await;
            let now = copied.load(Relaxed);
            still = if std::mem::replace(&mut last, now) == now {
                still + PROGRESS_EVERY
            } else {
                Duration::ZERO
            };
            progress(now);
        }
        bail!("the copy has stalled")
    };
    tokio::select! { sent = sending => sent, stalled = watching => stalled }
}
