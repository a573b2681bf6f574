//! What a buyer asks for, and what that costs by the manual's formulas.

use gpumart_protocol::{Image, Offer, Tariff, Usdc, Window};

use crate::world::{EPOCH, Sim};

const MIN_CHARGE: u64 = 10_000;
const BOOKING_PERCENT: u64 = 10;

#[derive(Debug, Clone, Default)]
pub(crate) struct Order {
    pub(crate) count: u32,
    pub(crate) price: Usdc,
    /// How long its upload takes, for which the lease is held.
    pub(crate) upload_ms: Option<u64>,
    pub(crate) image: Option<Image>,
    pub(crate) is_spot: bool,
    pub(crate) reserve: Option<Window>,
}

impl Order {
    pub(crate) fn draw(sim: &Sim, offer: &Offer) -> Self {
        let mut order = Self { count: 1, price: offer.price_per_hour, ..Self::default() };
        if !sim.is_varied {
            return order;
        }
        order.count += u32::from(offer.slice.is_none() && sim.one_in(3));
        order.upload_ms = sim.one_in(3).then(|| sim.startup_ms());
        let images = ["pytorch/pytorch", "registry.example/slow"];
        order.image = sim.one_in(3).then(|| images[sim.between(0, 1) as usize].parse().unwrap());
        match sim.between(0, 4) {
            0 | 1 => {
                (order.is_spot, order.price) = (true, order.price.share(sim.between(6, 15), 10));
            }
            2 => {
                let start = EPOCH + sim.now_ms() / 1000 + sim.between(30, 200);
                order.reserve = Some(Window { start, seconds: sim.between(30, 700) });
            }
            _ => {}
        }
        order
    }

    /// Whether its image comes from a registry that the buyer cannot slow down.
    pub(crate) fn pulls_free(&self) -> bool {
        self.image.as_ref().is_some_and(|image| image.registry() == "docker.io")
    }

    /// The tariff as the product works it out.
    pub(crate) fn tariff(&self) -> Tariff {
        let (count, min_charge) = (self.count, Tariff::DEFAULT_MIN_CHARGE);
        let term = Tariff { price_per_hour: self.price, count, min_charge };
        self.reserve.map_or(term, |window| window.tariff(term, BOOKING_PERCENT as u8))
    }

    /// The charge in millionths, worked out here and not by the code under test.
    pub(crate) fn due(&self, seconds: u64) -> u64 {
        let cost =
            |seconds: u64| (self.price.micros() * u64::from(self.count) * seconds).div_ceil(3600);
        let booked = self.reserve.map_or(0, |window| cost(window.seconds));
        cost(seconds).max(MIN_CHARGE).max((booked * BOOKING_PERCENT).div_ceil(100))
    }
}
