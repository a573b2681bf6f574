//! Audits a token seller: compares its model with a reference, and publishes the verdict.

use std::sync::Arc;

use anyhow::Context;
use gpumart_inference::fingerprint::{PROMPTS, Weights};
use gpumart_jobs::ErrorKind;
use gpumart_net::{clock, node_client};
use gpumart_protocol::{Additions, Finding, Label, Level, ModelFinding, Signed, Verdict};
use gpumart_tokens::ModelServer;

use super::named;
use crate::{
    buyer::Buyer,
    event::{AuditReport, Event, Stage},
    handle::Handle,
    tokens::{ProxySpec, TokenSelection},
    trust,
};

impl Buyer {
    /// Buys a few tokens from a seller, compares their log-probabilities with those of `reference`,
    /// and publishes a verdict that is valid for `ttl_s`.
    pub fn audit_model(
        self: &Arc<Self>,
        seller: String,
        reference: ModelServer,
        spec: ProxySpec,
        ttl_s: u64,
    ) -> Handle<Vec<AuditReport>> {
        let buyer = self.clone();
        Handle::spawn(async move |events, stopper| {
            stopper.commit();
            let (verifier, all) = (
                trust::verifier(&buyer.config.home)?,
                TokenSelection::default().offers(&buyer.config, None).await?,
            );
            let provider = named(
                &seller,
                async || Ok(all.iter().map(|it| it.announcement.signer()).collect()),
                "models",
            )
            .await?;
            let listing = all.iter().find(|it| it.announcement.signer() == provider);
            let listing = listing.with_context(|| {
                format!("{provider} sells no tokens now\n  see `gpumart models`")
            })?;
            let (offer, proxy) = (&listing.offer, buyer.proxy(spec).await?);

            events.begin(Stage::Auditing, provider.to_string());
            events.begin(
                Stage::Checking,
                format!(
                    "{PROMPTS} answers of {}, beside those of {}",
                    offer.model,
                    reference.address()
                ),
            );
            let publish = async {
                let distance = proxy.distance((provider, offer), &reference).await?;
                let weights = Weights::at(distance);
                let like = if weights == Weights::OtherModel {
                    "another model's"
                } else {
                    "those of 4-bit weights"
                };
                let failure = format!(
                    "its log-probabilities are {distance:.2} from the reference's, as {like} are"
                );
                let finding = ModelFinding {
                    model: offer.model.clone(),
                    revision: offer.revision.clone(),
                    quantization: offer.quantization.clone(),
                    distance_micros: (distance * 1e6) as u64,
                    weights: Label::lossy(&weights.to_string()),
                };
                let verdict = Verdict {
                    sequence: clock::now_ms(),
                    issued_at: clock::now(),
                    expires_at: clock::now() + ttl_s,
                    provider,
                    host: listing.announcement.host.name.clone(),
                    // A verdict needs a finding on hardware, and this one covers no device.
                    findings: vec![Finding {
                        gpu: Label::lossy("none"),
                        slice: None,
                        vram_mib: 0,
                        count: 0,
                        level: Level::Reported,
                        gops: 0,
                        chips: Vec::new(),
                    }],
                    failure: Some(failure)
                        .filter(|_| !weights.will_do_as(offer.quantization.as_deref())),
                };
                let verdict = Signed::sign_with(
                    &verdict,
                    Additions::default().and(Some(&finding)),
                    &buyer.network().id,
                    &verifier,
                )?;
                node_client::post_verdict(&buyer.market.peer, &verdict)
                    .await
                    .context("cannot publish the verdict")?;
                anyhow::Ok(verdict)
            };
            let verdict = stopper.until_stopped(publish).await;
            events.begin(Stage::Settling, "the charge is claimed, and the rest refunded");
            buyer.stop_proxy(&proxy).await?;
            let verdict = verdict
                .ok_or_else(|| ErrorKind::Stopped.because("interrupted before a verdict"))??;
            let report = AuditReport {
                ok: verdict.failure.is_none(),
                unanswered: None,
                earlier: false,
                charged: proxy.spent(),
                verdict: (&verdict).into(),
            };
            events.send(Event::Audited(report.clone().into()));
            Ok(vec![report])
        })
    }
}
