//! Simulates a public RPC endpoint by applying [`Quirks`] to requests.
//!
//! Each transaction is mined into a block at once, which models a sequencer's preconfirmation.
//! Those blocks become `latest` only at the next seal.

use std::{
    collections::VecDeque,
    io,
    time::{Duration, Instant},
};

use alloy::primitives::{B256, U64};
use axum::{
    Json,
    body::Body,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{INVALID_PARAMS, Quirks, Request, RpcError, RpcResult, methods, reply};
use crate::chain::SimChain;

const FLASHBLOCK: Duration = Duration::from_millis(200);
const RATE_WINDOW: Duration = Duration::from_secs(1);
const RATE_LIMITED: i32 = -32016;
const RANGE_TOO_WIDE: i32 = -32614;
const NO_BLOCK: i32 = -32001;

#[derive(Default)]
pub(crate) struct Endpoint {
    pub(crate) quirks: Quirks,
    /// The last two sealed blocks, the older first.
    sealed: [u64; 2],
    served: VecDeque<Instant>,
    /// The transactions that are too new for a receipt.
    sent: VecDeque<(Value, Instant)>,
}

impl Endpoint {
    pub(crate) fn new(quirks: Quirks, chain: &SimChain) -> Self {
        Self { quirks, sealed: [chain.latest().header.number; 2], ..Self::default() }
    }

    pub(crate) fn seal(&mut self, chain: &SimChain) {
        if !self.quirks.stall {
            self.sealed = [self.sealed[1], chain.latest().header.number];
        }
    }

    pub(super) fn change(&mut self, params: &[Value]) -> RpcResult {
        let changed = self.quirks.with(params.first().and_then(Value::as_str).unwrap_or_default());
        self.quirks = changed.map_err(|error| RpcError::new(INVALID_PARAMS, error))?;
        Ok(Value::Null)
    }

    pub(super) fn respond(&mut self, chain: &mut SimChain, body: Value, now: u64) -> Response {
        let Quirks { rate, fail, drop, .. } = self.quirks;
        self.served.retain(|at| at.elapsed() < RATE_WINDOW);
        if rate.is_some_and(|most| self.served.len() >= most) {
            let refusal = reply(&body["id"], Err(RpcError::new(RATE_LIMITED, "over rate limit")));
            return (StatusCode::TOO_MANY_REQUESTS, Json(refusal)).into_response();
        }
        self.served.extend(rate.map(|_| Instant::now()));
        if rand::random_bool(fail) {
            return (StatusCode::BAD_GATEWAY, "Bad Gateway").into_response();
        }
        let answer = super::each(body, |request| self.call(chain, request, now));
        if rand::random_bool(drop) {
            let broken = futures::stream::iter([Err::<Vec<u8>, _>(io::Error::other("dropped"))]);
            return Body::from_stream(broken).into_response();
        }
        let is_too_wide = answer["error"]["code"] == RANGE_TOO_WIDE;
        let status = if is_too_wide { StatusCode::PAYLOAD_TOO_LARGE } else { StatusCode::OK };
        (status, Json(answer)).into_response()
    }

    fn call(&mut self, chain: &mut SimChain, request: Request, now: u64) -> RpcResult {
        let (quirks, method) = (self.quirks, &*request.method);
        let mut params = request.params.unwrap_or_default();
        let is_behind = rand::random_bool(quirks.lag);
        let head = match quirks.seals_late() {
            true => self.sealed[usize::from(!is_behind)],
            false => chain.latest().header.number,
        };
        match (method, quirks.gas_price) {
            ("eth_gasPrice", Some(wei)) => return Ok(json!(U64::from(wei))),
            ("eth_blockNumber", _) => return Ok(json!(U64::from(head))),
            ("eth_getLogs", _) => {
                params.iter_mut().try_for_each(|it| limit_log_range(it, head, quirks))?
            }
            _ if quirks.seals_late() => cap_block(method, &mut params, head)?,
            _ => {}
        }
        let mut result = methods::call(chain, method, &params, now)?;
        self.sent.retain(|(_, at)| at.elapsed() < FLASHBLOCK);
        if method == "eth_sendRawTransaction" {
            self.sent.push_back((result.clone(), Instant::now()));
        }
        if method == "eth_getTransactionReceipt" && result.is_object() && quirks.seals_late() {
            result["l1Fee"] = json!(U64::from(quirks.l1_fee));
            if number(&result["blockNumber"]) > Some(head) {
                let is_too_new = self.sent.iter().any(|(hash, _)| params.contains(hash));
                result["blockHash"] = json!(B256::ZERO);
                if !quirks.flash || is_behind || is_too_new {
                    return Ok(Value::Null);
                }
            }
        }
        Ok(result)
    }
}

fn number(tag: &Value) -> Option<u64> {
    U64::deserialize(tag).ok().map(|number| number.to())
}

/// Caps a method's block parameter at `head`. Even `pending` excludes unsealed blocks.
fn cap_block(method: &str, params: &mut Vec<Value>, head: u64) -> RpcResult<()> {
    let at = match method {
        "eth_getBlockByNumber" => 0,
        "eth_call" | "eth_estimateGas" | "eth_feeHistory" => 1,
        "eth_getBalance" | "eth_getCode" | "eth_getTransactionCount" => 1,
        "eth_getStorageAt" => 2,
        _ => return Ok(()),
    };
    params.resize(params.len().max(at + 1), Value::Null);
    match number(&params[at]) {
        Some(block) if block > head => return Err(RpcError::new(NO_BLOCK, "block not found")),
        None if params[at] != "earliest" => params[at] = json!(U64::from(head)),
        _ => {}
    }
    Ok(())
}

/// Rejects a log query whose range is too wide, and silently truncates any other at `head`.
fn limit_log_range(filter: &mut Value, head: u64, quirks: Quirks) -> RpcResult<()> {
    let Some(filter) = filter.as_object_mut().filter(|it| it.contains_key("fromBlock")) else {
        return Ok(());
    };
    let [first, last] = ["fromBlock", "toBlock"].map(|end| filter.get(end).and_then(number));
    let last = last.unwrap_or(head);
    let width = last.saturating_sub(first.unwrap_or(head));
    if let Some(most) = quirks.logs.filter(|most| width > *most) {
        let why = format!("eth_getLogs is limited to a {most} range");
        return Err(RpcError::new(RANGE_TOO_WIDE, why));
    }
    filter.insert("toBlock".to_owned(), json!(U64::from(last.min(head))));
    Ok(())
}
