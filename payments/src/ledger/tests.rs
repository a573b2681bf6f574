use super::*;
use crate::payee::tests::first_payment;

fn open_entry(salt: u8) -> LedgerEntry<String> {
    let (channel, _) = first_payment(salt);
    LedgerEntry { opened_at: 1, channel, record: "open".into(), settled: None }
}

#[tokio::test]
async fn a_lease_survives_a_reopening_and_cannot_change_once_final() {
    let folder = tempfile::tempdir().unwrap();
    let reopen = |network| Ledger::open(&folder.path().join("ledger.sqlite"), network).unwrap();
    let [deposited, charged, refunded] = [3, 1, 2].map(Usdc::from_micros);
    let money = Settlement { deposited, charged, refunded };
    let settled =
        LedgerEntry { settled: Some(Settled { at: 50, money, is_final: true }), ..open_entry(1) };
    for entry in [open_entry(1), open_entry(2), settled.clone()] {
        reopen("a").write(&entry, None).await.unwrap();
    }
    assert!(reopen("a").write(&open_entry(1), None).await.is_err());
    assert_eq!(reopen("a").list(50).await.unwrap(), [settled, open_entry(2)]);
    assert_eq!(reopen("a").list(51).await.unwrap(), [open_entry(2)]);
    assert_eq!(reopen("b").list::<String>(0).await.unwrap(), []);
}

#[tokio::test]
async fn merging_a_stale_copy_loses_no_payment_receipt_or_outcome() {
    let folder = tempfile::tempdir().unwrap();
    let ledger = Ledger::open(&folder.path().join("ledger.sqlite"), "a").unwrap();
    let merge = async |entry: &LedgerEntry<String>| {
        let longer = |ours: &mut String, stored: String| {
            (stored.len() > ours.len()).then(|| *ours = stored).is_some()
        };
        ledger.merge(entry.clone(), longer).await?;
        Ok::<_, LedgerError>(ledger.get::<String>(entry.channel.lease()).await?.unwrap())
    };
    let pay = |entry: &LedgerEntry<String>, micros, salt| {
        let (mut paid, salt) = (entry.clone(), B256::repeat_byte(salt));
        paid.channel.signed = Usdc::from_micros(micros);
        paid.channel.transfers.push(crate::Transfer { salt, ..Default::default() });
        paid
    };
    let stale = open_entry(1);
    let mut ended = LedgerEntry { record: "with a receipt".into(), ..pay(&stale, 1 << 40, 8) };
    ended.observe(Some(Settlement::default()), 50);
    merge(&ended).await.unwrap();
    assert_eq!(merge(&stale).await.unwrap(), ended);

    let reopened = merge(&pay(&stale, 1, 9)).await.unwrap();
    assert_eq!(reopened, LedgerEntry { settled: None, ..pay(&ended, 1 << 40, 9) });

    let mut ended = LedgerEntry { settled: ended.settled, ..reopened };
    ended.observe(Some(Settlement::default()), 500);
    merge(&ended).await.unwrap();
    assert!(merge(&stale).await.is_err(), "a payer could sign what is not on disk");
}

#[tokio::test]
async fn keeps_the_first_answer_and_the_recent_ones() {
    let folder = tempfile::tempdir().unwrap();
    let ledger = Ledger::open(&folder.path().join("ledger.sqlite"), "a").unwrap();
    let entry = open_entry(1);
    for request in (0..20).map(B256::repeat_byte) {
        let answer = PaidResponse { request, header: "h".into(), body: "b".into() };
        ledger.write(&entry, Some(answer)).await.unwrap();
    }
    for (request, kept) in [(0, true), (3, false), (4, true), (19, true)] {
        let answer = ledger.answer(entry.channel.lease(), B256::repeat_byte(request)).await;
        assert_eq!(answer.unwrap().is_some(), kept, "answer {request}");
    }
}

#[tokio::test]
async fn one_exact_payment_cannot_pay_two_leases() {
    let folder = tempfile::tempdir().unwrap();
    let ledger = Ledger::open(&folder.path().join("ledger.sqlite"), "a").unwrap();
    let [mut first, mut second] = [1, 2].map(open_entry);
    (first.channel.scheme, second.channel.scheme) = (Scheme::Exact, Scheme::Exact);
    ledger.write(&first, None).await.unwrap();
    ledger.write(&first, None).await.unwrap();
    let third = open_entry(3);
    let (refused, beside) = tokio::join!(ledger.write(&second, None), ledger.write(&third, None));
    assert!(refused.is_err() && beside.is_ok());
    assert_eq!(ledger.list(0).await.unwrap(), [first, third]);
}

#[test]
fn a_newer_ledger_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ledger.sqlite");
    Connection::open(&path).unwrap().pragma_update(None, "user_version", 3).unwrap();
    let error = Ledger::open(&path, "a").err().unwrap().to_string();
    assert!(error.contains("needs a newer gpumart"), "{error}");
}
