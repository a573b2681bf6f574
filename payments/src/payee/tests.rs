use alloy::primitives::{Signature, uint};

use super::*;
use crate::{Close, OnChainState, Wallet, Withdrawal};

const NOW: u64 = 1_800_000_000;
const PAY_TO: Address = Address::repeat_byte(0xaa);
const AMOUNT: Usdc = Usdc::from_micros(10_000);
const DEPOSIT: Usdc = Usdc::from_micros(25_000);

fn spec() -> ChainSpec {
    ChainSpec {
        id: 31337,
        rpc: "http://127.0.0.1:1".parse().unwrap(),
        token: Address::repeat_byte(0xcc),
        token_name: "USDC".to_owned(),
        token_version: "2".to_owned(),
    }
}

fn payee() -> Payee {
    Payee::new([1; 32].into(), PAY_TO, spec())
}

fn wallet() -> Wallet {
    Wallet::new([2; 32].into(), spec())
}

fn quote() -> PaymentRequired {
    payee().quote("/v1/leases".to_owned(), AMOUNT, 60, B256::repeat_byte(3))
}

fn pay(channel: &mut Channel, deposit: Option<Usdc>) -> Payment {
    let (taken, deposit) = (channel.signed(), deposit.map(|amount| channel.authorize(amount, NOW)));
    let promise = channel.promise(taken, taken.saturating_add(AMOUNT), deposit);
    wallet().sign(channel, &promise, &wallet().voucher_key(channel))
}

pub(crate) fn first_payment(salt: u8) -> (Channel, Payment) {
    let mut channel = wallet().open(&quote(), PAY_TO, AMOUNT, B256::repeat_byte(salt)).unwrap();
    let payment = pay(&mut channel, Some(DEPOSIT));
    (channel, payment)
}

fn authenticate(payment: &Payment) -> Result<VerifiedPayment, Rejection> {
    payee().authenticate(payment.encode().as_bytes(), None)
}

fn code<T: std::fmt::Debug>(result: Result<T, Rejection>) -> String {
    result.unwrap_err().code.replace("invalid_batch_settlement_evm_", "")
}

fn holdings(balance: u64, claimed: u64) -> OnChainState {
    let [balance, claimed] = [balance, claimed].map(Usdc::from_micros);
    OnChainState { balance, claimed, ..OnChainState::default() }
}

/// The buyer's channel and the provider's, after the first payment.
fn funded() -> (Channel, Channel) {
    let (buyers, payment) = first_payment(4);
    let payment = authenticate(&payment).unwrap();
    let mut providers = payment.channel.clone();
    payment.check(&providers, AMOUNT, NOW).unwrap();
    payment.expect_transfer(&mut providers, &Default::default());
    assert_eq!(code(payment.credit(&mut providers)), "cumulative_exceeds_balance");
    providers.observe(&holdings(25_000, 0));
    payment.credit(&mut providers).unwrap();
    (buyers, providers)
}

#[test]
fn vouchers_add_up_once_each_and_stay_within_the_deposit() {
    let (mut buyers, mut providers) = funded();
    let second = authenticate(&pay(&mut buyers, None)).unwrap();
    second.check(&providers, AMOUNT, NOW).unwrap();
    second.credit(&mut providers).unwrap();
    assert_eq!((providers.signed().micros(), buyers.signed().micros()), (20_000, 20_000));
    assert_eq!(code(second.check(&providers, AMOUNT, NOW)), "cumulative_amount_mismatch");

    let third = authenticate(&pay(&mut buyers, None)).unwrap();
    assert_eq!(code(third.check(&providers, AMOUNT, NOW)), "cumulative_exceeds_balance");
    let stranger = authenticate(&first_payment(5).1).unwrap();
    assert_eq!(code(stranger.check(&providers, AMOUNT, NOW)), "channel_id_mismatch");
}

#[test]
fn a_short_or_stale_first_payment_is_refused() {
    let payment = authenticate(&first_payment(4).1).unwrap();
    let refusal = |amount, now| code(payment.check(&payment.channel, amount, now));
    assert_eq!(refusal(Usdc::from_micros(10_001), NOW), "cumulative_amount_mismatch");
    assert_eq!(refusal(AMOUNT, NOW + 115), "payload_authorization_valid_before");
    assert_eq!(refusal(AMOUNT, NOW - 3600), "payload_authorization_valid_before");
}

fn refusal_with(pointer: &str, value: Value) -> String {
    let mut payment = json!(first_payment(4).1);
    *payment.pointer_mut(pointer).unwrap() = value;
    code(authenticate(&Payment::deserialize(payment).unwrap()))
}

