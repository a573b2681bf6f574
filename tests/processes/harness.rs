//! Starting processes, and waiting for them with a deadline.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
    thread::sleep,
    time::{Duration, Instant},
};

use gpumart_net::Network;
use gpumart_protocol::Usdc;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::anvil::Anvil;

/// Only a hang takes this long. No test measures time by it.
const TIMEOUT: Duration = Duration::from_secs(240);

const BASE_KNOBS: &str = "flash=1 lag=0.2 logs=500 rate=10 rtt=0.03 faults";

pub(crate) const ONE_SLICED_H100: &str = "--simulate H100 --mig --price 2.10";

#[track_caller]
pub(crate) fn until<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        sleep(Duration::from_millis(30));
    }
}

/// A path among the programs that `scripts/wider-tests` installs.
pub(crate) fn installed(path: &str) -> String {
    let tools =
        env::var("GPUMART_TEST_TOOLS").expect("scripts/wider-tests sets GPUMART_TEST_TOOLS");
    let path = PathBuf::from(tools).join(path);
    assert!(path.exists(), "{} is not installed", path.display());
    path.display().to_string()
}

/// A path among the real inputs.
pub(crate) fn data(path: &str) -> PathBuf {
    let folder = env::var("GPUMART_TEST_DATA").expect("GPUMART_TEST_DATA names the real inputs");
    let path = PathBuf::from(folder).join(path);
    assert!(path.exists(), "{} is missing", path.display());
    path
}

pub(crate) fn program(name: &str) -> String {
    format!("{}/tests/programs/{name}.wat", env!("CARGO_MANIFEST_DIR"))
}

/// Bytes in which a misplaced piece would show.
pub(crate) fn noise(bytes: usize) -> Vec<u8> {
    let mut content = vec![0; bytes];
    blake3::Hasher::new().finalize_xof().fill(&mut content);
    content
}

#[track_caller]
pub(crate) fn usdc(amount: &Value) -> u64 {
    amount.as_str().unwrap().parse::<Usdc>().unwrap().micros()
}

#[track_caller]
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// A process whose output goes to files. It is killed when this is dropped.
pub(crate) struct Process {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

#[derive(Debug)]
pub(crate) struct Exit {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Process {
    pub(crate) fn spawn(mut command: Command, scratch: &Path) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let [stdout, stderr] = ["out", "err"].map(|end| scratch.join(format!("{number}.{end}")));
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        let child = command.stdin(Stdio::piped()).current_dir(scratch).spawn().unwrap();
        Self { child, stdout, stderr }
    }

    pub(crate) fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into_owned()
    }

