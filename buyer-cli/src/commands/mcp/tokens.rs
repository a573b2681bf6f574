//! Buys tokens for an agent, out of the same budget as its jobs.

use std::time::Duration;

use anyhow::{Context, ensure};
use gpumart_buyer::{ProxySpec, TokenSelection};
use gpumart_inference::Route;
use gpumart_market::TokenOfferView;
use gpumart_net::http::read_body;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::call::{Answer, MAX_LISTED, ToolCall, pick};

const USUAL_MAX_TOKENS: u64 = 1024;
/// No other call can commit money meanwhile.
const CHAT_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_ANSWER_BYTES: usize = 1 << 20;
const OFFER_FIELDS: [&str; 7] =
    ["model", "quantization", "context", "input_price", "output_price", "min_charge", "country"];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ListModels {
    /// Only the offers of this model
    model: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Chat {
    /// A name from list_models
    model: String,
    /// The user's message. The seller can read it
    prompt: String,
    /// A system message to put before it
    system: Option<String>,
    /// The longest answer: 1024 unless set
    max_tokens: Option<u64>,
    temperature: Option<f64>,
}

impl ToolCall {
    fn sellers(&self) -> TokenSelection {
        TokenSelection { trust: self.agent.trust.clone(), ..TokenSelection::default() }
    }

    pub(super) async fn list_models(self, ListModels { model }: ListModels) -> Answer {
        let offers = self.sellers().offers(&self.agent.context.config(), model.as_deref()).await?;
        let listed = offers
            .into_iter()
            .take(MAX_LISTED)
            .map(|it| pick(&TokenOfferView::from(&it), &OFFER_FIELDS));
        Ok(json!({ "offers": Value::from_iter(listed) }))
    }

    pub(super) async fn chat(self, asked: Chat) -> Answer {
        let start = async || {
            let (labels, tokenizer) = (self.labels(), self.agent.tokenizer.clone());
            let spec =
                ProxySpec { labels, tokenizer, selection: self.sellers(), ..ProxySpec::default() };
            anyhow::Ok((self.buyer.clone(), self.buyer.proxy(spec).await?))
        };
        let (_, proxy) = self.agent.proxy.get_or_try_init(start).await?;
        let said =
            asked.system.map(|it| ("system", it)).into_iter().chain([("user", asked.prompt)]);
        let mut call = json!({
            "model": asked.model,
            "messages": Value::from_iter(said.map(|(role, content)| json!({ "role": role, "content": content }))),
            "max_tokens": asked.max_tokens.unwrap_or(USUAL_MAX_TOKENS),
        });
        asked.temperature.inspect(|it| call["temperature"] = json!(it));

        let turn = self.take_turn().await?;
        proxy.allow(turn.left);
        let answer = timeout(CHAT_TIMEOUT, proxy.call(Route::Chat, call.to_string().into())).await;
        proxy.allow(Default::default());
        drop(turn);
        let answer = answer.ok().context("no seller has answered in time")?;
        let is_good = answer.status().is_success();
        let body: Value =
            serde_json::from_slice(&read_body(answer.into_body(), MAX_ANSWER_BYTES).await?)?;
        ensure!(is_good, "{}", body["error"]["message"].as_str().unwrap_or("the call has failed"));
        let (choice, usage) = (
            &body["choices"][0],
            pick(&body["usage"], &["prompt_tokens", "completion_tokens", "cost"]),
        );
        Ok(
            json!({ "text": choice["message"]["content"], "finish_reason": choice["finish_reason"], "usage": usage }),
        )
    }
}
