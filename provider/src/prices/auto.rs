//! An automatic price for one model of card. No I/O, and no clock.
//!
//! The host's own use moves its base price, and nothing else does. The market's index only tilts
//! that, by how far the index is from its own recent mean. So fake offers have a small and passing
//! effect, and hosts that follow each other cannot spiral.

#[cfg(test)]
mod week;

use gpumart_protocol::Usdc;
use serde::{Deserialize, Serialize};

/// The seconds between two steps.
pub(crate) const STEP_S: u64 = 600;
/// The most that a price changes in a step.
const MAX_STEP: f64 = 1.02;
/// The share of the cards in use at which the base price stands still.
const TARGET_USE: f64 = 0.93;
/// How much the base price changes in a step, for each unit by which the use is off its target.
const GAIN: f64 = 0.01;
/// A long lease is no sign that anybody would pay more, so the base stays near a price that sold.
const MAX_ABOVE_SOLD: f64 = 1.15;
/// The most that the index tilts the price, up or down.
const MAX_TILT: f64 = 1.1;
/// The steps over which the index's mean is taken: a day.
const MEAN_STEPS: f64 = 144.0;
/// A first price is the index, but at most this many times the floor.
const MAX_START: f64 = 4.0;

pub(crate) fn units(price: Usdc) -> f64 {
    price.micros() as f64 / 1e6
}

/// What a host sees of one model. Prices are for an hour of a whole card.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Signals {
    pub(crate) index: Option<f64>,
    /// The share of its cards for sale that have an on-demand or reserved lease.
    pub(crate) used: f64,
    /// The highest price of those leases.
    pub(crate) sold_at: Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct AutoPrice {
    pub(crate) price: f64,
    base: f64,
    mean_index: Option<f64>,
}

impl AutoPrice {
    pub(crate) fn new(floor: f64, index: Option<f64>) -> Self {
        let price = index.unwrap_or(floor).clamp(floor, MAX_START * floor);
        Self { price, base: price, mean_index: None }
    }

    pub(crate) fn rests_on(&self, floor: Usdc) -> bool {
        self.base <= units(floor)
    }

    pub(crate) fn step(&mut self, floor: f64, Signals { index, used, sold_at }: Signals) {
        let most = sold_at.map_or(self.base, |sold| self.base.max(sold * MAX_ABOVE_SOLD));
        self.base = (self.base * (1.0 + GAIN * (used - TARGET_USE))).min(most).max(floor);
        let tilt = index.filter(|it| *it > 0.0).map_or(1.0, |index| {
            let mean = self.mean_index.get_or_insert(index);
            let tilt = (index / *mean).sqrt().clamp(1.0 / MAX_TILT, MAX_TILT);
            *mean *= (index / *mean).powf(1.0 / MEAN_STEPS);
            tilt
        });
        let wanted = self.base * tilt;
        self.price = wanted.clamp(self.price / MAX_STEP, self.price * MAX_STEP).max(floor);
    }
}
