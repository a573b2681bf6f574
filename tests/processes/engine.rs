//! Jobs that the engine queues, recovers and carries on.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    os::unix::{fs::PermissionsExt, net::UnixStream},
    process::Command,
};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Market, Process, program, text, until, usdc};

/// A hundredth of a USDC a second.
const HOST: &str = "--simulate H100:2 --price 36";

/// The files under a home that hold `words`.
fn files_with(market: &Market, home: &str, words: &str) -> Vec<String> {
    let has_words = |it: &walkdir::DirEntry| {
        let bytes = it.file_type().is_file().then(|| fs::read(it.path()).ok()).flatten();
        bytes.is_some_and(|it| it.windows(words.len()).any(|it| it == words.as_bytes()))
    };
    let all = walkdir::WalkDir::new(market.path(home)).into_iter().flatten();
    all.filter(has_words).map(|it| it.file_name().to_string_lossy().into_owned()).collect()
}

#[test]
fn a_queued_job_is_listed_and_runs_what_was_submitted_after_its_engine_is_killed() {
    let market = Market::start();
    market.json("buyer", "wallet fund 100");
    market.write("work/in.txt", "as submitted");
    let flags = "-d --wait 1h --workdir work --secret KEY=hunter2-hunter2 --label team=a";
    let queued = market.run("copy", &format!("{flags} --name first --out out")).finish().json(0);
    assert!(queued["lease"].is_null() && queued["job"].is_string(), "{queued}");
    market
        .run("copy", "-d --wait 1h --name first")
        .finish()
        .assert_refused(125, "a waiting job is named");
    market.run("hello", "-d --wait 1h --name second").finish().json(0);
    market.write("work/in.txt", "edited afterwards");

    let rows = market.json("buyer", "ps --label team=a");
    assert_eq!(
        market.json("buyer", &format!("ps {}", text(&rows[0]["job"]))).as_array().unwrap().len(),
        1
    );
    market.call("buyer", "ps nobody").assert_refused(1, "the name or the id `nobody`");
    assert_eq!(
        json!([rows[0]["name"], rows[0]["state"], rows[0]["lease"], rows[1]]),
        json!(["first", "queued", null, null])
    );
    assert_eq!(files_with(&market, "buyer", "hunter2-hunter2"), ["submission.json"]);
    assert_eq!(market.json("buyer", "down second")["state"], "cancelled");

    market.signal_engine("buyer", Signal::KILL);
    let _host = market.provide("host", HOST);
    market.json("buyer", "offers");
    until("the outputs", || market.path("out/out.txt").exists().then_some(()));
    let job = market.await_job("first", "succeeded");
    assert_eq!(market.read("out/out.txt"), b"as submitted");
    assert_eq!(market.json("buyer", "costs")[0]["charged"], job["charged"]);
    assert_eq!(market.json("buyer", "jobs second")[0]["leases"], json!([]));
    until("the engine to leave", || market.json("buyer", "engine")["pid"].is_null().then_some(()));
    assert_eq!(files_with(&market, "buyer", "hunter2-hunter2"), [""; 0]);
}

#[test]
fn a_detached_job_resumes_after_its_host_fails_and_one_that_must_not_does_not() {
    let (market, first) = Market::selling(HOST);
    let flags =
        "-d --name moves --checkpoint checkpoint --checkpoint-every 1s --patience 5s --out out";
    let lease = market.run("resume", flags).finish().json(0)["lease"].take();
    market.run("sleep", "-d --name stays --no-restart --patience 5s -- 600").finish().json(0);
    until("a pull", || files_with(&market, "buyer/buyer/checkpoints", "begun").pop());
    drop(first);
    market.await_job("moves", "recovering");
    market.signal_engine("buyer", Signal::KILL);

    let second = market.provide("second", HOST);
    let exit = market.call("buyer", &format!("attach --json {}", text(&lease)));
    assert_eq!(exit.json(0)["provider"], second.ready["peer_id"]);
    assert!(exit.stderr.contains("from begun"), "{}", exit.stderr);
    assert_eq!(market.await_job("moves", "succeeded")["leases"].as_array().unwrap().len(), 2);
    assert_eq!(market.await_job("stays", "failed")["leases"].as_array().unwrap().len(), 1);
}

