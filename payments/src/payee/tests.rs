use alloy::primitives::{Signature, uint};

use super::*;
use crate::Wallet;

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
    payee().quote("/v1/leases".to_owned(), AMOUNT, B256::repeat_byte(3))
}

pub(crate) fn first_payment(salt: u8) -> (Channel, Payment) {
    let mut channel = wallet().open(&quote(), PAY_TO, AMOUNT, B256::repeat_byte(salt)).unwrap();
    let payment = wallet().pay(&mut channel, AMOUNT, DEPOSIT, NOW);
    (channel, payment)
}

fn authenticate(payment: &Payment) -> Result<Authentic, Rejection> {
    payee().authenticate(payment.encode().as_bytes(), None)
}

fn code<T: std::fmt::Debug>(result: Result<T, Rejection>) -> String {
    result.unwrap_err().code.replace("invalid_batch_settlement_evm_", "")
}

fn holdings(balance: u64, claimed: u64) -> Holdings {
    let [balance, claimed] = [balance, claimed].map(Usdc::from_micros);
    Holdings { balance, claimed, ..Holdings::default() }
}

/// The buyer's channel and the provider's, after the first payment.
fn funded() -> (Channel, Channel) {
    let (buyers, payment) = first_payment(4);
    let payment = authenticate(&payment).unwrap();
    let mut providers = payment.channel.clone();
    payment.check(&providers, AMOUNT, NOW).unwrap();
    payment.expect_deposit(&mut providers);
    assert_eq!(code(payment.credit(&mut providers)), "cumulative_exceeds_balance");
    providers.observe(&holdings(25_000, 0));
    payment.credit(&mut providers).unwrap();
    (buyers, providers)
}

#[test]
fn vouchers_add_up_once_each_and_stay_within_the_deposit() {
    let (mut buyers, mut providers) = funded();
    let second = authenticate(&wallet().pay(&mut buyers, AMOUNT, Usdc::ZERO, NOW)).unwrap();
    second.check(&providers, AMOUNT, NOW).unwrap();
    second.credit(&mut providers).unwrap();
    assert_eq!((providers.signed().micros(), buyers.signed().micros()), (20_000, 20_000));
    assert_eq!(code(second.check(&providers, AMOUNT, NOW)), "cumulative_amount_mismatch");

    let third = authenticate(&wallet().pay(&mut buyers, AMOUNT, Usdc::ZERO, NOW)).unwrap();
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

#[test]
fn each_forgery_gets_the_protocols_error() {
    let refusal = |forge: fn(&mut Payment)| {
        let (_, mut payment) = first_payment(4);
        forge(&mut payment);
        code(authenticate(&payment))
    };
    assert_eq!(refusal(|p| p.accepted.scheme = "upto".into()), "scheme");
    assert_eq!(refusal(|p| p.accepted.network = "eip155:1".into()), "network_mismatch");
    assert_eq!(refusal(|p| p.payload.kind = "refund".into()), "payload_type");
    assert_eq!(refusal(|p| p.payload.channel_config.token = PAY_TO), "token_mismatch");
    assert_eq!(refusal(|p| p.payload.channel_config.receiver.0[0] ^= 1), "receiver_mismatch");
    assert_eq!(
        refusal(|p| p.payload.channel_config.receiver_authorizer = PAY_TO),
        "receiver_authorizer_mismatch"
    );
    assert_eq!(
        refusal(|p| p.payload.channel_config.withdraw_delay = 900),
        "withdraw_delay_mismatch"
    );
    assert_eq!(refusal(|p| p.payload.channel_config.payer = PAY_TO), "channel_id_mismatch");
    assert_eq!(refusal(|p| p.payload.voucher.max_claimable_amount = DEPOSIT), "voucher_signature");
    assert_eq!(
        refusal(|p| p.payload.deposit.as_mut().unwrap().amount = Usdc::MAX),
        "receive_authorization_signature"
    );
    for header in [&b"%%"[..], b"e30=", &[b'A'; 20_000]] {
        assert_eq!(code(payee().authenticate(header, None)), "payload_type");
    }
}

#[test]
fn a_signature_that_the_escrow_would_refuse_is_refused() {
    let order = uint!(0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141_U256);
    let (_, mut payment) = first_payment(4);
    let good = Signature::from_raw(&payment.payload.voucher.signature).unwrap();
    let high_s = Signature::new(good.r(), order - good.s(), !good.v()).as_bytes().to_vec();
    let zero_based_v = good.as_rsy().to_vec();
    let erc6492 = [&good.as_bytes()[..], &[0x64, 0x92].repeat(16)].concat();
    for signature in [high_s, zero_based_v, erc6492] {
        payment.payload.voucher.signature = signature.into();
        assert_eq!(code(authenticate(&payment)), "voucher_signature");
    }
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
    let amounts = |charge, held: Holdings| {
        let calls = payee().closing(&channel, Usdc::from_micros(charge), &held);
        let claim = calls.claim.map(|c| Escrow::claimWithSignatureCall::abi_decode(&c).unwrap());
        let refund = calls.refund.map(|c| Escrow::refundWithSignatureCall::abi_decode(&c).unwrap());
        (claim.map(|call| call.claims[0].totalClaimed), refund.map(|call| call.amount))
    };
    assert_eq!(amounts(7000, holdings(25_000, 0)), (Some(7000), Some(18_000)));
    assert_eq!(amounts(99_000, holdings(25_000, 0)), (Some(10_000), Some(15_000)));
    assert_eq!(amounts(0, holdings(25_000, 0)), (None, Some(25_000)));
    assert_eq!(amounts(7000, holdings(25_000, 7000)), (None, Some(18_000)));
    assert_eq!(amounts(7000, holdings(7000, 7000)), (None, None));
}
