//! Real clients, into a lease whose image has no sshd.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use reqwest::Method;
use rustix::process::Signal;
use serde_json::json;

use super::*;
use crate::{
    agent::{Agent, request},
    harness::{installed, noise},
};

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn ssh_scp_sftp_and_rsync_work_through_the_proxy_command() {
    let (market, _host) = selling("");
    market.rent("buyer", "tools", "-e GREETING=hello");
    assert_ne!(market.exec("buyer", "which sshd scp sftp-server").code, Some(0));
    market.write("ssh config", text(&market.json("buyer", "ssh --config")["config"]));
    market.write("tree/deep/big", noise(12 << 20));
    market.write("tree/a b", "small");
    let script = r#"
        on() { ssh -F 'ssh config' box.gpumart "$@"; }
        chmod 750 'tree/a b'; touch -d 2001-01-01 'tree/a b'
        on 'echo $GREETING $PWD; exit 9' || echo "code $?"
        on cat <tree/deep/big | cmp - tree/deep/big
        ssh -F 'ssh config' -tt box.gpumart tty </dev/null | grep -o /dev/pts
        scp -F 'ssh config' -pr tree box.gpumart:by-scp
        scp -F 'ssh config' -pr box.gpumart:/work/by-scp from-scp
        rsync -a -e "ssh -F 'ssh config'" tree/ box.gpumart:/tmp/by-rsync
        rsync -a -e "ssh -F 'ssh config'" box.gpumart:/tmp/by-rsync/ from-rsync
        for copy in from-scp from-rsync; do diff -r tree $copy; stat -c '%a %.10y' "$copy/a b"; done
        printf '%s\n' 'mkdir d' 'rename d e' 'ln -s e link' 'ls -1' | sftp -F 'ssh config' -qb - box.gpumart | grep -v '^sftp>'
        on 'readlink link; httpd -p 127.0.0.1:81 -h by-scp'
        ssh -F 'ssh config' -o ExitOnForwardFailure=yes -f -D 127.0.0.1:10800 box.gpumart sleep 20 >/dev/null
        curl -sS --noproxy '' --socks5-hostname 127.0.0.1:10800 localhost:81/deep/big | cmp - tree/deep/big
    "#;
    assert_eq!(
        market.shell(script).finish().output(),
        "hello /work\ncode 9\n/dev/pts\n750 2001-01-01\n750 2001-01-01\nby-scp\ne\nlink\ne\n"
    );
    let direct = market.call("buyer", "ssh box -- 'echo out; echo err >&2; exit 4'");
    assert_eq!((direct.code, &*direct.stdout, &*direct.stderr), (Some(4), "out\n", "err\n"));
    market.json("buyer", "down box");
    market.call("buyer", "ssh box").assert_refused(1, "has ended");
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn exec_has_streams_codes_and_a_terminal() {
    let (market, _host) = selling("");
    market.rent("buyer", "busybox", "");
    let mut cat = market.spawn("buyer", "exec --json -e A=b box sh -c 'cat; echo $A >&2; exit 5'");
    cat.send("typed");
    let result = cat.finish().json(5);
    assert_eq!(
        json!([result["stdout"], result["stderr"], result["exit_code"]]),
        json!(["typed", "b\n", 5])
    );
    market.call("buyer", "exec box nothing").assert_refused(127, "cannot run `nothing`");
    assert_eq!(
        market.exec("buyer", "head -c 20000000 /dev/zero | tr '\\0' x").output().len(),
        20_000_000
    );

    let mut shell = market.spawn("buyer", "exec -it box");
    shell.send("stty size; echo $((6 * 7)); sleep 999\n");
    shell.expect("24 80\r\n42\r\n");
    crate::harness::until("the sleep", || {
        (market.exec("buyer", "pidof sleep").code == Some(0)).then_some(())
    });
    shell.send("\x03");
    shell.expect("^C");
    shell.send("exit 6\n");
    assert_eq!(shell.finish().code, Some(6));
    market.json("buyer", "down box");
}

/// That holds even while more input waits than the command will ever read.
fn a_caller_that_leaves_takes_its_command_along(listen: &str, signal: Signal) {
    let (market, _host) = selling(&format!("--listen /ip4/127.0.0.1/{listen}"));
    market.rent("buyer", "busybox", "");
    // The file is too large for the command's pipe, and small enough to reach the container whole.
    market.write("input", vec![0; 500_000]);
    for input in ["exec </dev/zero", "exec <input"] {
        // A host that waited for its idle timeout would let the command end by itself.
        let command = r#"trap "touch hung-up" HUP; sleep 1; echo began; sleep 80; touch ended"#;
        let mut waiting = market.spawn_after(input, &format!("exec box sh -c '{command}'"));
        waiting.expect("began");
        waiting.signal(signal);
        waiting.finish();
        let ended = "until [ -e ended ]; do sleep 0.1; done; rm ended hung-up";
        market.exec("buyer", ended).output();
    }
    market.json("buyer", "down box");
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_killed_exec_hangs_up_on_tcp() {
    a_caller_that_leaves_takes_its_command_along("tcp/0", Signal::KILL);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn an_interrupted_exec_hangs_up_on_quic() {
    a_caller_that_leaves_takes_its_command_along("udp/0/quic-v1", Signal::INT);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn curl_events_and_websockets_work_forwarded_and_shared() {
    let (market, _host) = selling("");
    market.write("project/server.py", std::fs::read(installed("in_container.py")).unwrap());
    market.write("upload", noise(5 << 20));
    let lease = market.json(
        "buyer",
        &format!(
            "run -d --name box {SLICE} --workdir project --image {} -- python3 server.py",
            image("tools")
        ),
    );
    market.spawn("buyer", "logs -f box").expect("serving");

    let mut forward = market.spawn("buyer", "forward --json box 0:8000 0:8001 0:9");
    let ready: Value = serde_json::from_str(&forward.first_line()).unwrap();
    let forwarded = [0, 1, 2].map(|index| format!("{}/", text(&ready["ports"][index]["url"])));
    let shared = [8000, 8001, 9]
        .map(|port| text(&market.json("buyer", &format!("share box {port}"))["url"]).to_owned());
    let events = |url: &str| {
        let mut curl = Command::new("curl");
        curl.args(["-sSN", &format!("{url}events")]);
        let mut curl = Process::spawn(curl, market.scratch.path());
        curl.expect("data: 0\n\ndata: 1\n\n");
        curl
    };
    for [web, sockets, _] in [&forwarded, &shared] {
        let script = format!(
            "curl -sS -H 'Authorization: Bearer jobs-own' '{web}v1/models?a=%20'; curl -sS --data-binary @upload {web} | cmp - upload; {} {} {sockets}",
            installed("venv/bin/python"),
            installed("websocket_client.py")
        );
        assert_eq!(
            market.shell(&script).finish().output(),
            "[\"/v1/models?a=%20\", \"Bearer jobs-own\"]ONE 3\nTWO 300000\n"
        );
        events(web);
    }
    assert_ne!(market.shell(&format!("curl -sS {}", forwarded[2])).finish().code, Some(0));
    forward.expect("nothing in the container listens on port 9");

    let get = |url: &str, headers: &[(&str, &str)]| request(Method::GET, url, headers, "");
    assert_eq!(get(&shared[2], &[]).refusal(502), "refused");
    let moved = get(&format!("{}old", shared[0]), &[]);
    assert_eq!(moved.json(200)[0], "/new");
    assert!(
        !moved.headers.contains_key("set-cookie")
            && moved.headers["content-security-policy"].to_str().unwrap().starts_with("sandbox")
    );

    // The key opens its port, and no route of the lease.
    let (base, key) = shared[0].trim_end_matches('/').rsplit_once("/v1/shares/").unwrap();
    let files = format!("{base}/v1/leases/{}/files", text(&lease["lease"]));
    assert_eq!(
        get(&files, &[("authorization", &format!("Bearer {key}"))]).refusal(401),
        "unauthorized"
    );
    assert_eq!(get(&format!("{base}/v1/shares/{}/", &key[..40]), &[]).refusal(404), "not_found");

    let listening = events(&shared[0]);
    market.json("buyer", "share box 8000 --revoke");
    listening.finish();
    assert_eq!(get(&shared[0], &[]).refusal(404), "not_found");
    assert_eq!(market.json("buyer", "share box").as_array().unwrap().len(), 2);
    market.json("buyer", "down box");
    forward.finish().output();
    assert_eq!(get(&shared[1], &[]).refusal(404), "not_found");
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn an_agent_runs_a_container_and_a_command_with_plain_http() {
    let market = Market::start();
    let host = market
        .provide("host", &host_flags("").replace(TWO_SLICES, "--simulate H100 --mig --price 252"));
    let agent = Agent::of(market, host, None);
    let mut order = agent.order("hello", 45);
    order["job"] = json!({ "image": image("busybox"), "command": ["sh", "-c", "echo $S >s; sleep 99"], "secrets": { "S": "x" } });
    let lease = agent.lease(&order);
    assert_eq!(
        agent.call(&lease, Method::GET, "?wait=60&past=starting", None, "").json(200)["state"],
        "running"
    );
    let exec =
        json!({ "command": ["sh", "-c", "until [ -s s ]; do sleep 0.1; done; cat s -; exit 2"] })
            .to_string();
    assert_eq!(
        agent.call(&lease, Method::POST, "/exec", None, &exec).json(200),
        json!({ "exit_code": 2, "stdout": "x\n", "stderr": "", "truncated": false })
    );
    agent.call(&lease, Method::DELETE, "", None, "").json(200);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn visitors_who_stop_reading_hold_up_nobody_else() {
    // QUIC's streams share one window.
    let (market, _host) = selling("--listen /ip4/127.0.0.1/udp/0/quic-v1");
    market.rent("buyer", "busybox", "");
    market.exec("buyer", "truncate -s 200M big; echo small >small; httpd -p 80").output();
    let url: url::Url = text(&market.json("buyer", "share box 80")["url"]).parse().unwrap();
    let stall = |_| {
        let mut visitor = TcpStream::connect(("127.0.0.1", url.port().unwrap())).unwrap();
        write!(visitor, "GET {}big HTTP/1.1\r\nHost: a\r\n\r\n", url.path()).unwrap();
        visitor.read_exact(&mut [0; 1]).map(|()| visitor).unwrap()
    };
    let _stalled: Vec<_> = (0..6).map(stall).collect();
    // Once the server has got no further, every buffer on the way is full.
    let sent = "grep lo: /proc/net/dev | awk '{print int($2 / 65536)}'";
    let is_full = format!("a=$({sent}); sleep 2; [ \"$a\" = \"$({sent})\" ]");
    crate::harness::until("full buffers", || {
        (market.exec("buyer", &is_full).code == Some(0)).then_some(())
    });
    assert_eq!(market.shell(&format!("curl -sS {url}small")).finish().output(), "small\n");
    market.json("buyer", "down box");
}
