//! What a real chain and its RPC servers do to a provider.

use alloy::{consensus::Transaction, primitives::B256};
use gpumart_contracts_sim::admin_key;
use gpumart_net::clock;
use gpumart_payments::{Chain, ChainError, ChainSpec, Payee, Secret, Sender, Wallet, x402::Header};
use gpumart_protocol::{Address, Usdc};
use serde_json::{Value, json};

use crate::{
    chain::block_on,
    harness::{Market, ONE_SLICED_H100, text, until},
    proxy::Proxy,
};

#[test]
fn a_lease_survives_rate_limits_a_lost_answer_and_a_lost_transaction() {
    let market = Market::with("");
    let proxy = Proxy::to(&market);
    let _host =
        market.provide("host", &format!("{ONE_SLICED_H100} --max-fee 2.2 --rpc {}", proxy.url));
    market.json("buyer", "wallet fund 1");
    let script = || proxy.script.lock().unwrap();

    // The deposit lands, though the provider is told that it failed.
    script().rate_limited = 2;
    script().unanswered = 1;
    let mut run = market.run("cat", "");
    run.send("up\n");
    run.expect("up\n");
    script().forgotten = 1;
    market.assert_billed(&run.finish().json(0));

    let sent: Vec<_> =
        script().seen.iter().map(|sent| (sent.nonce(), sent.max_fee_per_gas())).collect();
    assert_eq!(
        sent,
        [(0, 2_001_000_000), (0, 2_001_000_000), (1, 2_001_000_000), (1, 2_200_000_000)]
    );
}

#[test]
fn a_deposit_is_sent_again_if_a_lost_answer_hid_that_its_nonce_was_taken() {
    let agent = crate::agent::Agent::behind_proxy("");
    let (market, proxy) = (&agent.market, agent.proxy.as_ref().unwrap());
    let lease = || market.assert_billed(&agent.receipt(&agent.lease(&agent.order("hello", 10))));
    lease();

    let key: Value = serde_json::from_slice(&market.read("host/provider/wallet.key")).unwrap();
    let nobody = Address::repeat_byte(7).into();
    market.send_raw(&text(&key["secret"]).parse().unwrap(), nobody, Default::default());
    proxy.script.lock().unwrap().unavailable = 1;
    lease();
}

#[test]
fn running_leases_are_claimed_on_a_timer_in_one_transaction() {
    let (market, host) = Market::selling("--simulate H100:2 --price 36 --claim-every 3s");
    let runs = [(); 2].map(|()| market.run("cat", ""));
    let claims = json!([{ "fromBlock": "0x0", "topics": [alloy::primitives::keccak256("Claimed(bytes32,address,uint128,uint128)")] }]);
    until("a batch of two claims", || {
        let logs = market.rpc("eth_getLogs", claims.clone());
        let mut pairs = logs.as_array().unwrap().windows(2);
        pairs
            .any(|pair: &[Value]| pair[0]["transactionHash"] == pair[1]["transactionHash"])
            .then_some(())
    });
    assert!(market.balance(text(&host.ready["pay_to"])) >= 20_000);
    for run in runs {
        market.assert_billed(&run.finish().json(0));
    }
}

#[test]
fn one_bad_channel_does_not_block_a_batch_of_claims() {
    let market = Market::start();
    let (spec, pay_to, amount) =
        (market.network().chain.unwrap(), Address::repeat_byte(7), Usdc::from_micros(1000));
    let (payee, wallet) = (
        Payee::new(Secret::random(), pay_to, spec.clone()),
        Wallet::new(Secret::random(), spec.clone()),
    );
    market.json("faucet", &format!("wallet fund 1 --to {}", wallet.address()));
    let failed = block_on(async {
        let sender = Sender::new(Chain::connect(spec).await.unwrap(), &admin_key().into());
        let open = async |number| {
            let quote = payee.quote(String::new(), amount, 1, B256::repeat_byte(number));
            let mut buyers = wallet.open(&quote, pay_to, amount, B256::ZERO).unwrap();
            let promise =
                buyers.promise(Usdc::ZERO, amount, Some(buyers.authorize(amount, clock::now())));
            let header = wallet.sign(&buyers, &promise, &wallet.voucher_key(&buyers)).encode();
            let payment = payee.authenticate(header.as_bytes(), None).unwrap();
            let mut channel = payment.channel.clone();
            // All five use one key at once. The third's deposit is never sent.
            if number != 3 {
                sender.relay(&channel, payment.transfer().unwrap(), false).await.unwrap();
            }
            channel
                .observe(&gpumart_payments::OnChainState { balance: amount, ..Default::default() });
            payment.credit(&mut channel).unwrap();
            (channel, amount)
        };
        let claims = futures::future::join_all((1..=5).map(open)).await;
        let batches = sender.claim(&payee, &claims).await;
        let failed = batches.into_iter().filter(|(_, sent)| sent.is_err());
        failed.map(|(batch, _)| batch == &claims[2..3]).collect::<Vec<_>>()
    });
    assert_eq!((failed, market.balance(&pay_to.to_string())), (vec![true], 4000));
}

#[test]
fn a_token_with_no_code_is_refused_at_the_start() {
    let market = Market::start();
    let spec = ChainSpec { token: Address::repeat_byte(1), ..market.network().chain.unwrap() };
    let refusal = block_on(Chain::connect(spec)).err().unwrap();
    assert!(
        matches!(&refusal, ChainError::Unexpected(why) if why.contains("no token at")),
        "{refusal}"
    );
}

#[test]
fn a_provider_whose_eth_runs_low_is_warned() {
    let market = Market::with("");
    let key = Secret::random();
    std::fs::create_dir_all(market.path("host/provider")).unwrap();
    key.store(&market.path("host/provider/wallet.key")).unwrap();
    block_on(async {
        let admin = Sender::new(
            Chain::connect(market.network().chain.unwrap()).await.unwrap(),
            &admin_key().into(),
        );
        admin
            .send(key.address(), alloy::primitives::U256::from(10u64.pow(16)), Default::default())
            .await
            .unwrap();
    });
    let mut host = market.provide("host", ONE_SLICED_H100);
    host.process.expect(&format!("gas is running low: send ETH to {}", key.address()));
    assert_eq!(market.offers("").len(), 6);
    let problems = market.json("host", "provide status")["problems"].take();
    assert!(problems.as_array().unwrap().iter().any(|it| it["kind"] == "low_gas"), "{problems}");
}
