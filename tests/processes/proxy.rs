//! An RPC server that passes calls on to the chain, and misbehaves when it is told to.

use std::sync::{Arc, Mutex};

use alloy::{consensus::TxEnvelope, eips::Decodable2718, primitives::Bytes};
use axum::{Json, Router, extract::State, http::StatusCode, routing::post};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::{
    chain::http,
    harness::{Market, text},
};

#[derive(Default)]
pub(crate) struct Script {
    /// Calls to turn away with a 429.
    pub(crate) rate_limited: u32,
    /// Transactions to pass on, and then answer as if the connection had broken.
    pub(crate) unanswered: u32,
    /// The same, with the answer that makes a client try again.
    pub(crate) unavailable: u32,
    /// Transactions to accept, and forget.
    pub(crate) forgotten: u32,
    pub(crate) seen: Vec<TxEnvelope>,
    holding: bool,
    held: u32,
}

pub(crate) struct Proxy {
    pub(crate) url: String,
    pub(crate) script: Arc<Mutex<Script>>,
    _runtime: Runtime,
}

impl Proxy {
    pub(crate) fn to(market: &Market) -> Self {
        let (runtime, script) = (Runtime::new().unwrap(), Arc::default());
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = (text(&market.ready["rpc"]).to_owned(), Arc::clone(&script));
        runtime.spawn(
            axum::serve(listener, Router::new().route("/", post(relay)).with_state(state))
                .into_future(),
        );
        Self { url, script, _runtime: runtime }
    }

    pub(crate) fn hold_transactions(&self, holding: bool) {
        self.script.lock().unwrap().holding = holding;
    }

    pub(crate) fn held(&self) -> u32 {
        self.script.lock().unwrap().held
    }
}

async fn relay(
    State((chain, script)): State<(String, Arc<Mutex<Script>>)>,
    Json(call): Json<Value>,
) -> Result<Json<Value>, StatusCode> {
    let spend = |pick: fn(&mut Script) -> &mut u32| {
        let script = &mut *script.lock().unwrap();
        let left = pick(script).checked_sub(1);
        left.inspect(|left| *pick(script) = *left).is_some()
    };
    if spend(|script| &mut script.rate_limited) {
        return Err(StatusCode::TOO_MANY_REQUESTS);
    }
    let is_transaction = call["method"] == "eth_sendRawTransaction";
    if is_transaction {
        let transaction =
            TxEnvelope::decode_2718_exact(&text(&call["params"][0]).parse::<Bytes>().unwrap())
                .unwrap();
        let hash = *transaction.tx_hash();
        script.lock().unwrap().seen.push(transaction);
        if spend(|script| &mut script.forgotten) {
            return Ok(Json(json!({ "jsonrpc": "2.0", "id": call["id"], "result": hash })));
        }
        while script.lock().unwrap().holding {
            script.lock().unwrap().held += 1;
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    }
    let answer = async { http().post(chain).json(&call).send().await?.json().await }.await;
    if is_transaction && spend(|script| &mut script.unanswered) {
        return Err(StatusCode::BAD_GATEWAY);
    }
    if is_transaction && spend(|script| &mut script.unavailable) {
        return Err(StatusCode::SERVICE_UNAVAILABLE);
    }
    answer.map(Json).map_err(|_| StatusCode::BAD_GATEWAY)
}
