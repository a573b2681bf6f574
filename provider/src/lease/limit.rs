//! Raises a running job's time limit, where nothing else has been promised that time.

use gpumart_net::http::ApiError;
use gpumart_protocol::Limits;
use tokio::sync::oneshot;

use super::{
    Lease, LeaseEnv,
    env::JobProcess,
    seller::bad,
    task::{Command, LeaseTask},
};
use crate::allocator::Claim;

impl<J> Lease<J> {
    /// Raises the job's time limit to `seconds` from its start. A lower limit changes nothing.
    pub async fn raise_limit(&self, seconds: u64) -> Result<(), ApiError> {
        let (reply, answer) = oneshot::channel();
        let _ = self.commands.send(Command::RaiseLimit(seconds, reply)).await;
        answer.await.unwrap_or_else(|_| Err(ApiError::ended()))
    }
}

impl<E: LeaseEnv> LeaseTask<E> {
    pub(super) async fn raise_limit(&mut self, seconds: u64) -> Result<(), ApiError> {
        let (record, id, now) = (&self.entry.record, self.terms.lease, self.leases.env.now());
        let fixed = |why: &str| Err(ApiError::conflict("fixed_limit", why));
        if seconds > Limits::MAX_SECONDS {
            return Err(bad("a lease lasts for 30 days at most"));
        } else if record.state.is_stopping() || record.state.is_funding() {
            return Err(ApiError::ended());
        } else if record.is_volume() {
            return fixed("a volume has no time limit");
        } else if matches!(self.claim, Claim::Reserved { .. }) {
            return fixed("a reservation ends with its reserved time");
        } else if self.job.is_remote() {
            return fixed("a pod's deadline cannot be raised");
        }
        let seconds = seconds.max(record.raised_limit_s.unwrap_or(self.terms.limits.seconds));
        let (claim, grace_s) = (Claim::of(&self.terms, seconds), record.state.grace_s);
        self.leases.accounts.quotas.lock().check_longer(id, claim.time(), seconds, now)?;
        let prolong = |claim: Claim| {
            let allocator = &self.leases.allocator;
            allocator.send_if_modified(|it| it.grants.prolong(id, claim.with_grace(grace_s), now))
        };
        if !prolong(claim) {
            return fixed("a reservation of its hardware follows");
        }
        let mut raised = self.entry.clone();
        raised.record.raised_limit_s = Some(seconds);
        if let Err(error) = self.leases.env.write(&raised, None).await {
            prolong(self.claim);
            return Err(ApiError::internal(error));
        }
        (self.entry, self.claim) = (raised, claim);
        self.count();
        self.job.note_limit(seconds).map_err(ApiError::internal)
    }
}
