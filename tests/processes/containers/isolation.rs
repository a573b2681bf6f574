//! What a job can see and reach.

use std::{io::ErrorKind, net::TcpListener};

use super::*;

/// Prints those of the addresses that accept a connection.
fn reachable(market: &Market, home: &str, addresses: &[String]) -> Vec<String> {
    let script = format!(
        "for to in {}; do nc -w 2 ${{to%:*}} ${{to#*:}} -e true && echo $to; done; true",
        addresses.join(" ")
    );
    market.exec(home, &script).output().lines().map(str::to_owned).collect()
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn two_tenants_on_one_card_each_have_only_their_own_device_files_and_ports() {
    let (market, _host) = selling("--internet");
    assert_eq!(market.offers("internet=true")[0]["internet"], true);
    market.json("other", "wallet fund 10");
    let listener = TcpListener::bind("0.0.0.0:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let port = listener.local_addr().unwrap().port();

    let tenants = ["buyer", "other"].map(|home| {
        let lease = market.rent(home, "busybox", "--internet -e NVIDIA_VISIBLE_DEVICES=all");
        market
            .exec(
                home,
                &format!(
                    "echo {home} | tee {home} index.html /tmp/{home} /dev/shm/{home}; httpd -p 80"
                ),
            )
            .output();
        let address = market
            .exec(home, "ip -4 -o addr show eth0 | awk '{print $4}' | cut -d/ -f1")
            .output()
            .trim()
            .to_owned();
        (home, lease, address)
    });
    let mut devices = Vec::new();
    for (index, (home, _, own)) in tenants.iter().enumerate() {
        let (other, _, neighbour) = &tenants[1 - index];
        let seen = market.exec(
            home,
            "echo /dev/gpumart* /dev/nvidia* $GPUMART_DEVICES; env | grep NVIDIA; true",
        );
        let place = seen.output().trim().rsplit('@').next().unwrap().to_owned();
        assert_eq!(
            seen.stdout,
            format!("/dev/gpumart-simulated-0@{place} /dev/nvidia* GPU-simulated-0@{place}\n")
        );
        devices.push(place);
        let find = format!(
            "find / \\( -path /proc -o -path /sys \\) -prune -o \\( -name {other} -o -name '*.key' -o -name '*.sock' \\) -print; pidof httpd | wc -w"
        );
        assert_eq!(market.exec(home, &find).output(), "1\n");

        let gateway =
            market.exec(home, "ip route | awk '/default/ {print $3}'").output().trim().to_owned();
        let of_host = [&*gateway, "127.0.0.1", "192.168.77.2", "203.0.113.2"]
            .map(|it| format!("{it}:{port}"));
        let beyond = ["192.168.77.1", "203.0.113.1", "10.9.8.7", "169.254.77.7", "198.51.100.7"]
            .map(|it| format!("{it}:8080"));
        let jobs = [neighbour, own].map(|it| format!("{it}:80"));
        assert_eq!(
            reachable(&market, home, &[&of_host[..], &beyond, &jobs].concat()),
            [&*beyond[4], &jobs[1]]
        );

        let mut forward = market.spawn(home, "forward box 0:80 --json");
        let ready: Value = serde_json::from_str(&forward.first_line()).unwrap();
        let page = market.shell(&format!("curl -sS {}", text(&ready["ports"][0]["url"]))).finish();
        assert_eq!(page.output().trim(), *home);
    }
    assert_ne!(devices[0], devices[1]);
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    // The host itself reaches all that the jobs could not.
    let all = "for to in 192.168.77.1 203.0.113.1 10.9.8.7 169.254.77.7; do curl -sS $to:8080/hello; done";
    assert_eq!(market.shell(all).finish().output().matches("hello").count(), 4);

    // A firewall that the host's own reload removes comes back.
    let table = format!("table inet gpumart_{}", text(&tenants[0].1["lease"]));
    market
        .shell(&format!("nft delete {table}; until nft list {table}; do sleep 0.2; done"))
        .finish()
        .output();

    for (home, lease, _) in &tenants {
        market.assert_billed(&market.json(home, "down box"));
        market.assert_cleared(lease);
    }
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn by_default_a_job_has_no_network_no_privilege_and_its_share_of_the_host() {
    let (market, _host) = selling("");
    let line = format!("rent {SLICE} --internet --image {}", image("busybox"));
    market.call("buyer", &line).assert_refused(125, "fails on internet=true");
    let lease = market.rent("buyer", "busybox", "--memory 256MiB");
    assert_eq!(reachable(&market, "buyer", &["198.51.100.7:8080".into()]), [""; 0]);

    let status = market.exec("buyer", "grep -E '^(CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2; df -m /dev/shm | awk 'END {print $2}'");
    assert_eq!(status.output(), "00000000200405fb\n1\n2\n128\n");
    for forbidden in [
        "mknod /tmp/disk b 8 0",
        "mount -t tmpfs none /tmp",
        "cd /.gpumart-* || exit 0; echo >>gpumart",
        "cd /.gpumart-* || exit 0; touch new",
        "unshare -Ur true",
    ] {
        // Podman's default filter lets a container make user namespaces.
        let is_allowed = forbidden.starts_with("unshare") && rig("ENGINE_KIND") == "podman";
        assert!(is_allowed || market.exec("buyer", forbidden).code != Some(0), "{forbidden}");
    }
    let millis = market.offers("--slice 2g.12gb")[0]["cpu_millis"].as_u64().unwrap();
    let limits = "cd /sys/fs/cgroup; cat pids.max pids/pids.max 2>/dev/null; cut -d' ' -f1 cpu.max cpu/cpu.cfs_quota_us 2>/dev/null; true";
    assert_eq!(
        market.exec("buyer", limits).output(),
        format!("{}\n{}\n", millis.max(512), millis * 100)
    );

    // Nothing that a job does to its first process, or to its folder, reaches the host.
    market.exec("buyer", "kill -9 1; kill 1; mkfifo pipe; ln -s / root").output();
    market.call("buyer", "cp box: back").assert_refused(1, "not copied: 2 links");
    market.json("buyer", "down box");
    market.assert_cleared(&lease);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn an_operator_chooses_the_runtime_the_images_and_the_bandwidth() {
    let runtime = "--oci-runtime other-runc";
    let is_podman = rig("ENGINE_KIND") == "podman";
    if is_podman {
        Market::selling(&host_flags(runtime)).1.process.expect("Podman would ignore --oci-runtime");
    }
    let runtime = if is_podman { "" } else { runtime };
    let (market, _host) =
        selling(&format!("{runtime} --internet --bandwidth 8 --allow-image {}", image("busybox")));
    let line = format!("rent {SLICE} --image {}", image("tools"));
    market.call("buyer", &line).assert_refused(125, "runs only some images");
    assert_eq!(market.json("buyer", "wallet")["free"], "100.00");

    let lease = market.rent("buyer", "busybox", "");
    let id = text(&lease["lease"]);
    let used = market
        .shell(&format!("docker inspect -f '{{{{.HostConfig.Runtime}}}}' gpumart-{id}"))
        .finish();
    assert!(is_podman || used.output() == "other-runc\n", "{used:?}");
    // At a megabyte a second, with a second's burst, 32 MiB cannot arrive in 3 s, as they would at once.
    let fetched =
        market.exec("buyer", "timeout 3 wget -qO big http://198.51.100.7:8080/big; wc -c <big");
    assert!(
        (1..16 << 20).contains(&fetched.output().trim().parse::<u64>().unwrap()),
        "{fetched:?}"
    );
    market.json("buyer", "down box");
}
