//! Why two peers of a private network did not connect, as an error that callers can tell apart.

use std::io;

use gpumart_protocol::printable;
use serde::{Deserialize, Serialize};

use crate::{http::ApiError, members::refusal};

/// Transports wrap an error in many others, and not all of those expose their source. So a refusal
/// passes through them as text, with this prefix.
const MARK: &str = "not admitted: ";
const REVOKED: &str = "membership_revoked";

/// One peer's reason for refusing a connection with the other.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{}", printable(.message))]
pub(super) struct Refused {
    /// The same code as in an [`ApiError`].
    code: String,
    message: String,
    /// Whether it is this home's membership that is at fault.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_of_us: bool,
}

impl Refused {
    pub(super) fn of_them(why: &ApiError) -> Self {
        Self { code: why.code.clone(), message: why.to_string(), is_of_us: false }
    }

    /// Our refusal of a peer that we dialed.
    pub(super) fn of_server(why: &ApiError) -> Self {
        Self { message: format!("its membership is not valid: {why}"), ..Self::of_them(why) }
    }

    pub(super) fn of_us(why: &anyhow::Error) -> Self {
        Self { code: "not_a_member".into(), message: format!("{why:#}"), is_of_us: true }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it holds only text and a switch")
    }

    pub(super) fn decode(bytes: &[u8]) -> Self {
        let unread = || ("unknown".into(), "it refuses this home, and does not say why".into());
        let read = serde_json::from_slice(bytes).map(|it: Self| (it.code, it.message));
        let (code, message) = read.unwrap_or_else(|_| unread());
        Self { code, message, is_of_us: true }
    }

    /// Extracts the refusal from a transport's error, if it holds one.
    pub(super) fn behind(error: &io::Error) -> Option<Self> {
        let text = error.to_string();
        serde_json::Deserializer::from_str(text.split_once(MARK)?.1).into_iter().next()?.ok()
    }

    /// A revocation becomes an [`ApiError`], which callers do not retry. Any other refusal may be
    /// fixed by renewing the membership.
    pub(super) fn into_error(self) -> anyhow::Error {
        match (self.code == REVOKED, self.is_of_us) {
            (true, true) => refusal(REVOKED, self.message).into(),
            (true, false) => refusal("peer_revoked", self.message).into(),
            (false, _) => self.into(),
        }
    }
}

/// Whether a request failed because this home is not, or no longer, a member of its network.
pub fn is_not_admitted(error: &anyhow::Error) -> bool {
    let codes = ["not_a_member", "membership_expired", REVOKED];
    error.downcast_ref().is_some_and(|it: &Refused| it.is_of_us)
        || error.downcast_ref().is_some_and(|it: &ApiError| codes.contains(&&*it.code))
}

impl From<Refused> for io::Error {
    fn from(refused: Refused) -> Self {
        Self::other(format!("{MARK}{}", String::from_utf8_lossy(&refused.encode())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns whether this home counts as shut out, and whether callers stop retrying.
    fn effects(refused: Refused) -> (bool, bool) {
        let wrapped = io::Error::other(format!("upgrade: {} (at last)", io::Error::from(refused)));
        let error = Refused::behind(&wrapped).unwrap().into_error().context("node");
        (is_not_admitted(&error), error.is::<ApiError>())
    }

    #[test]
    fn the_code_and_the_side_decide_and_the_words_do_not() {
        for (code, is_final) in [(REVOKED, true), ("membership_expired", false)] {
            for words in ["\"no\"", "the membership of ada is revoked"] {
                let why = refusal(code, words.into());
                let sent = Refused::of_them(&why).encode();
                assert_eq!(effects(Refused::decode(&sent)), (true, is_final));
                assert_eq!(effects(Refused::of_server(&why)), (false, is_final));
            }
        }
        assert_eq!(effects(Refused::decode(b"\xff")), (true, false));
        assert!(!is_not_admitted(&anyhow::anyhow!("nothing answers at /dns/membership.example")));
    }

    #[test]
    fn a_refusal_is_sent_as_the_specification_says_and_shown_as_text() {
        let sent = Refused::of_them(&refusal(REVOKED, "gone".into())).encode();
        assert_eq!(sent, br#"{"code":"membership_revoked","message":"gone"}"#);
        let newer = Refused::decode(br#"{"code":"new","message":"a\u001b[2Jb","more":1}"#);
        assert_eq!(newer.to_string(), printable("a\x1b[2Jb"));
        assert!(!newer.to_string().contains('\x1b'));
    }
}
