//! Serves JSON-RPC 2.0 over HTTP: requests, batches and errors.

mod methods;
mod public;
mod quirks;
mod view;

use alloy::primitives::Bytes;
use axum::{
    Json, Router, body,
    extract::State,
    response::{IntoResponse, Response},
    routing::post,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(crate) use self::public::Endpoint;
pub use self::quirks::Quirks;
use crate::{DevChain, chain::SimChain};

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
    params: Option<Vec<Value>>,
}

type RpcResult<T = Value> = Result<T, RpcError>;

#[derive(Debug, Serialize)]
struct RpcError {
    code: i32,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<Bytes>,
}

impl RpcError {
    fn new(code: i32, message: impl ToString) -> Self {
        Self { code, message: message.to_string(), data: None }
    }
}

impl From<anyhow::Error> for RpcError {
    fn from(error: anyhow::Error) -> Self {
        Self::new(REFUSED, format!("{error:#}"))
    }
}

pub(crate) fn router(chain: DevChain) -> Router {
    Router::new().route("/", post(serve)).route("/direct", post(serve_direct)).with_state(chain)
}

async fn serve(State(chain): State<DevChain>, body: body::Bytes) -> Response {
    let answered = async {
        let body = parse(&body)?;
        let respond = |chain: &mut _, endpoint: &mut Endpoint, now| {
            (endpoint.respond(chain, body, now), endpoint.quirks.rtt)
        };
        let (response, rtt) = chain.with(respond).await?;
        if !rtt.is_zero() {
            tokio::time::sleep(rtt).await;
        }
        Ok(response)
    };
    answered.await.unwrap_or_else(|fault| Json(reply(&Value::Null, Err(fault))).into_response())
}

/// Serves the chain without quirks, and also accepts `devnet_setQuirks`.
async fn serve_direct(State(chain): State<DevChain>, body: body::Bytes) -> Json<Value> {
    let answered = async {
        let body = parse(&body)?;
        let respond = |chain: &mut _, endpoint: &mut Endpoint, now| match body["method"].as_str() {
            Some("devnet_setQuirks") => {
                each(body, |it| endpoint.change(&it.params.unwrap_or_default()))
            }
            _ => answer(chain, body, now),
        };
        Ok(chain.with(respond).await?)
    };
    Json(answered.await.unwrap_or_else(|fault| reply(&Value::Null, Err(fault))))
}

fn parse(body: &[u8]) -> RpcResult {
    match serde_json::from_slice(body).map_err(|error| RpcError::new(NOT_JSON, error))? {
        Value::Array(batch) if !(1..=MAX_BATCH).contains(&batch.len()) => {
            Err(RpcError::new(INVALID_REQUEST, format!("a batch has 1 to {MAX_BATCH} requests")))
        }
        body => Ok(body),
    }
}

/// Answers a request, or a batch of them.
pub(crate) fn answer(chain: &mut SimChain, body: Value, now: u64) -> Value {
    each(body, |it| methods::call(chain, &it.method, &it.params.unwrap_or_default(), now))
}

fn each(body: Value, mut call: impl FnMut(Request) -> RpcResult) -> Value {
    let mut one = |body: Value| {
        let request = Request::deserialize(&body).map_err(|e| RpcError::new(INVALID_REQUEST, e));
        reply(&body["id"], request.and_then(&mut call))
    };
    match body {
        Value::Array(batch) => batch.into_iter().map(one).collect(),
        single => one(single),
    }
}

fn reply(id: &Value, result: RpcResult) -> Value {
    match result {
        Ok(result) => json!({ "jsonrpc": "2.0", "id": id, "result": result }),
        Err(error) => json!({ "jsonrpc": "2.0", "id": id, "error": error }),
    }
}
