//! A job does what it would do at home, or under SkyPilot.

use std::net::TcpListener;

use rustix::process::Signal;
use serde_json::json;

use super::*;

const WHOLE: &str = "--simulate L4:2 --price 36";

fn selling_whole_cards() -> (Market, Daemon) {
    Market::selling(&host_flags("").replace(TWO_SLICES, WHOLE))
}

impl Market {
    fn task(&self, image_name: &str, more: &Value) -> Exit {
        let mut task =
            json!({ "resources": { "image_id": format!("docker:{}", image(image_name)) } });
        task.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        self.write("task.yaml", task.to_string());
        self.await_free("", 2);
        self.call("buyer", "run task.yaml --offline")
    }
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn python_prints_as_it_goes_and_a_job_counts_only_its_own_processors() {
    let (market, _host) = selling("");
    let python = quoted(
        "import os, time; print('processors', len(os.sched_getaffinity(0))); time.sleep(999)",
    );
    let exit = market.call(
        "buyer",
        &format!(
            "run {SLICE} --no-upload --for 8s --image {} -- python3 -c {python}",
            image("tools")
        ),
    );
    let share = market.offers(SLICE)[0]["cpu_millis"].as_u64().unwrap().div_ceil(1000);
    assert_eq!((exit.code, exit.stdout), (Some(124), format!("processors {share}\n")));
    assert!(
        market.script("", "echo has $(nproc)").finish().stderr.contains(&format!("has {share}\n"))
    );
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_job_has_its_grace_to_save_even_below_a_shell_and_pays_for_it() {
    let (market, _host) = selling("");
    let saver = "sh -c 'trap \"sleep 6; echo x >model; exit\" TERM; echo training; while :; do sleep 1; done'; echo never";
    let mut run = market.script("", saver);
    run.expect("training");
    run.signal(Signal::INT);
    let (limited, stopped) =
        (market.script("--for 2s", saver).finish().json(124), run.finish().json(130));
    for receipt in [&limited, &stopped] {
        assert!(
            text(&receipt["files"][0]).ends_with("model")
                && (6..30).contains(&receipt["seconds"].as_u64().unwrap()),
            "{receipt}"
        );
        market.assert_billed(receipt);
    }
    assert_eq!(market.script("--for 2s --grace 1s", saver).finish().json(124)["files"], json!([]));

    market
        .script("--for 5s --budget 0.05", saver)
        .finish()
        .assert_refused(125, "with its 30 s to stop");
    // As at a reboot.
    let mut run = market.script("--name job", saver);
    run.expect("training");
    market
        .shell(&format!("docker stop gpumart-{}", text(&market.lease("job")["lease"])))
        .finish()
        .output();
    let receipt = run.finish().json(125);
    assert!(
        receipt["end_reason"] == "provider_failed" && text(&receipt["files"][0]).ends_with("model"),
        "{receipt}"
    );
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_tasks_scripts_are_in_no_process_list() {
    let (market, _host) = selling_whole_cards();
    for name in ["busybox", "machine"] {
        let scripts = json!({ "setup": "ps | grep '[c]oordinator' || echo no coordinator", "run": "ps | grep '[c]oordinator' || echo start coordinator" });
        assert_eq!(market.task(name, &scripts).output(), "no coordinator\nstart coordinator\n");
    }
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn mounts_are_real_folders_for_any_user() {
    let (market, _host) = selling_whole_cards();
    market.write("data/deep/a", "a");
    let mounts = json!({ "/dataset": "./data", "/etc/app/one": "data/deep/a", "~/mine": "data", "beside": "data" });
    let run = "find /dataset /etc/app ~/mine beside -type f | sed \"s|$HOME|~|\"; echo b >/dataset/new; id -u";
    for (name, user) in [("busybox", 0), ("user", 1000)] {
        let exit = market.task(name, &json!({ "file_mounts": mounts, "run": run }));
        assert_eq!(
            exit.output(),
            format!("/dataset/deep/a\n/etc/app/one\n~/mine/deep/a\nbeside/deep/a\n{user}\n")
        );
        assert!(exit.stderr.contains(".gpumart-mounts/0/new"), "{}", exit.stderr);
    }
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_task_runs_in_its_home_with_mounts_that_nest_and_move() {
    let (market, _host) = selling_whole_cards();
    market.write("data/a", "a");
    market.write("project/code", "");
    let mounts = json!({ "/n/sub": "data", "/n": "data", "/n/one": "data/a", "~/data": "data", "/tmp/d": "data" });
    let run = "pwd; mv /tmp/d /tmp/e; find ~/sky_workdir/code ../data /n /tmp/e -type f | sort; ln -s $PWD/code link; mkdir -p .gpumart-mounts/0/x; echo b >/n/made";
    let exit =
        market.task("busybox", &json!({ "workdir": "project", "file_mounts": mounts, "run": run }));
    assert_eq!(
        exit.output(),
        "/root/sky_workdir\n../data/a\n/n/a\n/n/one\n/n/sub/a\n/root/sky_workdir/code\n/tmp/e/a\n"
    );
    let search = market.shell("find . -path ./host -prune -o -name made -exec cat {} + -o -name link -exec readlink {} +").finish();
    let found = search.output();
    assert!(found.contains("b\n") && found.contains("code\n"), "{found}");
    let exit = market.task("machine", &json!({ "run": "echo \"unclosed" }));
    assert!(exit.code == Some(2) && exit.stderr.contains("unexpected EOF"), "{exit:?}");
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_task_finds_its_bashrc_sudo_conda_and_git_from_any_script() {
    let (market, _host) = selling_whole_cards();
    let exit = market.task(
        "machine",
        &json!({ "setup": "echo 'greet() { echo hello!$1; }' >>~/.bashrc", "run": "greet you" }),
    );
    assert_eq!(exit.output(), "hello!you\n");
    assert!(!exit.stderr.contains("job control"), "{}", exit.stderr);

    market.write("project/install.sh", "set -e\nsudo -E -u root apt-get install -y tree >&2\nconda activate lab\necho $CONDA_DEFAULT_ENV\nenv git clone\n");
    let exit = market.task("machine", &json!({ "workdir": "project", "setup": "bash install.sh", "run": "tree; git pull; exit 3" }));
    assert_eq!(
        (exit.code, &*exit.stdout),
        (Some(3), "lab\ngit clone\ntree\ngit pull\n"),
        "{}",
        exit.stderr
    );
    assert_eq!(
        market.task("machine", &json!({ "setup": "exit 4", "run": "echo never" })).code,
        Some(4)
    );
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn an_images_own_sshd_takes_a_login() {
    let (market, _host) = selling("");
    market.shell("mkdir keys; for key in keys/host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done; cp user.pub keys").finish().output();
    market.rent("buyer", "machine", "");
    market.json("buyer", "cp keys/host keys/user.pub box:");
    let sshd = "chmod 600 host; /usr/sbin/sshd -f /dev/null -h /work/host -o AuthorizedKeysFile=/work/user.pub -o StrictModes=no && echo up";
    market.exec("buyer", sshd).output();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut forward = market.spawn("buyer", &format!("forward --json box {port}:22"));
    forward.first_line();
    let login = format!(
        "ssh -tt -F none -i user -p {port} -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null root@127.0.0.1 echo inside"
    );
    assert_eq!(market.shell(&login).finish().output().trim(), "inside");
    market.json("buyer", "down box");
}
