//! `gpumart proxy`.

use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use gpumart_buyer::{ProxySpec, new_api_key};
use gpumart_buyer_cli::commands::{Context, SellerFlags, parse_label};
use gpumart_net::{raise_file_limit, server::Listener};
use gpumart_protocol::{Label, Usdc};
use gpumart_tokens::TokenizerFolder;
use serde_json::json;

use crate::daemon;

/// Buy tokens for any OpenAI client, through a local address, within a budget
#[derive(Debug, Args)]
#[command(
    after_help = "The seller of a call reads its prompt.\n\nExample:\n  gpumart proxy --budget 5 --port 8400 --max-price 0.50"
)]
pub(crate) struct Proxy {
    /// The most USDC that it spends, until it is stopped
    #[arg(long, value_name = "USDC", allow_negative_numbers = true)]
    budget: Usdc,
    /// Label its tabs, for `gpumart costs`
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(Label, Label)>,
    /// Its address on this machine [default: a free port on loopback]
    #[arg(short, long, visible_alias = "listen", value_name = "[HOST:]PORT")]
    port: Option<String>,
    /// The key that clients must send [default: a random one]
    #[arg(long, value_name = "KEY", env = "GPUMART_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// A folder with the tokenizer.json and chat template to check bills by, or `none` to only estimate [default: from Hugging Face]
    #[arg(long, value_name = "[MODEL=]DIR")]
    tokenizer: Vec<TokenizerFolder>,
    /// Only sellers that begin 95% of their answers within this time, such as 800ms
    #[arg(long, value_name = "TIME", value_parser = latency)]
    max_latency: Option<Duration>,
    #[command(flatten)]
    sellers: SellerFlags,
}

/// A bare number is in seconds.
fn latency(text: &str) -> anyhow::Result<Duration> {
    let seconds = text.trim().parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    let time = seconds.map_or_else(|| humantime::parse_duration(text.trim()), Ok)?;
    ensure!(
        (Duration::from_millis(1)..=Duration::from_secs(600)).contains(&time),
        "it must be from 1ms to 10m"
    );
    Ok(time)
}

impl Proxy {
    pub(crate) fn spec(&self) -> ProxySpec {
        ProxySpec {
            budget: self.budget,
            labels: self.label.iter().cloned().collect(),
            selection: self.sellers.clone().into(),
            max_latency: self.max_latency,
            tokenizer: self.tokenizer.clone(),
        }
    }

    pub(crate) async fn run(self, context: &Context) -> anyhow::Result<()> {
        raise_file_limit();
        let listener = Listener::bind(self.port.as_deref().unwrap_or("0"), &context.network)
            .await?
            .open_to_all();
        let buyer = context.buyer().await?;
        let (proxy, budget, url) =
            (buyer.proxy(self.spec()).await?, self.budget, listener.origin() + "/v1");
        let stated = self.api_key.map(|it| it.trim().to_owned()).filter(|it| !it.is_empty());
        let api_key = stated.unwrap_or_else(new_api_key);
        let banner = format!(
            "It spends up to {budget} USDC. The seller of a call reads its prompt. For OpenAI's clients:\n  export OPENAI_BASE_URL={url} OPENAI_API_KEY={api_key}"
        );
        let serving = tokio::spawn(listener.serve(proxy.router(&api_key)));
        daemon::ready(
            &json!({ "url": url, "api_key": api_key, "budget": budget }),
            &banner,
            context.json,
        )?
        .await;
        let unsettled = buyer.stop_proxy(&proxy).await?;
        serving.abort();
        tracing::info!("its calls have cost {} USDC", proxy.spent());
        if unsettled > 0 {
            tracing::warn!(
                "{unsettled} tabs are not settled yet: the engine sees to them, and `gpumart wallet` shows what is in escrow"
            );
        }
        Ok(())
    }
}
