//! Measures how far a seller's log-probabilities are from a reference's.

use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use futures::{StreamExt, TryStreamExt, stream};
use gpumart_inference::{
    Route,
    fingerprint::{self, Logprobs},
};
use gpumart_net::http::read_body;
use gpumart_protocol::{PeerKey, TokenOffer};
use serde_json::{Value, json};

use super::{link::read_error, proxy::Proxy, settle::TabPayerEnv};
use crate::{
    server::{ModelServer, read_whole},
    wire::MAX_CALL_BYTES,
};

const AT_ONCE: usize = 2;

impl<E: TabPayerEnv> Proxy<E> {
    /// Buys the answers to some random prompts, and returns their mean distance from the reference's.
    pub async fn distance(
        self: &Arc<Self>,
        (seller, offer): (PeerKey, &TokenOffer),
        reference: &ModelServer,
    ) -> anyhow::Result<f64> {
        let unusable = || format!("cannot use the reference at {}", reference.address());
        let served = reference.find(&offer.model).await.with_context(unusable)?;
        let prompts = Vec::from_iter(
            (0..fingerprint::PROMPTS)
                .map(|_| fingerprint::prompt(&served.id, |below| rand::random_range(..below))),
        );
        let one = async |mut prompt: Value| {
            let own = async {
                let answer =
                    read_whole(reference.call(Route::Chat, prompt.to_string().into()).await?)
                        .await?;
                Logprobs::read(&serde_json::from_slice(&answer)?)
                    .context("it gives no log-probabilities")
            };
            let own = own.await.with_context(unusable)?;
            (prompt["model"], prompt["provider"]) =
                (json!(offer.model), json!({ "only": [seller] }));
            let answer = self.call(Route::Chat, prompt.to_string().into()).await;
            if !answer.status().is_success() {
                bail!("the seller gave no answer: {}", read_error(answer).await);
            }
            let answer =
                serde_json::from_slice(&read_body(answer.into_body(), MAX_CALL_BYTES).await?)?;
            Ok(own.distance(
                &Logprobs::read(&answer)
                    .ok_or_else(|| anyhow!("the seller gives no log-probabilities"))?,
            ))
        };
        let distances: Vec<f64> =
            stream::iter(prompts).map(&one).buffer_unordered(AT_ONCE).try_collect().await?;
        Ok(distances.iter().sum::<f64>() / distances.len() as f64)
    }
}
