//! `gpumart costs` and `earnings`: sums settled leases and tabs.

use std::{collections::BTreeMap, str::FromStr, time::SystemTime};

use anyhow::{Context as _, bail};
use clap::Args;
use csv::{QuoteStyle, WriterBuilder};
use gpumart_buyer_cli::{
    commands::{Context, parse_label},
    terminal::{eth, print, print_json, table},
};
use gpumart_net::clock;
use gpumart_payments::Statement;
use gpumart_protocol::{Label, Usage, Usdc};
use serde_json::{Map, Value, json};

#[derive(Debug, Args)]
pub(crate) struct ReportFlags {
    /// What to sum by: day, gpu, model, provider (in earnings: payer), team, member, label or label:KEY
    #[arg(long, value_name = "KEY,…", value_delimiter = ',', default_value = "day")]
    by: Vec<Key>,
    /// Only leases with this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(Label, Label)>,
    /// Only leases that began on this day or later, in UTC
    #[arg(long, value_name = "YYYY-MM-DD", value_parser = day_start)]
    since: Option<u64>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Buyer,
    Provider,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Key {
    Day,
    Gpu,
    Model,
    Party,
    Team,
    Member,
    Labels,
    Label(Label),
}

impl FromStr for Key {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        Ok(match (text.trim().to_ascii_lowercase().as_str(), text.trim().split_once(':')) {
            ("day", _) => Self::Day,
            ("gpu", _) => Self::Gpu,
            ("model", _) => Self::Model,
            ("provider" | "payer", _) => Self::Party,
            ("team", _) => Self::Team,
            ("member", _) => Self::Member,
            ("label", _) => Self::Labels,
            (_, Some(("label", key))) => Self::Label(key.parse()?),
            _ => bail!(
                "the keys are day, gpu, model, provider, payer, team, member, label and label:KEY"
            ),
        })
    }
}

impl Key {
    fn heading(&self, side: Side) -> String {
        match (self, side) {
            (Self::Day, _) => "day".to_owned(),
            (Self::Gpu, _) => "gpu".to_owned(),
            (Self::Model, _) => "model".to_owned(),
            (Self::Party, Side::Buyer) => "provider".to_owned(),
            (Self::Party, Side::Provider) => "payer".to_owned(),
            (Self::Team, _) => "team".to_owned(),
            (Self::Member, _) => "member".to_owned(),
            (Self::Labels, _) => "label".to_owned(),
            (Self::Label(key), _) => format!("label:{key}"),
        }
    }

    fn of(&self, lease: &Statement) -> String {
        match self {
            Self::Day => clock::format_time(lease.opened_at)[..10].to_owned(),
            Self::Gpu => {
                Vec::from_iter(lease.gpu.iter().chain(&lease.slice).map(|it| &**it)).join(" ")
            }
            Self::Model => lease.tokens.iter().map(|it| &*it.0).collect(),
            Self::Party => lease.party.clone(),
            Self::Team => lease.tenant.iter().filter_map(|it| it.team.as_deref()).collect(),
            Self::Member => lease.tenant.iter().map(|it| &*it.member).collect(),
            Self::Labels => {
                let pairs = lease.labels.iter().map(|(key, value)| format!("{key}={value}"));
                Vec::from_iter(pairs).join(" ")
            }
            Self::Label(key) => lease.labels.get(key).map(ToString::to_string).unwrap_or_default(),
        }
    }
}

fn day_start(text: &str) -> anyhow::Result<u64> {
    let time = humantime::parse_rfc3339(&format!("{}T00:00:00Z", text.trim())).ok();
    let time = time.context("write a day such as 2026-12-01")?;
    Ok(time.duration_since(SystemTime::UNIX_EPOCH)?.as_secs())
}

/// A statement for each lease and tab that a home has sold.
pub(crate) async fn earnings(
    Context { home, network, .. }: &Context,
) -> anyhow::Result<Vec<Statement>> {
    let tabs = gpumart_tokens::sell::earnings(home, network).await?;
    #[cfg(feature = "provider")]
    let tabs = tabs
        .into_iter()
        .chain(gpumart_provider::earnings(home, network).await?)
        .reduce(|tabs, leases| [tabs, leases].concat());
    tabs.with_context(|| format!("no provider has run in {}", home.path().display()))
}

