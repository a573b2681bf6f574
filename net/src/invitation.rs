//! Reads and writes the file with which a private network's owner invites a member.

use std::{fs, path::Path};

use anyhow::{Context, ensure};
use gpumart_payments::{Secret, write_private};
use gpumart_protocol::{Identity, Membership, PeerKey, Right, Signed};
use serde::{Deserialize, Serialize};

use crate::{
    home::Home,
    members::{INVITATION_VERSION, MEMBERSHIP, Members, open_member_key, read_invitation},
    network::Network,
};

/// All that a new member needs. It holds the member's key, so it has no `Debug`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Invitation {
    version: i64,
    key: String,
    membership: String,
    /// The network to join.
    pub network: Network,
}

impl Invitation {
    /// Reads and checks a file that [`save`](Self::save) wrote.
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let invitation: Self = read_invitation(path)?;
            invitation.network.validate()?;
            invitation.open().map(|_| invitation)
        };
        read().with_context(|| format!("cannot read the invitation {}", path.display()))
    }

    /// Writes a new file that only its owner can read.
    pub fn save(&self, path: &Path) -> anyhow::Result<()> {
        write_private(path, toml::to_string_pretty(self)?.as_bytes())
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn open(&self) -> anyhow::Result<(Identity, Signed<Membership>)> {
        open_member_key(&self.key, &self.membership, &self.network.id, self.network.owner)
    }

    /// Makes it this home's membership. Replacing a valid one of another name needs `force`.
    pub fn accept(&self, home: &Home, force: bool) -> anyhow::Result<Membership> {
        let (_, membership) = self.open()?;
        let members = Members::open(home, &self.network.id, membership.signer())?;
        let member = members.open_membership(membership.bytes(), u64::MAX)?;
        members.check(&member, Right::Read)?;
        if let Ok(Membership { name, .. }) = members.check_own(Right::Read) {
            ensure!(
                force || name == membership.name,
                "this home is {name}, and the invitation is for {}\n  \
                 give each member a --home, or pass --force to replace {name}'s membership",
                membership.name
            );
        }
        let draft = members.folder.join(format!("{:016x}.draft", rand::random::<u64>()));
        self.save(&draft)?;
        fs::rename(draft, members.folder.join(MEMBERSHIP))?;
        Ok(member.membership)
    }
}

impl Members {
    /// Signs a membership for a new key. `fill` is given that key.
    pub fn invite(
        &self,
        network: &Network,
        fill: impl FnOnce(PeerKey) -> Membership,
    ) -> anyhow::Result<(Invitation, Membership)> {
        let key = Secret::random();
        let signed = self.issue(fill(Identity::from_seed(key.bytes()).key()))?;
        let invitation = Invitation {
            version: INVITATION_VERSION,
            key: key.to_hex().to_string(),
            membership: signed.base64(),
            network: network.clone(),
        };
        Ok((invitation, Membership::clone(&signed)))
    }
}

#[cfg(test)]
mod tests;
