//! What a job's useful work costs.

use serde_json::{Value, json};

use crate::harness::{Market, program, text, until, usdc};

#[test]
fn a_receipt_prices_each_unit_and_a_comparison_ranks_later_runs() {
    let (market, _host) = Market::selling("--simulate L4,H100,T4 --price 3.60");
    let _boaster = market.provide("boaster", "--simulate A10 --price 9 --score frames=999999999");
    let counted = "-- 'gpumart-units: 7 frames' 'gpumart-units: 200 frames'";
    let receipt = market.run("args", counted).finish().json(0);
    let fields = ["units", "unit", "charged", "cost_per_unit"].map(|name| &receipt[name]);
    assert_eq!(json!(fields), json!([200, "frames", "0.01", "0.00005"]));

    let all_free = || until("the cards", || (market.offers("").len() == 4).then_some(()));
    let compare = |flags: &str| {
        all_free();
        format!("compare '{}' --json {flags}", program("args"))
    };
    let silent = market.call("buyer", &compare("--kinds 1")).json(1);
    assert!(text(&silent[0]["error"]).contains("printed no line"));
    let tight = market.call("buyer", &compare(&format!("--budget 0.01 {counted}"))).json(0);
    assert_eq!(json!([tight[0]["gpu"], tight[1]["lease"]]), json!([silent[0]["gpu"], null]));
    let before = usdc(&market.json("buyer", "wallet")["free"]);
    let trials = market.call("buyer", &compare(&format!("--budget 0.09 {counted}"))).json(0);
    let trials = trials.as_array().unwrap();
    let spent: u64 = trials.iter().map(|trial| usdc(&trial["charged"])).sum();
    assert_eq!(before - usdc(&market.json("buyer", "wallet")["free"]), spent);
    assert!(trials.len() == 3 && spent <= 90_000);
    assert!(trials.iter().map(|trial| usdc(&trial["cost_per_unit"])).is_sorted());

    all_free();
    let offers = market.json("buyer", "offers --per frames");
    let of = |trial: &Value| {
        offers.as_array().unwrap().iter().find(|it| it["gpu"] == trial["gpu"]).unwrap()
    };
    for trial in trials {
        assert_eq!(usdc(&trial["cost_per_unit"]), 5 * trial["seconds"].as_u64().unwrap());
        assert_eq!(
            json!([of(trial)["unit_cost"], of(trial)["unit_basis"]]),
            json!([trial["cost_per_unit"], "checked"])
        );
    }
    assert_eq!(json!([offers[3]["gpu"], offers[3]["unit_basis"]]), json!(["A10", "declared"]));
    assert_eq!(market.json("buyer", "offers --per frames --allow-declared")[0]["gpu"], "A10");
}
