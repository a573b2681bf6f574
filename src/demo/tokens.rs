//! The demo's purchase of tokens.

use anyhow::{Context as _, ensure};
use gpumart_buyer_cli::{
    commands::{Context, Models},
    terminal::{fields, note},
};
use gpumart_net::{Home, http::read_json, server::Listener};
use gpumart_tokens::{Route, sell::TokenSeller};
use serde_json::{Value, json};

use super::{echo_and_parse, stand_in};
use crate::{proxy::Proxy, sell::Sell};

const QUESTION: &str = "Which model are you?";
const MAX_ANSWER_BYTES: usize = 64 * 1024;

/// Starts a seller in `home`, and buys one answer from it.
pub(super) async fn sell_and_buy(home: &Home, context: &Context) -> anyhow::Result<TokenSeller> {
    note("\nTokens are sold too. Here a stand-in answers, and no model.\n");
    let listener = Listener::bind("0", &context.network).await?;
    let flags = format!(
        "--url {} --model stand-in --simulated --input-price 2 --output-price 8",
        listener.origin()
    );
    tokio::spawn(listener.serve(stand_in::router()));
    let seller = echo_and_parse::<Sell>("sell", &flags)?.start(home, &context.network).await?;
    note(&(Models::table(&echo_and_parse::<Models>("models", "")?.find(context).await?) + "\n"));

    let buyer = context.buyer().await?;
    let proxy = buyer.proxy(echo_and_parse::<Proxy>("proxy", "--budget 0.10")?.spec()).await?;
    let call =
        json!({ "model": "stand-in", "messages": [{ "role": "user", "content": QUESTION }] });
    let answer = read_json::<Value>(
        proxy.call(Route::Chat, call.to_string().into()).await,
        MAX_ANSWER_BYTES,
    )
    .await;
    ensure!(buyer.stop_proxy(&proxy).await? == 0, "the demo's tab was not settled");
    let (answer, tab) = (answer?, buyer.tabs(0).await?.pop().context("the demo has no tab")?);
    let (money, used) = (tab.settled.context("the demo's tab is open")?.money, tab.record.used);
    note(&fields([
        ("asked", QUESTION.into()),
        ("answer", answer["choices"][0]["message"]["content"].as_str().unwrap_or_default().into()),
        ("tokens", format!("{} in, {} out", used.input, used.output)),
        (
            "charged",
            format!("{} USDC, and {} refunded, by the chain", money.charged, money.refunded),
        ),
    ]));
    Ok(seller)
}
