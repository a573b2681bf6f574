//! Private networks: who gets in, and what is counted where no money moves.

use axum::{body::Body, extract::Request};
use gpumart_net::{Contact, Home, Peer, Role, http::ApiError, node_client};
use gpumart_payments::Secret;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    agent::request,
    chain::block_on,
    harness::{Daemon, Exit, Market, Process, gpumart, program, text, until, usdc},
};

pub(crate) const CARDS: &str = "--simulate H100:8 --price 36";

impl Market {
    /// A network of `owner`'s with no chain, whose node runs. `host` may sell.
    pub(crate) fn private() -> Self {
        let mut market = Self::empty();
        market.ready = market.at_home("owner", "network init --json --private --local").json(0);
        market.start_owners_node();
        market
    }

    fn start_owners_node(&mut self) {
        let node = Daemon::start(self.spawn("owner", "node --json"));
        self.ready["http"] = node.ready["http"].clone();
        self.devnet = Some(node);
        self.admit("host", "--role provider");
    }

    /// With no network named.
    fn at_home(&self, home: &str, line: &str) -> Exit {
        Process::spawn(gpumart(&format!("--home {home} {line}")), self.scratch.path()).finish()
    }

    pub(crate) fn admit(&self, name: &str, flags: &str) {
        let file = &self.json("owner", &format!("network invite {name} {flags}"))["file"];
        self.at_home(name, &format!("--json network join '{}'", text(file))).json(0);
        std::fs::remove_file(text(file)).unwrap();
    }

    pub(crate) fn run_as(&self, home: &str, name: &str, flags: &str) -> Process {
        self.spawn(home, &format!("run '{}' --json {flags}", program(name)))
    }

    fn token(&self, home: &str, flags: &str) -> String {
        text(&self.at_home(home, &format!("--json network token {flags}")).json(0)["token"])
            .to_owned()
    }
}

#[test]
fn two_teams_rent_with_no_chain_and_each_is_shown_what_it_used() {
    let market = Market::private();
    market.admit("ada", "--team vision");
    market.admit("bo", "--team Speech");
    let _host = market.provide("host", CARDS);
    let run = |home, gpu| {
        let line = format!("run '{}' --json --gpu {gpu} -- 1", program("sleep"));
        market.at_home(home, &line).json(0)
    };
    let receipts = [run("ada", "H100:2"), run("ada", "H100"), run("bo", "H100")];
    for receipt in &receipts {
        let [count, seconds] = ["count", "seconds"].map(|it| receipt[it].as_u64().unwrap());
        assert_eq!(usdc(&receipt["charged"]), count * seconds * 10_000, "{receipt}");
        assert_eq!(json!([receipt["scheme"], receipt["transaction"]]), json!(["showback", null]));
    }
    let [vision, speech] = [&receipts[..2], &receipts[2..]]
        .map(|all| all.iter().map(|it| usdc(&it["charged"])).sum::<u64>());
    let by_team = |home, command| {
        let report = market.at_home(home, &format!("{command} --json --by team")).json(0);
        Vec::from_iter(
            report
                .as_array()
                .unwrap()
                .iter()
                .map(|row| (text(&row["team"]).to_owned(), usdc(&row["charged"]))),
        )
    };
    assert_eq!(by_team("host", "earnings"), [("speech".into(), speech), ("vision".into(), vision)]);
    assert_eq!(by_team("ada", "costs"), [("vision".into(), vision)]);
    market.at_home("ada", "network invite eve").assert_refused(1, "only the owner");
}

const NODE_ROUTES: [&str; 17] = [
    "GET /metrics",
    "GET /v1/prices",
    "GET /v1/capacity",
    "GET /v1/trades",
    "GET /v1/providers",
    "GET /v1/offers",
    "POST /v1/bids",
    "GET /v1/bids",
    "GET /v1/announcements",
    "GET /v1/verdicts",
    "GET /v1/nodes",
    "GET /v1/providers/PEER",
    "POST /v1/quotes",
    "GET /discovery/resources",
    "POST /v1/revocations",
    "GET /v1/providers/PEER/v1/shares/key/",
    "GET /nothing",
];
const LEASE_ROUTES: [&str; 19] = [
    "POST ",
    "GET /ID",
    "DELETE /ID",
    "POST /ID/extend",
    "POST /ID/start",
    "GET /ID/metrics",
    "POST /ID/reports",
    "GET /ID/challenge",
    "GET /ID/logs",
    "POST /ID/stdin",
    "GET /ID/files",
    "PUT /ID/files/a",
    "POST /ID/take",
    "GET /ID/transfers/a",
    "POST /ID/exec",
    "GET /ID/ssh",
    "GET /ID/ports/80",
    "POST /ID/shares",
    "DELETE /ID/shares/80",
];

