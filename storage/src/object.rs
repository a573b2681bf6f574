//! A file that a host is to fetch, and the signing of its parts.

use std::{ops::Range, sync::Arc};

use gpumart_net::hub::Hub;
use gpumart_protocol::{
    Hidden,
    api::FileEntry,
    remote::{Checksum, Part},
};
use url::Url;

use crate::bucket::Bucket;

/// A large object is fetched in parts of this size, several at a time.
const PART_BYTES: u64 = 64 << 20;

/// An entry of a work folder, and where its content is.
pub struct Listed {
    /// The entry.
    pub entry: FileEntry,
    /// Its content.
    pub source: Source,
}

/// Where an entry's content is.
pub enum Source {
    /// The host fetches it.
    Remote(Object),
    /// Here. A folder, a link and an empty file have none.
    Inline(Vec<u8>),
}

pub(crate) enum Address {
    Bucket(Arc<Bucket>, String),
    Web(Url),
    /// The hub signs for it, given the buyer's token.
    Hub(Arc<Hub>, Url),
}

/// A file's content, as ranges of what is at one or more addresses.
pub struct Object {
    pub(crate) pieces: Vec<(Address, Range<u64>)>,
    /// Whether it is all that is at one address.
    pub(crate) is_whole: bool,
    /// Whether its server can send a range.
    pub(crate) has_ranges: bool,
    pub(crate) etag: Option<String>,
    /// The hash that its source gives.
    pub checksum: Option<Checksum>,
}

impl Object {
    pub(crate) fn whole(address: Address, bytes: u64) -> Self {
        Self {
            pieces: vec![(address, 0..bytes)],
            is_whole: true,
            has_ranges: true,
            etag: None,
            checksum: None,
        }
    }

    /// The ranges of the file to fetch, each with one request.
    pub fn parts(&self) -> Vec<Range<u64>> {
        let (mut parts, mut start) = (Vec::new(), 0);
        let most = if self.has_ranges { PART_BYTES } else { u64::MAX };
        for end in self.ends() {
            while start < end {
                let next = end.min(start.saturating_add(most));
                parts.push(std::mem::replace(&mut start, next)..next);
            }
        }
        parts
    }

    /// Where each piece ends in the file.
    fn ends(&self) -> impl Iterator<Item = u64> {
        self.pieces.iter().scan(0, |end, (_, range)| {
            *end += range.end - range.start;
            Some(*end)
        })
    }

    /// Signs for one of its [`parts`](Self::parts).
    pub async fn sign(&self, part: &Range<u64>) -> anyhow::Result<Part> {
        let found = self.pieces.iter().zip(self.ends()).find(|(_, end)| part.start < *end);
        let ((address, range), end) =
            found.ok_or_else(|| anyhow::anyhow!("it has no such part"))?;
        let url = match address {
            Address::Bucket(bucket, path) => bucket.sign_get(path).await?,
            Address::Web(url) => Hidden(url.to_string()),
            Address::Hub(hub, url) => Hidden(hub.signed_url(url.clone()).await?.into()),
        };
        let from = (!self.is_whole || part != range).then(|| range.end - (end - part.start));
        Ok(Part {
            offset: part.start,
            bytes: part.end - part.start,
            url,
            from,
            etag: self.etag.clone(),
        })
    }
}

/// Names it with no secret.
impl std::fmt::Display for Object {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.pieces.first().map(|it| &it.0) {
            Some(Address::Bucket(bucket, path)) if self.is_whole && !path.is_empty() => {
                write!(f, "{bucket}/{path}")
            }
            Some(Address::Bucket(bucket, _)) => bucket.fmt(f),
            Some(Address::Web(url) | Address::Hub(_, url)) => {
                f.write_str(&url[..url::Position::AfterPath])
            }
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn parts_cover_the_pieces_in_order() {
        let piece = |name: &str, range| {
            (Address::Web(format!("https://example.org/{name}").parse().unwrap()), range)
        };
        let pieces = vec![piece("a", 10..20), piece("b", 0..PART_BYTES + 5)];
        let object =
            Object { pieces, is_whole: false, has_ranges: true, etag: None, checksum: None };
        let mut signed = Vec::new();
        for part in object.parts() {
            let Part { offset, bytes, url, from, .. } = object.sign(&part).await.unwrap();
            signed.push((offset, bytes, url.0.ends_with('a'), from.unwrap()));
        }
        assert_eq!(
            signed,
            [
                (0, 10, true, 10),
                (10, PART_BYTES, false, 0),
                (PART_BYTES + 10, 5, false, PART_BYTES)
            ]
        );
    }
}
