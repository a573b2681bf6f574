//! The commands of a private network's owner and members.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context as _, ensure};
use clap::Args;
use gpumart_buyer_cli::{
    commands::{Context, parse_duration},
    terminal::{note, print, print_json, table},
};
use gpumart_net::{Home, Invitation, Members, Network, Peer, clock, revocations::sync_revocations};
use gpumart_protocol::{Label, MemberRole, Membership, Right};
use serde_json::{Value, json};

use crate::daemon::shell_quote;

fn members(context: &Context) -> anyhow::Result<Arc<Members>> {
    let open = || format!("network {} is open to all, and has no members", context.network.id);
    context.network.members()?.with_context(open)
}

/// Normalizes a name to one spelling, since it is reused in quotas, flags and file names.
fn name(text: &str) -> anyhow::Result<Label> {
    let text = text.trim().to_lowercase();
    ensure!(Membership::is_name(&text), Membership::NAME_RULE);
    ensure!(!text.starts_with("0x"), "a name cannot begin with 0x, which marks a wallet in quotas");
    Ok(text.parse()?)
}

fn parse_lifetime(text: &str) -> anyhow::Result<Duration> {
    let lifetime = parse_duration(text)?;
    let is_allowed = (1..=Membership::MAX_LIFETIME_S).contains(&lifetime.as_secs());
    ensure!(is_allowed, "write 1 s to 366 days");
    Ok(lifetime)
}

fn to_json(Membership { name, role, team, priority, expires_at, .. }: &Membership) -> Value {
    json!({ "name": name, "role": role, "team": team, "priority": priority, "expires_at": expires_at })
}

fn describe(Membership { name, role, team, priority, expires_at, .. }: &Membership) -> String {
    let team = team.iter().map(|team| format!(", team {team}")).collect::<String>();
    format!("{name} ({role}{team}, priority {priority}) until {}", clock::format_time(*expires_at))
}

/// As the owner, write the file with which someone joins
#[derive(Debug, Args)]
pub(crate) struct Invite {
    /// The member's name, for quotas, reports and `revoke`
    #[arg(value_parser = name)]
    name: Label,
    /// viewer (reads the book), buyer (leases), provider (sells) or admin (all, and runs nodes)
    #[arg(long, default_value = "buyer")]
    role: MemberRole,
    /// The team that their leases are charged to
    #[arg(long, value_parser = name)]
    team: Option<Label>,
    /// From 0 to 100. With no chain, a higher priority pre-empts a spot lease
    #[arg(long, default_value_t = 50)]
    #[arg(value_parser = clap::value_parser!(u8).range(..=i64::from(Membership::MAX_PRIORITY)))]
    priority: u8,
    /// How long the membership lasts
    #[arg(long = "for", value_name = "TIME", default_value = "90d", value_parser = parse_lifetime)]
    life: Duration,
    /// The file to write [default: NAME.invite]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

impl Invite {
    pub(super) fn run(self, context: &Context) -> anyhow::Result<()> {
        let Self { name, role, team, priority, life, out } = self;
        let (members, out) = (members(context)?, out.unwrap_or(format!("{name}.invite").into()));
        ensure!(
            !out.exists(),
            "{} exists already: delete it if it has been sent, or name another file with --out",
            out.display()
        );
        let holds = |it: &&Membership| it.name == name && state(&members, it) == "current";
        let issued = members.issued()?;
        let earlier = issued.iter().map(|it| &**it).rfind(holds);
        let (issued_ms, name) = (clock::now_ms(), name.clone());
        let expires_at = issued_ms / 1000 + life.as_secs();
        let fill = |key| Membership { name, key, role, team, priority, issued_ms, expires_at };
        // Reload the network, since the context's RPC URL may hold the owner's API key.
        let network = Network::load(&context.network_file)?;
        let (invitation, membership) = members.invite(&network, fill)?;
        invitation.save(&out)?;

        note(&format!(
            "Whoever has this file is {}.\nSend it privately, for `gpumart network join {}`.",
            describe(&membership),
            shell_quote(out.file_name().unwrap_or_default().as_ref())
        ));
        if let Some(earlier) = earlier {
            note(&format!("An earlier membership still holds: {}.", describe(earlier)));
        }
        let mut shown = to_json(&membership);
        shown["file"] = json!(std::path::absolute(&out)?);
        if context.json { print_json(&shown) } else { print(&out.display().to_string()) }
    }
}

/// Become a member, or renew a membership
#[derive(Debug, Args)]
pub(crate) struct Join {
    /// The invitation that `gpumart network invite` wrote
    file: PathBuf,
    /// Write the network's file here [default: in the home, where it need not be named]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Join even if that replaces this home's membership under another name
    #[arg(long)]
    force: bool,
}

impl Join {
    pub(super) fn run(self, home: &Home, json: bool) -> anyhow::Result<()> {
        let invitation = Invitation::load(&self.file)?;
        let (network, out) = (&invitation.network, self.out.map_or(super::own_file(home), Ok)?);
        let is_same = |old: Network| (&old.id, old.owner) == (&network.id, network.owner);
        let is_free = !out.exists() || Network::load(&out).is_ok_and(is_same);
        ensure!(is_free, "{} is not this network's file: name another with --out", out.display());
        let membership = invitation.accept(home, self.force)?;
        network.save(&out)?;
        if json {
            let mut shown = to_json(&membership);
            (shown["network"], shown["id"]) = (json!(std::path::absolute(out)?), json!(network.id));
            return print_json(&shown);
        }
        print(&format!("On network {}, this home is {}.", network.id, describe(&membership)))?;
        note(
            "The invitation holds your key: delete it, unless another machine of yours is to join.",
        );
        Ok(())
    }
}

fn state(members: &Members, membership: &Membership) -> &'static str {
    match members.is_revoked(&membership.name, membership.issued_ms) {
        true => "revoked",
        false if membership.expires_at <= clock::now() => "expired",
        false => "current",
    }
}

