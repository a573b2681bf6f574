//! `gpumart provide set`.

use anyhow::{Context, ensure};
use clap::{ArgGroup, Args};
use gpumart_buyer_cli::commands::{parse_moment, parse_time};
use gpumart_protocol::Usdc;
use gpumart_provider::{AskingPrice, Change};

use super::asking_price;

/// A value, or the word that stands for none.
#[derive(Debug, Clone, Copy)]
pub(super) struct OrWord<T>(Option<T>);

/// A fixed price, or `auto`.
pub(super) type Price = OrWord<Usdc>;

fn or_word<T>(
    word: &'static str,
    parse: fn(&str) -> anyhow::Result<T>,
) -> impl Fn(&str) -> anyhow::Result<OrWord<T>> + Clone {
    move |text| {
        let is_word = text.trim().eq_ignore_ascii_case(word);
        (!is_word).then(|| parse(text)).transpose().map(OrWord)
    }
}

pub(super) fn price_or_auto(text: &str) -> anyhow::Result<Price> {
    or_word("auto", asking_price)(text)
}

/// Reads a time at which leases end. `2`, meant as hours, must not end them in two seconds.
pub(super) fn parse_deadline(text: &str) -> anyhow::Result<u64> {
    let is_bare = text.trim().parse::<f64>().is_ok() && parse_time(text).is_err();
    ensure!(!is_bare, "give it a unit, as in {0}m or {0}h", text.trim());
    parse_moment(text)
}

/// Reads the daemon's `--until`, and keeps its text. At a restart, it may have passed.
pub(super) fn parse_until(text: &str) -> anyhow::Result<(u64, String)> {
    Ok((parse_time(text).or_else(|_| parse_deadline(text))?, text.to_owned()))
}

impl Price {
    pub(super) fn with_floor(self, floor: Option<Usdc>) -> anyhow::Result<AskingPrice> {
        ensure!(self.0.is_none() || floor.is_none(), "--floor goes with --price auto");
        let price =
            self.0.map(AskingPrice::Fixed).or(floor.map(|floor| AskingPrice::Auto { floor }));
        price.context("--price auto needs a --floor, the least that you would take for an hour")
    }
}

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("change").required(true).multiple(true)))]
pub(crate) struct SetFlags {
    /// USDC for an hour of one card, or `auto`. Open leases keep their prices
    #[arg(long, group = "change", value_parser = price_or_auto, allow_negative_numbers = true)]
    price: Option<Price>,
    /// The least that an automatic price can be
    #[arg(long, group = "change", value_name = "PRICE", value_parser = asking_price)]
    floor: Option<Usdc>,
    /// The least spot bid, or `none`
    #[arg(long, group = "change", value_name = "PRICE", value_parser = or_word("none", asking_price))]
    spot_price: Option<OrWord<Usdc>>,
    /// The price of a reservation, or `none`
    #[arg(long, group = "change", value_name = "PRICE", value_parser = or_word("none", asking_price))]
    reserved_price: Option<OrWord<Usdc>>,
    /// Take a card off the market, by its index or its UUID. Its leases go on, up to --deadline
    #[arg(long, group = "change", value_name = "CARD", value_delimiter = ',')]
    keep: Vec<String>,
    /// End the leases on those cards at this time, and tell their tenants now: 2h, or 2027-01-31T18:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_deadline, requires = "keep")]
    deadline: Option<u64>,
    /// Sell a kept card again
    #[arg(long, group = "change", value_name = "CARD", value_delimiter = ',')]
    sell: Vec<String>,
    /// When the host leaves the market and its leases and volumes end, or `never`
    #[arg(long, group = "change", value_name = "TIME", value_parser = or_word("never", parse_deadline))]
    until: Option<OrWord<u64>>,
    /// Go back to the flags with which the daemon was started
    #[arg(long, group = "change")]
    reset: bool,
}

impl SetFlags {
    pub(super) fn changes(&self) -> anyhow::Result<Vec<Change>> {
        let both = self.keep.iter().find(|card| self.sell.contains(card));
        ensure!(both.is_none(), "a card cannot be given to both --keep and --sell");
        let price = self.price.map(|it| it.with_floor(self.floor)).transpose()?;
        let single = [
            self.reset.then_some(Change::Reset),
            price.map(Change::Price).or(self.floor.map(Change::Floor)),
            self.spot_price.map(|it| Change::SpotPrice(it.0)),
            self.reserved_price.map(|it| Change::ReservedPrice(it.0)),
            self.until.map(|it| Change::Until(it.0)),
        ];
        let deadline = self.deadline;
        let kept = self.keep.iter().map(|card| Change::Keep { card: card.clone(), deadline });
        let sold = self.sell.iter().cloned().map(Change::Sell);
        Ok(single.into_iter().flatten().chain(sold).chain(kept).collect())
    }
}
