//! A container's job, from the upload to the outputs.

use std::{fs, os::unix::fs::PermissionsExt};

use rustix::process::Signal;
use serde_json::json;

use super::*;

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn run_uploads_the_folder_and_brings_back_what_the_job_wrote() {
    let (market, _host) = selling("");
    market.write("project/.gitignore", "data/\nout/\n");
    market.write("project/data/huge", "");
    market.write("project/train.sh", "#!/bin/sh\nls; cat; echo warning >&2; echo log >/proc/1/fd/1\nmkdir out __pycache__; echo gitdir: out >.git; echo weights | tee out/model __pycache__/x >/dev/null; exit 3");
    fs::set_permissions(market.path("project/train.sh"), fs::Permissions::from_mode(0o755))
        .unwrap();
    let line = format!("run {SLICE} --image {} --out ../saved -- ./train.sh", image("busybox"));
    let mut run = market.spawn_after("cd project", &line);
    run.send("typed\n");
    let exit = run.finish();

    assert_eq!((exit.code, &*exit.stdout), (Some(3), "train.sh\ntyped\nlog\n"), "{}", exit.stderr);
    for line in [
        "skipped    data/: by .gitignore",
        "uploading  2 files",
        "warning\n",
        "not brought back: .git, __pycache__",
    ] {
        assert!(exit.stderr.contains(line), "no `{line}` in {}", exit.stderr);
    }
    assert_eq!(
        market.shell("find saved -type f | xargs tail -v").finish().output(),
        "==> saved/out/model <==\nweights\n"
    );
    market.assert_cleared(&market.json("buyer", "ps")[0]);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn an_images_user_entry_point_folder_and_variables_hold() {
    let (market, _host) = selling("");
    market.write("project/sub/in", "given");
    let run = |rest: &str| {
        market.call(
            "buyer",
            &format!("run {SLICE} --image {} --workdir project {rest}", image("user")),
        )
    };
    assert_eq!(run("").output(), "/home/user\n");
    let script = "echo $(id -u) $PWD $VIA $FROM_IMAGE $LD_PRELOAD ${NVIDIA_VISIBLE_DEVICES-none}; echo more >>sub/in";
    assert_eq!(
        run(&format!("-- sh -c {}", quoted(script))).output(),
        "1000 /work entrypoint yes /missing.so none\n"
    );
    assert_eq!(run("--entrypoint sh --cwd /tmp -- -c 'echo $PWD $VIA'").output(), "/tmp\n");

    // What arrives later is the user's too, and a later lease finds it all.
    market.rent("buyer", "user", "");
    market.json("buyer", "cp project box:");
    assert_eq!(market.exec("buyer", "cd /.gpumart-*; ./ld-* --library-path . ./gpumart --version 2>&1 | grep -c missing-preload").stdout, "0\n");
    market.exec("buyer", "echo ' and more' >>project/sub/in && touch project/sub/new").output();
    market.json("buyer", "down box");
    market.write("next/project/sub/in", "stale");
    let line = format!(
        "run --json {SLICE} --resume box --workdir next --image {} -- cat project/sub/in",
        image("busybox")
    );
    let later = market.call("buyer", &line);
    assert!(
        later.stderr.contains("given and more")
            && later.stderr.contains("kept       project/sub/in"),
        "{later:?}"
    );
    assert_eq!(later.json(0)["files"].as_array().unwrap().len(), 2);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_secret_and_a_password_reach_their_ends_and_are_kept_nowhere() {
    let (market, host) = selling("");
    let private = format!("{}/private", rig("PRIVATE_REGISTRY"));
    let script =
        quoted("echo $TOKEN | rev; echo is $TOKEN; cat /private >/dev/null && echo ready; cat");
    let line = format!(
        "run --json {SLICE} --no-upload --image {private} --registry-user tester --secret TOKEN -- sh -c {script}"
    );
    let mut command = market.command("buyer", &line);
    command.env("TOKEN", "hf_0123abcd").env("GPUMART_REGISTRY_PASSWORD", "open-sesame");
    let mut run = Process::spawn(command, market.scratch.path());
    run.expect("dcba3210_fh\nis ***\nready");

    let lease = market.json("buyer", "ps")[0].clone();
    let search = format!(
        "docker inspect gpumart-{} >inspected; ! grep -rlE 'hf_0123abcd|open-sesame' . \"$GPUMART_TEST_ENGINE_LOGS\"/*.log -D skip",
        text(&lease["lease"])
    );
    assert_eq!(market.shell(&search).finish().output(), "");
    run.finish().json(0);

    // The image is in the cache now, and still not for anyone else.
    let stranger =
        market.call("buyer", &format!("run --json {SLICE} --no-upload --image {private} -- true"));
    assert_eq!(stranger.json(125)["end_reason"], "bad_image");
    assert!(!host.process.stderr().contains("open-sesame"));
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn skypilot_and_akash_files_run_as_they_are() {
    let (market, _host) = selling("--internet");
    let _whole = market.provide(
        "whole",
        &host_flags("--internet").replace(TWO_SLICES, "--simulate L4:2 --price 1"),
    );
    market.write("project/code", "code\n");
    market.write("sets/a", "mounted\n");
    let task = format!(
        "name: tune\nworkdir: project\nfile_mounts:\n  ~/sets: sets\n  /etc/one: sets/a\n\
         resources:\n  infra: aws\n  accelerators: [H100:8, l4:2]\n  image_id: docker:{}\n\
         envs:\n  WHO:\nsetup: |\n  cd /tmp\n  sudo -E wget -q http://198.51.100.7:8080/hello\n\
         run: |\n  cat ~/sky_workdir/code ~/sets/a /etc/one /tmp/hello\n  echo \" $WHO $PWD $SKYPILOT_NUM_GPUS_PER_NODE\"\n",
        image("busybox")
    );
    market.write("task.yaml", &task);
    market.call("buyer", "run task.yaml").assert_refused(125, "leaves WHO without a value");
    let exit = market.call("buyer", "run task.yaml --env WHO=me");
    assert_eq!(
        exit.output().split_whitespace().collect::<Vec<_>>(),
        ["code", "mounted", "mounted", "hello", "me", "/root/sky_workdir", "2"]
    );
    assert!(exit.stderr.contains("ignored    `resources.infra` on line 7"), "{}", exit.stderr);
    market.write("task.yaml", format!("num_nodes: 17\n{task}"));
    market.call("buyer", "run task.yaml").assert_refused(125, "line 1: `num_nodes`");

    let sdl = json!({
        "services": { "web": {
            "image": image("user"), "env": ["WORD=served"], "expose": [{ "port": 8123 }],
            "args": ["sh", "-c", "echo $WORD $VIA $PWD >index.html; httpd -p 8123; echo up; cat"],
        } },
        "profiles": { "compute": { "web": { "resources": { "gpu": { "units": 1 } } } } },
        "deployment": { "web": { "any": { "profile": "web", "count": 1 } } },
    });
    market.write("deploy.yml", sdl.to_string());
    market.await_free("--gpu L4", 2);
    let mut run = market.spawn("buyer", "run deploy.yml");
    run.expect("up\n");
    assert_eq!(
        market.shell("curl -sS 127.0.0.1:8123").finish().output(),
        "served entrypoint /home/user\n"
    );
    run.finish().output();
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_stopped_job_can_save_its_work_and_one_that_will_not_is_killed() {
    let (market, _host) = selling("");
    for (trap, files) in [("'echo x >checkpoint; exit 1'", 1), ("''", 0)] {
        let mut run = market.script(
            "--grace 3s",
            &format!("trap {trap} TERM; echo training; while :; do sleep 1; done"),
        );
        run.expect("training");
        run.signal(Signal::INT);
        let receipt = run.finish().json(130);
        assert_eq!(
            (text(&receipt["end_reason"]), receipt["files"].as_array().unwrap().len()),
            ("stopped", files)
        );
        market.assert_cleared(&receipt);
    }
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_box_ends_itself_only_when_nobody_is_in_it_and_nothing_works() {
    let (market, _host) = selling("");
    market.rent("buyer", "busybox", "--idle 6s");
    // A command that ends with its input unread leaves no connection behind.
    let unread = market.spawn_after("exec </dev/zero", "exec box sh -c 'sleep 1; echo ended'");
    assert_eq!(unread.finish().output(), "ended\n");
    market
        .exec(
            "buyer",
            "sleep 8; (timeout 9 sh -c 'while :; do :; done'; touch finished) >/dev/null 2>&1 &",
        )
        .output();
    let receipt = market.call("buyer", "attach box --json").json(143);
    assert_eq!(receipt["end_reason"], "idle");
    assert!(text(&receipt["files"][0]).ends_with("finished"), "{receipt}");
    market.assert_billed(&receipt);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn the_image_cache_drops_the_oldest_and_refuses_what_cannot_fit() {
    // There is room for one large image. The containerd store keeps each packed, and unpacked too.
    let mib = if rig("ENGINE_KIND") == "docker-containerd" { 32 } else { 16 };
    let (market, host) = selling(&format!("--image-cache {mib}MiB"));
    let run = |name| {
        market.call(
            "buyer",
            &format!("run --json {SLICE} --no-upload --image {} -- true", image(name)),
        )
    };
    let kept = || {
        market
            .shell("docker images --format '{{.Repository}}' | grep -o 'big-.' || true")
            .finish()
            .output()
            .to_owned()
    };
    // The operator's own image is the oldest, and stays.
    market
        .shell(&format!("docker pull -q {0} && docker tag {0} localhost/mine", image("user")))
        .finish()
        .output();
    run("user").json(0);
    run("big-a").json(0);
    assert_eq!(kept(), "big-a\n");
    run("big-b").json(0);
    assert_eq!(kept(), "big-b\n");

    market.shell("docker image inspect localhost/mine").finish().output();

    host.stop();
    let _host = market.provide("host", &host_flags("--image-cache 4MiB"));
    run("big-a").assert_refused(125, "keeps images of up to 4 MiB");
    // This buyer does not give the size in advance.
    let receipt = run("big-a --no-image-check").json(125);
    assert!(text(&receipt["detail"]).contains("keeps images of up to 4 MiB"), "{receipt}");
    crate::harness::until("the image to go", || (!kept().contains("big-a")).then_some(()));
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_job_has_the_open_files_and_the_thread_counts_that_training_needs() {
    let (market, _host) = selling("");
    let script = "echo seen: $(($(ulimit -n) > 1024)) $OMP_NUM_THREADS $MKL_NUM_THREADS $NCCL_CUMEM_HOST_ENABLE";
    let threads = market.offers(SLICE)[0]["cpu_millis"].as_u64().unwrap().div_ceil(1000);
    let exit = market.script("--env MKL_NUM_THREADS=77", script).finish();
    assert!(exit.stderr.contains(&format!("seen: 1 {threads} 77 0\n")), "{exit:?}");
}
