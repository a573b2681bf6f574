//! A stand-in for a model's server, whose tokens are words.
//!
//! Like llama.cpp, it opens a stream with an event that has only a role, states usage only if asked
//! to, adds fields of its own, and has routes that no buyer should reach.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use axum::{
    Json, Router,
    body::Body,
    extract::{DefaultBodyLimit, State},
    http::{StatusCode, Uri},
    response::{IntoResponse, Response},
    routing::{get, post},
    serve::ListenerExt,
};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::{net::TcpListener, runtime::Runtime, time::sleep};

use crate::harness::{Daemon, Market};

pub(crate) const CONTEXT: u64 = 2048;
/// Every word is this tokenizer's one token.
const TOKENIZER: &str = r#"{"version": "1.0", "added_tokens": [], "normalizer": null,
  "pre_tokenizer": {"type": "WhitespaceSplit"}, "post_processor": null, "decoder": null,
  "model": {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "@@",
    "max_input_chars_per_word": 100, "vocab": {"[UNK]": 0}}}"#;
const TEMPLATE: &str =
    "{% for it in messages %}<{{ it.role }}> {{ it.content }} {% endfor %}<assistant>";

/// How it behaves, and what it has seen.
#[derive(Default)]
pub(crate) struct Knobs {
    /// By how much it overstates its answers' tokens.
    pub(crate) inflation_percent: u64,
    /// It holds each answer after this many tokens.
    pub(crate) holds_at: Option<u64>,
    pub(crate) stops_at: Option<u64>,
    /// It makes each event this much longer, so that a stream fills the buffers on its way.
    pub(crate) padding: usize,
    pub(crate) token_time: Duration,
    pub(crate) fails: bool,
    /// What it takes from each log-probability.
    pub(crate) drift: f64,
    pub(crate) calls: u64,
    pub(crate) streams_open: u64,
    pub(crate) last_call: Value,
    pub(crate) other_paths: Vec<String>,
}

type Shared = Arc<Mutex<Knobs>>;

pub(crate) struct StandIn {
    pub(crate) url: String,
    knobs: Shared,
    _runtime: Runtime,
}

impl StandIn {
    pub(crate) fn start() -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let (listener, knobs) =
            (runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap(), Shared::default());
        let url = format!("http://{}", listener.local_addr().unwrap());
        let models =
            json!({ "data": [{ "id": "/srv/weights.gguf", "meta": { "n_ctx": CONTEXT } }] });
        let other = async |State(knobs): State<Shared>, uri: Uri| {
            knobs.lock().unwrap().other_paths.push(uri.path().into());
            Json(json!({ "total_slots": 8 }))
        };
        let router = Router::new()
            .route("/v1/models", get(async move || Json(models)))
            .route("/v1/chat/completions", post(answer))
            .route("/v1/completions", post(answer))
            .route("/v1/embeddings", post(answer))
            .fallback(other)
            .layer(DefaultBodyLimit::disable())
            .with_state(knobs.clone());
        let listener = listener.tap_io(|it| it.set_nodelay(true).unwrap());
        runtime.spawn(async { axum::serve(listener, router).await });
        Self { url, knobs, _runtime: runtime }
    }

    pub(crate) fn knobs(&self) -> MutexGuard<'_, Knobs> {
        self.knobs.lock().unwrap()
    }
}

struct OpenStream(Shared);

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.lock().unwrap().streams_open -= 1;
    }
}

async fn await_token(knobs: &Shared, number: u64) {
    while knobs.lock().unwrap().holds_at.is_some_and(|at| number >= at) {
        sleep(Duration::from_millis(10)).await;
    }
    let time = knobs.lock().unwrap().token_time;
    if !time.is_zero() {
        sleep(time).await;
    }
}

