//! Pays the gas of withdrawals for buyers that have no ETH, within a daily bound.

use std::{collections::VecDeque, sync::Arc};

use axum::{Router, body::Body, extract::State, http::StatusCode, routing::post};
use gpumart_net::{
    clock,
    http::{ApiError, read_body},
    keeper_api::RelayWithdrawal,
};
use gpumart_payments::{ChainError, Sender, Withdrawal};
use gpumart_protocol::{Address, Usdc};
use parking_lot::Mutex;

const DAY_S: u64 = 24 * 3600;
/// The transactions that it sends in any day. A withdrawal takes two.
const MAX_PER_DAY: usize = 1024;
/// Enough for every lease of the widest sweep.
const MAX_PER_PAYER: usize = 128;
/// A smaller deposit is not worth the gas.
const MIN_DEPOSIT: Usdc = Usdc::from_micros(10_000);
/// The cap on the price of gas, in wei.
const MAX_FEE_WEI: u128 = 2_000_000_000;
const MAX_REQUEST_BYTES: usize = 16 * 1024;

/// When each of the last day's transactions was sent, and for which payer.
#[derive(Default)]
struct Allowance(VecDeque<(u64, Address)>);

impl Allowance {
    fn take(&mut self, payer: Address, now: u64) -> bool {
        self.0.retain(|(at, _)| at + DAY_S > now);
        let of_payer = self.0.iter().filter(|it| it.1 == payer).count();
        let has_room = self.0.len() < MAX_PER_DAY && of_payer < MAX_PER_PAYER;
        self.0.extend(has_room.then_some((now, payer)));
        has_room
    }
}

struct Relay {
    sender: Sender,
    allowance: Mutex<Allowance>,
}

pub(crate) fn router(sender: Sender) -> Router {
    let relay = Relay { sender: sender.with_max_fee(MAX_FEE_WEI), allowance: Mutex::default() };
    Router::new().route("/v1/withdrawals", post(withdraw)).with_state(Arc::new(relay))
}

async fn withdraw(State(relay): State<Arc<Relay>>, body: Body) -> Result<StatusCode, ApiError> {
    let RelayWithdrawal { channel, delegation } =
        serde_json::from_slice(&read_body(body, MAX_REQUEST_BYTES).await?)
            .map_err(|error| ApiError::bad_request("bad_request", error))?;
    let (chain, channel) = (relay.sender.chain(), channel.bare());
    if !delegation.is_for(chain.spec(), &channel) {
        let why = "the delegation is not of the channel's voucher key to Multicall3";
        return Err(ApiError::bad_request("bad_delegation", why));
    }
    let failed = |error: ChainError| ApiError::new(StatusCode::BAD_GATEWAY, "chain", error);
    let holdings = chain.holdings(&channel).await.map_err(failed)?;
    let step = match channel.withdrawal(&holdings) {
        Some(Withdrawal::Begin(amount)) if amount < MIN_DEPOSIT => {
            let why = format!("it withdraws no deposit under {MIN_DEPOSIT} USDC");
            return Err(ApiError::conflict("too_small", why));
        }
        None | Some(Withdrawal::WaitUntil(_)) => return Ok(StatusCode::NO_CONTENT),
        Some(step) => step,
    };
    if chain.gas_balance(relay.sender.address()).await.map_err(failed)?.is_zero() {
        return Err(ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "no_gas",
            "it has no ETH for withdrawals",
        ));
    }
    if !relay.allowance.lock().take(channel.payer(), clock::now()) {
        let why = "it has sent all the withdrawals that it sends in a day";
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "busy", why));
    }
    relay.sender.withdraw_for(&channel, step, delegation).await.map_err(failed)?;
    Ok(StatusCode::NO_CONTENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_days_transactions_are_bounded_for_each_payer_and_in_all() {
        let mut allowance = Allowance::default();
        let mut taken = |payer, now| {
            (0..1000).filter(|_| allowance.take(Address::repeat_byte(payer), now)).count()
        };
        assert_eq!(taken(0, 0), MAX_PER_PAYER);
        assert_eq!(
            (1..100).map(|payer| taken(payer, 1)).sum::<usize>(),
            MAX_PER_DAY - MAX_PER_PAYER
        );
        assert_eq!([taken(200, DAY_S - 1), taken(200, DAY_S)], [0, MAX_PER_PAYER]);
    }
}
