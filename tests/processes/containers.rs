//! Containers on a real engine. `scripts/with-engine` starts one, with registries and a stand-in
//! internet, in namespaces of its own.

mod as_at_home;
mod buckets;
mod cluster;
mod failures;
mod far;
mod finetune;
mod hosting;
mod isolation;
mod mcp;
mod models;
mod python;
mod reaching;
mod registries;
mod remapping;
mod running;
mod services;
mod serving;
mod slices;
mod slow_link;
mod sweeps;
mod toolkit;
mod volumes;

use std::{env, process::Command};

use serde_json::Value;

use crate::harness::{Daemon, Exit, Market, Process, text};

/// A slice of it has half of this machine, where one of an H100 would have a seventh.
const TWO_SLICES: &str = "--simulate A30 --mig --price 36";
const SLICE: &str = "--slice 2g.12gb";

fn rig(name: &str) -> String {
    env::var(format!("GPUMART_TEST_{name}")).expect("scripts/with-engine sets it")
}

fn image(name: &str) -> String {
    format!("{}/{name}", rig("REGISTRY"))
}

fn host_flags(more: &str) -> String {
    format!("{TWO_SLICES} --engine '{}' --cdi-dir '{}' {more}", rig("ENGINE"), rig("CDI"))
}

fn selling(more: &str) -> (Market, Daemon) {
    let (market, host) = Market::selling(&host_flags(more));
    assert_eq!(host.ready["runtimes"][2], "container", "{}", host.process.stderr());
    (market, host)
}

fn quoted(script: &str) -> String {
    shlex::try_quote(script).unwrap().into()
}

impl Market {
    /// Starts `buyer`'s run of a shell script in busybox.
    fn script(&self, flags: &str, script: &str) -> Process {
        let (image, script) = (image("busybox"), quoted(script));
        self.spawn(
            "buyer",
            &format!("run --json {SLICE} --no-upload --image {image} {flags} -- sh -c {script}"),
        )
    }

    fn rent(&self, home: &str, name: &str, flags: &str) -> Value {
        self.json(home, &format!("rent {SLICE} --name box --image {} {flags}", image(name)))
    }

    fn exec(&self, home: &str, script: &str) -> Exit {
        self.call(home, &format!("exec box -- sh -c {}", quoted(script)))
    }

    /// Starts a command of `buyer`'s in a shell that has first done `step`.
    fn spawn_after(&self, step: &str, line: &str) -> Process {
        let (command, mut shell) = (self.command("buyer", line), Command::new("sh"));
        shell.args(["-c", &format!("{step}; exec \"$@\""), "sh"]).arg(command.get_program());
        shell.args(command.get_args());
        shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Process::spawn(shell, self.scratch.path())
    }

    /// Runs a script on this side, in the market's folder.
    fn shell(&self, script: &str) -> Process {
        let mut shell = Command::new("bash");
        shell.args(["-euo", "pipefail", "-c", script]);
        Process::spawn(shell, self.scratch.path())
    }

    /// The engine has no container or network of the lease, and the host no spec or rule.
    #[track_caller]
    fn assert_cleared(&self, lease: &Value) {
        let all = "docker ps -a; docker network ls; ls \"$GPUMART_TEST_CDI\"; nft list tables";
        let left = self.shell(all).finish().output().to_owned();
        assert!(!left.contains(text(&lease["lease"])), "{left}");
    }
}

impl Exit {
    /// The standard output of a success.
    #[track_caller]
    fn output(&self) -> &str {
        assert_eq!(self.code, Some(0), "{self:?}");
        &self.stdout
    }
}

#[test]
#[ignore = "needs an engine that drops devices: run scripts/wider-tests"]
fn an_engine_that_drops_the_device_is_named_and_not_offered() {
    let (_market, host) = Market::selling(&host_flags(""));
    let log = host.process.stderr();
    assert!(
        log.contains("not offered: Podman 4.3.1") && log.contains("did not arrive in"),
        "{log}"
    );
    assert_eq!(host.ready["runtimes"], serde_json::json!(["wasm", "wasm-cuda"]));
}
