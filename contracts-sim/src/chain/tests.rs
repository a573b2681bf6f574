use std::{collections::BTreeSet, fs, io::Write};

use alloy::{
    consensus::{SignableTransaction, TxEip1559},
    primitives::{Bytes, Signature, U256, address},
};
use serde_json::{Value, json};

use super::*;
use crate::{CHAIN_ID, TOKEN, mint_call};

const NOW: u64 = 1_800_000_000;
const ADMIN: Address = address!("0x765fD6723ef5BE5cb794bd2DD84470BC26D401B7");
const USER: Address = Address::repeat_byte(0x11);
const FEE: u128 = 10_000_000_000;

/// The trace has no keys for its senders, so these transactions carry a fake signature.
fn sent_by(sender: Address, transaction: TxEip1559) -> Recovered<TxEnvelope> {
    let signature = Signature::new(sender.into_word().into(), U256::ONE, false);
    Recovered::new_unchecked(transaction.into_signed(signature).into(), sender)
}

fn call_to(to: Address, nonce: u64, input: Bytes) -> TxEip1559 {
    let usual = TxEip1559 { chain_id: CHAIN_ID, gas_limit: 3_000_000, ..Default::default() };
    TxEip1559 { nonce, max_fee_per_gas: FEE, to: to.into(), input, ..usual }
}

fn mint(nonce: u64, micros: u64) -> TxEip1559 {
    call_to(TOKEN, nonce, mint_call(USER, micros))
}

fn rpc(chain: &mut SimChain, method: &str, params: Value) -> Value {
    crate::rpc::answer(chain, json!({ "id": 1, "method": method, "params": params }), NOW)
}

fn parse<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

fn list(value: &Value) -> &Vec<Value> {
    value.as_array().unwrap()
}

fn users_balance(chain: &mut SimChain) -> U256 {
    let data = format!("0x70a08231{:x}", USER.into_word());
    parse(&rpc(chain, "eth_call", json!([{ "to": TOKEN, "data": data }]))["result"])
}

fn check_reads(chain: &mut SimChain, step: &Value) {
    for read in list(&step["reads"]) {
        let got = rpc(chain, "eth_call", json!([{ "to": read["to"], "data": read["data"] }]));
        assert_eq!(got["result"], read["result"], "{} after {}", read["call"], step["what"]);
    }
}

/// The trace was recorded from the real escrow and Circle's real token.
#[test]
fn the_contracts_answer_as_the_real_ones_did() {
    let trace = include_str!("../../tests/escrow-trace.jsonl");
    let lines: Vec<Value> = trace.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let (head, steps) = lines.split_first().unwrap();
    assert_eq!(steps.len(), 156);
    let folder = tempfile::tempdir().unwrap();
    let chain = &mut SimChain::open(folder.path(), true).unwrap();
    for (nonce, account) in (0..).zip(head["accounts"].as_object().unwrap().values()) {
        let value = U256::from(10u128.pow(20));
        let gas_money = TxEip1559 { value, ..call_to(parse(account), nonce, Bytes::new()) };
        chain.submit(sent_by(ADMIN, gas_money), NOW).unwrap();
    }
    check_reads(chain, head);

    // The trace leaves out the token's administrative events.
    let recorded = steps.iter().flat_map(|step| list(&step["logs"]));
    let topics: BTreeSet<B256> = recorded.map(|log| parse(&log["topics"][0])).collect();
    let shape = |logs: &Value| -> Vec<(Address, Vec<B256>, Bytes)> {
        let fields = |l: &Value| (parse(&l["address"]), parse(&l["topics"]), parse(&l["data"]));
        let logs = list(logs).iter().map(fields);
        logs.filter(|log: &(_, Vec<_>, _)| log.0 != TOKEN || topics.contains(&log.1[0])).collect()
    };
    for step in steps {
        let (what, from) = (&step["what"], parse(&step["from"]));
        rpc(chain, "evm_setNextBlockTimestamp", json!([step["time"]]));
        if let Some(selector) = step["error_selector"].as_str() {
            let call = json!([{ "from": from, "to": step["to"], "data": step["data"] }]);
            let data = &rpc(chain, "eth_call", call)["error"]["data"];
            assert_eq!(&data.as_str().unwrap()[..10], selector, "{what}");
        }
        let call = call_to(parse(&step["to"]), chain.pending_nonce(from), parse(&step["data"]));
        let transaction = sent_by(from, call);
        let hash = *transaction.tx_hash();
        chain.submit(transaction, NOW).unwrap();

        let receipt = &rpc(chain, "eth_getTransactionReceipt", json!([hash]))["result"];
        assert_eq!(receipt["status"] == "0x1", step["ok"], "{what}");
        assert_eq!(shape(&receipt["logs"]), shape(&step["logs"]), "{what}");
        check_reads(chain, step);
    }
}