pub(super) fn list(context: &Context) -> anyhow::Result<()> {
    let members = members(context)?;
    let issued = members.issued()?;
    if context.json {
        let with_state = |membership: &Membership| {
            let mut shown = to_json(membership);
            shown["state"] = state(&members, membership).into();
            shown
        };
        return print_json(&Vec::from_iter(issued.iter().map(|it| with_state(it))));
    }
    let head = ["NAME", "ROLE", "TEAM", "PRIORITY", "UNTIL", "STATE"].map(str::to_owned);
    let row = |it: &Membership| {
        let team = it.team.as_deref().unwrap_or("-").to_owned();
        let (until, state) = (clock::format_time(it.expires_at), state(&members, it).to_owned());
        [it.name.to_string(), it.role.to_string(), team, it.priority.to_string(), until, state]
    };
    print(&table([head].into_iter().chain(issued.iter().map(|it| row(it)))))
}

/// As the owner, void each membership of a name, and end its leases
#[derive(Debug, Args)]
pub(crate) struct Revoke {
    /// The member
    #[arg(value_parser = name)]
    name: Label,
    /// Revoke even if this home has no record of inviting them
    #[arg(long)]
    force: bool,
}

impl Revoke {
    pub(super) async fn run(self, context: &Context) -> anyhow::Result<()> {
        let (members, name) = (members(context)?, &self.name);
        ensure!(
            self.force || members.issued()?.iter().any(|it| it.name == *name),
            "this home has not invited {name}\n  see `gpumart network members`, or pass --force"
        );
        let peer = Peer::sibling(&context.network, false).await?;
        members.revoke(name)?;
        let nodes = sync_revocations(&peer).await.with_context(|| {
            format!("no node has received the revocation of {name}: run this again once one is up")
        })?;
        if context.json {
            return print_json(&json!({ "name": name, "nodes": nodes }));
        }
        print(&format!("{name} is revoked. Nodes told: {nodes}; they tell the rest."))
    }
}

/// Print a token for the `Gpumart-Member` header, with which a program acts as you over HTTP
#[derive(Debug, Args)]
pub(crate) struct Token {
    /// How long it lasts, within your membership
    #[arg(long = "for", value_name = "TIME", default_value = "24h", value_parser = parse_lifetime)]
    life: Duration,
    /// Make it for this provider's own HTTP port [default: for the nodes and their gateways]
    #[arg(long, value_name = "PEER_ID")]
    provider: Option<gpumart_protocol::PeerKey>,
}

impl Token {
    pub(super) fn run(self, context: &Context) -> anyhow::Result<()> {
        let members = members(context)?;
        members.check_own(Right::Read)?;
        let token = members.token(self.provider, clock::now() + self.life.as_secs())?;
        match context.json {
            true => print_json(&json!({ "token": token.base64(), "expires_at": token.expires_at })),
            false => print(&token.base64()),
        }
    }
}
