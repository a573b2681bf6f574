//! `costs`, `earnings` and `network init`.

use serde_json::json;

use crate::harness::{Market, ONE_SLICED_H100, text};

#[test]
fn costs_and_earnings_add_up_and_labels_stay_text() {
    let (market, host) = Market::selling(ONE_SLICED_H100);
    let gas = || market.rpc("eth_getBalance", json!([host.ready["pay_to"], "latest"]));
    let wei = |balance: serde_json::Value| u128::from_str_radix(&text(&balance)[2..], 16).unwrap();
    let before = wei(gas());
    let runs = [
        "--label team=vision",
        "--label team=vision --slice 7g.80gb",
        "--label 'team==HYPERLINK(\"x\"),1'",
    ];
    for flags in runs {
        // The last run's slice may not yet be listed as free.
        market.run("hello", &format!("{flags} --wait 4m")).finish().json(0);
    }

    let by_gpu = market.json("buyer", "costs --by gpu,provider --label team=vision");
    assert_eq!(
        json!([by_gpu[0]["gpu"], by_gpu[1]["gpu"]]),
        json!(["H100 SXM 80GB 1g.10gb", "H100 SXM 80GB 7g.80gb"])
    );
    assert_eq!(
        (&by_gpu[0]["provider"], &by_gpu[0]["charged"]),
        (&host.ready["peer_id"], &json!("0.01"))
    );
    let csv = market.call("buyer", "costs --by label:team --csv").stdout;
    let cells: Vec<_> = csv
        .lines()
        .map(|line| line.rsplitn(4, ',').collect::<Vec<_>>())
        .map(|c| [c[3], c[2], c[0]])
        .collect();
    assert_eq!(
        cells[1..],
        [[r#""'=HYPERLINK(""x""),1""#, "1", "0.01"], ["\"vision\"", "2", "0.02"]]
    );
    assert!(market.call("buyer", "costs").stdout.lines().last().unwrap().ends_with("0.03"));
    let teams = market.call("buyer", "costs --by team").stdout;
    assert_eq!(teams.lines().nth(1).unwrap().split_whitespace().next(), Some("-"));
    assert_eq!(market.json("buyer", "costs --since 2999-01-01"), json!([]));

    let earned = &market.json("host", "earnings --by payer")[0];
    assert_eq!((&earned["leases"], &earned["charged"]), (&json!(3), &json!("0.03")));
    assert_eq!(earned["gas_eth"], gpumart_buyer_cli::terminal::eth(before - wei(gas())));
}

#[test]
fn network_init_writes_a_file_that_names_this_homes_node_and_the_real_token() {
    let market = Market::start();
    let made = market.json("founder", "network init --chain base --ip 192.0.2.7 --id ours");
    let network = gpumart_net::Network::load(&market.path("network.toml")).unwrap();
    let (chain, peer) = (network.chain.unwrap(), text(&made["peer_id"]));
    assert_eq!(network.peers[0].to_string(), format!("/ip4/192.0.2.7/tcp/7420/p2p/{peer}"));
    assert_eq!((chain.id, &*chain.token_name, network.allow_simulated), (8453, "USD Coin", false));
    assert_eq!(chain.token.to_string(), "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913");
    market.call("founder", "network init --chain base").assert_refused(1, "exists already");
    assert_eq!(
        crate::harness::Daemon::start(market.spawn("founder", "node")).ready["peer_id"],
        peer
    );

    // A user's own RPC server is used in place of the file's, and is checked.
    let own = format!("wallet --network network.toml --rpc {}", text(&market.ready["rpc"]));
    market.call("user", &own).assert_refused(1, "its id is 31337, not 8453");
}
