//! Simulates a market for `demo --keep`: sellers whose prices drift, and buyers who keep renting.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use gpumart_net::Home;
use gpumart_provider::Provider;
use tokio::{process::Command, task::JoinSet, time::sleep};

use super::parse;
use crate::{devnet::Devnet, provide::Provide};

const SLEEPER: &str = include_str!("../../tests/programs/sleep.wat");
/// Each seller's flags, and the price that it drifts around.
const SELLERS: [(&str, f64); 8] = [
    ("--simulate H100:8 --country US", 2.35),
    ("--simulate H100:4 --country FI", 2.05),
    ("--simulate H100:2 --mig --country NL", 2.24),
    ("--simulate H100:8 --country FR", 2.15),
    ("--simulate H200:4 --country IS", 3.10),
    ("--simulate A100-80GB:8 --country CA", 1.35),
    ("--simulate L40S:4 --country JP", 0.85),
    ("--simulate RTX4090:2 --country PL", 0.38),
];
const BUYERS: [&str; 8] = [
    "--gpu H100:2",
    "--gpu H100 --slice 1g.10gb",
    "--gpu H100 --slice 2g.20gb",
    "--gpu H100 --slice 3g.40gb",
    "--gpu A100:4",
    "--gpu H200",
    "--gpu L40S --spot",
    "--gpu RTX4090",
];
/// These bid below the market, so their bids stay in the book.
const BIDDERS: [&str; 3] = [
    "--gpu H100:4 --max-price 1.70",
    "--gpu H100:8 --max-price 1.45",
    "--gpu A100:2 --max-price 0.95",
];

/// Returns the sellers, and the tasks that move their prices and rent from them.
pub(super) async fn start(
    folder: &Path,
    devnet: &Devnet,
) -> anyhow::Result<(Vec<Provider>, JoinSet<()>)> {
    let (mut sellers, mut tasks) = (Vec::new(), JoinSet::new());
    for (number, (flags, usual)) in SELLERS.into_iter().enumerate() {
        let home = folder.join(format!("seller-{number}"));
        let prices = folder.join(format!("prices-{number}.toml"));
        set_price(&prices, usual)?;
        let provide: Provide = parse(&format!("{flags} --config"), std::slice::from_ref(&prices))?;
        sellers.push(provide.start(&Home::new(Some(home))?, &devnet.network).await?.0);
        tasks.spawn(drift(prices, usual));
    }
    fs::write(folder.join("sleep.wat"), SLEEPER)?;
    let program = std::env::current_exe()?;
    let buyer = SimBuyer { program, folder: folder.to_owned(), network: devnet.file.clone() };
    buyer.run("wallet fund 100000").await;
    let bidders = BIDDERS.map(|flags| format!("{flags} --wait 1h"));
    for flags in BUYERS.map(str::to_owned).into_iter().chain(bidders) {
        let buyer = buyer.clone();
        tasks.spawn(async move {
            loop {
                sleep(Duration::from_millis(rand::random_range(0..8000))).await;
                buyer.run(&format!("run sleep.wat {flags} -- {}", rand::random_range(5..40))).await;
            }
        });
    }
    Ok((sellers, tasks))
}

fn set_price(file: &Path, price: f64) -> std::io::Result<()> {
    // Round to a multiple of 0.035, so that a slice's price, in sevenths, is a round number.
    let price = (price / 0.035).round() * 0.035;
    fs::write(file, format!("price = {price:.3}\nspot_price = {:.3}\n", price * 0.4))
}

async fn drift(file: PathBuf, usual: f64) {
    let mut price = usual;
    while set_price(&file, price).is_ok() {
        sleep(Duration::from_millis(rand::random_range(5000..60_000))).await;
        price += (usual - price) * 0.1 + usual * rand::random_range(-0.03..0.03);
    }
}

#[derive(Clone)]
struct SimBuyer {
    program: PathBuf,
    folder: PathBuf,
    network: PathBuf,
}

impl SimBuyer {
    /// Runs a command in a child process, ignoring its output. A failed rental is retried later.
    async fn run(&self, line: &str) {
        let mut command = Command::new(&self.program);
        command.args(line.split(' ')).current_dir(&self.folder).kill_on_drop(true);
        command.env("GPUMART_HOME", self.folder.join("crowd"));
        command.env("GPUMART_NETWORK", &self.network);
        command.env_remove("GPUMART_RPC").env_remove("GPUMART_PEER");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let _ = command.status().await;
    }
}
