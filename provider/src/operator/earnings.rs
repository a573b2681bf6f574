//! Reads a provider's earnings from its ledger. The daemon need not be running.

use gpumart_net::{Home, Network};
use gpumart_payments::{Ledger, Statement};
use gpumart_protocol::{BilledTo, Receipt};

use crate::lease::LeaseRecord;

/// A statement for each settled lease, or `None` if no provider has run in this home.
pub async fn earnings(home: &Home, network: &Network) -> anyhow::Result<Option<Vec<Statement>>> {
    let path = home.path().join("provider/ledger.sqlite");
    if !path.exists() {
        return Ok(None);
    }
    let ledger = Ledger::open(&path, &network.id)?;
    let (gas, mut statements) = (ledger.gas().await?, Vec::new());
    for entry in ledger.list::<LeaseRecord>(0).await? {
        let (Some(settled), Some(receipt)) = (entry.settled, entry.record.receipt) else {
            continue;
        };
        let receipt = receipt.open::<Receipt>(&network.id)?;
        statements.push(Statement {
            opened_at: entry.opened_at,
            party: entry.channel.payer().to_string(),
            tenant: receipt.addition().map(|BilledTo(tenant)| tenant),
            gpu: Some(receipt.gpu.clone()),
            tokens: None,
            slice: receipt.slice.clone(),
            labels: Default::default(),
            seconds: receipt.seconds,
            charged: settled.money.charged,
            gas_wei: gas.get(&receipt.lease).copied().unwrap_or_default(),
        });
    }
    Ok(Some(statements))
}
