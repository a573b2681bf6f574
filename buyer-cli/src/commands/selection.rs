//! The flags that choose hardware, which `offers` and `run` share.

use anyhow::{Context, ensure};
use clap::Args;
use gpumart_buyer::{ModelSpec, Selection};
use gpumart_protocol::{Label, Level, PeerKey, Usdc};

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Hardware")]
pub(super) struct SelectionFlags {
    /// A model and a count, such as H100 or A100-80GB:8. Alone, it means whole cards
    #[arg(long, value_name = "MODEL[:N]")]
    gpu: Option<String>,
    /// A MIG slice of this profile, such as 1g.10gb
    #[arg(long, value_name = "PROFILE")]
    slice: Option<String>,
    /// The cheapest card or slice with this much memory, such as 9GB
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
    vram: Option<String>,
    /// The cheapest card or slice with room for this model: see `gpumart size`
    #[arg(long, value_name = "MODEL")]
    pub(super) model: Option<String>,
    #[command(flatten)]
    pub(super) workload: WorkloadFlags,
    /// Only hosts that say they are in one of these countries, such as DE,SE
    #[arg(long, value_name = "CODE", value_delimiter = ',')]
    country: Vec<String>,
    /// Only hosts that say they are in the EU, or the EEA
    #[arg(long)]
    region: Option<String>,
    /// Spot capacity: cheaper, and taken away after 30 s of notice if someone pays more
    #[arg(long)]
    spot: bool,
    /// Rank by the cost of a unit: gb of memory, a score such as tflops, or one from `compare`
    #[arg(long, value_name = "UNIT")]
    pub(super) per: Option<Label>,
    /// Rank scores that providers only declare equally with checked ones
    #[arg(long, requires = "per")]
    allow_declared: bool,
    /// The most USDC for a GPU-hour, or for a unit of --per
    #[arg(long, value_name = "PRICE", value_parser = Usdc::parse_price, allow_negative_numbers = true)]
    max_price: Option<Usdc>,
    /// Only hardware that a trusted verifier has found `challenged`, or `attested`
    #[arg(long, value_name = "LEVEL")]
    evidence: Option<Level>,
    /// Trust this verifier's verdicts. Your own audits always count
    #[arg(long, value_name = "PEER_ID", env = "GPUMART_TRUST", value_parser = verifiers)]
    trust: Vec<Verifiers>,
}

#[derive(Debug, Clone, Args)]
pub(super) struct WorkloadFlags {
    /// The tokens of one request with its answer, such as 4096 or 32k [default: 8192]
    #[arg(long, value_name = "TOKENS", value_parser = tokens)]
    pub(super) context: Option<u64>,
    /// How many requests of that length run at once [default: 4]
    #[arg(long, value_name = "N")]
    pub(super) concurrency: Option<u32>,
    /// How the weights are stored, such as fp8, awq or q4_k_m [default: as they are]
    #[arg(long, value_name = "Q")]
    pub(super) quantization: Option<String>,
}

/// Reads a number of tokens, such as `4096` or `32k`.
pub fn tokens(text: &str) -> anyhow::Result<u64> {
    let digits = text.trim().replace([',', '_'], "");
    let (digits, scale) = digits.strip_suffix(['k', 'K']).map_or((&*digits, 1), |it| (it, 1024));
    digits
        .parse::<u32>()
        .ok()
        .map(|it| u64::from(it) * scale)
        .context("write a number of tokens, such as 4096 or 32k")
}

/// Peer ids separated by commas or spaces. The list may be empty, as `GPUMART_TRUST` can be.
#[derive(Debug, Clone)]
pub(super) struct Verifiers(pub(super) Vec<PeerKey>);

pub(super) fn verifiers(text: &str) -> anyhow::Result<Verifiers> {
    let keys = text.split([',', ' ', '\n']).map(str::trim).filter(|key| !key.is_empty());
    Ok(Verifiers(keys.map(str::parse).collect::<Result<_, _>>()?))
}

impl TryFrom<SelectionFlags> for Selection {
    type Error = anyhow::Error;

    fn try_from(flags: SelectionFlags) -> anyhow::Result<Self> {
        let WorkloadFlags { context, concurrency, quantization } = flags.workload;
        let is_plain = context.is_none() && concurrency.is_none() && quantization.is_none();
        ensure!(
            is_plain || flags.model.is_some(),
            "--context, --concurrency and --quantization need --model"
        );
        Ok(Self {
            model: flags.model.map(|model| ModelSpec { model, context, concurrency, quantization }),
            sized: None,
            gpu: flags.gpu,
            slice: flags.slice,
            vram: flags.vram,
            country: flags.country,
            region: flags.region,
            spot: flags.spot,
            per: flags.per,
            allow_declared: flags.allow_declared,
            max_price: flags.max_price,
            evidence: flags.evidence,
            trust: flags.trust.into_iter().flat_map(|Verifiers(keys)| keys).collect(),
        })
    }
}
