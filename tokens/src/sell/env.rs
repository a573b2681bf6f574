//! A seller's real clock, chain and ledger.

use gpumart_payments::{Ledger, LedgerEntry, Payee, Rail};
use gpumart_protocol::LeaseId;
use gpumart_seller::LiveSeller;

use super::{tab::SoldTab, task::TabEnv};

pub(super) struct SystemEnv {
    pub(super) payee: Payee,
    pub(super) rail: Rail,
    pub(super) ledger: Ledger,
}

impl LiveSeller for SystemEnv {
    fn payee(&self) -> &Payee {
        &self.payee
    }

    fn rail(&self) -> &Rail {
        &self.rail
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }
}

impl TabEnv for SystemEnv {
    async fn write(&self, tab: &LedgerEntry<SoldTab>) -> anyhow::Result<()> {
        Ok(self.ledger.write(tab, None).await?)
    }

    async fn entry(&self, id: LeaseId) -> anyhow::Result<Option<LedgerEntry<SoldTab>>> {
        Ok(self.ledger.get(id).await?)
    }
}
