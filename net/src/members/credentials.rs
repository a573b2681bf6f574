//! Loads a home's own membership. In the owner's home, it also issues and revokes memberships.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use gpumart_payments::Secret;
use gpumart_protocol::{
    Additions, Audience, Credential, Identity, Label, MemberRole, Membership, PeerKey, Revocation,
    Right, Signed,
};
use serde::Deserialize;

use super::{Members, revoked::Log};
use crate::{clock::now_ms, file::read_text, home::Home};

pub(crate) const INVITATION_VERSION: i64 = 1;
const MAX_FILE_BYTES: u64 = 128 * 1024;
const OWNER_KEY: &str = "owner.key";
pub(crate) const MEMBERSHIP: &str = "membership.toml";
/// Under this name, the owner's home is an admin with no invitation.
const OWNER_NAME: &str = "owner";

pub(super) fn folder(home: &Home, network: &Label, owner: PeerKey) -> anyhow::Result<PathBuf> {
    let hash = blake3::hash(&[&owner.bytes()[..], network.as_bytes()].concat());
    home.folder(&format!("members/{}", &hash.to_hex()[..16]))
}

#[derive(Deserialize)]
struct MemberKey {
    key: String,
    membership: String,
}

/// Parses an invitation file. The parser's messages are dropped, since they could quote the key.
pub(crate) fn read_invitation<T: serde::de::DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let other = || anyhow!("it is not a file that `gpumart network invite` wrote");
    let table: toml::Table = read_text(path, MAX_FILE_BYTES)?.parse().map_err(|_| other())?;
    let version = table.get("version").and_then(|it| it.as_integer()).ok_or_else(other)?;
    ensure!(version == INVITATION_VERSION, "its version, {version}, needs a newer gpumart");
    table.try_into().map_err(|_| other())
}

/// Checks that `owner` signed the membership, and that the key is its member's.
pub(crate) fn open_member_key(
    key: &str,
    membership: &str,
    network: &Label,
    owner: Option<PeerKey>,
) -> anyhow::Result<(Identity, Signed<Membership>)> {
    let key = Secret::from_hex(key.trim()).context("its key is damaged")?;
    let identity = Identity::from_seed(key.bytes());
    let membership = Signed::<Membership>::open_base64(membership.trim(), network)
        .context("its membership is damaged")?;
    ensure!(Some(membership.signer()) == owner, "the owner has not signed it");
    ensure!(identity.key() == membership.key, "its key does not match its membership");
    Ok((identity, membership))
}

impl Members {
    /// Makes the key of a new network's owner, in `home`.
    pub fn create_owner(home: &Home, network: &Label) -> anyhow::Result<PeerKey> {
        let key = Secret::random();
        let owner = Identity::from_seed(key.bytes()).key();
        key.store(&folder(home, network, owner)?.join(OWNER_KEY))?;
        Ok(owner)
    }

    /// The path of the owner's key, which exists only in the owner's home.
    pub fn owner_key_file(&self) -> PathBuf {
        self.folder.join(OWNER_KEY)
    }

    fn owner_key(&self) -> anyhow::Result<Identity> {
        let (path, network) = (self.owner_key_file(), &self.network);
        ensure!(path.exists(), "only the owner of {network} can do that, and this is not its home");
        Ok(Identity::from_seed(Secret::load_or_create(&path)?.bytes()))
    }

    /// Reads this home's key and membership on every call, so that a daemon picks up a renewal.
    fn own(&self) -> anyhow::Result<(Identity, Signed<Membership>)> {
        let file = self.folder.join(MEMBERSHIP);
        if file.exists() {
            let read = || {
                let MemberKey { key, membership } = read_invitation(&file)?;
                open_member_key(&key, &membership, &self.network, Some(self.owner))
            };
            return read()
                .with_context(|| format!("cannot read the invitation {}", file.display()));
        }
        let Ok(owner) = self.owner_key() else {
            bail!(
                "{}\n  ask its owner for an invitation, and run `gpumart network join FILE`",
                self.not_a_member("this home is not a member")
            );
        };
        let issued_ms = now_ms();
        let membership = Membership {
            name: Label::lossy(OWNER_NAME),
            key: self.owner,
            role: MemberRole::Admin,
            team: None,
            priority: Membership::MAX_PRIORITY,
            issued_ms,
            expires_at: issued_ms / 1000 + Membership::MAX_LIFETIME_S,
        };
        Signed::sign(&membership, &self.network, &owner).map(|it| (owner, it)).map_err(Into::into)
    }

    /// Signs an HTTP token for one provider's own port, or else for the nodes and their gateways.
    pub fn token(
        &self,
        provider: Option<PeerKey>,
        until: u64,
    ) -> anyhow::Result<Signed<Credential>> {
        self.credential(None, provider.map(Audience), until)
    }

    /// Signs a credential that lets `holder`, or any bearer if that is `None`, act for this home.
    /// It lasts no longer than the membership.
    pub(crate) fn credential(
        &self,
        holder: Option<PeerKey>,
        audience: Option<Audience>,
        until: u64,
    ) -> anyhow::Result<Signed<Credential>> {
        let (key, membership) = self.own()?;
        let expires_at = until.min(membership.expires_at);
        let credential = Credential { membership: membership.bytes().into(), holder, expires_at };
        let additions = Additions::default().and(audience.as_ref());
        Ok(Signed::sign_with(&credential, additions, &self.network, &key)?)
    }

    /// Checks that this home has a right, going by the revocations that it knows of.
    pub fn check_own(&self, right: Right) -> anyhow::Result<Membership> {
        let member = self.admit(self.token(None, u64::MAX)?.bytes(), None)?;
        self.check(&member, right)?;
        Ok(member.membership)
    }

    pub(crate) fn issue(&self, mut membership: Membership) -> anyhow::Result<Signed<Membership>> {
        let owner = self.owner_key()?;
        ensure!(*membership.name != *OWNER_NAME, "the name `{OWNER_NAME}` is taken");
        // If the clock was set back, an earlier revocation must not cover the new membership.
        let after_ms = self.revoked.lock().latest_ms(&membership.name).map_or(0, |ms| ms + 1);
        membership.issued_ms = membership.issued_ms.max(after_ms);
        let signed = Signed::sign(&membership, &self.network, &owner)?;
        Log(self.folder.join("issued")).append(&signed).map(|()| signed)
    }

    /// The memberships that the owner has issued from this home, oldest first.
    pub fn issued(&self) -> anyhow::Result<Vec<Signed<Membership>>> {
        self.owner_key()?;
        Log(self.folder.join("issued")).read(&self.network)
    }

    /// Revokes all memberships issued to `name` so far. Other peers learn of it only when it syncs.
    pub fn revoke(&self, name: &Label) -> anyhow::Result<()> {
        ensure!(**name != *OWNER_NAME, "the owner cannot be revoked");
        let issued = self.issued()?.into_iter().filter(|it| it.name == *name);
        let issued_ms = issued.map(|it| it.issued_ms).fold(now_ms(), u64::max);
        let revocation = Revocation { name: name.clone(), issued_ms };
        self.revoked.lock().add(Signed::sign(&revocation, &self.network, &self.owner_key()?)?)
    }
}
