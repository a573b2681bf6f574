//! Configures the faults and limits of a simulated public RPC endpoint.

use std::{str::FromStr, time::Duration};

use anyhow::{Context, bail, ensure};

/// Models Base's public endpoint, from its documentation and third-party reports.
const BASE: &str = "flash=1,lag=0.2,logs=500,rate=10,rtt=0.03,fail=0.02,drop=0.02";

/// An endpoint's faults and limits: `base`, or comma-separated `NAME=VALUE`. The default has none.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Quirks {
    /// A receipt comes before its block is sealed, with a zero block hash.
    pub(crate) flash: bool,
    /// Stops sealing blocks.
    pub(crate) stall: bool,
    /// The share of requests answered by a replica that is one sealed block behind.
    pub(crate) lag: f64,
    /// The maximum block range of a log query.
    pub(crate) logs: Option<u64>,
    /// The maximum requests per second.
    pub(crate) rate: Option<usize>,
    pub(crate) rtt: Duration,
    /// The share of requests that get a 502 without being executed.
    pub(crate) fail: f64,
    /// The share of requests that are executed, but whose response is dropped.
    pub(crate) drop: f64,
    pub(crate) gas_price: Option<u64>,
    pub(crate) l1_fee: u64,
}

impl Quirks {
    /// Whether a block is made for each transaction at once, and `latest` trails behind.
    pub(crate) fn seals_late(&self) -> bool {
        self.flash || self.lag > 0.0
    }

    pub(crate) fn with(mut self, text: &str) -> anyhow::Result<Self> {
        for setting in text.split([',', ' ']).filter(|it| !it.is_empty()) {
            if setting == "base" {
                self = self.with(BASE)?;
                continue;
            }
            let (name, value) = setting.split_once('=').context("write `base`, or NAME=VALUE")?;
            let value = value.parse::<f64>().ok().filter(|it| (0.0..1e19).contains(it));
            let value = value.with_context(|| format!("`{name}` is a number, 0 or more"))?;
            let (limit, is_share) = ((value > 0.0).then_some(value), value <= 1.0);
            match name {
                "flash" => self.flash = value > 0.0,
                "stall" => self.stall = value > 0.0,
                "lag" => self.lag = value,
                "logs" => self.logs = limit.map(|it| it as u64),
                "rate" => self.rate = limit.map(|it| it as usize),
                "rtt" => self.rtt = Duration::from_secs_f64(value.min(60.0)),
                "fail" => self.fail = value,
                "drop" => self.drop = value,
                "gas_price" => self.gas_price = limit.map(|it| it as u64),
                "l1_fee" => self.l1_fee = value as u64,
                _ => bail!(
                    "`{name}` is none of flash, stall, lag, logs, rate, rtt, fail, drop, gas_price and l1_fee"
                ),
            }
            ensure!(is_share || !["lag", "fail", "drop"].contains(&name), "`{name}` is 0 to 1");
        }
        Ok(self)
    }
}

impl FromStr for Quirks {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        Self::default().with(text)
    }
}