#[test]
fn each_forgery_gets_the_protocols_error() {
    let deposit_signature = "/payload/deposit/authorization/erc3009Authorization/signature";
    let other = || json!(Address::repeat_byte(9));
    for (pointer, value, code) in [
        ("/x402Version", json!(1), "unsupported_scheme"),
        ("/accepted/scheme", json!("upto"), "unsupported_scheme"),
        ("/accepted/network", json!("eip155:1"), "network_mismatch"),
        ("/payload/type", json!("refund"), "payload_type"),
        ("/payload/voucher", json!(null), "invalid_payload"),
        ("/payload/channelConfig/token", other(), "token_mismatch"),
        ("/payload/channelConfig/receiver", other(), "receiver_mismatch"),
        ("/payload/channelConfig/receiverAuthorizer", other(), "receiver_authorizer_mismatch"),
        ("/payload/channelConfig/withdrawDelay", json!(900), "withdraw_delay_mismatch"),
        ("/payload/channelConfig/payer", other(), "channel_id_mismatch"),
        ("/payload/voucher/maxClaimableAmount", json!("25000"), "voucher_signature"),
        (deposit_signature, json!(ERC_6492_SUFFIX), "receive_authorization_signature"),
    ] {
        assert_eq!(refusal_with(pointer, value), code, "{pointer}");
    }
    for header in [&b"%%"[..], b"e30=", &[b'A'; 20_000]] {
        assert_eq!(code(payee().authenticate(header, None)), "invalid_payload");
    }
}

#[test]
fn a_deposit_that_no_key_of_its_payer_signed_is_left_to_the_chain() {
    let mut payment = first_payment(4).1;
    assert!(authenticate(&payment).unwrap().is_signed_by_key);
    payment.payload["deposit"]["amount"] = json!("25001");
    assert!(!authenticate(&payment).unwrap().is_signed_by_key);
}

#[test]
fn a_signature_that_the_escrow_would_refuse_is_refused() {
    let order = uint!(0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141_U256);
    let good: Signature =
        first_payment(4).1.payload["voucher"]["signature"].as_str().unwrap().parse().unwrap();
    let high_s = Signature::new(good.r(), order - good.s(), !good.v()).as_bytes().to_vec();
    let zero_based_v = good.as_rsy().to_vec();
    let erc6492 = [&good.as_bytes()[..], &[0x64, 0x92].repeat(16)].concat();
    for signature in [high_s, zero_based_v, erc6492] {
        let signature = json!(alloy::hex::encode_prefixed(signature));
        assert_eq!(refusal_with("/payload/voucher/signature", signature), "voucher_signature");
    }
}

#[test]
fn exact_is_offered_second_for_ten_minutes_at_most_and_says_what_it_is() {
    let ways = |seconds| payee().quote(String::new(), AMOUNT, seconds, B256::ZERO).accepts;
    let names = |seconds| ways(seconds).into_iter().map(|way| way.scheme).collect::<Vec<_>>();
    assert_eq!(names(600), ["batch-settlement", "exact"]);
    assert_eq!(names(601), ["batch-settlement"]);
    assert!(ways(600)[1].extra["note"].as_str().unwrap().starts_with("No escrow"));
}

#[test]
fn a_wallet_refuses_a_quote_that_is_not_the_offer() {
    let refusal = |spoil: fn(&mut Requirements)| {
        let mut quote = quote();
        spoil(&mut quote.accepts[0]);
        wallet().open(&quote, PAY_TO, AMOUNT, B256::ZERO).unwrap_err().to_string()
    };
    assert!(refusal(|way| way.amount = "10001".into()).contains("asks 10001"));
    assert!(refusal(|way| way.pay_to = way.asset.clone()).contains("its offer pays"));
    assert!(refusal(|way| way.asset = way.pay_to.clone()).contains("is in token"));
    assert!(refusal(|way| way.network = "eip155:1".into()).contains("has no batch-settlement"));
    assert!(refusal(|way| way.max_timeout_seconds = 121).contains("over 120 s"));
    assert!(refusal(|way| way.extra["withdrawDelay"] = 86_401.into()).contains("over 24 hours"));
}

#[test]
fn closing_claims_no_more_than_was_signed_and_refunds_the_rest() {
    let (_, channel) = funded();
    let amounts = |charge, held: OnChainState| {
        let Close { claim, refund } = channel.close(Usdc::from_micros(charge), &held)?;
        Some([claim, refund].map(|amount| amount.map(Usdc::micros)))
    };
    assert_eq!(amounts(7000, holdings(25_000, 0)), Some([Some(7000), Some(18_000)]));
    assert_eq!(amounts(99_000, holdings(25_000, 0)), Some([Some(10_000), Some(15_000)]));
    assert_eq!(amounts(0, holdings(25_000, 0)), Some([None, Some(25_000)]));
    assert_eq!(amounts(7000, holdings(25_000, 7000)), Some([None, Some(18_000)]));
    assert_eq!(amounts(7000, holdings(7000, 7000)), None);
}

#[test]
fn a_withdrawal_waits_out_the_delay() {
    let (channel, _) = funded();
    let step = |withdrawal_begun_at, time| {
        channel.withdrawal(&OnChainState { withdrawal_begun_at, time, ..holdings(25_000, 7000) })
    };
    assert_eq!(step(None, 0), Some(Withdrawal::Begin(Usdc::from_micros(18_000))));
    assert_eq!(step(Some(100), 21_699), Some(Withdrawal::WaitUntil(21_700)));
    assert_eq!(step(Some(100), 21_700), Some(Withdrawal::Finish));
    assert_eq!(channel.withdrawal(&holdings(7000, 7000)), None);
}