/// Returns each total of these leases and tabs with its column heading.
fn sums(leases: &[&Statement], side: Side, has_tabs: bool) -> Vec<(String, Value)> {
    let tabs = Vec::from_iter(leases.iter().filter_map(|it| Some(it.tokens.as_ref()?.1)));
    let mut sums = vec![
        ("leases".to_owned(), json!(leases.len() - tabs.len())),
        ("seconds".to_owned(), json!(leases.iter().map(|lease| lease.seconds).sum::<u64>())),
        ("charged".to_owned(), json!(leases.iter().map(|lease| lease.charged).sum::<Usdc>())),
    ];
    if has_tabs {
        let Usage { input, cached, output } = tabs.iter().copied().sum();
        let tokens = [
            ("tabs", tabs.len() as u64),
            ("input_tokens", input),
            ("cached_tokens", cached),
            ("output_tokens", output),
        ];
        sums.splice(2..2, tokens.map(|(heading, sum)| (heading.to_owned(), json!(sum))));
    }
    if side == Side::Provider {
        let gas_wei = leases.iter().map(|lease| lease.gas_wei).sum();
        sums.push(("gas_eth".to_owned(), json!(eth(gas_wei))));
    }
    sums
}

fn text((_, value): &(String, Value)) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Prefixes a quote to a cell that a spreadsheet would otherwise run as a formula.
fn escape_formula(cell: String) -> String {
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    if is_formula { format!("'{cell}") } else { cell }
}

impl ReportFlags {
    pub(crate) fn print(&self, leases: &[Statement], side: Side, json: bool) -> anyhow::Result<()> {
        let by_label = self.by.iter().any(|key| matches!(key, Key::Labels | Key::Label(_)));
        if side == Side::Provider && (by_label || !self.label.is_empty()) {
            bail!("labels stay with the buyer, so earnings have none");
        }
        let is_wanted = |lease: &&Statement| {
            self.since.is_none_or(|since| lease.opened_at >= since)
                && self.label.iter().all(|(key, value)| lease.labels.get(key) == Some(value))
        };
        let leases: Vec<&Statement> = leases.iter().filter(is_wanted).collect();
        let mut groups: BTreeMap<Vec<String>, Vec<&Statement>> = BTreeMap::new();
        for lease in &leases {
            let keys = self.by.iter().map(|key| key.of(lease)).collect();
            groups.entry(keys).or_default().push(lease);
        }
        let has_tabs = leases.iter().any(|it| it.tokens.is_some());
        let row = |keys: Vec<String>, leases: &[&Statement]| -> Vec<(String, Value)> {
            let keys =
                self.by.iter().zip(keys).map(|(key, value)| (key.heading(side), value.into()));
            keys.chain(sums(leases, side, has_tabs)).collect()
        };
        let rows: Vec<_> = groups.into_iter().map(|(keys, leases)| row(keys, &leases)).collect();
        if json {
            return print_json(&rows.into_iter().map(Map::from_iter).collect::<Vec<_>>());
        }

        let mut blank = vec![String::new(); self.by.len()];
        blank[0].push_str("total");
        let total = row(blank, &leases);
        let head = total.iter().map(|(heading, _)| heading.clone());
        let lines = rows.iter().map(|row| row.iter().map(text).collect::<Vec<_>>());
        if !self.csv {
            let head = head.map(|heading| heading.to_uppercase()).collect();
            let or_dash = |cell: String| if cell.is_empty() { "-".to_owned() } else { cell };
            let lines = lines.map(|line| line.into_iter().map(or_dash).collect::<Vec<_>>());
            let total = total.iter().map(text).collect();
            return print(&table([head].into_iter().chain(lines).chain([total])));
        }
        // Quote all text, since some spreadsheets also split cells at `;`.
        let mut csv = WriterBuilder::new().quote_style(QuoteStyle::NonNumeric).from_writer(vec![]);
        for line in [head.collect()].into_iter().chain(lines) {
            csv.write_record(line.into_iter().map(escape_formula))?;
        }
        print(String::from_utf8(csv.into_inner()?)?.trim_end())
    }
}
