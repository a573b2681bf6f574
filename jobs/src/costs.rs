//! Divides what a job's leases cost among its tasks.

use gpumart_protocol::Usdc;

use crate::state::{JobState, LeaseUse, Phase};

/// Splits `amount` by `weights`, so that the parts add up to it exactly.
fn split(amount: Usdc, weights: &[(u32, u64)], costs: &mut [Usdc]) {
    let mut whole = weights.iter().fold(0, |sum: u64, it| sum.saturating_add(it.1.max(1)));
    let mut left = amount;
    for &(task, weight) in weights {
        let part = left.share(weight.max(1), whole).min(left);
        costs[task as usize] = costs[task as usize].saturating_add(part);
        (left, whole) = (left.saturating_sub(part), whole.saturating_sub(weight.max(1)));
    }
}

impl JobState {
    /// What its settled leases have cost.
    pub fn charged(&self) -> Usdc {
        self.charged
    }

    /// That, and about what its open leases have cost by now.
    pub fn estimate(&self, now: u64) -> Usdc {
        let cost = |it: &LeaseUse| match it.phase {
            Phase::Live => {
                it.plan.tariff.charge(it.plan.passed_s(it.opened_at, now)).min(it.plan.most())
            }
            Phase::Refused => Usdc::ZERO,
            _ => it.signed,
        };
        let open = self.live.iter().chain(&self.unsettled).map(|at| cost(&self.leases[*at]));
        self.charged.saturating_add(open.sum())
    }

    /// Each task's part of [`Self::charged`]. A lease's charge is divided by its tasks' running
    /// times, and that of a lease that ran none is spread over all the runs.
    pub fn task_costs(&self) -> Vec<Usdc> {
        let (mut costs, mut overhead) = (vec![Usdc::ZERO; self.tasks.len()], Usdc::ZERO);
        for lease in &self.leases {
            let charged = lease.charged.unwrap_or_default();
            match self.rules.sweep {
                None => split(charged, &[(lease.step as u32, 1)], &mut costs),
                Some(_) if lease.runs.is_empty() => overhead = overhead.saturating_add(charged),
                Some(_) => split(charged, &lease.runs, &mut costs),
            }
        }
        let runs = Vec::from_iter(self.leases.iter().flat_map(|it| &it.runs).copied());
        split(overhead, &runs, &mut costs);
        costs
    }
}