    pub(crate) fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into_owned()
    }

    pub(crate) fn send(&mut self, input: &str) {
        // A process that has already failed is found out by what it printed.
        let _ = self.child.stdin.as_mut().unwrap().write_all(input.as_bytes());
    }

    /// Waits for its first line of standard output.
    pub(crate) fn first_line(&mut self) -> String {
        until("a line", || {
            let (exited, printed) = (self.has_exited(), self.stdout());
            assert!(printed.contains('\n') || !exited, "{}", self.stderr());
            Some(printed.split_once('\n')?.0.to_owned())
        })
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits until it has printed `words` on either stream.
    #[track_caller]
    pub(crate) fn expect(&mut self, words: &str) {
        until(words, || {
            let (exited, printed) = (self.has_exited(), self.stdout() + &self.stderr());
            assert!(printed.contains(words) || !exited, "it exited with no `{words}`:\n{printed}");
            printed.contains(words).then_some(())
        });
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Closes its standard input, and waits for it.
    pub(crate) fn finish(mut self) -> Exit {
        drop(self.child.stdin.take());
        let status = until("an exit", || self.child.try_wait().unwrap());
        Exit { code: status.code(), stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let stderr = fs::read_to_string(&self.stderr).unwrap_or_default();
            eprintln!("--- {}\n{stderr:.2000}", self.stderr.display());
        }
    }
}

impl Exit {
    /// Its standard output, which must be one JSON value.
    #[track_caller]
    pub(crate) fn json(&self, code: i32) -> Value {
        assert_eq!(self.code, Some(code), "{:.4000}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    #[track_caller]
    pub(crate) fn assert_refused(&self, code: i32, cause: &str) {
        assert!(self.stderr.contains(cause), "no `{cause}` in {self:?}");
        assert_eq!((self.code, &*self.stdout), (Some(code), ""), "{}", self.stderr);
    }
}

pub(crate) struct Daemon {
    pub(crate) process: Process,
    pub(crate) ready: Value,
}

impl Daemon {
    pub(crate) fn start(mut process: Process) -> Self {
        until("the ready line", || {
            assert!(!process.has_exited(), "{}", process.stderr());
            process.stdout().ends_with('\n').then_some(())
        });
        Self { ready: serde_json::from_str(&process.stdout()).unwrap(), process }
    }

    pub(crate) fn stop(self) {
        self.process.signal(Signal::TERM);
        assert_eq!(self.process.finish().code, Some(0));
    }
}

pub(crate) fn gpumart(line: &str) -> Command {
    let other = env::var("GPUMART_BINARY");
    let mut command = Command::new(other.as_deref().unwrap_or(env!("CARGO_BIN_EXE_gpumart")));
    command.env_remove("GPUMART_HOME").env_remove("GPUMART_NETWORK").env_remove("GPUMART_LOG");
    command.env_remove("GPUMART_PEER").env_remove("GPUMART_RPC").env_remove("GPUMART_PASSWORD");
    command.args(shlex::split(line).unwrap());
    command
}

/// A devnet, and a folder for the homes of all who join it. A job that is still running when the
/// folder is deleted stops by itself.
pub(crate) struct Market {
    pub(crate) devnet: Option<Daemon>,
    pub(crate) ready: Value,
    pub(crate) anvil: Option<Anvil>,
    pub(crate) scratch: TempDir,
    /// More variables for the commands of `buyer`.
    pub(crate) buyer_env: BTreeMap<&'static str, String>,
}

impl Market {
    /// A market on the chain that `GPUMART_TEST_CHAIN` names: by default the embedded one.
    pub(crate) fn start() -> Self {
        match env::var("GPUMART_TEST_CHAIN").as_deref().unwrap_or("embedded") {
            "embedded" => Self::with(""),
            "embedded-2s" => Self::with("--block-time 2s"),
            "embedded-public" => Self::with("--quirks base"),
            "anvil" => Self::on_anvil(&[], None),
            "anvil-2s" => Self::on_anvil(&["--block-time", "2"], None),
            "anvil-public" => Self::on_anvil(&[], Some(BASE_KNOBS)),
            other => panic!("there is no test chain `{other}`"),
        }
    }

    /// A market behind a model of Base's public endpoint: the devnet's, unless another is named.
    pub(crate) fn public() -> Self {
        match env::var("GPUMART_TEST_CHAIN") {
            Ok(name) if name.ends_with("-public") => Self::start(),
            _ => Self::with("--quirks base"),
        }
    }

    /// A market on the embedded chain.
    pub(crate) fn with(flags: &str) -> Self {
        let mut market = Self::empty();
        market.start_devnet(flags);
        market
    }

    pub(crate) fn empty() -> Self {
        crate::turns::run_beside_others();
        Self {
            devnet: None,
            ready: Value::Null,
            anvil: None,
            scratch: tempfile::tempdir().unwrap(),
            buyer_env: BTreeMap::new(),
        }
    }

    pub(crate) fn on_anvil(flags: &[&str], endpoint_knobs: Option<&str>) -> Self {
        let mut market = Self::empty();
        let anvil = Anvil::start(flags, endpoint_knobs, market.scratch.path());
        market.start_devnet(&format!("--rpc {}", anvil.url));
        market.anvil = Some(anvil);
        market
    }

    pub(crate) fn start_devnet(&mut self, flags: &str) {
        let command = gpumart(&format!("devnet --json --dir net {flags}"));
        let devnet = Daemon::start(Process::spawn(command, self.scratch.path()));
        self.ready = devnet.ready.clone();
        self.devnet = Some(devnet);
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub(crate) fn network(&self) -> Network {
        Network::load(Path::new(text(&self.ready["network"]))).unwrap()
    }

    pub(crate) fn command(&self, home: &str, line: &str) -> Command {
        let mut command = gpumart(line);
        command.env("GPUMART_HOME", self.path(home));
        command.env("GPUMART_NETWORK", text(&self.ready["network"]));
        command.envs(self.buyer_env.iter().filter(|_| home == "buyer"));
        command
    }

    pub(crate) fn spawn(&self, home: &str, line: &str) -> Process {
        Process::spawn(self.command(home, line), self.scratch.path())
    }

    pub(crate) fn call(&self, home: &str, line: &str) -> Exit {
        self.spawn(home, line).finish()
    }

    #[track_caller]
    pub(crate) fn json(&self, home: &str, line: &str) -> Value {
        self.call(home, &format!("--json {line}")).json(0)
    }

    pub(crate) fn provide(&self, home: &str, flags: &str) -> Daemon {
        Daemon::start(self.spawn(home, &format!("provide --json {flags}")))
    }

    /// A market with one provider, `host`, and a `buyer` that has 100 USDC.
    pub(crate) fn selling(flags: &str) -> (Self, Daemon) {
        let market = Self::start();
        let provider = market.provide("host", flags);
        market.json("buyer", "wallet fund 100");
        (market, provider)
    }

    /// Writes a file, and the folders above it.
    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    #[track_caller]
    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// A path in the provider's folder of a lease.
    pub(crate) fn at_host(&self, lease: &Value, name: &str) -> String {
        format!("host/provider/leases/{}/{name}", text(&lease["lease"]))
    }

    /// Starts `buyer`'s run of a test program on the smallest slice.
    pub(crate) fn run(&self, name: &str, flags: &str) -> Process {
        self.spawn("buyer", &format!("run '{}' --json --vram 1GB {flags}", program(name)))
    }

    /// Has the copy of the executable at `copy` list `buyer`'s jobs.
    pub(crate) fn run_copy(&self, copy: &str) {
        let own = self.command("buyer", "jobs");
        let mut command = Command::new(self.path(copy));
        command.arg("jobs").envs(own.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.stdout(File::create(self.path("listed")).unwrap());
        // Another test's fork may hold the copy open for a moment.
        assert!(until("the copy to run", || command.status().ok()).success());
    }

    /// Copies the executable to `copy`. With `extra` bytes, it counts as another build.
    pub(crate) fn install_copy(&self, copy: &str, extra: u64) {
        let bytes = fs::copy(self.command("buyer", "jobs").get_program(), self.path(copy)).unwrap();
        File::options().append(true).open(self.path(copy)).unwrap().set_len(bytes + extra).unwrap();
    }

    /// Signals the engine that a command of ours started in `home`, and returns its id.
    pub(crate) fn signal_engine(&self, home: &str, signal: Signal) -> Pid {
        let pid = until("an engine", || self.json(home, "engine")["pid"].as_i64());
        let pid = Pid::from_raw(pid as i32).unwrap();
        kill_process(pid, signal).unwrap();
        pid
    }

    /// Waits until a job of `buyer`'s is in `state`, and returns its row.
    #[track_caller]
    pub(crate) fn await_job(&self, name: &str, state: &str) -> Value {
        until(state, || {
            let job = self.json("buyer", &format!("jobs {name}"))[0].take();
            let is_over = !job["ended_at"].is_null();
            assert!(job["state"] == state || !is_over, "it is not {state}: {job:#}");
            (job["state"] == state).then_some(job)
        })
    }

    pub(crate) fn offers(&self, flags: &str) -> Vec<Value> {
        serde_json::from_value(self.json("anyone", &format!("offers {flags}"))).unwrap()
    }
}

/// The most memory that a process has had.
#[allow(dead_code, reason = "the benchmarks use it")]
pub(crate) fn peak_mib(pid: u32) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib = status.split_once("VmHWM:")?.1.split_whitespace().next()?;
    Some((kib.parse::<f64>().ok()? / 1024.0).round())
}