#[test]
fn a_host_that_comes_back_with_the_result_makes_a_failed_job_succeed() {
    let (market, host) = Market::selling(HOST);
    market.run("sleep", "-d --name it --patience 5s -- 5").finish().json(0);
    drop(host);
    let detail = market.await_job("it", "failed")["detail"].take();
    assert!(text(&detail).starts_with("its host fell silent"), "{detail}");
    // The chain has settled the lease for good by the time that the engine looks.
    let engine = market.signal_engine("buyer", Signal::STOP);
    let host = market.provide("host", HOST);
    until("its settlement", || (market.json("host", "earnings")[0]["leases"] == 1).then_some(()));
    drop(host);
    rustix::process::kill_process(engine, Signal::CONT).unwrap();
    let ledger = gpumart_payments::Ledger::open(
        &market.path("buyer/buyer/ledger.sqlite"),
        &market.network().id,
    )
    .unwrap();
    until("its finality", || {
        market.json("buyer", "ps");
        crate::chain::block_on(ledger.list::<Value>(0)).unwrap()[0].is_final().then_some(())
    });

    let _host = market.provide("host", HOST);
    until("its success", || {
        (market.json("buyer", "jobs it")[0]["state"] == "succeeded").then_some(())
    });
    let exit = market.call("buyer", "attach --json it");
    market.assert_billed(&exit.json(0));
    assert!(exit.stderr.contains("awake"), "{exit:?}");
}

#[test]
fn outputs_that_cannot_be_saved_at_first_are_saved_even_after_down() {
    let (market, _host) = Market::selling(HOST);
    let lease = market.run("resume", "-d --name it --out out").finish().json(0);
    until("its file", || {
        market.path(&market.at_host(&lease, "work/checkpoint/state")).exists().then_some(())
    });
    market.write("out", "a file in the folder's place");
    market.json("buyer", "down it");
    let log = market.json("buyer", "engine")["log"].take();
    until("a failure", || {
        fs::read_to_string(text(&log)).unwrap().contains("tries again").then_some(())
    });
    fs::remove_file(market.path("out")).unwrap();
    market.await_job("it", "cancelled");
    assert_eq!(market.read("out/checkpoint/state"), b"begun ");
}

