//! A provider's price file.

use serde_json::json;

use crate::harness::{Market, program, until};

#[test]
fn prices_reload_without_a_restart_and_a_lease_keeps_its_own() {
    let market = Market::start();
    let file = |h100: &str| {
        format!(
            "\u{feff}[[gpu]]\r\nmodel = 'l4'\r\nprice = 0.5\r\n[[gpu]]\r\nmodel = 'H100'\r\nprice = {h100}"
        )
    };
    market.write("prices.toml", file("'1,500'"));
    let flags = "--simulate L4,H100:2,T4 --config prices.toml";
    market.call("host", &format!("provide {flags}")).assert_refused(1, "line 6");
    market.write("prices.toml", file("2.10"));
    let mut host = market.provide("host", flags);
    host.process.expect("T4 has no price");
    let listed = || json!(Vec::from_iter(market.offers("").iter().map(|it| &it["price_per_hour"])));
    assert_eq!(listed(), json!(["0.50", "2.10"]));

    market.json("buyer", "wallet fund 100");
    let run =
        |flags| market.json("buyer", &format!("run '{}' --gpu H100 {flags}", program("sleep")));
    run("-d --name early -- 600");
    market.write("prices.toml", file("oops"));
    host.process.expect("the earlier prices stay");
    assert_eq!(listed(), json!(["0.50", "2.10"]));
    market.write("prices.toml", file("'$1.80/h'"));
    until("the new price", || (listed() == json!(["0.50", "1.80"])).then_some(()));

    // The price is that of the card that was supplied, and not of the first that is listed.
    let (late, early) = (run("-- 0"), market.json("buyer", "down early"));
    assert_eq!(json!([late["gpu"], late["price_per_hour"]]), json!(["H100 SXM 80GB", "1.80"]));
    assert_eq!(early["price_per_hour"], "2.10");
}
