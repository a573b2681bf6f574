//! Asks a devnet's faucet for test money.

use anyhow::{Context, bail};
use gpumart_protocol::{Address, Usdc, printable};
use serde::{Deserialize, Serialize};

use crate::network::Network;

/// A request to a faucet. The faucet also gives ETH to an address that has little.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FaucetRequest {
    /// Who gets it.
    pub to: Address,
    /// How much USDC.
    pub amount: Usdc,
}

/// Asks the network's faucet, and returns once the money is mined.
pub async fn ask(network: &Network, drip: FaucetRequest) -> anyhow::Result<()> {
    let Some(url) = &network.faucet else {
        bail!("network {} has no faucet: send the money to {} yourself", network.id, drip.to);
    };
    let asking = gpumart_payments::http_client(url)?.post(url.clone()).json(&drip).send();
    let answer = asking.await.with_context(|| format!("the faucet at {url} does not answer"))?;
    if !answer.status().is_success() {
        let refusal: serde_json::Value = answer.json().await.unwrap_or_default();
        let why = refusal["error"]["message"].as_str().unwrap_or("it gave no reason");
        bail!("the faucet refused: {}", printable(why));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_faucet_that_hangs_up_is_reported_with_the_cause() {
        let faucet = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut network = Network::new(gpumart_protocol::sample::network(), true);
        network.faucet = format!("http://{}", faucet.local_addr().unwrap()).parse().ok();
        tokio::spawn(async move { drop(faucet.accept().await) });
        let asked = ask(&network, FaucetRequest { to: Address::ZERO, amount: Usdc::ZERO }).await;
        assert!(format!("{:#}", asked.unwrap_err()).contains("does not answer: "));
    }
}
