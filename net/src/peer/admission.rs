//! On a private network, both ends of each new connection exchange credentials on its first stream,
//! before any protocol can use the connection.

use std::{
    collections::HashMap,
    future::poll_fn,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{AsyncReadExt, AsyncWriteExt};
use gpumart_protocol::{PeerKey, Right};
use libp2p::{
    PeerId,
    core::{
        ConnectedPoint, Endpoint,
        muxing::{StreamMuxerBox, StreamMuxerExt, SubstreamBox},
    },
};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::refused::Refused;
use crate::{
    http::ApiError,
    members::{Member, Members, refusal},
};

const CREDENTIAL: u8 = 0;
const REFUSAL: u8 = 1;
const MAX_BYTES: usize = 2048;
/// How long to keep a connection open so that the peer can read our refusal.
const LINGER: Duration = Duration::from_secs(2);
/// How long an admitted peer is remembered before the swarm reports its connection.
const ADMIT_GRACE: Duration = Duration::from_secs(30);

/// The members at the other ends of a peer's connections.
pub(crate) struct Admitted {
    pub(crate) members: Arc<Members>,
    own_key: PeerKey,
    peers: Mutex<HashMap<PeerId, (Member, Instant)>>,
}

impl Admitted {
    pub(super) fn new(members: Arc<Members>, own_key: PeerKey) -> Self {
        Self { members, own_key, peers: Mutex::default() }
    }

    pub(crate) fn member(&self, peer: PeerId) -> Option<Member> {
        self.peers.lock().get(&peer).map(|(member, _)| member.clone())
    }

    pub(crate) fn check(&self, peer: PeerId, right: Right) -> Result<(), ApiError> {
        let member =
            self.member(peer).ok_or_else(|| self.members.not_a_member("it is not a member"))?;
        self.members.check(&member, right)
    }

    /// Forgets disconnected peers, and returns the connected ones whose membership has ended.
    pub(super) fn lapsed(&self, is_connected: impl Fn(&PeerId) -> bool) -> Vec<PeerId> {
        let mut peers = self.peers.lock();
        peers.retain(|peer, (_, since)| is_connected(peer) || since.elapsed() < ADMIT_GRACE);
        let has_lapsed = |member| self.members.check(member, Right::Read).is_err();
        let lapsed = peers.iter().filter(|(peer, it)| is_connected(peer) && has_lapsed(&it.0));
        lapsed.map(|(peer, _)| *peer).collect()
    }

    /// The dialer speaks first, so a stranger learns no member's name by connecting.
    pub(super) async fn handshake(
        self: Arc<Self>,
        (peer, mut muxer): (PeerId, StreamMuxerBox),
        end: ConnectedPoint,
    ) -> io::Result<(PeerId, StreamMuxerBox)> {
        let is_dialer =
            matches!(end, ConnectedPoint::Dialer { role_override: Endpoint::Dialer, .. });
        let mut stream = poll_fn(|context| {
            let _ = muxer.poll_unpin(context)?;
            match is_dialer {
                true => muxer.poll_outbound_unpin(context),
                false => muxer.poll_inbound_unpin(context),
            }
        })
        .await?;
        let carry = poll_fn(|context| {
            loop {
                if let Err(error) = std::task::ready!(muxer.poll_unpin(context)) {
                    return std::task::Poll::Ready(error);
                }
            }
        });
        let member = tokio::select! {
            biased;
            member = self.exchange(peer, &mut stream, is_dialer) => member?,
            error = carry => return Err(error),
        };
        self.peers.lock().insert(peer, (member, Instant::now()));
        Ok((peer, muxer))
    }

    async fn exchange(
        &self,
        peer: PeerId,
        stream: &mut SubstreamBox,
        is_dialer: bool,
    ) -> io::Result<Member> {
        let ours = self.members.credential(Some(self.own_key), None, u64::MAX);
        let ours = ours.map_err(|error| Refused::of_us(&error))?;
        if is_dialer {
            send(stream, CREDENTIAL, ours.bytes()).await?;
        }
        let (kind, shown) = receive(stream).await?;
        if kind == REFUSAL {
            return Err(Refused::decode(&shown).into());
        }
        let key = peer.to_string().parse().map_err(io::Error::other)?;
        match (self.members.admit(&shown, Some(key)), is_dialer) {
            (Ok(member), true) => Ok(member),
            (Ok(member), false) => send(stream, CREDENTIAL, ours.bytes()).await.map(|()| member),
            (Err(why), true) => Err(Refused::of_server(&why).into()),
            (Err(why), false) => {
                let refused = Refused::of_them(&why);
                send(stream, REFUSAL, &refused.encode()).await?;
                let _ = timeout(LINGER, stream.read(&mut [0])).await;
                Err(refused.into())
            }
        }
    }
}

async fn send(stream: &mut SubstreamBox, kind: u8, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(&[&[kind][..], &(bytes.len() as u16).to_be_bytes(), bytes].concat()).await?;
    stream.flush().await
}

async fn receive(stream: &mut SubstreamBox) -> io::Result<(u8, Vec<u8>)> {
    let mut head = [0; 3];
    stream.read_exact(&mut head).await?;
    let [kind, length @ ..] = head;
    let mut bytes = vec![0; u16::from_be_bytes(length).into()];
    if kind > REFUSAL || bytes.len() > MAX_BYTES {
        let why = refusal("not_a_member", "it sent no credential".into());
        return Err(Refused::of_them(&why).into());
    }
    stream.read_exact(&mut bytes).await.map(|()| (kind, bytes))
}
