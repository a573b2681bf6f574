//! Checks a host as its daemon would use it, and says how to fix what is wrong.

mod bench;
mod exercise;

use std::fmt::Write;

use anyhow::{Context, ensure};
use gpumart_attest::report::{Check, CheckOutcome};
use gpumart_payments::Chain;
use gpumart_protocol::Address;
use gpumart_runtime::has_cublas;
use gpumart_seller::GAS_PER_CHANNEL;
use serde::Serialize;

pub use self::bench::TestRig;
use super::CardState;
use crate::devices::{
    Inventory,
    nvml::{Driver, GpuInstance, NO_RIGHTS, explain},
};
use crate::{card::Card, devices::amd::OPEN_THE_NODES};

/// With gas for fewer leases than this, the open ones might not be closed.
const MIN_LEASES_OF_GAS: u128 = 10;
const NO_CUBLAS: &str = "there is no libcublas. Leases need none, but audits do: install CUDA's \
                         toolkit, or name the library's folder in LD_LIBRARY_PATH";

/// The result of a check, with a remedy if it failed.
#[derive(Debug, Clone, Serialize)]
pub struct Diagnosis {
    /// The check and its result.
    #[serde(flatten)]
    pub check: Check,
    /// How to fix the problem, if the check failed.
    pub remedy: Option<String>,
}

impl Diagnosis {
    /// Records a check that ran. `remedy` is kept only if it failed.
    pub fn ran(name: &'static str, found: anyhow::Result<String>, remedy: &str) -> Self {
        let check = Check::ran(name, found);
        Self { remedy: (check.result == CheckOutcome::Failed).then(|| remedy.to_owned()), check }
    }

    /// Records a check that was skipped, and why.
    pub fn skipped(name: &'static str, why: &str) -> Self {
        Self { check: Check::skipped(name, why), remedy: None }
    }
}

/// Checks the driver, the right to make slices, and cuBLAS. Also returns the cards.
pub fn driver() -> (Vec<Diagnosis>, Option<Inventory>) {
    let install = "install NVIDIA's driver, until `nvidia-smi` lists every card. With no GPU, \
                   `provide --simulate H100` sells on a devnet";
    let inventory = match Driver::load().and_then(Inventory::detect) {
        Ok(inventory) => inventory,
        Err(_) if let Some(amd) = Inventory::of_amd() => {
            let nodes = amd.check_amd_nodes().map(|()| "containers can open them".to_owned());
            let listed = Diagnosis::ran("driver", Ok(list(&amd, "amdgpu".to_owned())), "");
            return (vec![listed, Diagnosis::ran("devices", nodes, OPEN_THE_NODES)], None);
        }
        Err(error) => {
            let skipped = |name| Diagnosis::skipped(name, "there is no driver");
            let failed = Diagnosis::ran("driver", Err(error), install);
            return (vec![failed, skipped("mig"), skipped("cublas")], None);
        }
    };
    let unlisted = "look for Xid lines in `dmesg`, and reset the card or reboot";
    let rights = "run as root, or with read access to the driver's mig/config capability";
    let has_mig = inventory.cards.iter().any(|card| !card.profiles.is_empty());
    let mig = match inventory.left_out.iter().find(|why| why.ends_with(NO_RIGHTS)) {
        Some(why) => Diagnosis::ran("mig", Err(anyhow::anyhow!(why.clone())), rights),
        None if has_mig => Diagnosis::ran("mig", check_mig(&inventory), rights),
        None => Diagnosis::skipped("mig", "no card is in MIG mode, which gpumart never changes"),
    };
    let cublas = match has_cublas() {
        true => Diagnosis::ran("cublas", Ok("challenges can be answered".to_owned()), ""),
        false => Diagnosis::skipped("cublas", NO_CUBLAS),
    };
    let all = [Diagnosis::ran("driver", describe(&inventory), unlisted), mig, cublas];
    (all.into(), Some(inventory))
}

fn describe(inventory: &Inventory) -> anyhow::Result<String> {
    let unread: Vec<_> =
        inventory.left_out.iter().filter(|why| !why.ends_with(NO_RIGHTS)).cloned().collect();
    ensure!(unread.is_empty(), "{}", unread.join("; "));
    let [driver, cuda] =
        [&inventory.driver, &inventory.cuda].map(|it| it.as_deref().unwrap_or("unknown"));
    Ok(list(inventory, format!("version {driver}, CUDA {cuda}")))
}

/// Appends the cards to `text`.
fn list(inventory: &Inventory, mut text: String) -> String {
    let partition = |card: &Card| {
        card.profiles.first().filter(|_| !card.has_mig()).map(|it| format!(" {}", it.name))
    };
    let name = |card: &Card| format!("{}{}", card.model, partition(card).unwrap_or_default());
    for alike in inventory.cards.chunk_by(|one, other| name(one) == name(other)) {
        let _ = write!(text, ", {} × {}", alike.len(), name(&alike[0]));
    }
    text
}

/// Listing instances takes the same right as making them.
fn check_mig(inventory: &Inventory) -> anyhow::Result<String> {
    let (driver, mut instances) = (inventory.nvml.as_ref().context("the cards are simulated")?, 0);
    for card in inventory.cards.iter().filter(|card| !card.profiles.is_empty()) {
        let device = driver.device(&card.uuid)?;
        let all = GpuInstance::all(&device).map_err(|error| anyhow::anyhow!(explain(&error)));
        instances += all.with_context(|| format!("card {}", card.index))?.len();
    }
    Ok(format!("this user may manage instances, of which there are {instances}"))
}

/// Checks that the running daemon, if there is one, has delisted none of its `cards`.
pub fn health(cards: Option<&[CardState]>) -> Diagnosis {
    let Some(cards) = cards else {
        return Diagnosis::skipped("health", "no provider is running in this home");
    };
    let found = match cards.iter().find(|card| card.delisted) {
        Some(CardState { index, held_back, .. }) => {
            Err(anyhow::anyhow!("card {index}: {}", held_back.as_deref().unwrap_or_default()))
        }
        None => Ok("the provider has delisted no card".to_owned()),
    };
    let remedy =
        "stop the provider, reset the card, start it again, and run `gpumart provide relist`";
    Diagnosis::ran("health", found, remedy)
}

/// Checks that the provider's key can pay for gas.
pub async fn gas(chain: &Chain, key: Address) -> Diagnosis {
    let found = async {
        let (price_wei, balance) = tokio::try_join!(chain.gas_price(), chain.gas_balance(key))?;
        let leases =
            balance.saturating_to::<u128>() / price_wei.saturating_mul(GAS_PER_CHANNEL).max(1);
        let text = format!("{key} has ETH for {leases} leases, at {} gwei", price_wei as f64 / 1e9);
        ensure!(leases >= MIN_LEASES_OF_GAS, text);
        Ok(text)
    };
    Diagnosis::ran("gas", found.await, &format!("send a little ETH to {key} on this chain"))
}
