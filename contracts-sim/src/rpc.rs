//! JSON-RPC 2.0 over HTTP: requests, batches and errors.

mod methods;
mod view;

use alloy::primitives::Bytes;
use axum::{Json, Router, body, extract::State, routing::post};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{DevChain, chain::Chain};

const MAX_BATCH: usize = 1000;

const NOT_JSON: i32 = -32700;
const INVALID_REQUEST: i32 = -32600;
const NO_SUCH_METHOD: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;
const REFUSED: i32 = -32000;
const REVERTED: i32 = 3;

#[derive(Deserialize)]
struct Request {
    method: String,
    #[serde(default)]
    params: Option<Vec<Value>>,
}

#[derive(Debug, Serialize)]
struct Fault {
    code: i32,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<Bytes>,
}

impl Fault {
    fn new(code: i32, message: impl ToString) -> Self {
        Self { code, message: message.to_string(), data: None }
    }
}

impl From<anyhow::Error> for Fault {
    fn from(error: anyhow::Error) -> Self {
        Self::new(REFUSED, format!("{error:#}"))
    }
}

pub(crate) fn router(chain: DevChain) -> Router {
    Router::new().route("/", post(serve)).with_state(chain)
}

async fn serve(State(chain): State<DevChain>, body: body::Bytes) -> Json<Value> {
    let answer = match serde_json::from_slice(&body) {
        Err(error) => Err(Fault::new(NOT_JSON, error)),
        Ok(Value::Array(batch)) if !(1..=MAX_BATCH).contains(&batch.len()) => {
            Err(Fault::new(INVALID_REQUEST, format!("a batch has 1 to {MAX_BATCH} requests")))
        }
        Ok(body) => chain.with(|chain, now| answer(chain, body, now)).await.map_err(Fault::from),
    };
    Json(answer.unwrap_or_else(|fault| reply(&Value::Null, Err(fault))))
}

/// Answers a request, or a batch of them.
pub(crate) fn answer(chain: &mut Chain, body: Value, now: u64) -> Value {
    let mut one = |body: Value| {
        let request = Request::deserialize(&body).map_err(|e| Fault::new(INVALID_REQUEST, e));
        let result = request.and_then(|Request { method, params }| {
            methods::call(chain, &method, &params.unwrap_or_default(), now)
        });
        reply(&body["id"], result)
    };
    match body {
        Value::Array(batch) => batch.into_iter().map(one).collect(),
        single => one(single),
    }
}

fn reply(id: &Value, result: Result<Value, Fault>) -> Value {
    match result {
        Ok(result) => json!({ "jsonrpc": "2.0", "id": id, "result": result }),
        Err(error) => json!({ "jsonrpc": "2.0", "id": id, "error": error }),
    }
}
