//! The inventory through NVML's real bindings, with a stand-in for the driver's library.
#![cfg(target_os = "linux")]

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Daemon, Market, Process};

// It is built as a library below. Here, the linter sees it too.
#[cfg(clippy)]
#[path = "fixtures/nvml.rs"]
mod stand_in;

/// A provider whose libraries are those in the market's `driver` folder.
pub(crate) fn provide_real_cards(market: &Market) -> Daemon {
    std::fs::create_dir_all(market.path("driver")).unwrap();
    let library = market.path("driver/libnvidia-ml.so.1");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/processes/fixtures/nvml.rs");
    let mut rustc = Command::new("rustc");
    rustc.args(["--edition=2024", "--crate-type=cdylib", source, "-o"]).arg(&library);
    assert!(rustc.status().unwrap().success());

    let mut provide = market.command("host", "provide --json --price 2.10 --engine none");
    provide.env("LD_LIBRARY_PATH", market.path("driver"));
    Daemon::start(Process::spawn(provide, market.scratch.path()))
}

#[test]
fn real_cards_are_listed_as_the_driver_reports_them() {
    let market = Market::start();
    let mut host = provide_real_cards(&market);
    host.process.expect("card 2 is not listed");

    let fields = ["gpu", "slice", "vram_mib", "available", "price_per_hour", "evidence"];
    let row = |offer: &Value| json!(fields.map(|name| &offer[name]));
    assert_eq!(
        market.offers("").iter().map(row).collect::<Vec<_>>(),
        [
            json!(["H100 SXM 80GB", "1g.10gb", 9984, 7, "0.30", "reported"]),
            json!(["Z9 Ultra", null, 12_288, 1, "2.10", "reported"]),
            json!(["H100 SXM 80GB", "7g.80gb", 81_152, 1, "2.10", "reported"]),
        ]
    );
}
