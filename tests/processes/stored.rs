//! What users stored with version 1 opens whole.

use std::fs;

use gpumart_protocol::Label;
use serde_json::json;

use crate::harness::Market;

#[test]
fn version_1_ledgers_open_and_add_up() {
    let market = Market::with("");
    let mut network = market.network();
    network.id = Label::lossy("devnet-91fb3428");
    network.save(&market.path("old.toml")).unwrap();
    for (role, sql) in [
        ("buyer", include_str!("fixtures/buyer-ledger-1.sql")),
        ("provider", include_str!("fixtures/provider-ledger-1.sql")),
    ] {
        let folder = market.path("old").join(role);
        fs::create_dir_all(&folder).unwrap();
        rusqlite::Connection::open(folder.join("ledger.sqlite"))
            .unwrap()
            .execute_batch(sql)
            .unwrap();
    }
    assert_eq!(
        market.json("old", "costs --network old.toml --by day,label"),
        json!([{ "day": "2026-12-25", "label": "team=a", "leases": 1, "seconds": 4, "charged": "0.01" }])
    );
    assert_eq!(
        market.json("old", "earnings --network old.toml"),
        json!([{ "day": "2026-12-25", "leases": 2, "seconds": 5, "charged": "0.02", "gas_eth": "0.000631947316" }])
    );
}