/// Each answer has as many words as its call allows.
async fn answer(State(knobs): State<Shared>, Json(call): Json<Value>) -> Response {
    let words = |text: &Value| text.as_str().map_or(0, |it| it.split_whitespace().count() as u64);
    let chat = call["messages"]
        .as_array()
        .map(|all| all.iter().map(|it| words(&it["content"]) + 1).sum::<u64>() + 1);
    let input = chat.unwrap_or(words(&call["prompt"]) + words(&call["input"]));
    let output = call["max_tokens"]
        .as_u64()
        .unwrap_or(0)
        .min(knobs.lock().unwrap().stops_at.unwrap_or(u64::MAX));
    let (fails, percent, drift) = {
        let mut knobs = knobs.lock().unwrap();
        (knobs.calls, knobs.last_call) = (knobs.calls + 1, call.clone());
        (knobs.fails, knobs.inflation_percent, knobs.drift)
    };
    if fails {
        return (
            StatusCode::INTERNAL_SERVER_ERROR,
            Json(json!({ "error": { "code": 500, "message": format!("cannot parse {call}") } })),
        )
            .into_response();
    } else if input >= CONTEXT {
        let error = json!({ "code": 400, "type": "exceed_context_size_error", "message": "it exceeds the context size" });
        return (StatusCode::BAD_REQUEST, Json(json!({ "error": error }))).into_response();
    }
    // One that inflates stops short, since no call is billed past its limit.
    let output = output * 100 / (100 + percent);
    let usage =
        json!({ "prompt_tokens": input, "completion_tokens": output * (100 + percent) / 100 });
    let wrap = |choices: Value| json!({ "id": "1", "object": "answer", "model": "/srv/weights.gguf", "choices": choices, "timings": {} });
    let say = move |part: &str, text: String, end: Option<&str>| match chat {
        Some(_) => wrap(
            json!([{ "index": 0, part: { "role": "assistant", "content": text }, "finish_reason": end }]),
        ),
        None => wrap(json!([{ "index": 0, "text": text, "finish_reason": end }])),
    };
    if call["input"].is_string() {
        return Json(json!({ "object": "list", "data": [{ "index": 0, "embedding": [0.25, -1.0] }], "usage": usage })).into_response();
    } else if call["stream"] != true {
        for number in 0..output {
            await_token(&knobs, number).await;
        }
        let mut whole = say("message", " word".repeat(output as usize), Some("length"));
        if let Some(count) = call["top_logprobs"].as_u64() {
            let top = (0..count)
                .map(|at| json!({ "token": at.to_string(), "logprob": -1.0 - at as f64 - drift }));
            whole["choices"][0]["logprobs"] =
                json!({ "content": [{ "top_logprobs": Vec::from_iter(top) }] });
        }
        whole["usage"] = usage;
        return Json(whole).into_response();
    }
    knobs.lock().unwrap().streams_open += 1;
    let open = Arc::new(OpenStream(knobs));
    let tokens = stream::iter(0..output).then(move |number| {
        let open = open.clone();
        async move {
            await_token(&open.0, number).await;
            let mut event = say("delta", " word".into(), None);
            event["id"] = json!("1".repeat(1 + open.0.lock().unwrap().padding));
            event
        }
    });
    let stated = (call["stream_options"]["include_usage"] == true)
        .then(|| json!({ "choices": [], "usage": usage }));
    let last =
        stream::iter([say("delta", String::new(), Some("length"))].into_iter().chain(stated));
    let events = stream::iter([say("delta", String::new(), None)])
        .chain(tokens)
        .chain(last)
        .map(|it| it.to_string());
    let events = events
        .chain(stream::iter(["[DONE]".into()]))
        .map(|it| Ok::<_, Infallible>(format!("data: {it}\n\n")));
    ([("content-type", "text/event-stream")], Body::from_stream(events)).into_response()
}

impl Market {
    /// Writes the stand-in's tokenizer, and returns the flag that names it.
    pub(crate) fn words(&self) -> &'static str {
        if !self.path("words").exists() {
            self.write("words/tokenizer.json", TOKENIZER);
            self.write(
                "words/tokenizer_config.json",
                json!({ "chat_template": TEMPLATE }).to_string(),
            );
        }
        "--tokenizer words"
    }

    pub(crate) fn sell(&self, home: &str, server: &StandIn, flags: &str) -> Daemon {
        Daemon::start(self.spawn(home, &format!("sell --json --url {} {flags}", server.url)))
    }
}
