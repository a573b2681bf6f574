//! Measures how far a seller's log-probabilities are from a reference's.

use std::sync::Arc;

use anyhow::{Context, bail};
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

/// llama.cpp gives no log-probabilities for a token that is part of a character, so some prompts are replaced.
const MAX_SKIPPED: usize = 16;

fn read(answer: &[u8]) -> Option<Logprobs> {
    Logprobs::read(&serde_json::from_slice(answer).ok()?)
}

impl<E: TabPayerEnv> Proxy<E> {
    /// Buys the answers to some random prompts, and returns their mean distance from the reference's.
    pub async fn distance(
        self: &Arc<Self>,
        (seller, offer): (PeerKey, &TokenOffer),
        reference: &ModelServer,
    ) -> anyhow::Result<f64> {
        let unusable = || format!("cannot use the reference at {}", reference.address());
        let served = reference.find(&offer.model).await.with_context(unusable)?;
        let one = async |mut prompt: Value| {
            let own = async {
                read_whole(reference.call(Route::Chat, false, prompt.to_string().into()).await?)
                    .await
            };
            let Some(own) = read(&own.await.with_context(unusable)?) else {
                return Ok(Err("reference"));
            };
            (prompt["model"], prompt["provider"]) =
                (json!(offer.model), json!({ "only": [seller] }));
            let answer = self.call(Route::Chat, prompt.to_string().into()).await;
            if !answer.status().is_success() {
                bail!("the seller gave no answer: {}", read_error(answer).await);
            }
            let theirs = read(&read_body(answer.into_body(), MAX_CALL_BYTES).await?);
            Ok(theirs.map(|it| own.distance(&it)).ok_or("seller"))
        };
        let (mut distances, mut skipped) = (Vec::new(), 0);
        while distances.len() < fingerprint::PROMPTS {
            match one(fingerprint::prompt(&served.id, |below| rand::random_range(..below))).await? {
                Ok(distance) => distances.push(distance),
                Err(_) if skipped < MAX_SKIPPED => skipped += 1,
                Err(side) => bail!("the {side} gives no log-probabilities"),
            }
        }
        Ok(distances.iter().sum::<f64>() / distances.len() as f64)
    }
}
