//! A real llama.cpp with SmolLM2, which `scripts/install-test-engines` installs.

use std::{net::TcpListener, process::Command};

use crate::{
    chain::{block_on, http},
    harness::{Market, Process, installed, until},
};

pub(crate) struct Llama {
    pub(crate) url: String,
    _process: Process,
}

/// The folder with SmolLM2's tokenizer, and its weights in each form.
pub(crate) fn smollm2() -> String {
    installed("engines/llama")
}

impl Llama {
    pub(crate) fn start(market: &Market, weights: &str, flags: &str) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut command = Command::new(format!("{}/layer/app/bin/llama-server", smollm2()));
        command.args(["--model", &format!("{}/SmolLM2-{weights}.gguf", smollm2())]);
        command.args(
            shlex::split(&format!(
                "--port {port} --threads 1 --ubatch-size 16 --ctx-size 4096 --parallel 4 {flags}"
            ))
            .unwrap(),
        );
        let (mut process, url) =
            (Process::spawn(command, market.scratch.path()), format!("http://127.0.0.1:{port}"));
        until("llama.cpp", || {
            assert!(!process.has_exited(), "{}", process.stderr());
            block_on(async {
                http().get(format!("{url}/health")).send().await?.error_for_status().map(drop)
            })
            .ok()
        });
        Self { url, _process: process }
    }
}
