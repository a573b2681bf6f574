//! A call's refusal or failure, in the shape that OpenAI's clients read.

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use gpumart_inference::BadCall;
use gpumart_net::http::ApiError;
use gpumart_protocol::printable;
use serde_json::{Value, json};

const MAX_CODE_BYTES: usize = 80;
/// How vLLM refuses a prompt that is too long, and llama.cpp a text that is too long to embed.
const TOO_LONG: [&str; 2] = ["maximum context length", "is too large to process"];

/// Why a call got no answer. Its message may quote the call, so only its code is ever logged.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct CallError {
    /// The HTTP status.
    pub status: StatusCode,
    /// OpenAI's code for it if there is one, or else ours or x402's.
    pub code: String,
    param: Option<String>,
    message: String,
}

impl CallError {
    pub(crate) const CONTEXT: &str = "context_length_exceeded";
    const SPENT: &str = "insufficient_quota";

    /// An error with any status.
    pub fn new(status: StatusCode, code: &str, message: impl ToString) -> Self {
        let is_word = code.len() <= MAX_CODE_BYTES
            && code.bytes().all(|it| it.is_ascii_lowercase() || it == b'_');
        let code = if is_word { code } else { "unknown" }.to_owned();
        Self { status, code, param: None, message: printable(&message.to_string()) }
    }

    /// The call could not be served now, through no fault of its own.
    pub fn unavailable(code: &str, message: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, code, message)
    }

    pub(crate) fn cancelled() -> Self {
        Self::unavailable("cancelled", "the call was cut short")
    }

    pub(crate) fn busy() -> Self {
        Self::new(
            StatusCode::TOO_MANY_REQUESTS,
            "rate_limit_exceeded",
            "the seller has too many calls waiting",
        )
    }

    pub(crate) fn spent(message: impl ToString) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, Self::SPENT, message)
    }

    pub(crate) fn no_model(message: impl ToString) -> Self {
        Self {
            param: Some("model".into()),
            ..Self::new(StatusCode::NOT_FOUND, "model_not_found", message)
        }
    }

    /// Whether the buyer's money is what stops it.
    pub fn is_spent(&self) -> bool {
        self.code == Self::SPENT
    }

    /// Whether the call itself is said to be at fault.
    pub(crate) fn blames_call(&self) -> bool {
        matches!(self.status.as_u16(), 400 | 413 | 422)
    }

    /// Reads another server's error. Some put its fields under `error`, and some at the top.
    pub(crate) fn read(status: StatusCode, body: &[u8]) -> Self {
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        let error = body.get("error").unwrap_or(&body);
        let message = error["message"]
            .as_str()
            .or(error.as_str())
            .map_or(format!("HTTP {status}"), Into::into);
        let is_too_long = error["type"] == "exceed_context_size_error"
            || TOO_LONG.iter().any(|it| message.contains(it));
        let status = if is_too_long { StatusCode::BAD_REQUEST } else { status };
        let code = if is_too_long {
            Self::CONTEXT
        } else {
            error["code"].as_str().unwrap_or("invalid_value")
        };
        // A seller must not be able to tell a client that its budget is spent.
        let code = if code == Self::SPENT { "quota" } else { code };
        Self { param: error["param"].as_str().map(printable), ..Self::new(status, code, message) }
    }

    pub(crate) fn json(&self) -> Value {
        let kind = match self.status.as_u16() {
            _ if self.is_spent() => Self::SPENT,
            402 => "payment_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }
}

impl From<BadCall> for CallError {
    fn from(BadCall { code, param, message }: BadCall) -> Self {
        Self { param, ..Self::new(StatusCode::BAD_REQUEST, code, message) }
    }
}

impl From<ApiError> for CallError {
    fn from(error: ApiError) -> Self {
        Self::new(error.status, &error.code, &error)
    }
}

impl IntoResponse for CallError {
    fn into_response(self) -> Response {
        // OpenAI's clients would retry each 429.
        let advice = self.is_spent().then_some([("x-should-retry", "false")]);
        (self.status, advice, Json(self.json())).into_response()
    }
}
