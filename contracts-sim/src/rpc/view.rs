//! Converts blocks, transactions, receipts and logs to their JSON-RPC types.

use alloy::{
    consensus::transaction::{Recovered, TransactionInfo},
    consensus::{Receipt, ReceiptEnvelope, Transaction as _, TxEnvelope},
    rpc::types::{self, BlockTransactions, Log, Transaction, TransactionReceipt},
};

use crate::chain::Block;

pub(super) fn block(block: &Block, full: bool) -> types::Block {
    let transactions = (0..block.transactions.len()).map(|index| transaction(block, index));
    let transactions = BlockTransactions::Full(transactions.collect());
    let header = types::Header::from_consensus(block.header.clone(), None, None);
    types::Block::new(header, if full { transactions } else { transactions.into_hashes() })
}

pub(super) fn transaction(block: &Block, index: usize) -> Transaction {
    let place = TransactionInfo {
        index: Some(index as u64),
        block_hash: Some(block.header.hash()),
        block_number: Some(block.header.number),
        base_fee: block.header.base_fee_per_gas,
        ..TransactionInfo::default()
    };
    Transaction::from_transaction(block.transactions[index].transaction.clone(), place)
}

pub(super) fn pooled(transaction: &Recovered<TxEnvelope>) -> Transaction {
    Transaction::from_transaction(transaction.clone(), TransactionInfo::default())
}

pub(super) fn logs(block: &Block) -> impl Iterator<Item = Log> {
    let each = (0..).zip(&block.transactions).flat_map(|(index, mined)| {
        mined.logs.iter().map(move |log| (index, *mined.transaction.tx_hash(), log))
    });
    (0..).zip(each).map(|(log_index, (index, hash, log))| Log {
        inner: log.clone(),
        block_hash: Some(block.header.hash()),
        block_number: Some(block.header.number),
        block_timestamp: Some(block.header.timestamp),
        transaction_hash: Some(hash),
        transaction_index: Some(index),
        log_index: Some(log_index),
        removed: false,
    })
}

pub(super) fn receipt(block: &Block, index: usize) -> TransactionReceipt {
    let mined = &block.transactions[index];
    let transaction = &mined.transaction;
    let receipt = Receipt {
        status: mined.success.into(),
        cumulative_gas_used: block.transactions[..=index].iter().map(|m| m.gas_used).sum(),
        logs: logs(block).filter(|log| log.transaction_index == Some(index as u64)).collect(),
    };
    let creates = transaction.is_create();
    TransactionReceipt {
        inner: ReceiptEnvelope::from_typed(transaction.tx_type(), receipt),
        transaction_hash: *transaction.tx_hash(),
        transaction_index: Some(index as u64),
        block_hash: Some(block.header.hash()),
        block_number: Some(block.header.number),
        gas_used: mined.gas_used,
        effective_gas_price: transaction.effective_gas_price(block.header.base_fee_per_gas),
        blob_gas_used: None,
        blob_gas_price: None,
        from: transaction.signer(),
        to: transaction.to(),
        contract_address: creates.then(|| transaction.signer().create(transaction.nonce())),
    }
}
