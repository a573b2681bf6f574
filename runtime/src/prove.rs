//! Answering challenges for a lease's devices: lines of JSON on standard input and output.

use std::{
    io::{self, BufRead, Read, Write},
    sync::mpsc,
    thread,
};

use anyhow::{Context, anyhow};
use gpumart_attest::challenge::{Cpu, Device, Prover, Reply, Request};
use gpumart_protocol::PeerKey;

use super::{confine, cuda::Gpu};
use crate::{job::JobFolder, kubernetes::manifest::NodeShare, task::exit_at_once};

/// This fits the picks for 64 cards.
const MAX_REQUEST_BYTES: u64 = 128 * 1024;

pub(super) fn run(folder: &JobFolder) -> anyhow::Result<()> {
    let hardware = folder.spec()?.hardware;
    let provider = hardware.provider.context("the job names no provider")?;
    let (sender, requests) = mpsc::sync_channel(4);
    thread::spawn(move || {
        let mut input = io::stdin().lock();
        loop {
            let mut line = String::new();
            let _ = (&mut input).take(MAX_REQUEST_BYTES).read_line(&mut line);
            // Exit if the verifier has disconnected, or sends requests without awaiting replies.
            if !line.ends_with('\n') || sender.try_send(line).is_err() {
                exit_at_once(false);
            }
        }
    });
    if hardware.is_simulated() {
        confine::yield_to_daemon();
        serve(provider, &requests, Ok(hardware.devices.iter().map(|_| Cpu::default()).collect()))
    } else if !NodeShare::all(&hardware).is_empty() {
        serve::<Cpu>(provider, &requests, Err(anyhow!("a cluster's cards take no challenges")))
    } else {
        serve(provider, &requests, Gpu::open(&hardware.cuda_devices()))
    }
}

fn serve<D: Device>(
    provider: PeerKey,
    requests: &mpsc::Receiver<String>,
    devices: anyhow::Result<Vec<D>>,
) -> anyhow::Result<()> {
    let mut prover = devices.map(|devices| Prover::new(provider, devices));
    for line in requests {
        let reply = match (&mut prover, serde_json::from_str::<Request>(&line)) {
            (Ok(prover), Ok(request)) => prover.answer(&request),
            (Err(error), _) => Reply::Unable(format!("{error:#}")),
            (_, Err(error)) => Reply::Refused(format!("the request cannot be read: {error}")),
        };
        let mut output = io::stdout().lock();
        output.write_all(&[serde_json::to_vec(&reply)?, vec![b'\n']].concat())?;
        output.flush()?;
    }
    Ok(())
}