#[cfg(target_os = "linux")]
#[test]
fn two_commands_cannot_take_one_name_and_the_engine_inherits_nothing_of_theirs() {
    let (market, _host) = Market::selling(HOST);
    let start = |_| {
        let line = format!("run '{}' -d --name same --secret KEY -- 600", program("sleep"));
        let (ours, mut shell) = (market.command("buyer", &line), Command::new("sh"));
        shell
            .args(["-c", "exec \"$@\" 9>held", "sh"])
            .arg(ours.get_program())
            .args(ours.get_args());
        shell.envs(ours.get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell.env("KEY", "hunter2-hunter2");
        Process::spawn(shell, market.scratch.path())
    };
    let mut codes = [0, 1].map(start).map(|it| it.finish().code);
    codes.sort();
    assert_eq!(codes, [Some(0), Some(125)]);
    let engine = format!("/proc/{}", market.json("buyer", "engine")["pid"]);
    assert!(!fs::read_to_string(format!("{engine}/environ")).unwrap().contains("hunter2"));
    let files = fs::read_dir(format!("{engine}/fd")).unwrap().flatten();
    assert!(files.filter_map(|it| fs::read_link(it.path()).ok()).all(|it| !it.ends_with("held")));
    market.json("buyer", "down same");
}

#[test]
fn a_private_networks_jobs_are_kept_and_a_revoked_members_jobs_fail() {
    let market = Market::private();
    let _host = market.provide("host", HOST);
    market.admit("buyer", "--role buyer");
    let job = market.run("sleep", "-d --name it -- 600").finish().json(0);
    assert_eq!(job["keepers"].as_array().unwrap().len(), 1);
    market.run("hello", "-d --name queued --gpu A30 --wait 1h").finish().json(0);
    market.json("owner", "network revoke buyer");
    market.await_job("it", "failed");
    let queued = market.await_job("queued", "failed");
    assert!(queued.to_string().contains("is revoked"), "{queued}");
}

#[test]
fn a_jobs_own_failure_is_retried_and_its_end_is_posted_until_that_is_answered() {
    let (market, _host) = Market::selling(HOST);
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let url = format!("http://{}/hook/s3cr3t-path", server.local_addr().unwrap());
    market.run("exit7", "--notify ftp://a").finish().assert_refused(125, "http:// or https://");
    market.run("exit7", &format!("-d --name flaky --retries 2 --notify {url}")).finish().json(0);

    let [refused, taken] = ["503 Busy", "200 OK"].map(|status| {
        let (stream, _) = until("a post", || server.accept().ok());
        stream.set_nonblocking(false).unwrap();
        let mut reader = BufReader::new(&stream);
        let head = Vec::from_iter(
            (&mut reader).lines().map(Result::unwrap).take_while(|it| !it.is_empty()),
        );
        assert_eq!(head[0], "POST /hook/s3cr3t-path HTTP/1.1");
        let body: Value =
            serde_json::Deserializer::from_reader(reader).into_iter().next().unwrap().unwrap();
        write!(&stream, "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n")
            .unwrap();
        body
    });
    assert_eq!(refused, taken);
    assert_eq!(
        json!([taken["name"], taken["state"], taken["exit_code"]]),
        json!(["flaky", "failed", 7])
    );
    assert_eq!(taken["leases"].as_array().unwrap().len(), 3);
    assert_eq!(
        usdc(&market.json("buyer", "wallet")["free"]),
        100_000_000 - usdc(&taken["charged"])
    );
    until("the address to be deleted", || {
        files_with(&market, "buyer", "s3cr3t").is_empty().then_some(())
    });
}

#[test]
fn extend_raises_a_running_jobs_time_and_its_budget() {
    let (market, _host) = Market::selling(HOST);
    market.run("sleep", "-d --name timed --for 30s --budget 0.40 -- 35").finish().json(0);
    let extend = |flags: &str| market.call("buyer", &format!("extend --json timed {flags}"));
    extend("").assert_refused(1, "give a new --budget");
    extend("--for 10s").assert_refused(1, "a new total");
    extend("--for 10m").assert_refused(1, "pass --budget 6.00");
    assert_eq!(extend("--for 10m --budget 6").json(0)["budget"], "6.00");
    market.run("sleep", "-d --name paid --budget 0.30 -- 35").finish().json(0);
    market.json("buyer", "extend paid --budget 1");
    for name in ["timed", "paid"] {
        market.await_job(name, "succeeded");
        market.assert_billed(&market.json("buyer", &format!("down {name}")));
    }
    extend("--budget 9").assert_refused(1, "the job has ended");
}

#[test]
fn a_killed_foreground_run_is_taken_over_and_down_all_ends_every_job() {
    let (market, _host) = Market::selling(HOST);
    let mut run = market.run("sleep", "--name front -- 600");
    run.expect("asleep");
    assert_eq!(market.lease("front")["payer"], "command");
    drop(run);
    until("the engine", || (market.lease("front")["payer"] == "engine").then_some(()));
    market.run("hello", "-d --gpu L4 --wait 1h").finish().json(0);

    let ended = market.json("buyer", "down --all");
    market.assert_billed(&ended[0]);
    assert_eq!(
        json!([ended[0]["end_reason"], ended[1]["state"], ended[2]]),
        json!(["stopped", "cancelled", null])
    );
    market.await_job("front", "cancelled");
    assert_eq!(market.json("buyer", "down --all"), json!([]));
}

#[test]
fn unfetched_outputs_have_a_deadline_of_a_week() {
    let (market, _host) = Market::selling(HOST);
    market.write("work/in.txt", "kept");
    market.run("copy", "--handoff lease.json --name far --workdir work").finish().json(0);
    let job = market.await_job("far", "succeeded");
    let days = (market.lease("far")["files_until"].as_u64().unwrap()
        - job["submitted_at"].as_u64().unwrap())
        / 86_400;
    assert_eq!(days, 7);
    assert!(market.call("buyer", "ps").stdout.contains("` saves its files until"));
    market.json("buyer", "attach far --out out");
    assert_eq!(
        (market.read("out/out.txt"), market.lease("far")["files_until"].take()),
        (b"kept".into(), Value::Null)
    );
}

#[test]
fn a_newer_executable_replaces_the_engine_and_the_job_goes_on() {
    let (market, _host) = Market::selling(HOST);
    market.run("sleep", "-d --name long -- 600").finish().json(0);
    let old = market.json("buyer", "engine")["pid"].take();
    market.install_copy("same", 0);
    market.run_copy("same");
    assert_eq!(market.json("buyer", "engine")["pid"], old, "the same build replaced it");
    market.install_copy("newer", 1);
    market.run_copy("newer");
    let new = until("its engine", || {
        market.json("buyer", "engine")["pid"].as_u64().filter(|it| old != *it)
    });
    until("it to pay", || (market.lease("long")["payer"] == "engine").then_some(()));
    assert_eq!(market.json("buyer", "engine")["pid"], new, "an older command replaced it");
    market.assert_billed(&market.json("buyer", "down long"));
}

#[test]
fn the_engines_api_is_its_users_alone_and_takes_jobs() {
    let (market, _host) = Market::selling(HOST);
    let _engine = market.spawn("buyer", "engine run");
    let socket = until("its socket", || {
        market.json("buyer", "engine")["socket"].as_str().map(std::path::PathBuf::from)
    });
    assert_eq!(fs::metadata(socket.parent().unwrap()).unwrap().permissions().mode() & 0o077, 0);
    let call = |line: &str, body: Value| {
        let (mut stream, mut answer, body) =
            (UnixStream::connect(&socket).unwrap(), String::new(), body.to_string());
        write!(stream, "{line} HTTP/1.1\r\nhost: engine\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
        stream.read_to_string(&mut answer).unwrap();
        (
            answer[9..12].to_owned(),
            serde_json::from_str::<Value>(answer.split_once("\r\n\r\n").unwrap().1).unwrap(),
        )
    };
    let mut spec = json!({ "mode": "detached", "file": program("sleep"), "args": ["600"], "name": "api", "budget": "1", "out": "out" });
    assert_eq!(call("POST /v1/jobs", spec.clone()).0, "400");
    spec["out"] = json!(market.path("out"));
    assert!(call("POST /v1/jobs", spec).1["lease"].is_string());
    assert_eq!(call("POST /v1/jobs/api/extend", json!({ "budget": "2" })).1["budget"], "2.00");
    assert_eq!(call("POST /v1/jobs/other/extend", json!({ "budget": "2" })).0, "404");
    assert_eq!(call("GET /v1/jobs", Value::Null).1[0]["state"], "running");
    assert_eq!(call("DELETE /v1/jobs/api", Value::Null).0, "200");
    market.await_job("api", "cancelled");
}

#[cfg(target_os = "linux")]
#[test]
fn one_command_installs_a_private_login_unit() {
    let market = Market::start();
    let engine = |line: &str| {
        let mut command = market.command("buyer", &format!("--json engine {line}"));
        command.env("XDG_CONFIG_HOME", market.path("config"));
        Process::spawn(command, market.scratch.path()).finish().json(0)["login_unit"].take()
    };
    let unit = engine("install");
    assert_eq!(engine("install"), unit);
    let wanted =
        || fs::read_dir(market.path("config/systemd/user/default.target.wants")).unwrap().flatten();
    assert_eq!(fs::read_link(wanted().next().unwrap().path()).unwrap().to_str(), unit.as_str());
    assert_eq!(fs::metadata(text(&unit)).unwrap().permissions().mode() & 0o777, 0o600);
    let home = format!("\"GPUMART_HOME={}\"", market.path("buyer").display());
    assert!(fs::read_to_string(text(&unit)).unwrap().contains(&home));
    assert_eq!((engine("uninstall"), wanted().count()), (Value::Null, 0));
}
