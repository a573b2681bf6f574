use base64::{Engine, prelude::BASE64_STANDARD};
use gpumart_protocol::{
    Credential, Label, MemberRole, Membership, PeerKey, Revocation, Signed, sample,
};
use tempfile::TempDir;

use crate::{
    clock::{self, now},
    home::Home,
    members::Members,
    network::Network,
};

struct Lab {
    folder: TempDir,
    network: Network,
    owner: Members,
}

impl Lab {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut network = Network::new(sample::network(), true);
        let home = Home::new(Some(folder.path().join("owner"))).unwrap();
        let key = *network.owner.insert(Members::create_owner(&home, &network.id).unwrap());
        Self { owner: Members::open(&home, &network.id, key).unwrap(), folder, network }
    }

    fn open(&self, name: &str) -> (Home, Members) {
        let home = Home::new(Some(self.folder.path().join(name))).unwrap();
        let members = Members::open(&home, &self.network.id, self.owner.owner).unwrap();
        (home, members)
    }

    fn join(&self, name: &str) -> Members {
        let fill = |key| Membership {
            name: Label::lossy(name),
            key,
            role: MemberRole::Buyer,
            team: None,
            priority: 0,
            issued_ms: clock::now_ms(),
            expires_at: now() + 600,
        };
        let (home, members) = self.open(name);
        self.owner.invite(&self.network, fill).unwrap().0.accept(&home, false).unwrap();
        members
    }

    fn refusal(&self, shown: &Signed<Credential>, holder: Option<PeerKey>) -> Option<String> {
        self.owner.admit(shown.bytes(), holder).err().map(|refusal| refusal.code)
    }
}

#[test]
fn a_credential_is_good_only_for_whom_and_while_it_was_made_for() {
    let (lab, holder) = (Lab::new(), Some(sample::identity(1).key()));
    let ada = lab.join("ada");
    let bound = ada.credential(holder, None, u64::MAX).unwrap();
    let token = ada.token(None, u64::MAX).unwrap();
    assert_eq!([lab.refusal(&bound, holder), lab.refusal(&token, None)], [None, None]);

    let thief = Some(sample::identity(2).key());
    let resigned = sample::signed(2, &Credential { holder: thief, ..Credential::clone(&bound) });
    let foreign = Lab::new().join("ada").credential(holder, None, u64::MAX).unwrap();
    for (shown, by) in
        [(&bound, thief), (&bound, None), (&token, thief), (&resigned, thief), (&foreign, holder)]
    {
        assert_eq!(lab.refusal(shown, by).unwrap(), "not_a_member");
    }
    let old = ada.token(None, now()).unwrap();
    assert_eq!(lab.refusal(&old, None).unwrap(), "membership_expired");
}

#[test]
fn what_a_gateway_tells_a_provider_is_no_token() {
    let lab = Lab::new();
    let token = lab.join("ada").token(None, u64::MAX).unwrap();
    let introduction = lab.owner.admit(token.bytes(), None).unwrap().introduction();
    assert_eq!(&*lab.owner.admit_introduced(&introduction).unwrap().membership.name, "ada");
    let shown = BASE64_STANDARD.decode(introduction.split_once(' ').unwrap().1).unwrap();
    assert_eq!(lab.owner.admit(&shown, None).err().unwrap().code, "not_a_member");
}

#[test]
fn a_revocation_is_the_owners_lasts_and_spares_a_later_membership() {
    let (lab, name) = (Lab::new(), Label::lossy("ada"));
    let first = lab.join("ada").token(None, u64::MAX).unwrap();
    let forged = sample::signed(2, &Revocation { name: name.clone(), issued_ms: u64::MAX / 2 });
    lab.owner.revoked.lock().add(forged).unwrap();
    assert_eq!(lab.refusal(&first, None), None);

    std::fs::write(lab.owner.folder.join("revoked"), "AQk a line that a crash cut").unwrap();
    lab.owner.revoke(&name).unwrap();
    let restarted = lab.open("owner").1;
    assert_eq!(restarted.admit(first.bytes(), None).unwrap_err().code, "membership_revoked");
    assert_eq!(lab.refusal(&lab.join("ada").token(None, u64::MAX).unwrap(), None), None);
}
