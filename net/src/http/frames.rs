//! Reads the [frames](gpumart_protocol::batch) of a body as they arrive.

use axum::body::{Body, BodyDataStream};
use bytes::{Bytes, BytesMut};
use futures::StreamExt;
use gpumart_protocol::batch::read_frame;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::timeout;

use super::{ApiError, transfer::STALL_TIMEOUT};

/// A body that is being read.
pub struct Frames {
    pieces: futures::stream::Fuse<BodyDataStream>,
    buffer: BytesMut,
}

impl Frames {
    /// Starts on a body.
    pub fn of(body: Body) -> Self {
        Self { pieces: body.into_data_stream().fuse(), buffer: BytesMut::new() }
    }

    /// The next frames, each a head and its content, or none at the end. It waits for
    /// `least_bytes`, so that a caller who hands frames to a thread does that seldom.
    pub async fn next<T: Serialize + DeserializeOwned>(
        &mut self,
        least_bytes: usize,
    ) -> Result<Vec<(T, Bytes)>, ApiError> {
        let (mut frames, cut) = (Vec::new(), || ApiError::interrupted("the transfer was cut off"));
        while frames.is_empty() && !self.pieces.is_done() {
            let piece = timeout(STALL_TIMEOUT, self.pieces.next()).await.map_err(|_| cut())?;
            if let Some(piece) = piece {
                self.buffer.reserve(least_bytes.saturating_sub(self.buffer.len()));
                self.buffer.extend_from_slice(&piece.map_err(|_| cut())?);
                if self.buffer.len() < least_bytes {
                    continue;
                }
            }
            while let Some((head, content)) =
                read_frame(&self.buffer).map_err(|why| ApiError::bad_request("bad_frame", why))?
            {
                let frame = self.buffer.split_to(content.end).freeze();
                frames.push((head, frame.slice(content)));
            }
        }
        if self.pieces.is_done() && !self.buffer.is_empty() { Err(cut()) } else { Ok(frames) }
    }
}
