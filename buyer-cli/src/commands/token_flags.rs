//! The flags that the commands for tokens share.

use clap::Args;
use gpumart_buyer::TokenSelection;
use gpumart_protocol::{TokenPrices, Usdc};

use super::selection::{Verifiers, tokens, verifiers};

/// Reads a price for a million tokens, with or without `/M` after it.
fn token_price(text: &str) -> anyhow::Result<Usdc> {
    let is_million =
        |unit: &str| ["m", "1m", "mtok", "million"].contains(&&*unit.trim().to_lowercase());
    Ok(text.rsplit_once('/').filter(|it| is_million(it.1)).map_or(text, |it| it.0).parse()?)
}

/// Which sellers will do.
#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Sellers")]
pub struct SellerFlags {
    /// The most USDC for a million tokens, of input and of output
    #[arg(long, value_name = "PRICE", value_parser = token_price, allow_negative_numbers = true)]
    max_price: Option<Usdc>,
    /// Only weights that are stored so, such as bf16,fp8
    #[arg(long, value_name = "Q", value_delimiter = ',')]
    pub(super) quantization: Vec<String>,
    /// Only sellers with this much context, such as 32k
    #[arg(long, value_name = "TOKENS", value_parser = tokens)]
    pub(super) context: Option<u64>,
    /// Only sellers that say they are in one of these countries, such as DE,SE
    #[arg(long, value_name = "CODE", value_delimiter = ',')]
    country: Vec<String>,
    /// Only sellers that say they are in the EU, or the EEA
    #[arg(long)]
    region: Option<String>,
    /// Only sellers whose model has passed a trusted verifier's audit
    #[arg(long)]
    verified: bool,
    /// Trust this verifier's verdicts. Your own audits always count
    #[arg(long, value_name = "PEER_ID", env = "GPUMART_TRUST", value_parser = verifiers)]
    trust: Vec<Verifiers>,
}

impl From<SellerFlags> for TokenSelection {
    fn from(flags: SellerFlags) -> Self {
        let SellerFlags { max_price, quantization, context, country, region, verified, trust } =
            flags;
        let trust = trust.into_iter().flat_map(|Verifiers(keys)| keys).collect();
        Self { max_price, quantization, context, country, region, verified, trust }
    }
}

/// A seller's prices.
#[derive(Debug, Clone, Args)]
pub struct PriceFlags {
    /// USDC for a million tokens of prompts
    #[arg(long, value_name = "PRICE", value_parser = token_price, allow_negative_numbers = true, requires = "output_price")]
    input_price: Option<Usdc>,
    /// USDC for a million tokens of answers
    #[arg(long, value_name = "PRICE", value_parser = token_price, allow_negative_numbers = true, requires = "input_price")]
    output_price: Option<Usdc>,
    /// USDC for a million tokens of prompts that the server had cached [default: --input-price]
    #[arg(long, value_name = "PRICE", value_parser = token_price, allow_negative_numbers = true, requires = "input_price")]
    cached_input_price: Option<Usdc>,
}

impl PriceFlags {
    /// The prices, if they were given.
    pub fn prices(&self) -> Option<TokenPrices> {
        let (input_price, output_price) = self.input_price.zip(self.output_price)?;
        Some(TokenPrices {
            input_price,
            output_price,
            cached_input_price: self.cached_input_price.unwrap_or(input_price),
        })
    }
}
