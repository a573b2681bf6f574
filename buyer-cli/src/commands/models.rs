//! `gpumart models`.

use std::time::Duration;

use anyhow::Context as _;
use clap::Args;
use gpumart_buyer::{Fit, ModelSpec, TokenSelection, describe};
use gpumart_market::TokenOfferView;
use gpumart_protocol::Usdc;
use serde::Serialize;

use super::{Context, token_flags::SellerFlags};
use crate::terminal::{fitted_table, hanging, note, or_dash, print, print_json, short_key};

const SIZING_TIMEOUT: Duration = Duration::from_secs(15);

/// List the models whose tokens are on sale, and say when renting is cheaper
#[derive(Debug, Args)]
#[command(after_help = "Examples:\n  gpumart models\n  gpumart models Qwen/Qwen3-8B --region EU")]
pub struct Models {
    /// Only this model, as NAME or NAME@REVISION. It is also compared with renting a card for it
    model: Option<String>,
    /// Work out the model's memory from this id, folder or GGUF file, if its name is no id on Hugging Face
    #[arg(long, value_name = "MODEL", requires = "model")]
    size_from: Option<String>,
    #[command(flatten)]
    sellers: SellerFlags,
}

/// A row of `gpumart models`.
#[derive(Debug, Serialize)]
pub struct ModelRow {
    #[serde(flatten)]
    offer: TokenOfferView,
    break_even: Option<BreakEven>,
}

/// The cheapest hardware for a model, and the steady use at which it costs as much as an offer's tokens.
#[derive(Debug, Serialize)]
struct BreakEven {
    #[serde(flatten)]
    rent: Fit,
    tokens_per_hour: u64,
}

impl BreakEven {
    fn of(rent: &Fit, offer: &TokenOfferView) -> Option<Self> {
        let tokens = (u128::from(rent.price_per_hour?) * 1_000_000)
            .checked_div(offer.prices.blended().into())?;
        Some(Self { rent: rent.clone(), tokens_per_hour: tokens.try_into().ok()? })
    }
}

impl Models {
    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        context.revive_engine().await;
        let rows = self.find(context).await?;
        if rows.is_empty() {
            note(match self.model {
                Some(_) => {
                    "Nobody sells that model on those terms now. `gpumart models` lists all."
                }
                None => "No seller of tokens was found. `gpumart sell` makes you one.",
            });
        }
        if context.json {
            return print_json(&rows);
        }
        if rows.is_empty() { Ok(()) } else { print(&Self::table(&rows)) }
    }

    /// Fetches, verifies and ranks the offers.
    pub async fn find(&self, context: &Context) -> anyhow::Result<Vec<ModelRow>> {
        let mut found = TokenSelection::from(self.sellers.clone())
            .offers(&context.config(), self.model.as_deref())
            .await?;
        found.sort_by_key(|it| it.offer.model.to_lowercase());
        let mut rent = None;
        if let Some(best) = found.first().filter(|_| self.model.is_some()) {
            let fit =
                tokio::time::timeout(SIZING_TIMEOUT, self.cheapest_fit(context, &best.offer)).await;
            let fit = fit.context("sizing it takes too long").flatten();
            rent = fit
                .inspect_err(|why| note(&format!("It is not compared with renting: {why:#}")))
                .ok();
        }
        let row = |offer: TokenOfferView| ModelRow {
            break_even: rent.as_ref().and_then(|it| BreakEven::of(it, &offer)),
            offer,
        };
        Ok(found.iter().map(|it| row(it.into())).collect())
    }

    async fn cheapest_fit(
        &self,
        context: &Context,
        offer: &gpumart_protocol::TokenOffer,
    ) -> anyhow::Result<Fit> {
        let named =
            self.size_from.clone().or(offer.model.contains('/').then(|| offer.model.to_string()));
        let model = named.context("its name is no id on Hugging Face, so pass --size-from")?;
        let quantization = self.sellers.quantization.first().cloned();
        let estimate =
            ModelSpec { model, context: self.sellers.context, concurrency: None, quantization }
                .estimate()
                .await?;
        Fit::on_offer(&estimate, &context.config())
            .await?
            .into_iter()
            .next()
            .context("no card that it fits is on offer now")
    }

    /// Formats the offers as a table, leaving out the columns that are empty for all of them.
    pub fn table(rows: &[ModelRow]) -> String {
        let mut cells = vec![Vec::new(); rows.len() + 1];
        let mut column = |head: &str, cell: &dyn Fn(&TokenOfferView) -> Option<String>| {
            if rows.iter().any(|it| cell(&it.offer).is_some()) {
                let all = [head.to_owned()]
                    .into_iter()
                    .chain(rows.iter().map(|it| or_dash(cell(&it.offer))));
                cells.iter_mut().zip(all).for_each(|(row, cell)| row.push(cell));
            }
        };
        column("MODEL", &|it| Some(it.model.to_string()));
        column("REVISION", &|it| it.revision.as_ref().map(|it| it.chars().take(12).collect()));
        column("WEIGHTS", &|it| it.quantization.as_ref().map(ToString::to_string));
        column("CONTEXT", &|it| Some(it.context.to_string()));
        column("IN/M", &|it| Some(it.prices.input_price.to_string()));
        column("CACHED/M", &|it| {
            (it.prices.cached_input_price < it.prices.input_price)
                .then(|| it.prices.cached_input_price.to_string())
        });
        column("OUT/M", &|it| Some(it.prices.output_price.to_string()));
        column("MIN/TAB", &|it| (it.min_charge > Usdc::ZERO).then(|| it.min_charge.to_string()));
        column("FREE", &|it| Some(it.free.to_string()));
        column("COUNTRY", &|it| it.country.as_ref().map(ToString::to_string));
        let has_reachable = rows.iter().any(|it| it.offer.reachable);
        column("NOTE", &|it| {
            let notes = [
                (it.flag.is_some(), "FAILED AUDIT"),
                (it.simulated, "simulated"),
                (it.verified, "verified"),
                (has_reachable && !it.reachable, "unreached"),
            ];
            notes.into_iter().find(|it| it.0).map(|it| it.1.to_owned())
        });
        column("PROVIDER", &|it| Some(short_key(it.provider)));
        let advice = rows.first().and_then(|best| {
            let (BreakEven { rent, tokens_per_hour }, price) = (best.break_even.as_ref()?, best.offer.prices.blended());
            let text = format!(
                "The best offer comes to {price} USDC for a million tokens, with three in for each one out. \
                 Renting {} costs {} USDC an hour, so `gpumart serve` is cheaper above a steady {tokens_per_hour} tokens an hour \
                 ({} a second), if that hardware keeps up with them.",
                describe(rent.count, &rent.gpu, rent.slice.as_ref()),
                rent.price_per_hour?,
                tokens_per_hour.div_ceil(3600),
            );
            Some(format!("\n\n{}", hanging("", &text)))
        });
        fitted_table(cells, &["REVISION", "CACHED/M", "FREE", "COUNTRY"])
            + &advice.unwrap_or_default()
    }
}
