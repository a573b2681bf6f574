//! Checks the credentials of a private network's members, and presents this home's own.
//!
//! `credentials` holds this home's membership and the owner's key, and `revoked` its revocations.

mod credentials;
mod revoked;

use std::path::PathBuf;

use axum::http::StatusCode;
use base64::{Engine, prelude::BASE64_STANDARD};
use gpumart_protocol::{Audience, Credential, Label, Membership, PeerKey, Right, Signed};
use parking_lot::Mutex;

use self::revoked::Revoked;
pub(crate) use self::{
    credentials::{INVITATION_VERSION, MEMBERSHIP, open_member_key, read_invitation},
    revoked::MAX_REVOKED,
};
use crate::{
    clock::{self, now},
    home::Home,
    http::ApiError,
};

pub(crate) const REVOCATIONS_ROUTE: &str = "/v1/revocations";

/// A member whose credential has been checked. It may expire or be revoked at any later time.
#[derive(Debug, Clone)]
pub struct Member {
    /// What the owner has signed.
    pub membership: Membership,
    until: u64,
    /// The provider that its token is valid for.
    pub(crate) audience: Option<Audience>,
    /// The signed membership. Without a credential, it does not prove who presents it.
    signed: Vec<u8>,
}

impl Member {
    /// The header value by which a gateway names this member to a provider, in place of its token.
    pub fn introduction(&self) -> String {
        format!("{} {}", self.until, BASE64_STANDARD.encode(&self.signed))
    }
}

/// One home's view of one private network.
#[derive(Debug)]
pub struct Members {
    pub(crate) network: Label,
    pub(crate) owner: PeerKey,
    pub(crate) folder: PathBuf,
    pub(crate) revoked: Mutex<Revoked>,
}

pub(crate) fn refusal(code: &str, message: String) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, code, message)
}

impl Members {
    pub(crate) fn open(home: &Home, network: &Label, owner: PeerKey) -> anyhow::Result<Self> {
        let folder = credentials::folder(home, network, owner)?;
        let revoked = Revoked::load(folder.join("revoked"), network, owner)?.into();
        Ok(Self { network: network.clone(), owner, folder, revoked })
    }

    pub(crate) fn not_a_member(&self, why: &str) -> ApiError {
        let message = format!("network {} is private, and {why}", self.network);
        ApiError::new(StatusCode::UNAUTHORIZED, "not_a_member", message)
    }

    /// Checks a credential from the connection of `holder`, or from a header if that is `None`.
    pub(crate) fn admit(&self, shown: &[u8], holder: Option<PeerKey>) -> Result<Member, ApiError> {
        let unread = |_| self.not_a_member("the credential is not valid on it");
        let credential = Signed::<Credential>::open(shown, &self.network).map_err(unread)?;
        let member = self.open_membership(&credential.membership, credential.expires_at)?;
        if credential.signer() != member.membership.key || credential.holder != holder {
            return Err(self.not_a_member("the credential belongs to another key"));
        }
        self.check(&member, Right::Read)?;
        Ok(Member { audience: credential.addition(), ..member })
    }

    /// Parses a gateway's [`Member::introduction`]. The caller must have checked the gateway.
    pub(crate) fn admit_introduced(&self, introduction: &str) -> Result<Member, ApiError> {
        let (until, signed) = introduction.split_once(' ').unwrap_or_default();
        let signed = BASE64_STANDARD.decode(signed).unwrap_or_default();
        self.open_membership(&signed, until.parse().unwrap_or(0))
    }

    pub(crate) fn open_membership(&self, signed: &[u8], until: u64) -> Result<Member, ApiError> {
        let membership = Signed::<Membership>::open(signed, &self.network)
            .map_err(|_| self.not_a_member("the credential is not valid on it"))?;
        if membership.signer() != self.owner {
            return Err(self.not_a_member("its owner did not sign this membership"));
        }
        let membership = Membership::clone(&membership);
        Ok(Member { membership, until, audience: None, signed: signed.into() })
    }

    /// Checks that a member is neither revoked nor expired, and has a right.
    pub(crate) fn check(&self, member: &Member, right: Right) -> Result<(), ApiError> {
        let Membership { name, role, expires_at, issued_ms, .. } = &member.membership;
        if self.is_revoked(name, *issued_ms) {
            Err(refusal("membership_revoked", format!("the membership of {name} is revoked")))
        } else if now() >= member.until.min(*expires_at) {
            let what = if now() >= *expires_at { "membership" } else { "token" };
            let when = clock::format_time(member.until.min(*expires_at));
            Err(refusal("membership_expired", format!("the {what} of {name} expired at {when}")))
        } else if !role.may(right) {
            let message = format!("{name} has the role {role}, which may not {right}");
            Err(refusal("role_refused", message))
        } else {
            Ok(())
        }
    }

    /// Whether the memberships issued to `name` at `at_ms` or earlier have been revoked.
    pub fn is_revoked(&self, name: &Label, at_ms: u64) -> bool {
        self.revoked.lock().latest_ms(name) >= Some(at_ms)
    }
}
