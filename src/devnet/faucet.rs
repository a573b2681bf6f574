//! The devnet's faucet. It sends ordinary transactions with the admin's key, so it works on any
//! chain that was loaded from our genesis file.

use std::sync::Arc;

use alloy_primitives::{Bytes, U256};
use axum::{Router, body::Body, extract::State, http::StatusCode, routing::post};
use gpumart_contracts_sim::{TOKEN, admin_key, mint_call};
use gpumart_net::{
    faucet::FaucetRequest,
    http::{ApiError, read_body},
};
use gpumart_payments::{Chain, ChainError, Sender};
use gpumart_protocol::Usdc;

pub(super) const ROUTE: &str = "/v1/faucet";
const MAX_DRIP: Usdc = Usdc::from_micros(1_000_000 * 1_000_000);
/// 10 ETH, which is sent to an address that has less than that.
const GAS_WEI: u64 = 10_000_000_000_000_000_000;

pub(super) fn router(chain: Chain) -> Router {
    let admin = Sender::new(chain, &admin_key().into());
    Router::new().route(ROUTE, post(drip)).with_state(Arc::new(admin))
}

async fn drip(State(admin): State<Arc<Sender>>, body: Body) -> Result<StatusCode, ApiError> {
    let FaucetRequest { to, amount } = serde_json::from_slice(&read_body(body, 1024).await?)
        .map_err(|error| ApiError::bad_request("bad_request", error))?;
    if amount > MAX_DRIP {
        return Err(ApiError::bad_request("bad_request", format!("the limit is {MAX_DRIP} USDC")));
    }
    let usdc = async {
        if amount > Usdc::ZERO {
            admin.send(TOKEN, U256::ZERO, mint_call(to, amount.micros())).await?;
        }
        Ok(())
    };
    let eth = async {
        if admin.chain().gas_balance(to).await? < GAS_WEI {
            admin.send(to, U256::from(GAS_WEI), Bytes::new()).await?;
        }
        Ok(())
    };
    let sent: Result<_, ChainError> = tokio::try_join!(usdc, eth);
    sent.map_err(|error| ApiError::new(StatusCode::BAD_GATEWAY, "chain", error))?;
    Ok(StatusCode::NO_CONTENT)
}
