//! `gpumart size`.

use clap::Args;
use gpumart_buyer::{Estimate, Fit, ModelSpec, describe, human_bytes};
use serde_json::json;

use super::{Context, selection::WorkloadFlags};
use crate::terminal::{fields, note, print, print_json, table, with_head};

const FITS_SHOWN: usize = 10;

/// Work out how much GPU memory a model needs, and list the hardware that it fits
#[derive(Debug, Args)]
#[command(
    after_help = "Examples:\n  gpumart size Qwen/Qwen3-8B --context 32k --concurrency 8\n  gpumart size ./model-Q4_K_M.gguf"
)]
pub struct Size {
    /// An id on Hugging Face, a folder with a config.json, or a GGUF file
    model: String,
    #[command(flatten)]
    workload: WorkloadFlags,
    /// List all the hardware that fits, and not only the first ten
    #[arg(short, long)]
    all: bool,
}

impl Size {
    /// Runs the command. With a network, it lists what is on offer there.
    pub async fn run(self, context: Option<&Context>, json: bool) -> anyhow::Result<()> {
        let WorkloadFlags { context: tokens, concurrency, quantization } = self.workload;
        let estimate = ModelSpec { model: self.model, context: tokens, concurrency, quantization }
            .estimate()
            .await?;
        let mut fits = Vec::new();
        if let Some(context) = context {
            match Fit::on_offer(&estimate, &context.config()).await {
                Ok(offered) if offered.is_empty() => note("Nothing that fits is on offer now."),
                Ok(offered) => fits = offered,
                Err(error) => note(&format!("warning: there are no prices: {error}")),
            }
        }
        let offered = fits.len();
        let is_new = |it: &Fit| {
            fits.iter().all(|known| {
                (&known.gpu, &known.slice, known.count) != (&it.gpu, &it.slice, it.count)
            })
        };
        fits.extend(Vec::from_iter(Fit::in_catalogue(&estimate).into_iter().filter(is_new)));
        let (asked, most) = (estimate.workload.context, estimate.shape.max_context);
        if asked > most {
            note(&format!("warning: the model was made for a context of at most {most} tokens"));
        }
        if json {
            let mut all = json!(estimate);
            all["fits"] = json!(fits);
            return print_json(&all);
        }
        let shown = if self.all {
            fits.len()
        } else {
            FITS_SHOWN.min(if offered > 0 { offered } else { fits.len() })
        };
        print(&format!("{}\n\n{}", show_estimate(&estimate), show_fits(&fits, shown)))
    }
}

fn show_estimate(
    Estimate { shape, workload, kv_bytes, overhead_bytes, vram_bytes, .. }: &Estimate,
) -> String {
    let (requests, each) = (workload.concurrency, human_bytes(shape.kv_bytes_per_token));
    fields([
        (
            "weights",
            format!(
                "{}: {}, as {}",
                human_bytes(shape.weights_bytes),
                shape.architecture,
                shape.quantization
            ),
        ),
        (
            "KV cache",
            format!(
                "{}: {requests} × {} tokens, at {each} a token",
                human_bytes(*kv_bytes),
                workload.context
            ),
        ),
        (
            "overhead",
            format!("{}: an estimate, for {}", human_bytes(*overhead_bytes), shape.server),
        ),
        ("in all", human_bytes(*vram_bytes)),
    ])
}

fn show_fits(fits: &[Fit], shown: usize) -> String {
    if fits.is_empty() {
        return "No eight cards of the catalogue hold it. Try --quantization, or less --context."
            .into();
    }
    let row = |it: &Fit| {
        let price = it.price_per_hour.map(|it| it.to_string()).unwrap_or_default();
        [
            describe(it.count, &it.gpu, it.slice.as_ref()),
            format!("{:.1} GiB", it.vram_mib as f64 / 1024.0),
            price,
        ]
    };
    let price = if fits[0].price_per_hour.is_some() { "USDC/H" } else { "" };
    let more = fits.get(shown).map(|next| {
        let are_unsold = !price.is_empty() && next.price_per_hour.is_none();
        let unsold = if are_unsold { " that nobody offers now" } else { "" };
        format!("\nand {} more{unsold}; --all lists them", fits.len() - shown)
    });
    table(with_head(["FITS", "EACH", price], fits[..shown].iter().map(row)))
        + &more.unwrap_or_default()
}
