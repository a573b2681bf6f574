//! The provider's identity and policy, and the request checks that need only those.

use gpumart_net::http::ApiError;
use gpumart_protocol::{
    Host, Identity, Job, Label, MAX_CLOCK_SKEW_S, Offer, Window, api::CreateLease,
};
use gpumart_runtime::container::AccessPolicy;

pub(super) fn bad(why: impl ToString) -> ApiError {
    ApiError::bad_request("bad_request", why)
}

/// What stays the same about a provider while its daemon runs.
pub(crate) struct Seller {
    pub(crate) network: Label,
    pub(crate) host: Host,
    pub(crate) policy: AccessPolicy,
    pub(crate) identity: Identity,
    /// The most that volumes may take in all.
    pub(crate) storage_mib: u64,
}

impl Seller {
    pub(super) fn runs(&self, runtime: &str) -> bool {
        self.host.runtimes.iter().any(|ours| **ours == *runtime)
    }

    pub(super) fn check_nodes(&self, request: &CreateLease, offer: &Offer) -> Result<(), ApiError> {
        let why = match (request.nodes, self.runs(Job::KUBERNETES)) {
            _ if request.job.image.is_none() && !self.runs(Job::WASM) => {
                "a cluster runs only an `image`"
            }
            (1, _) => return Ok(()),
            (2.., false) => "this provider is not a cluster, so a lease has one host",
            (2..=CreateLease::MAX_NODES, _) if offer.slice.is_none() => return Ok(()),
            _ => "a lease has 1 to 16 `nodes`, and whole cards if it has several",
        };
        Err(bad(why))
    }

    pub(super) fn check_window(
        &self,
        window: Window,
        until: Option<u64>,
        now: u64,
    ) -> Result<(), ApiError> {
        let starts = now.saturating_sub(MAX_CLOCK_SKEW_S)..=now + Window::HORIZON_S;
        if !starts.contains(&window.start) || window.end() <= now {
            return Err(bad("a reservation starts between now and 30 days from now"));
        }
        if until.is_some_and(|until| until < window.end()) {
            return Err(ApiError::conflict("sold_out", "this host leaves before that time ends"));
        }
        Ok(())
    }
}
