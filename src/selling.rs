//! The flags that `provide` and `sell` share.

use anyhow::{Context, ensure};
use clap::Args;
use gpumart_buyer_cli::commands::parse_address;
use gpumart_net::Network;
use gpumart_protocol::{Address, Label, Tariff, Usdc};
use gpumart_seller::GasPolicy;

#[derive(Debug, Args)]
pub(crate) struct SellingFlags {
    /// Where the host is, such as DE
    #[arg(long, value_name = "CODE", value_parser = country)]
    pub(crate) country: Option<Label>,
    /// The address to be paid at [default: this provider's own key]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    pub(crate) pay_to: Option<Address>,
    /// The least that a lease costs, which covers your gas [default: 0.01 to 0.10, depending on
    /// the price of gas, or 0 with no chain]
    #[arg(long, value_name = "USDC")]
    #[arg(value_parser = min_charge, allow_negative_numbers = true)]
    min_charge: Option<Usdc>,
    /// The most to pay for a unit of gas [default: 10]
    #[arg(long, value_name = "GWEI", value_parser = gwei)]
    max_fee: Option<u128>,
    /// USDC for one ETH, to weigh gas against the minimum charge [default: 3000 on Base, else 0]
    #[arg(long, value_name = "USDC")]
    eth_price: Option<Usdc>,
}

impl SellingFlags {
    /// `least` is the minimum charge while gas is cheap, unless a flag fixes that charge.
    pub(crate) fn gas(&self, network: &Network, least: Usdc) -> GasPolicy {
        let usual = GasPolicy::usual(network, least);
        GasPolicy {
            max_fee_wei: self.max_fee.unwrap_or(usual.max_fee_wei),
            eth_price: self.eth_price.unwrap_or(usual.eth_price),
            min_charge: self.min_charge.unwrap_or(usual.min_charge),
            max_min_charge: self.min_charge.unwrap_or(usual.max_min_charge),
        }
    }
}

fn min_charge(text: &str) -> anyhow::Result<Usdc> {
    let amount = text.parse()?;
    ensure!(amount <= Tariff::MAX_MIN_CHARGE, "it must be at most {}", Tariff::MAX_MIN_CHARGE);
    Ok(amount)
}

fn gwei(text: &str) -> anyhow::Result<u128> {
    let gwei = text.trim().parse::<f64>().ok().filter(|gwei| (1e-9..1e9).contains(gwei));
    Ok((gwei.context("write a number of gwei above zero")? * 1e9).round() as u128)
}

fn country(text: &str) -> anyhow::Result<Label> {
    let is_code = text.len() == 2 && text.bytes().all(|letter| letter.is_ascii_alphabetic());
    ensure!(is_code, "a country is its two-letter ISO code, such as DE");
    Ok(text.to_ascii_uppercase().parse()?)
}
