//! The buyer's commands: their flags, and what they print.

mod leases;
mod offers;
mod run;
mod selection;
mod values;
mod wallet;

use gpumart_node::{Home, Network};
pub use leases::{Down, Logs, Ps};
pub use offers::Offers;
pub use run::{FAILURE_EXIT_CODE, Finished, Run};
pub use values::{parse_address, parse_duration, parse_price};
pub use wallet::{Balances, WalletCommand};

/// What every command is run in.
#[derive(Debug, Clone)]
pub struct Context {
    /// Where keys and stores are.
    pub home: Home,
    /// Which market.
    pub network: Network,
    /// Whether the result is to be JSON.
    pub json: bool,
}
