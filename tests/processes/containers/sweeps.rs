//! Sweeps, pipelines and boxes that the engine carries, in containers.

use serde_json::json;

use super::*;

fn run_file(market: &Market, text: &str, flags: &str) -> Exit {
    market.write("task.yaml", text);
    market.call(
        "buyer",
        &format!(
            "run task.yaml --json {SLICE} --image {} --offline --out out {flags}",
            image("busybox")
        ),
    )
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn tasks_share_one_setup_and_a_failure_stops_no_other() {
    let (market, _host) = selling("");
    market.write("work/data", "original\n");
    let task = "workdir: work\nsetup: echo once >>/tmp/setups; echo ready >made\nrun: |\n  cat /tmp/setups made data >seen; echo $n >>seen\n  echo spoiled >data; sleep 600 &\n  test $n != 2\n";
    let job = run_file(&market, task, "--each n=1..3 --parallel 1").json(1);
    assert_eq!(job["leases"].as_array().unwrap().len(), 1);
    for (number, code) in [(1, 0), (2, 1), (3, 0)] {
        assert_eq!(job["tasks"][number - 1]["exit_code"], code);
        let seen =
            String::from_utf8(market.read(&format!("out/{number}-n={number}/seen"))).unwrap();
        assert_eq!(seen, format!("once\nready\noriginal\n{number}\n"));
    }
    assert_eq!(market.read("work/data"), b"original\n");
    market.assert_cleared(&json!({ "lease": job["leases"][0] }));

    let broken =
        run_file(&market, "setup: exit 3\nrun: 'true'", "--each n=1..3 --parallel 1").json(125);
    assert_eq!(broken["detail"], "`setup` exited with 3");
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_pipeline_runs_in_order_until_a_step_fails_and_a_group_is_refused() {
    let (market, _host) = selling("");
    let steps = "---\nname: a\nrun: echo 1 >made\n---\nname: b\nrun: exit 4\n---\nname: c\nrun: echo 3 >made\n";
    run_file(&market, &format!("name: all\nexecution: parallel\n{steps}"), "")
        .assert_refused(125, "job group");
    let job = run_file(&market, &format!("name: all\n{steps}"), "").json(1);
    let states = Vec::from_iter(
        job["tasks"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| (text(&it["state"]), it["exit_code"].as_u64())),
    );
    assert_eq!(states, [("succeeded", Some(0)), ("failed", Some(4)), ("cancelled", None)]);
    assert_eq!((text(&job["name"]), market.read("out/1-a/made")), ("all", b"1\n".into()));
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_boxs_user_is_warned_of_its_end_until_it_is_extended() {
    let (market, _host) = selling("");
    market.rent("buyer", "busybox", "--budget 2");
    let warnings = || {
        [market.exec("buyer", "sleep 2"), market.call("buyer", "ps")]
            .map(|it| it.stderr.contains("this box ends in"))
    };
    assert_eq!(warnings(), [true; 2]);
    market.json("buyer", "extend box --budget 50");
    assert_eq!(warnings(), [false; 2]);
    market.assert_billed(&market.json("buyer", "down box"));
}
