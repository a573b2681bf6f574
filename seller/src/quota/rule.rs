//! One quota rule: whom it applies to, and how it is parsed.

use std::{fmt, mem::discriminant, path::Path, time::Duration};

use anyhow::{Context, bail, ensure};
use gpumart_net::read_text;
use gpumart_protocol::{Address, Membership, Usdc, printable};
use serde::Deserialize;

use super::Customer;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Whom a rule applies to. `None` is `*`: each team or buyer that has no rule of its own.
#[derive(Debug, Clone, PartialEq, Eq)]
enum Subject {
    Team(Option<String>),
    /// A member, or a wallet in lower case.
    Buyer(Option<String>),
}

/// A team's or a buyer's limits.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rule {
    whom: Subject,
    pub(super) gpus: Option<u32>,
    pub(super) lease_s: Option<u64>,
    pub(super) per_day: Option<Usdc>,
}

/// A `[[quota]]` table in the prices file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RuleEntry {
    team: Option<String>,
    buyer: Option<String>,
    gpus: Option<toml::Value>,
    lease_length: Option<toml::Value>,
    spend_per_day: Option<toml::Value>,
}

fn text(value: toml::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned())
}

fn seconds(text: &str) -> Option<u64> {
    humantime::parse_duration(text).ok().map(|time| time.as_secs()).filter(|seconds| *seconds > 0)
}

impl Rule {
    /// Checks a file's tables.
    pub fn read_all(entries: Vec<RuleEntry>) -> anyhow::Result<Vec<Self>> {
        let mut rules: Vec<Self> = Vec::new();
        for entry in entries {
            let rule = Self::read(entry)?;
            ensure!(rules.iter().all(|it| it.whom != rule.whom), "{} has two quotas", rule.name());
            rules.push(rule);
        }
        Ok(rules)
    }

    /// Reads a file's `[[quota]]` tables. It may have other keys, as a provider's prices do.
    pub fn read_file(path: &Path) -> anyhow::Result<Vec<Self>> {
        #[derive(Deserialize)]
        struct File {
            quota: Vec<RuleEntry>,
        }
        let read =
            || Self::read_all(toml::from_str::<File>(&read_text(path, MAX_FILE_BYTES)?)?.quota);
        read().with_context(|| format!("cannot use the quotas in {}", path.display()))
    }

    fn read(entry: RuleEntry) -> anyhow::Result<Self> {
        let name =
            |name: String| Some(printable(name.trim()).to_lowercase()).filter(|it| it != "*");
        let whom = match (entry.team, entry.buyer) {
            (Some(team), None) => Subject::Team(name(team)),
            (None, Some(buyer)) => Subject::Buyer(name(buyer)),
            _ => bail!("a quota names one `team` or one `buyer`, or \"*\" for each"),
        };
        let mut rule = Self { whom, gpus: None, lease_s: None, per_day: None };
        let name = rule.name();
        let of = |what: &str| format!("in the quota of {name}, {what}");
        if let Some(wallet) = rule.wallet() {
            wallet.parse::<Address>().ok().context(of("a wallet is 0x and 40 hex digits"))?;
        }
        if let Subject::Team(Some(name)) | Subject::Buyer(Some(name)) = &rule.whom {
            ensure!(Membership::is_name(name), "{}", of(Membership::NAME_RULE));
        }
        let gpus =
            entry.gpus.map(|it| text(it).parse().ok().context(of("`gpus` is a whole number")));
        let length = |it| {
            seconds(&text(it)).context(of("`lease_length` is a time with its unit, such as \"8h\""))
        };
        let spend = |it| text(it).parse::<Usdc>().context(of("`spend_per_day` cannot be read"));
        rule.gpus = gpus.transpose()?;
        rule.lease_s = entry.lease_length.map(length).transpose()?;
        rule.per_day = entry.spend_per_day.map(spend).transpose()?;
        Ok(rule)
    }

    fn wallet(&self) -> Option<&str> {
        let Subject::Buyer(Some(name)) = &self.whom else { return None };
        name.starts_with("0x").then_some(name)
    }

    /// Whether it names members or teams, which an open network does not have.
    fn needs_members(&self) -> bool {
        self.wallet().is_none() && self.whom != Subject::Buyer(None)
    }

    /// Refuses the rules that could never apply on this kind of network.
    pub fn check_network(rules: &[Self], is_private: bool) -> anyhow::Result<()> {
        if let Some(rule) = rules.iter().find(|rule| rule.needs_members() && !is_private) {
            let name = rule.name();
            bail!("the quota of {name} needs a private network: here a buyer is a wallet, 0x…");
        }
        Ok(())
    }

    fn name(&self) -> String {
        match &self.whom {
            Subject::Team(team) => format!("team {}", team.as_deref().unwrap_or("*")),
            Subject::Buyer(buyer) => format!("buyer {}", buyer.as_deref().unwrap_or("*")),
        }
    }

    /// The customer's name under this rule, and whether it is a team. With no team, the member's.
    fn key(&self, Customer { tenant, payer }: &Customer) -> Option<(bool, String)> {
        let wallet = || payer.map(|payer| (false, format!("{payer:#x}")));
        let member = tenant.as_ref().map(|it| (false, it.member.to_string()));
        let team = tenant.as_ref().and_then(|it| it.team.as_ref()).map(|it| (true, it.to_string()));
        match &self.whom {
            Subject::Team(Some(_)) => team,
            Subject::Team(None) => team.or(member),
            Subject::Buyer(_) if self.wallet().is_some() => wallet(),
            Subject::Buyer(_) => member.or_else(wallet),
        }
    }

    pub(super) fn whose(&self, customer: &Customer) -> String {
        match self.key(customer) {
            Some((true, team)) => format!("team {team}"),
            Some((false, buyer)) => buyer,
            None => "a buyer".to_owned(),
        }
    }

    pub(super) fn is_shared(&self, one: &Customer, other: &Customer) -> bool {
        self.key(one).is_some_and(|key| Some(key) == self.key(other))
    }

    fn names(&self, customer: &Customer) -> bool {
        let (Subject::Team(name) | Subject::Buyer(name)) = &self.whom;
        self.key(customer).is_some_and(|(_, key)| Some(&key) == name.as_ref())
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        let length = |seconds| humantime::format_duration(Duration::from_secs(seconds));
        let parts = [
            self.gpus.map(|most| format!("{most} at once")),
            self.lease_s.map(|most| format!("{} at a time", length(most))),
            self.per_day.map(|most| format!("{most} USDC a day")),
        ];
        let parts = Vec::from_iter(parts.into_iter().flatten()).join(", ");
        write!(to, "{}: {}", self.name(), if parts.is_empty() { "no limit" } else { &parts })
    }
}

/// The rules for a customer: its team's and its own. Until its wallet is known, the `*` rule for
/// buyers is skipped if any wallet has its own rule, since that might be this one.
pub(super) fn for_customer<'a>(
    rules: &'a [Rule],
    customer: &'a Customer,
) -> impl Iterator<Item = &'a Rule> {
    let may_name =
        |it: &Rule| it.names(customer) || (customer.payer.is_none() && it.wallet().is_some());
    let has_own = move |each: &Rule| {
        rules.iter().any(|it| discriminant(&it.whom) == discriminant(&each.whom) && may_name(it))
    };
    rules.iter().filter(move |rule| match rule.whom {
        Subject::Team(None) => customer.tenant.is_some() && !has_own(rule),
        Subject::Buyer(None) => !has_own(rule),
        _ => rule.names(customer),
    })
}
