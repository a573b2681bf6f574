//! The one error format of the node's API and the lease API.

use std::fmt;

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use gpumart_protocol::printable;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

const MAX_ERROR_BYTES: usize = 64 * 1024;

/// An error response. Its body is `{"error": {"code": …, "message": …}}`.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    /// The HTTP status.
    pub status: StatusCode,
    /// A machine-readable error code.
    pub code: String,
    message: String,
    /// If a lease is refused as too long, the longest that would be accepted.
    pub most_seconds: Option<u64>,
}

impl ApiError {
    /// An error with any status.
    pub fn new(status: StatusCode, code: &str, message: impl ToString) -> Self {
        let (code, message) = (printable(code), printable(&message.to_string()));
        Self { status, code, message, most_seconds: None }
    }

    /// A 400.
    pub fn bad_request(code: &str, message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message)
    }

    /// A 404.
    pub fn not_found(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", message)
    }

    /// A 409: the request is valid, but not in the current state.
    pub fn conflict(code: &str, message: impl ToString) -> Self {
        Self::new(StatusCode::CONFLICT, code, message)
    }

    /// The 409 for a call on a lease that has ended.
    pub fn ended() -> Self {
        Self::conflict("ended", "the lease has ended")
    }

    /// The 408 for a request whose body stopped arriving, which the client can send again.
    pub fn interrupted(message: impl ToString) -> Self {
        Self::new(StatusCode::REQUEST_TIMEOUT, "interrupted", message)
    }

    /// Whether an error is the server's answer to a request, which would be the same again.
    pub fn is_refusal(error: &anyhow::Error) -> bool {
        error.downcast_ref().is_some_and(|it: &Self| it.status != StatusCode::REQUEST_TIMEOUT)
    }

    /// A 413.
    pub fn oversized(message: impl ToString) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "oversized", message)
    }

    /// A 500. The cause can name local files, so it is only logged.
    pub fn internal(cause: impl fmt::Display) -> Self {
        tracing::error!("a request failed: {cause:#}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", "the server failed; see its log")
    }

    /// Returns a successful response unchanged, and parses the error in any other.
    pub async fn check(answer: Response) -> Result<Response, Self> {
        let status = answer.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(answer);
        }
        let body = super::read_body(answer.into_body(), MAX_ERROR_BYTES).await.unwrap_or_default();
        let error = &serde_json::from_slice::<Value>(&body).unwrap_or_default()["error"];
        let message = error["message"].as_str().map_or(format!("HTTP {status}"), str::to_owned);
        let refusal = Self::new(status, error["code"].as_str().unwrap_or("unknown"), message);
        Err(Self { most_seconds: error["most_seconds"].as_u64(), ..refusal })
    }
}

/// The body of every answer that is not a success.
#[derive(Serialize, ToSchema)]
pub(super) struct Refusal {
    error: Cause,
}

#[derive(Serialize, ToSchema)]
struct Cause {
    /// A machine-readable error code.
    code: String,
    /// A human-readable message.
    message: String,
    /// For a lease that a quota refuses as too long, the longest that it allows.
    #[serde(skip_serializing_if = "Option::is_none")]
    most_seconds: Option<u64>,
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let Self { code, message, most_seconds, .. } = self;
        let body = Refusal { error: Cause { code, message, most_seconds } };
        (self.status, Json(body)).into_response()
    }
}
