//! `cp` beside `rsync -a` over ssh: many small files, a large one with edits, and reruns.
//!
//! See docs/performance.md for the command. The two sides take turns. Each line is JSON.

mod rig;

use std::{
    env,
    fs::{self, File},
    io::{self, Read},
    net::TcpStream,
    os::unix::fs::FileExt,
    path::PathBuf,
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use harness::{Daemon, Market, Process, peak_mib, text, until};
use rig::*;
use serde_json::{Value, json};

const SMALL_FILES: usize = 50_000;
const LARGE_BYTES: u64 = 2_000_000_000;
/// A hundredth of the large file is overwritten, in this many places.
const EDITS: u64 = 2000;
const SSH_PORT: u16 = 2222;

fn main() {
    let has = |word| env::args().any(|it| it == word);
    let rounds = if has("once") { 1 } else { 3 };
    let rig = Rig::start();
    if has("small") {
        rig.report(rounds, |round| rig.small_files(SMALL_FILES, round));
    }
    if has("large") {
        rig.report(rounds, |round| rig.large_file(round));
    }
    if has("tenfold") {
        rig.report(1, |round| rig.small_files(10 * SMALL_FILES, round));
    }
}

/// A case's name, with our seconds, rsync's, and our command's peak memory in MiB.
type Timing = (&'static str, [f64; 3]);

struct Rig {
    market: Market,
    host: Daemon,
    lease: Value,
    /// Whether the buyer is at the far end of `tests/engine/with-slow-link`.
    is_far: bool,
    _others: (Process, Option<Daemon>),
}

impl Rig {
    fn start() -> Self {
        let variable = |name: &str| {
            env::var(format!("GPUMART_TEST_{name}")).expect("run this under scripts/with-engine")
        };
        let (market, is_far) = (Market::with(""), env::var_os("GPUMART_TEST_SLOW_LINK").is_some());
        market.json("home", "wallet fund 100");
        let (engine, cdi) = (variable("ENGINE"), variable("CDI"));
        let mut flags = format!("--simulate H100 --price 2 --engine {engine} --cdi-dir {cdi}");
        let node = is_far.then(|| {
            let (mut network, at) =
                (market.go_public(), |port| format!("/ip4/198.51.100.1/udp/{port}/quic-v1"));
            let node = Daemon::start(market.spawn("node", "node --json"));
            network.peers =
                vec![format!("{}/p2p/{}", at(7420), text(&node.ready["peer_id"])).parse().unwrap()];
            network.save(&market.path("net/network.toml")).unwrap();
            flags += &format!(" --allow-image 127.0.0.1:5000/* --listen {}", at(7421));
            node
        });
        let host = market.provide("host", &flags);
        let lease = market
            .json("home", &format!("rent --name box --image {}/busybox", variable("REGISTRY")));

        let key = market.path("key").display().to_string();
        namespaces::shell(&format!("ssh-keygen -q -t ed25519 -N '' -f {key}"));
        let config = format!(
            "Port {SSH_PORT}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\nSetEnv PATH={}\n",
            env::var("PATH").unwrap()
        );
        market.write("sshd_config", config);
        let mut sshd = Command::new("sh");
        sshd.args(["-c", "exec \"$(command -v sshd)\" -De -f \"$PWD/sshd_config\""]);
        let sshd = Process::spawn(sshd, market.scratch.path());
        until("sshd", || TcpStream::connect(("127.0.0.1", SSH_PORT)).ok());
        Self { market, host, lease, is_far, _others: (sshd, node) }
    }

    /// Prints the medians of each case.
    fn report(&self, rounds: usize, round: impl Fn(usize) -> Vec<Timing>) {
        let all = Vec::from_iter((0..rounds).map(round));
        for (case, (name, _)) in all[0].iter().enumerate() {
            let [ours, rsync, mib] = std::array::from_fn(|figure| {
                let mut column = Vec::from_iter(all.iter().map(|round| round[case].1[figure]));
                column.sort_by(f64::total_cmp);
                (column[column.len() / 2] * 100.0).round() / 100.0
            });
            let ratio = (ours / rsync * 100.0).round() / 100.0;
            println!(
                "{}",
                json!({ "case": name, "cp_s": ours, "rsync_s": rsync, "ratio": ratio, "cp_mib": mib })
            );
        }
        println!("{}", json!({ "provider_mib": peak_mib(self.host.process.id()) }));
    }

    /// Runs a command on the buyer's side, and returns its seconds and its peak memory.
    fn time(&self, inner: &Command) -> [f64; 2] {
        let mut command = Command::new(if self.is_far { "nsenter" } else { "env" });
        command.args(self.is_far.then_some("--net=/run/netns/home"));
        command.arg(inner.get_program()).args(inner.get_args());
        command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        rustix::fs::sync();
        let (began, mut peak) = (Instant::now(), 0.0);
        let mut process = Process::spawn(command, self.market.scratch.path());
        while !process.has_exited() {
            peak = peak_mib(process.id()).unwrap_or(peak);
            sleep(Duration::from_millis(5));
        }
        let (seconds, exit) = (began.elapsed().as_secs_f64(), process.finish());
        assert_eq!(exit.code, Some(0), "{exit:?}");
        [seconds, peak]
    }

    /// Times both tools on one copy of a folder's contents, and checks ours. A path that begins
    /// with `:` is on the host. rsync has destinations of its own.
    fn copy(&self, case: &'static str, from: &str, to: &str) -> Timing {
        let ours =
            |path: &str| path.strip_prefix(':').map_or(path.into(), |it| format!("box:{it}"));
        let here = |path: &str| match path.strip_prefix(':') {
            Some(path) => {
                self.market.path(&self.market.at_host(&self.lease, &format!("work/{path}")))
            }
            None => self.market.path(path),
        };
        // Otherwise the first tool would read the disk, and leave the files in memory for the second.
        let read_source = || {
            namespaces::shell(&format!(
                "find {} -type f -exec cat {{}} + >/dev/null",
                here(from).display()
            ))
        };
        read_source();
        let [seconds, mib] =
            self.time(&self.market.command("home", &format!("cp {}/. {}/", ours(from), ours(to))));
        let host = if self.is_far { "198.51.100.1:" } else { "127.0.0.1:" };
        let theirs = |path: &str, folder: PathBuf| {
            format!("{}{}/", if path.starts_with(':') { host } else { "" }, folder.display())
        };
        // Outside the work folder, where they would count against the lease's limit on files.
        let theirs_to = self.market.path(&format!("{}.rsync", to.replace(':', "host-")));
        let ssh = format!(
            "ssh -F none -i key -p {SSH_PORT} -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
        );
        let mut rsync = Command::new("rsync");
        rsync.args(["-a", "-e", &ssh, &theirs(from, here(from)), &theirs(to, theirs_to)]);
        read_source();
        let rsync_s = self.time(&rsync)[0];
        namespaces::shell(&format!("diff -r {} {}", here(from).display(), here(to).display()));
        (case, [seconds, rsync_s, mib])
    }

    /// Files of 100 bytes to 4 KB, a hundred to a folder. Each round's are new.
    fn small_files(&self, count: usize, round: usize) -> Vec<Timing> {
        let name = format!("small-{count}-{round}");
        let mut random = blake3::Hasher::new().update(name.as_bytes()).finalize_xof();
        for number in 0..count {
            let mut content = vec![0; 100 + number * 7919 % 3900];
            random.fill(&mut content);
            self.market
                .write(&format!("{name}/{:04}/sample-{number:06}.bin", number / 100), content);
        }
        settle();
        let [there, again, back] =
            [format!(":{name}"), format!(":{name}-again"), format!("{name}-back")];
        vec![
            self.copy("small files, up", &name, &there),
            self.copy("small files, up, unchanged", &name, &there),
            self.copy("small files, up, to a new folder", &name, &again),
            self.copy("small files, down", &there, &back),
            self.copy("small files, down, unchanged", &there, &back),
        ]
    }

    fn large_file(&self, round: usize) -> Vec<Timing> {
        let mut random = blake3::Hasher::new().update(&round.to_le_bytes()).finalize_xof();
        self.market.write("large/file", "");
        let file = File::create(self.market.path("large/file")).unwrap();
        io::copy(
            &mut (&mut random).take(LARGE_BYTES),
            &mut io::BufWriter::with_capacity(1 << 20, &file),
        )
        .unwrap();
        settle();
        let mut all = vec![
            self.copy("large file, up", "large", ":large"),
            self.copy("large file, down", ":large", "back"),
        ];
        let mut edit = vec![0; (LARGE_BYTES / 100 / EDITS) as usize];
        for number in 0..EDITS {
            random.fill(&mut edit);
            file.write_all_at(&edit, number * (LARGE_BYTES / EDITS)).unwrap();
        }
        settle();
        all.push(self.copy("large file, up, 1% changed", "large", ":large"));
        all.push(self.copy("large file, down, 1% changed", ":large", "back"));
        all.push(self.copy("large file, up, unchanged", "large", ":large"));
        let work = self.market.at_host(&self.lease, "work");
        for folder in ["back", "back.rsync", &format!("{work}/large"), "host-large.rsync"] {
            fs::remove_dir_all(self.market.path(folder)).unwrap();
        }
        all
    }
}

/// A file's hash is remembered only once the file has been still for a while.
fn settle() {
    sleep(Duration::from_millis(3100));
}
