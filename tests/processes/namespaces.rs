//! Running a test inside a network that one of the scripts in tests/engine makes.

use std::{
    env,
    net::{Shutdown, TcpListener, TcpStream},
    process::Command,
    thread,
};

use gpumart_net::Network;

use crate::harness::{Market, Process};

/// Gives whether this is the copy of the test that runs inside, where the script sets `variable`.
pub(crate) fn is_inside(script: &str, variable: &str) -> bool {
    if env::var_os(variable).is_some() {
        return true;
    }
    let mut again = Command::new(format!("{}/tests/engine/{script}", env!("CARGO_MANIFEST_DIR")));
    again.arg(env::current_exe().unwrap()).args(["--ignored", "--exact", "--nocapture"]);
    let output = again.arg(thread::current().name().unwrap()).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    println!("{stdout}{stderr}");
    assert!(stdout.contains("1 passed"));
    false
}

pub(crate) fn shell(line: &str) -> String {
    let output = Command::new("sh").args(["-c", line]).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Makes a loopback server's port one of 198.51.100.1 too, and gives its address there.
pub(crate) fn publish(url: &url::Url) -> url::Url {
    let (port, mut public) = (url.port().unwrap(), url.clone());
    let listener = TcpListener::bind(("198.51.100.1", port)).unwrap();
    thread::spawn(move || {
        for outer in listener.incoming().flatten() {
            let Ok(inner) = TcpStream::connect(("127.0.0.1", port)) else { continue };
            for (from, to) in [(&outer, &inner), (&inner, &outer)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                to.set_nodelay(true).unwrap();
                thread::spawn(move || {
                    (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write))
                });
            }
        }
    });
    public.set_host(Some("198.51.100.1")).unwrap();
    public
}

impl Market {
    /// Has the network's chain and faucet reached from other namespaces, and leaves it no first node.
    pub(crate) fn go_public(&self) -> Network {
        let mut network = self.network();
        (network.loopback_only, network.peers) = (false, Vec::new());
        network.faucet = network.faucet.as_ref().map(publish);
        network.chain.iter_mut().for_each(|chain| chain.rpc = publish(&chain.rpc.urls()[0]).into());
        network.save(&self.path("net/network.toml")).unwrap();
        network
    }

    /// Each namespace is its own home.
    pub(crate) fn spawn_in(&self, place: &str, line: &str) -> Process {
        let (inner, mut outer) = (self.command(place, line), Command::new("ip"));
        outer.args(["netns", "exec", place]).arg(inner.get_program()).args(inner.get_args());
        outer.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        outer.env("GPUMART_LOG", "gpumart=info,gpumart_net::peer::swarm=debug");
        Process::spawn(outer, self.scratch.path())
    }
}
