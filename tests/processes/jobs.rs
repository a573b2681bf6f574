//! What a job is given, what comes back, and what it is held to.

use std::fs;

use serde_json::json;

use crate::harness::{Market, ONE_SLICED_H100, program, text};

#[test]
fn a_job_runs_like_a_local_program() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    let run =
        |name, rest| market.spawn("buyer", &format!("run '{}' --vram 1GB {rest}", program(name)));

    let hello = run("hello", "").finish();
    assert_eq!((hello.code, &*hello.stdout), (Some(0), "hello\n"));
    let order = ["matching", "paying", "starting", "running", "to stderr", "settling", "Receipt"];
    assert!(order.map(|word| hello.stderr.find(word).unwrap()).is_sorted(), "{}", hello.stderr);

    let args = run("args", "--env A=1=2 -- --json 'two words' ''").finish();
    assert_eq!(args.stdout, "job\n--json\ntwo words\n\nA=1=2\n");
    assert_eq!(run("exit7", "").finish().code, Some(7));
    assert_eq!(run("exit200", "").finish().code, Some(200));
    assert_eq!(run("component", "").finish().stdout, "hello from a component\n");

    // Output comes while the input is still open.
    let (mut cat, more) = (run("cat", ""), "0123456789".repeat(200_000));
    cat.send("first line\n");
    cat.expect("first line\n");
    cat.send(&more);
    assert!(cat.finish().stdout == format!("first line\n{more}"));
}

#[test]
fn the_work_folder_goes_up_and_only_what_changed_comes_back() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    let content: Vec<u8> = (0..3_000_001u32).map(|index| (index % 251) as u8).collect();
    fs::create_dir_all(market.path("work/empty")).unwrap();
    fs::write(market.path("work/in.txt"), &content).unwrap();
    fs::write(market.path("work/a b%2F?#é"), "").unwrap();

    let receipt = market.run("copy", "--workdir work --out results").finish().json(0);
    assert_eq!(receipt["files"], json!(["results/out.txt"]));
    assert!(fs::read(market.path("results/out.txt")).unwrap() == content);
    let remote = market.path("host/provider/leases").join(text(&receipt["lease"])).join("work");
    assert!(remote.join("empty").is_dir() && remote.join("a b%2F?#é").is_file());

    let refused = market.run("copy", "--workdir work --disk 2MiB").finish();
    refused.assert_refused(125, "over the --disk of 2 MiB");
}

#[test]
fn a_program_too_large_for_the_request_is_uploaded() {
    let (market, _host) = Market::selling("--simulate L4:2 --price 0.40");
    let data =
        format!(r#"(memory (export "memory") 16) (data (i32.const 0) "{}")"#, "x".repeat(600_000));
    let source = format!("\u{feff}(module {data}\r\n(func (export \"_start\")))\r\n");
    fs::write(market.path("large.wat"), source).unwrap();
    let receipt = market.json("buyer", "run large.wat --gpu l4:2");
    assert_eq!((&receipt["count"], &receipt["files"]), (&json!(2), &json!([])));
    market.assert_billed(&receipt);
}

#[test]
fn a_job_reaches_no_network_and_no_file_outside_its_folder() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    market.run("component_socket", "").finish().json(0);

    // The link that the job makes leads here.
    fs::write(market.path("host/provider/leases/outside.txt"), "secret").unwrap();
    let escape = market.run("escape", "").finish();
    assert_eq!(escape.json(0)["files"], json!([]));
    for line in ["confined", "not brought back: link: links"] {
        assert!(escape.stderr.contains(line), "{}", escape.stderr);
    }
}

#[test]
fn a_job_that_breaks_a_limit_ends_alone_and_is_billed_with_its_log_kept() {
    // At this price a second of a slice costs more than the minimum charge.
    let (market, _host) = Market::selling("--simulate H100 --mig --price 700");
    let mut neighbour = market.run("cat", "");
    neighbour.send("before\n");
    neighbour.expect("before\n");

    for (name, flags, code, reason, printed) in [
        ("trap", "", 134, "trapped", "about to trap\n"),
        ("spin", "--for 2s", 124, "time_limit", "spinning\n"),
        ("sleep", "--budget 0.06 -- 1000", 124, "time_limit", "asleep\n"),
        ("hog", "--memory 64MiB", 137, "memory_limit", "eating\n"),
        ("fill", "--disk 4MiB", 137, "disk_limit", "filling\n"),
    ] {
        let receipt = market.run(name, flags).finish().json(code);
        assert_eq!(receipt["end_reason"], reason);
        assert!(reason != "time_limit" || receipt["seconds"] == 2, "{receipt}");
        market.assert_billed(&receipt);
        let logs = market.json("buyer", &format!("logs {}", text(&receipt["lease"])));
        assert_eq!(logs["stdout"], printed);
    }

    neighbour.send("after\n");
    neighbour.expect("after\n");
    market.assert_billed(&neighbour.finish().json(0));
}