#[test]
fn over_http_each_route_refuses_each_outsider_with_the_reason() {
    let market = Market::private();
    let host = market.provide("host", &format!("{CARDS} --http 0"));
    for (name, flags) in
        [("ada", ""), ("gone", ""), ("viewer", "--role viewer"), ("old", "--for 8s")]
    {
        market.admit(name, flags);
    }
    let [old, ada, gone, viewer] =
        ["old", "ada", "gone", "viewer"].map(|name| market.token(name, ""));
    let id = text(&market.ready["id"]);
    market.at_home("other", &format!("network init --json --private --local --id {id}")).json(0);
    market.json("owner", "network revoke gone");

    let (node, provider, peer) =
        (text(&market.ready["http"]), text(&host.ready["http"]), text(&host.ready["peer_id"]));
    let at = |base: &str, route: &str| {
        route
            .replace(' ', &format!(" {base}"))
            .replace("PEER", peer)
            .replace("ID", "0123456789abcdef")
    };
    let mut leasing = vec![at(node, "POST /v1/bids/standing"), at(node, "POST /v1/verdicts")];
    for base in [format!("{provider}/v1/leases"), format!("{node}/v1/providers/{peer}/v1/leases")] {
        leasing.extend(LEASE_ROUTES.map(|route| {
            route.replace("ID", "0123456789abcdef").replace(' ', &format!(" {base}"))
        }));
    }
    let mut reading = NODE_ROUTES
        .map(|route| route.replace(' ', &format!(" {node}")).replace("PEER", peer))
        .to_vec();
    reading.push(at(provider, "GET /v1/shares/key/"));
    let code = |route: &str, token: Option<&str>| {
        let (method, url) = route.split_once(' ').unwrap();
        let headers = Vec::from_iter(token.map(|token| ("gpumart-member", token)));
        let answer = request(Method::from_bytes(method.as_bytes()).unwrap(), url, &headers, "");
        serde_json::from_str::<Value>(&answer.body).unwrap_or_default()["error"]["code"]
            .as_str()
            .unwrap_or("")
            .to_owned()
    };
    until("the provider to hear", || {
        (code(&leasing[2], Some(&gone)) == "membership_revoked").then_some(())
    });
    until("the expiry", || (code(&reading[0], Some(&old)) == "membership_expired").then_some(()));

    let [for_provider, for_another] =
        [peer.to_owned(), gpumart_protocol::sample::identity(1).key().to_string()]
            .map(|key| market.token("ada", &format!("--provider {key}")));
    let foreign = market.token("other", "");
    let outsiders = [
        (None, "not_a_member"),
        (Some("?"), "not_a_member"),
        (Some(&*foreign), "not_a_member"),
        (Some(&*old), "membership_expired"),
        (Some(&*gone), "membership_revoked"),
    ];
    for route in reading.iter().chain(&leasing) {
        outsiders.iter().for_each(|(token, why)| assert_eq!(code(route, *token), *why, "{route}"));
        // Each token is taken in one place, so that a provider cannot use one that it has seen.
        let (right, wrong) =
            if route.contains(provider) { (&for_provider, &ada) } else { (&ada, &for_provider) };
        assert!(
            !["member", "role", "audience"].iter().any(|it| code(route, Some(right)).contains(it)),
            "{route}"
        );
        for token in [wrong, &for_another] {
            assert_eq!(code(route, Some(token)), "wrong_audience", "{route}");
        }
        assert_eq!(
            code(route, Some(&viewer)) == "role_refused",
            leasing.contains(route),
            "{route}"
        );
    }
}

