//! What operators see: metrics, health checks, logs and `provide status`.
#![cfg(target_os = "linux")]

use std::process::Command;

use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    agent::request,
    driver::{Rig, Z9, machine},
    explorer::get,
    harness::{Daemon, Market, ONE_SLICED_H100, Process, installed, text, until},
};

fn metrics(daemon: &Value, line: &str) -> String {
    until(line, || Some(get(daemon, "/metrics").body).filter(|all| all.contains(line)))
}

/// A provider whose card has a name that a page, a terminal or a spreadsheet would act on.
fn hostile() -> (Market, Daemon) {
    let (market, mut machine) = (Market::start(), machine(&[Z9], &[]));
    machine.cards[0].name = "=A1&\"<b>\\\x1b[2J\nup 1".into();
    let host = Rig::new(&market, "host", &machine).provide("--http 0");
    market.json("buyer", "wallet fund 100");
    market.run("hello", "--label 'note=\"<i>'").finish().json(0);
    (market, host)
}

#[test]
fn status_metrics_health_and_logs_follow_a_provider() {
    let (market, host) = Market::selling(&format!("{ONE_SLICED_H100} --http 0 --log-format json"));
    market.run("hello", "").finish().json(0);
    market.run("sleep", "-d -- 600").finish().json(0);
    let all = metrics(&host.ready, "gpumart_provider_leases{state=\"running\"} 1\n");
    assert!(all.contains("gpumart_provider_earned_usdc_total 0.01\n"), "{all}");
    metrics(&market.ready, "gpumart_book_providers 1\n");
    let status = market.json("host", "provide status");
    assert_eq!(
        json!([status["peer_id"], status["earned"], status["cards"][0]["leases"]]),
        json!([host.ready["peer_id"], "0.01", 1])
    );

    let url = format!("{}/metrics", text(&host.ready["http"]));
    let proxied = request(Method::GET, &url, &[("x-forwarded-for", "192.0.2.1")], "");
    assert_eq!(proxied.refusal(403), "not_local");
    let health = |daemon| ["/healthz", "/readyz"].map(|route| get(daemon, route).status);
    until("its listing", || (health(&host.ready) == [200, 200]).then_some(()));
    market.json("host", "provide set --keep 0");
    assert_eq!(health(&host.ready), [200, 503]);
    market.json("host", "provide set --sell 0");
    assert_eq!(health(&host.ready), [200, 200]);
    market.json("host", "provide drain");
    assert_eq!([health(&market.ready), health(&host.ready)], [[200, 200], [200, 503]]);

    let log = host.process.stderr();
    let lines =
        Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).expect(line)));
    assert!(lines.iter().any(|it| it["level"] == "INFO" && it["reason"] == "exited"), "{log}");
}

#[test]
fn a_hostile_name_stays_text_in_tables_metrics_and_csv() {
    let (market, host) = hostile();
    for (home, line) in [
        ("buyer", "offers"),
        ("buyer", "ps"),
        ("buyer", "costs --by gpu"),
        ("host", "provide status"),
    ] {
        let shown =
            until(line, || Some(market.call(home, line).stdout).filter(|it| it.contains("<b>")));
        assert!(!shown.contains('\x1b') && !shown.contains("\nup 1"), "{shown}");
    }
    for (home, line) in [("buyer", "costs --by gpu --csv"), ("host", "earnings --by gpu --csv")] {
        let csv = market.call(home, line).stdout;
        assert!(csv.lines().nth(1).unwrap().starts_with(r#""'=A1&""<b>\"#), "{csv}");
    }
    for (daemon, gpu) in [(&market.ready, r#"gpu="other""#), (&host.ready, r#"gpu="=A1&\"<b>\\"#)] {
        let all = metrics(daemon, gpu);
        assert!(!all.contains('\x1b') && !all.contains("\nup 1"), "{all}");
    }
}

#[test]
#[ignore = "needs promtool: run scripts/wider-tests"]
fn promtool_takes_the_metrics() {
    let (market, host) = hostile();
    for daemon in [&market.ready, &host.ready] {
        let mut check = Command::new(installed("prometheus/usr/bin/promtool"));
        check.args(["check", "metrics"]);
        let mut check = Process::spawn(check, market.scratch.path());
        check.send(&metrics(daemon, "{gpu="));
        let exit = check.finish();
        assert_eq!(exit.code, Some(0), "{}", exit.stderr);
    }
}
