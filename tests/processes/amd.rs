//! Hosts with AMD cards, from the topologies that real ones have published.
#![cfg(target_os = "linux")]

use std::{fs, os::unix::fs::symlink, process::Command};

use serde_json::{Value, json};

use crate::harness::{Daemon, Market, Process, data, text, until};

pub(crate) const MI210: &str = "topo-mi210-xgmi-pcie";
pub(crate) const MI300X: &str = "topo-mi300-cpx";
const TOPOLOGY: &str = "amd/sys/class/kfd/kfd/topology";

impl Market {
    /// Lays a recording out as the driver would, with harmless devices for its nodes.
    pub(crate) fn install_amd(&self, recording: &str) {
        let (folder, depth) = (self.path(TOPOLOGY), if recording == MI300X { 2 } else { 1 });
        fs::create_dir_all(&folder).unwrap();
        let mut tar = Command::new("tar");
        tar.arg("-xzf").arg(data(&format!("amd/{recording}.tar.gz"))).arg("-C").arg(folder);
        assert!(tar.arg(format!("--strip-components={depth}")).status().unwrap().success());
        fs::create_dir_all(self.path("amd/dev/dri")).unwrap();
        symlink("/dev/null", self.path("amd/dev/kfd")).unwrap();
        for minor in 128..192 {
            symlink("/dev/zero", self.path(&format!("amd/dev/dri/renderD{minor}"))).unwrap();
        }
    }

    pub(crate) fn spawn_on_amd(&self, line: &str) -> Process {
        let mut command = self.command("host", line);
        command.env("GPUMART_TEST_DRIVER_ROOT", self.path("amd"));
        Process::spawn(command, self.scratch.path())
    }

    fn selling_amd(recording: &str) -> (Self, Daemon) {
        let market = Self::start();
        market.install_amd(recording);
        market.json("buyer", "wallet fund 100");
        let host = Daemon::start(market.spawn_on_amd("provide --json --price 2.40 --engine none"));
        (market, host)
    }

    fn only_offer(&self, flags: &str) -> Value {
        let [offer] = self.offers(flags).try_into().unwrap();
        let fields =
            ["gpu", "slice", "vram_mib", "available", "price_per_hour", "interconnect", "evidence"];
        Value::from_iter(fields.map(|name| offer[name].clone()))
    }
}

#[test]
#[ignore = "needs GPUMART_TEST_DATA"]
fn eight_mi210s_in_two_hives_are_listed_and_four_are_rented_from_one_hive() {
    let (market, host) = Market::selling_amd(MI210);
    let listed = json!(["MI210", null, 65520, 8, "2.40", "xgmi-partial", "reported"]);
    assert_eq!(market.only_offer("--gpu 'AMD Instinct MI210'"), listed);
    assert_eq!(market.only_offer("gpu_arch=amd"), listed);
    for query in ["gpu_arch=nvidia", "'cuda>=11'", "'compute_cap<1000'", "runtime=wasm-cuda"] {
        assert!(market.offers(query).is_empty(), "{query}");
    }
    let audit = format!("audit {}", text(&host.ready["peer_id"]));
    market.call("buyer", &audit).assert_refused(1, "no challenges");

    market.run("sleep", "--gpu MI210:4 -d --name four -- 600").finish().json(0);
    until("the other hive", || (market.only_offer("")[5] == "xgmi").then_some(()));
    market.json("buyer", "down four");
    let checks = market.spawn_on_amd("doctor --json --engine none").finish().stdout;
    assert!(checks.contains("amdgpu, 8 × MI210"), "{checks}");
}

#[test]
#[ignore = "needs GPUMART_TEST_DATA"]
fn an_mi300xs_partitions_are_sold_as_they_are_and_one_that_vanishes_ends_its_lease() {
    let (market, _host) = Market::selling_amd(MI300X);
    // The recording has eight cards, of which the last shows only seven partitions.
    let listed = json!(["MI300X", "1g.24gb", 24574, 63, "0.30", null, "reported"]);
    assert_eq!(market.only_offer("--vram 20GB"), listed);
    let prices = market.shows("/v1/prices", |it| it["items"][0]["index"] == "2.40");
    assert_eq!(prices["items"][0]["cards"], 7.875);

    let mut run = market.run("sleep", "--no-restart -- 600");
    run.expect("asleep");
    fs::rename(market.path(TOPOLOGY), market.path("gone")).unwrap();
    assert_eq!(run.finish().json(125)["end_reason"], "hardware_fault");
    fs::rename(market.path("gone"), market.path(TOPOLOGY)).unwrap();
    market.await_offers("--vram 20GB", json!([["0.30", 63]]));
}

#[test]
#[ignore = "needs GPUMART_TEST_DATA"]
fn a_card_whose_memory_is_in_use_is_held_back() {
    let (market, _host) = Market::selling_amd(MI210);
    market.write("amd/sys/class/drm/renderD128/device/mem_info_vram_used", "8589934592\n");
    market.await_offers("", json!([["2.40", 7]]));
}
