//! A node's keeper: a model of its routes, around the product's payer.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    future::pending,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use futures::future::join_all;
use gpumart_net::{
    http::ApiError,
    payer::{PayerEnv, until_ended},
};
use gpumart_payments::{Channel, UnsignedPayment};
use gpumart_protocol::{
    LeaseId, Usdc,
    api::{LeaseState, LeaseStatus},
};
use tokio::sync::Notify;

use super::{Lease, Scene};
use crate::world::Bug;

#[derive(Clone)]
pub(super) struct KeptLease {
    pub(super) lease: Lease,
    rank: u8,
    pub(super) is_over: bool,
    /// When it last got a plan that differs from the one before.
    pub(super) planned_ms: u64,
}

#[derive(Default)]
pub(super) struct Keeper {
    pub(super) disk: RefCell<BTreeMap<LeaseId, KeptLease>>,
    is_down: Cell<bool>,
    /// When it last went down, if ever.
    pub(super) crashed_ms: Cell<Option<u64>>,
    changed: Notify,
    crashed: Notify,
}

impl Keeper {
    pub(super) async fn live(&self, scene: &Scene) {
        let sim = &scene.sim;
        loop {
            let kept =
                Vec::from_iter(self.disk.borrow().values().filter(|it| !it.is_over).cloned());
            let is_killed = !kept.is_empty() && sim.mishap(2);
            let killed = async {
                if is_killed {
                    sim.sleep_ms(sim.between(0, 100_000)).await
                } else {
                    pending().await
                }
            };
            let paying = async {
                join_all(kept.into_iter().map(|it| self.pay(scene, it))).await;
                pending::<()>().await
            };
            tokio::select! {
                biased;
                () = self.changed.notified() => continue,
                () = self.crashed.notified() => {}
                () = killed => sim.note("keeper killed"),
                () = paying => {}
            }
            self.is_down.set(true);
            self.crashed_ms.set(Some(sim.now_ms()));
            if sim.one_in(4) {
                return self.disk.borrow_mut().clear();
            }
            sim.sleep_ms(sim.between(0, 200_000)).await;
            self.is_down.set(false);
        }
    }

    async fn pay(&self, scene: &Scene, KeptLease { mut lease, rank, .. }: KeptLease) {
        let id = lease.channel.lease();
        let _ = until_ended(&Payer { scene, keeper: self, id, rank }, &mut lease, drop).await;
        self.disk.borrow_mut().entry(id).and_modify(|it| it.is_over = true);
    }

    pub(super) fn ping(&self) -> anyhow::Result<()> {
        ensure!(!self.is_down.get(), "the node is down");
        Ok(())
    }

    pub(super) fn keep(&self, scene: &Scene, lease: Lease, rank: u8) -> anyhow::Result<()> {
        self.ping()?;
        let (mut disk, id, now_ms) =
            (self.disk.borrow_mut(), lease.channel.lease(), scene.sim.now_ms());
        if !disk.contains_key(&id) && scene.sim.mishap(1) {
            bail!(ApiError::conflict("full", "it keeps no more leases"));
        }
        let (plan, channel) = (lease.record.plan, lease.channel.bare());
        let new = KeptLease {
            lease: Lease { channel, ..lease },
            rank,
            is_over: false,
            planned_ms: now_ms,
        };
        let kept = disk.entry(id).or_insert(new);
        ensure!(!kept.is_over, ApiError::ended());
        kept.rank = rank;
        if std::mem::replace(&mut kept.lease.record.plan, plan) != plan {
            kept.planned_ms = now_ms;
        }
        self.changed.notify_one();
        Ok(())
    }

    pub(super) fn release(&self, scene: &Scene, id: LeaseId) -> anyhow::Result<Usdc> {
        self.ping()?;
        let mut disk = self.disk.borrow_mut();
        let kept = disk.get_mut(&id).context(ApiError::not_found("no such lease"))?;
        kept.is_over = true;
        self.changed.notify_one();
        let forgets = scene.sim.has(Bug::KeeperForgetsWhatItSigned);
        Ok(if forgets { Usdc::ZERO } else { kept.lease.channel.signed() })
    }
}

struct Payer<'a> {
    scene: &'a Scene,
    keeper: &'a Keeper,
    id: LeaseId,
    rank: u8,
}

impl PayerEnv for Payer<'_> {
    type Record = super::Record;

    fn now(&self) -> u64 {
        self.scene.now()
    }

    async fn sleep(&self, time: Duration) {
        self.scene.sim.sleep(time).await;
    }

    fn standby_s(&self) -> u64 {
        let late_s = if self.scene.sim.has(Bug::KeeperPaysTooLate) { 60 } else { 0 };
        late_s + if self.rank == 0 { 12 } else { 24 }
    }

    async fn write(&self, lease: &Lease) -> anyhow::Result<()> {
        let write = |_: &mut _| {
            let mut disk = self.keeper.disk.borrow_mut();
            disk.entry(self.id).and_modify(|it| it.lease.channel = lease.channel.clone());
        };
        self.scene.sim.write("keeper", || self.keeper.crashed.notify_one(), write).await
    }

    async fn extend(&self, _: &Channel, promise: &UnsignedPayment, _: u64) -> anyhow::Result<()> {
        self.scene.pay(self.id, promise).await.map(|()| self.scene.sim.note("a keeper paid"))
    }

    async fn status(&self, wait_s: u64, _: LeaseState) -> anyhow::Result<LeaseStatus> {
        self.scene.status(self.id, wait_s).await
    }
}
