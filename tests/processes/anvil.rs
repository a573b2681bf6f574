//! Foundry's chain, alone or behind the model of Base's public endpoint that the real inputs have.

use std::{
    env,
    net::TcpListener,
    path::Path,
    process::Command,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use serde_json::Value;

use crate::{
    chain::{block_on, http},
    harness::{Process, data, installed, until},
};

pub(crate) struct Anvil {
    /// What the market uses.
    pub(crate) url: String,
    /// The chain itself.
    pub(crate) direct: String,
    _faults: Option<mpsc::Sender<()>>,
    _processes: Vec<Process>,
}

impl Anvil {
    /// The last of the endpoint's knobs may be `faults`, for 502s and dropped answers all along.
    pub(crate) fn start(flags: &[&str], endpoint_knobs: Option<&str>, scratch: &Path) -> Self {
        let cpu = if env::consts::ARCH == "aarch64" { "arm64" } else { "amd64" };
        let program = installed(&format!("node_modules/@foundry-rs/anvil-linux-{cpu}/bin/anvil"));
        let mut anvil = Command::new(program);
        let genesis = concat!(env!("CARGO_MANIFEST_DIR"), "/contracts-sim/genesis.json");
        anvil.args(["--host", "127.0.0.1", "--port", "0", "--init", genesis]).args(flags);
        anvil.arg("--timestamp").arg(gpumart_net::clock::now().to_string());
        let anvil = Process::spawn(anvil, scratch);
        let anvils_port = until("anvil", || {
            let printed = anvil.stdout();
            Some(printed.split_once("Listening on 127.0.0.1:")?.1.split_once('\n')?.0.to_owned())
        });
        let direct = format!("http://127.0.0.1:{anvils_port}");
        let Some(knobs) = endpoint_knobs else {
            return Self { url: direct.clone(), direct, _faults: None, _processes: vec![anvil] };
        };

        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut endpoint = Command::new("python3");
        endpoint.arg(data("../tools/public-rpc")).args([port.to_string(), anvils_port]);
        endpoint.args(knobs.trim_end_matches("faults").split_whitespace());
        let mut endpoint = Process::spawn(endpoint, scratch);
        endpoint.expect("ready");
        let url = format!("http://127.0.0.1:{port}");
        let faults = knobs.ends_with("faults").then(|| keep_failing(url.clone()));
        Self { url, direct, _faults: faults, _processes: vec![endpoint, anvil] }
    }

    /// The endpoint's calls since it was last asked, by method.
    #[allow(dead_code, reason = "the benchmark uses it")]
    pub(crate) fn calls(&self) -> Value {
        get(&format!("{}/stats", self.url)).unwrap()
    }
}

/// Each second, has one method's next call fail and another's answer be lost.
fn keep_failing(url: String) -> mpsc::Sender<()> {
    let (running, stopped) = mpsc::channel();
    let methods = ["call", "sendRawTransaction", "getTransactionReceipt"].into_iter().cycle();
    thread::spawn(move || {
        for (fail, drop) in methods.clone().zip(methods.skip(1)) {
            let _ = get(&format!("{url}/set?fail=eth_{fail}:1&drop=eth_{drop}:1"));
            if stopped.recv_timeout(Duration::from_secs(1)) != Err(RecvTimeoutError::Timeout) {
                return;
            }
        }
    });
    running
}

fn get(url: &str) -> reqwest::Result<Value> {
    block_on(async { http().get(url).send().await?.json().await })
}
