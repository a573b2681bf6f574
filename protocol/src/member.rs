//! Defines access to a private network. The owner signs a [`Membership`] or a [`Revocation`], and a
//! member presents its membership inside a [`Credential`].

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{
    Addition, Invalid, Label, Message, PeerKey, printable, require, signed::check_lifetime,
};

/// A member's role, which decides its rights.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MemberRole {
    /// Reads the book.
    Viewer,
    /// Reads the book, and leases.
    Buyer,
    /// Reads the book, and sells.
    Provider,
    /// Reads the book, leases, sells and runs nodes.
    Admin,
}

/// An action that a role may be allowed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[allow(missing_docs)]
#[strum(serialize_all = "snake_case")]
pub enum Right {
    #[strum(to_string = "read the book")]
    Read,
    Lease,
    Sell,
    #[strum(to_string = "run a node")]
    RunNode,
}

impl MemberRole {
    /// Whether it has a right.
    pub fn may(self, right: Right) -> bool {
        matches!(
            (self, right),
            (Self::Admin, _)
                | (_, Right::Read)
                | (Self::Buyer, Right::Lease)
                | (Self::Provider, Right::Sell)
        )
    }
}

impl FromStr for MemberRole {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let roles = [Self::Viewer, Self::Buyer, Self::Provider, Self::Admin];
        let is_named = |role: &Self| role.to_string().eq_ignore_ascii_case(text.trim());
        roles.into_iter().find(is_named).ok_or_else(|| {
            Invalid(format!("`{}` is not admin, provider, buyer or viewer", printable(text)))
        })
    }
}

/// The owner's signed statement that a key belongs to its network.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// The name that revocations, quotas and reports use.
    pub name: Label,
    /// The member's key.
    pub key: PeerKey,
    /// What it may do.
    pub role: MemberRole,
    /// The team that its leases are charged to.
    pub team: Option<Label>,
    /// On a network with no chain, a higher priority pre-empts a lower one.
    pub priority: u8,
    /// In Unix milliseconds.
    pub issued_ms: u64,
    /// In Unix seconds.
    pub expires_at: u64,
}

impl Membership {
    /// The rule of [`is_name`](Self::is_name), for error messages.
    pub const NAME_RULE: &str =
        "a name has letters, digits and `._-@`, and begins with a letter or a digit";

    /// Whether a member or a team can be called this.
    pub fn is_name(text: &str) -> bool {
        let is_plain = |c: char| c.is_alphanumeric() || "._-@".contains(c);
        text.starts_with(char::is_alphanumeric) && text.chars().all(is_plain)
    }

    /// The maximum lifetime, which bounds how long a revocation must be kept.
    pub const MAX_LIFETIME_S: u64 = 366 * 24 * 3600;
    /// The highest priority.
    pub const MAX_PRIORITY: u8 = 100;
}

impl Message for Membership {
    const KIND: u8 = 7;

    fn validate(&self) -> Result<(), Invalid> {
        check_lifetime(self.issued_ms / 1000, self.expires_at, Self::MAX_LIFETIME_S)?;
        require(self.priority <= Self::MAX_PRIORITY, || {
            format!("its priority is over {}", Self::MAX_PRIORITY)
        })
    }
}

/// A member's signed statement that the holder acts for it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    /// The signed [`Membership`].
    pub membership: Vec<u8>,
    /// The key that the holder's connection must authenticate with. With `None`, this is an HTTP
    /// bearer token for the nodes, or for its [`Audience`] if it has one.
    pub holder: Option<PeerKey>,
    /// In Unix seconds.
    pub expires_at: u64,
}

impl Message for Credential {
    const KIND: u8 = 8;
}

/// The only provider that accepts a token, so that it cannot reuse the token elsewhere.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Audience(pub PeerKey);

impl Addition for Audience {
    type Of = Credential;
    const TAG: u16 = 13;
}

/// The owner's signed statement that the memberships issued so far under a name are void.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocation {
    /// The member.
    pub name: Label,
    /// In Unix milliseconds. A membership issued later under that name stays valid.
    pub issued_ms: u64,
}

impl Message for Revocation {
    const KIND: u8 = 9;
}
