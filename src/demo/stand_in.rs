//! Stands in for a model's server, so that the demo can sell tokens. Its answer says what it is.

use axum::{
    Json, Router,
    response::{IntoResponse, Response},
    routing::post,
};
use serde_json::{Value, json};

const ANSWER: &str = "I am a stand-in, and no model. Whatever you ask, I answer with these words.";

pub(super) fn router() -> Router {
    Router::new().route("/v1/chat/completions", post(chat))
}

/// A word counts as a token.
async fn chat(Json(call): Json<Value>) -> Response {
    let most = call["max_tokens"].as_u64().map_or(usize::MAX, |it| it as usize);
    let words = Vec::from_iter(ANSWER.split_inclusive(' ').take(most));
    let texts =
        call["messages"].as_array().into_iter().flatten().filter_map(|it| it["content"].as_str());
    let usage = json!({ "prompt_tokens": texts.flat_map(str::split_whitespace).count(), "completion_tokens": words.len() });
    let is_streamed = call["stream"] == true;
    let (object, part) = if is_streamed {
        ("chat.completion.chunk", "delta")
    } else {
        ("chat.completion", "message")
    };
    let choice = json!({ "index": 0, part: { "role": "assistant", "content": words.concat() }, "finish_reason": "stop" });
    let answer = json!({ "id": "stand-in", "object": object, "created": 0, "choices": [choice], "usage": usage });
    match is_streamed {
        true => {
            ([("content-type", "text/event-stream")], format!("data: {answer}\n\ndata: [DONE]\n\n"))
                .into_response()
        }
        false => Json(answer).into_response(),
    }
}
