//! A client of an OpenAI-style server: the one that a seller sells, or an audit's reference.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use axum::{
    body::Body,
    http::{StatusCode, header},
};
use gpumart_inference::Route;
use gpumart_net::http::read_body;
use gpumart_protocol::printable;
use reqwest::{Client, RequestBuilder, Response, redirect::Policy};
use serde_json::Value;
use url::Url;

use crate::{
    error::CallError,
    wire::{CALL_TIMEOUT, MAX_ANSWER_BYTES, SILENCE_TIMEOUT},
};

const ASK_TIMEOUT: Duration = Duration::from_secs(10);
/// Under the five seconds after which uvicorn and llama.cpp close an idle connection.
const KEEP_ALIVE: Duration = Duration::from_secs(4);
const MAX_SHORT_BYTES: usize = 1 << 20;

/// An OpenAI-style server.
#[derive(Clone)]
pub struct ModelServer {
    base: Url,
    key: Option<String>,
    client: Client,
}

/// What a server says of one of its models.
#[derive(Debug)]
pub(crate) struct Served {
    /// The name that the server knows it by.
    pub(crate) id: String,
    pub(crate) context: Option<u64>,
    pub(crate) slots: Option<u64>,
}

impl ModelServer {
    /// Takes its base URL, to which `/v1` is added if it has no path. It makes no request.
    pub fn new(url: &str, key: Option<String>) -> anyhow::Result<Self> {
        let url = if url.contains("://") {
            url.trim().to_owned()
        } else {
            format!("http://{}", url.trim())
        };
        let base = Url::parse(&url)
            .ok()
            .filter(|it| it.has_host() && matches!(it.scheme(), "http" | "https"));
        let mut base =
            base.context("the server's address must be like http://127.0.0.1:8000/v1")?;
        let path = base.path().trim_end_matches('/');
        let path = Route::ALL
            .iter()
            .find_map(|it| path.strip_suffix(it.path()))
            .unwrap_or(path)
            .to_owned();
        base.set_path(if path.is_empty() { "/v1" } else { &path });
        // Prompts go to this address alone.
        let client = Client::builder()
            .no_proxy()
            .redirect(Policy::none())
            .http1_only()
            .pool_idle_timeout(KEEP_ALIVE);
        let client =
            client.connect_timeout(ASK_TIMEOUT).read_timeout(SILENCE_TIMEOUT).timeout(CALL_TIMEOUT);
        Ok(Self { base, key: key.filter(|it| !it.is_empty()), client: client.build()? })
    }

    /// Its address without any password or query, for messages.
    pub fn address(&self) -> String {
        self.base.origin().ascii_serialization() + self.base.path()
    }

    fn url(&self, route: &str) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("{}{route}", self.base.path()));
        url
    }

    async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let sent = self.key.iter().fold(request, RequestBuilder::bearer_auth).send().await;
        sent.map_err(|why| {
            anyhow!("it does not answer: {}", anyhow::Error::new(why.without_url()).root_cause())
        })
    }

    /// Gets a route's JSON, which is null if the server has no such route.
    async fn get(&self, route: &str) -> anyhow::Result<Value> {
        let answer = self.send(self.client.get(self.url(route)).timeout(ASK_TIMEOUT)).await?;
        match answer.status() {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => bail!("it needs another API key"),
            StatusCode::NOT_FOUND
            | StatusCode::METHOD_NOT_ALLOWED
            | StatusCode::NOT_IMPLEMENTED => Ok(Value::Null),
            status if !status.is_success() => bail!("it answers {status}"),
            _ => Ok(serde_json::from_slice(&read_short(answer).await).unwrap_or_default()),
        }
    }

    /// Checks that it answers.
    pub(crate) async fn ping(&self) -> anyhow::Result<()> {
        self.get("/models").await.map(drop)
    }

    /// Finds a model among those that it lists. If it lists only one, that is taken to be it.
    pub(crate) async fn find(&self, model: &str) -> anyhow::Result<Served> {
        let listed = self.get("/models").await?;
        let all = listed["data"].as_array().map_or(&[][..], Vec::as_slice);
        let named = all
            .iter()
            .find(|it| it["id"].as_str().is_some_and(|it| it.eq_ignore_ascii_case(model)));
        let names =
            || printable(&Vec::from_iter(all.iter().filter_map(|it| it["id"].as_str())).join(", "));
        ensure!(named.is_some() || all.len() <= 1, "it has no model {model}, but {}", names());
        let found = named.or(all.first()).unwrap_or(&Value::Null);
        // The first is vLLM's and SGLang's field, and the others are llama.cpp's.
        let props = self.get("/../props").await.unwrap_or_default();
        let contexts = [
            &found["max_model_len"],
            &found["meta"]["n_ctx"],
            &props["default_generation_settings"]["n_ctx"],
        ];
        Ok(Served {
            id: found["id"].as_str().unwrap_or(model).to_owned(),
            context: contexts.into_iter().find_map(Value::as_u64),
            slots: props["total_slots"].as_u64(),
        })
    }

    /// Sends a call. Only a fault of the call itself is passed on in the server's own words.
    pub(crate) async fn call(
        &self,
        route: Route,
        is_streamed: bool,
        body: Vec<u8>,
    ) -> Result<Response, CallError> {
        let request = self
            .client
            .post(self.url(route.path()))
            .header(header::CONTENT_TYPE, "application/json");
        // llama.cpp closes a connection after a stream, though it says that it will not.
        let request =
            if is_streamed { request.header(header::CONNECTION, "close") } else { request };
        let answer = self.send(request.body(body)).await.map_err(|_| failed("does not answer"))?;
        match answer.status() {
            status if status.is_success() => Ok(answer),
            StatusCode::TOO_MANY_REQUESTS => Err(CallError::busy()),
            StatusCode::NOT_FOUND | StatusCode::NOT_IMPLEMENTED => Err(Self::lacks(route)),
            status => {
                let error = CallError::read(status, &read_short(answer).await);
                Err(if error.blames_call() { error } else { failed(&format!("answers {status}")) })
            }
        }
    }

    pub(crate) const NO_ROUTE: &str = "unsupported_route";

    pub(crate) fn lacks(route: Route) -> CallError {
        let message = format!("the model's server does not answer at {}", route.path());
        CallError::new(StatusCode::BAD_REQUEST, Self::NO_ROUTE, message)
    }
}

pub(crate) fn failed(how: &str) -> CallError {
    CallError::new(StatusCode::BAD_GATEWAY, "server_failed", format!("the model's server {how}"))
}

async fn read_short(answer: Response) -> axum::body::Bytes {
    read_body(Body::new(reqwest::Body::from(answer)), MAX_SHORT_BYTES).await.unwrap_or_default()
}

/// Reads an answer that is not streamed.
pub(crate) async fn read_whole(answer: Response) -> Result<axum::body::Bytes, CallError> {
    axum::body::to_bytes(Body::new(reqwest::Body::from(answer)), MAX_ANSWER_BYTES)
        .await
        .map_err(|_| failed("broke off"))
}
