//! Buys tokens for the clients of a local OpenAI endpoint.
//!
//! The [`Proxy`] ranks the `sellers` of a call's model, and makes a `purchase` from each in turn until
//! one answers. Its [`TabPayer`] keeps a `tab` with each seller within the budget, and checks the
//! bills. `settle` sees a tab to its end, in any process, and `audit` tells which weights answer.

mod audit;
mod link;
mod payer;
mod proxy;
mod purchase;
mod sellers;
mod settle;
mod tab;

pub use self::{
    link::close_at_seller,
    payer::{Reservation, TabPayer},
    proxy::{Proxy, ProxyLimits},
    settle::{TabPayerEnv, advance, pause, refresh},
    tab::{BoughtTab, SellerTerms, TabEntry},
};
