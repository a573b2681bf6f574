//! The money that an operation may still sign for, across the payments that it tries.
#![cfg_attr(not(test), deny(clippy::arithmetic_side_effects))]

use std::cell::Cell;

use gpumart_protocol::{LeaseId, Usdc};

use crate::buyer::Lease;

/// An account of first payments. A job's is its journal, and an audit's is a [`Budget`].
pub(crate) trait Account {
    /// The most that the next lease may cost.
    fn left(&self) -> Usdc;
    /// The number of consecutive refused payments.
    fn refusals(&self) -> usize;
    /// Counts a lease before its first payment is signed.
    async fn open(&self, lease: &Lease) -> anyhow::Result<()>;
    /// Notes that the payment opened no lease. Its provider can still submit what was `signed`.
    async fn refuse(&self, lease: LeaseId, signed: Usdc) -> anyhow::Result<()>;
}

/// A budget for leases that are never renewed, so that each costs its first payment at most.
#[derive(Debug)]
pub(crate) struct Budget {
    left: Cell<Usdc>,
    refusals: Cell<usize>,
}

impl Budget {
    pub(crate) fn new(total: Usdc) -> Self {
        Self { left: total.into(), refusals: 0.into() }
    }
}

impl Account for Budget {
    fn left(&self) -> Usdc {
        self.left.get()
    }

    fn refusals(&self) -> usize {
        self.refusals.get()
    }

    async fn open(&self, lease: &Lease) -> anyhow::Result<()> {
        self.left.update(|left| left.saturating_sub(lease.record.plan.first_payment()));
        Ok(())
    }

    async fn refuse(&self, _: LeaseId, _: Usdc) -> anyhow::Result<()> {
        self.refusals.update(|count| count.saturating_add(1));
        Ok(())
    }
}
