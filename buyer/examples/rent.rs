//! Rents the cheapest card or slice, runs a WASI program on it, and prints what that cost:
//! `cargo run -p gpumart-buyer --example rent -- NETWORK.toml PROGRAM.wasm [HOME]`.

use gpumart_buyer::{Buyer, Config, Event, JobResult, JobSpec};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut paths = std::env::args_os().skip(1).map(std::path::PathBuf::from);
    let (network, file) = (paths.next().unwrap_or_default(), paths.next());
    let buyer = Buyer::open(Config::load(&network, paths.next())?).await?;

    let mut spec = JobSpec { file, budget: "0.50".parse()?, ..JobSpec::default() };
    spec.selection.vram = Some("4GB".into());
    let mut job = buyer.submit(spec);
    while let Some(event) = job.next_event().await {
        match event {
            Event::Stage { stage, detail } => eprintln!("{stage}: {detail}"),
            Event::Output { bytes, .. } => print!("{}", String::from_utf8_lossy(&bytes)),
            _ => {}
        }
    }
    if let JobResult::Finished(end) = job.wait().await? {
        println!("{} s cost {} USDC", end.receipt.seconds, end.receipt.charged);
    }
    Ok(())
}