#[test]
fn over_libp2p_outsiders_cannot_connect_and_a_viewer_cannot_lease() {
    let market = Market::private();
    let mut host = market.provide("host", CARDS);
    market.admit("old", "--for 8s");
    market.admit("viewer", "--role viewer");
    market.admit("ada", "");
    market.call("nobody", "offers").assert_refused(1, "this home is not a member");
    market
        .call("ada", &format!("provide {CARDS}"))
        .assert_refused(1, "role buyer, which may not sell");
    market.call("host", "node").assert_refused(1, "may not run a node");
    market
        .run_as("viewer", "hello", "")
        .finish()
        .assert_refused(125, "role viewer, which may not lease");
    assert_eq!(market.json("viewer", "offers")[0]["available"], 8);

    // These three make none of the checks above for themselves.
    let (mut open, id) = (market.network(), text(&market.ready["id"]));
    open.owner = None;
    open.save(&market.path("open.toml")).unwrap();
    market.at_home("nobody", "offers --network open.toml").assert_refused(1, "no node of network");
    market.at_home("forger", &format!("network init --json --private --local --id {id}")).json(0);
    let forged = market.at_home("forger", &format!("offers --peer {}", open.peers[0]));
    forged.assert_refused(1, "its owner did not sign this membership");
    let refusal = block_on(async {
        let mut network = market.network();
        network.attach_home(&Home::new(Some(market.path("viewer"))).unwrap()).unwrap();
        let (peer, _) = Peer::start(&network, &Secret::random(), Role::Buyer, &[]).await.unwrap();
        let listed = node_client::provider(&peer, text(&host.ready["peer_id"]).parse().unwrap())
            .await
            .unwrap();
        let order = Request::post("/v1/leases").body(Body::empty()).unwrap();
        let answer = peer.request(&Contact::of(&listed.newest.unwrap()), order).await.unwrap();
        ApiError::check(answer).await.unwrap_err()
    });
    assert_eq!(refusal.code, "role_refused");

    let lease = market.run_as("ada", "sleep", "-d -- 600").finish().json(0);
    market.json("owner", "network revoke ada");
    let refused = market.call("ada", "offers");
    refused.assert_refused(1, "does not admit this home");
    refused.assert_refused(1, "the membership of ada is revoked");
    let checks = market.call("ada", "doctor --json --engine none").json(1)["checks"].take();
    let nodes = checks.as_array().unwrap().iter().find(|it| it["name"] == "nodes").unwrap();
    assert_eq!(nodes["remedy"], "ask the network's owner for an invitation");
    until("its lease's end", || {
        (market.json("host", "provide leases")["leases"] == json!([])).then_some(())
    });
    market.admit("ada", "");
    host.process.expect(r#"reason="evicted" detail="its member is revoked""#);
    // It has the receipt, or its own refusal if its engine has met that first.
    let ended = market.json("ada", &format!("down {}", text(&lease["lease"])));
    assert!(text(&ended["detail"]).ends_with("is revoked"), "{ended}");
    until("the expiry", || {
        market.call("old", "offers").stderr.contains("membership of old expired").then_some(())
    });
}

#[test]
fn a_run_stops_paying_at_the_revocation_of_either_side() {
    let market = Market::private();
    let _host = market.provide("host", CARDS);
    for (buyer, revoked) in [("ada", "ada"), ("bo", "host")] {
        market.admit(buyer, "");
        let mut run = market.run_as(buyer, "spin", "");
        run.expect("spinning");
        market.json("owner", &format!("network revoke {revoked}"));
        let exit = run.finish();
        assert_eq!(exit.code, Some(125), "{}", exit.stderr);
        assert!(exit.stderr.contains(" is revoked"), "{}", exit.stderr);
    }
}

#[test]
fn joining_renews_a_membership_and_replaces_anothers_only_by_force() {
    let market = Market::private();
    market.admit("ada", "");
    market.admit("ada", "--team vision");
    market.json("owner", "network invite bo");
    for home in ["ada", "owner"] {
        let refused = market.at_home(home, "network join bo.invite");
        refused.assert_refused(1, &format!("this home is {home}, and the invitation is for bo"));
    }
    market.json("owner", "network revoke bo");
    market.json("ada", "offers");
    market.json("owner", "network invite cy");
    assert_eq!(market.json("ada", "network join cy.invite --force")["name"], "cy");
}

#[test]
fn no_invitation_and_no_homes_key_is_uploaded() {
    let market = Market::private();
    let _host = market.provide("host", CARDS);
    market.admit("ada", "");
    market.write("project/key", market.read("host/provider/identity.key"));
    market.json("owner", "network invite bo --out project/bo.invite");
    market.write("project/input", "1");
    let exit = market.run_as("ada", "hello", "--workdir project").finish();
    let uploaded = market.path(&market.at_host(&exit.json(0), "work")).read_dir().unwrap();
    assert_eq!(Vec::from_iter(uploaded.map(|it| it.unwrap().file_name())), ["input"]);
}

#[test]
fn with_no_chain_priority_decides_who_gives_way() {
    let market = Market::private();
    for (name, priority) in [("low", 10), ("middle", 50), ("peer", 50), ("high", 90)] {
        market.admit(name, &format!("--priority {priority}"));
    }
    let _host = market.provide("host", "--simulate H100 --price 36 --spot-price 3.60");
    let mut middle = market.run_as("middle", "resume", "--spot");
    middle.expect("begun");
    for (home, flags) in [("low", ""), ("low", "--spot"), ("peer", "--spot")] {
        market
            .run_as(home, "hello", flags)
            .finish()
            .assert_refused(125, "none gives way to your priority");
    }
    market.run_as("low", "hello", "--bid 99").finish().assert_refused(125, "priority decides");
    assert_eq!(market.run_as("high", "hello", "--spot").finish().json(0)["price_per_hour"], "3.60");
    middle.expect("from begun warned");
}

#[test]
fn a_private_network_with_a_chain_is_paid_on_it() {
    let mut market = Market::start();
    let (open, _devnet) = (market.network(), market.devnet.take());
    let file =
        market.at_home("owner", "network init --json --private --local").json(0)["network"].clone();
    market.ready["network"] = file;
    let mut network = market.network();
    (network.chain, network.faucet) = (open.chain, open.faucet);
    network.save(text(&market.ready["network"]).as_ref()).unwrap();
    market.start_owners_node();
    market.admit("buyer", "--team vision");
    let _host = market.provide("host", CARDS);
    market.json("buyer", "wallet fund 1");
    let receipt = market.run("hello", "").finish().json(0);
    market.assert_billed(&receipt);
    assert_eq!(receipt["team"], "vision");
}