#[test]
fn state_and_clock_survive_a_restart_and_a_torn_write() {
    let folder = tempfile::tempdir().unwrap();
    let mut chain = SimChain::open(folder.path(), true).unwrap();
    chain.submit(sent_by(ADMIN, mint(0, 5)), NOW).unwrap();
    rpc(&mut chain, "evm_increaseTime", json!([900]));
    let tip = chain.latest().header.hash();
    assert!(SimChain::open(folder.path(), true).is_err(), "two chains shared a folder");
    drop(chain);

    let journal = folder.path().join("blocks.jsonl");
    fs::File::options().append(true).open(journal).unwrap().write_all(b"{\"timest").unwrap();
    let mut chain = SimChain::open(folder.path(), true).unwrap();
    assert_eq!(chain.latest().header.hash(), tip);
    assert_eq!(chain.next_header(NOW + 5).timestamp, NOW + 905);
    chain.submit(sent_by(ADMIN, mint(1, 6)), NOW).unwrap();
    drop(chain);
    assert_eq!(users_balance(&mut SimChain::open(folder.path(), true).unwrap()), 11);
}

#[test]
fn the_pool_orders_nonces_and_takes_only_a_dearer_replacement() {
    let folder = tempfile::tempdir().unwrap();
    let chain = &mut SimChain::open(folder.path(), false).unwrap();
    let mut submit = |sender, transaction| match chain.submit(sent_by(sender, transaction), NOW) {
        Ok(()) => "ok".to_owned(),
        Err(error) => error.to_string(),
    };
    for (nonce, micros) in [(1, 10), (0, 1), (3, 1000)] {
        assert_eq!(submit(ADMIN, mint(nonce, micros)), "ok");
    }
    assert_eq!(submit(ADMIN, mint(0, 1)), "already known");
    assert!(submit(ADMIN, mint(0, 2)).contains("underpriced"));
    assert_eq!(submit(ADMIN, TxEip1559 { max_fee_per_gas: FEE * 2, ..mint(0, 2) }), "ok");
    assert!(submit(ADMIN, TxEip1559 { chain_id: 1, ..mint(2, 1) }).contains("chain ID"));
    assert!(submit(USER, mint(0, 1)).contains("insufficient funds"));

    assert_eq!((chain.pending_nonce(ADMIN), users_balance(chain)), (2, U256::ZERO));
    chain.mine(NOW).unwrap();
    assert_eq!(users_balance(chain), 12);
    assert!(chain.submit(sent_by(ADMIN, mint(0, 1)), NOW).is_err());
}

#[test]
fn bad_requests_get_json_rpc_errors() {
    let folder = tempfile::tempdir().unwrap();
    let chain = &mut SimChain::open(folder.path(), true).unwrap();
    chain.mine(NOW).unwrap();
    for (method, params, code) in [
        ("eth_nothing", json!([]), -32601),
        ("eth_getBalance", json!(["0x12"]), -32602),
        ("eth_getBalance", json!([USER, "0x9"]), -32000),
        ("eth_sendRawTransaction", json!(["0x02c0"]), -32602),
        ("eth_estimateGas", json!([{ "to": TOKEN, "data": mint_call(USER, 1) }]), 3),
        ("evm_setNextBlockTimestamp", json!([5]), -32000),
    ] {
        assert_eq!(rpc(chain, method, params)["error"]["code"], code, "{method}");
    }
    let history = rpc(chain, "eth_feeHistory", json!(["0x0", "latest", [50]]));
    assert_eq!(history["result"]["gasUsedRatio"], json!([]));
}
