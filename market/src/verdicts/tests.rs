use gpumart_protocol::{
    Finding, Label, Level, Offer, Score, ScoreBasis,
    sample::{self, NOW},
};

use super::*;
use crate::{Book, CHECKED_SCORE, Demand};

const TRUSTED: u8 = 50;
const STRANGER: u8 = 51;

fn book(hosts: &[(u8, Vec<Offer>)]) -> Book {
    let mut book = Book::new(true);
    for (seed, offers) in hosts {
        book.insert(sample::signed(*seed, &sample::announcement(1, offers.clone())), NOW).unwrap();
    }
    book
}

fn h100s(available: u32) -> Offer {
    Offer { available, ..sample::offer("H100", None, "2") }
}

fn demand(query: &str) -> Demand {
    let trust = vec![sample::identity(TRUSTED).key()];
    Demand { query: query.parse().unwrap(), trust, ..Demand::default() }
}

fn standings(book: &Book, now: u64) -> Vec<(Level, Option<Flag>)> {
    let found = book.matches(&demand(""), 9, now);
    found.iter().map(|it| (it.standing.level, it.standing.flag)).collect()
}

fn file(book: &mut Book, by: u8, verdict: &Verdict) -> Result<(), BookError> {
    book.insert_verdict(sample::signed(by, verdict), NOW).map(drop)
}

fn attested(provider: u8, chips: [u8; 2]) -> Verdict {
    let mut verdict = sample::verdict(provider, 1);
    verdict.findings[0].level = Level::Attested;
    verdict.findings[0].chips = chips.map(B256::repeat_byte).into();
    verdict
}

#[test]
fn only_a_trusted_verifier_raises_an_offer_and_only_until_its_verdict_expires() {
    let book = &mut book(&[(1, vec![h100s(2)])]);
    let verdict = Verdict { expires_at: NOW + 10, ..sample::verdict(1, 1) };
    assert_eq!(file(book, 1, &verdict), Err(BookError::OwnVerdict));
    file(book, STRANGER, &verdict).unwrap();
    assert_eq!(standings(book, NOW), [(Level::Reported, None)]);
    file(book, TRUSTED, &verdict).unwrap();
    assert_eq!(standings(book, NOW + 9), [(Level::Challenged, None)]);
    assert_eq!(standings(book, NOW + 10), [(Level::Reported, None)]);

    let matches = |query| !book.matches(&demand(query), 1, NOW).is_empty();
    let levels = Level::ALL.map(|level| format!("evidence={level}"));
    assert_eq!(levels.each_ref().map(|query| matches(query)), [false, true, true, false]);
}

#[test]
fn a_simulated_card_stays_simulated_and_a_verdict_on_one_raises_no_other() {
    let simulated = Offer { evidence: Evidence::Simulated, ..h100s(2) };
    let book =
        &mut book(&[(1, vec![simulated]), (2, vec![Offer { vram_mib: 81_558, ..h100s(2) }])]);
    file(book, TRUSTED, &sample::verdict(1, 1)).unwrap();
    let mut on_simulated = sample::verdict(2, 1);
    on_simulated.findings[0].level = Level::Simulated;
    file(book, TRUSTED, &on_simulated).unwrap();
    assert_eq!(standings(book, NOW), [(Level::Reported, None), (Level::Simulated, None)]);
}

#[test]
fn a_host_that_lists_more_than_it_showed_is_not_covered() {
    let second = Offer { id: sample::offer("other", None, "2").id, ..h100s(1) };
    for offers in [
        vec![h100s(3)],
        vec![h100s(2), second],
        vec![Offer { vram_mib: 143_771, ..h100s(1) }],
        vec![Offer { vram_mib: 1, ..h100s(3) }],
        vec![Offer { gpu: Label::lossy("B200"), ..h100s(1) }],
        vec![sample::offer("H100", Some("1g.10gb"), "2")],
    ] {
        let book = &mut book(&[(1, offers.clone())]);
        file(book, TRUSTED, &sample::verdict(1, 1)).unwrap();
        assert!(standings(book, NOW).iter().all(|it| it.0 == Level::Reported), "{offers:?}");
    }
}

#[test]
fn a_slice_gets_its_share_of_the_measured_rate_and_no_provider_can_declare_one() {
    let declared =
        Score { name: Label::lossy(CHECKED_SCORE), millis: 1 << 40, basis: ScoreBasis::Declared };
    let slices = Offer { available: 7, ..sample::offer("H100", Some("1g.10gb"), "0.20") };
    let boastful = Offer { scores: vec![declared], ..h100s(1) };
    let book = &mut book(&[(1, vec![slices]), (2, vec![boastful])]);
    let mut verdict = sample::verdict(1, 1);
    let slice = Some(Label::lossy("7g.80gb"));
    verdict.findings[0] =
        Finding { slice, count: 1, gops: 1_400_000, ..verdict.findings[0].clone() };
    file(book, TRUSTED, &verdict).unwrap();

    let demand = Demand { per: Some(Label::lossy("Checked_TOPS")), ..demand("") };
    let [found] = book.matches(&demand, 9, NOW)[..] else { panic!("one offer has the score") };
    assert_eq!(found.standing.gops, Some(200_000));
    assert_eq!(found.unit_cost().to_string(), "0.001");
}

#[test]
fn a_failure_replaces_a_pass_which_cannot_be_replayed() {
    let book = &mut book(&[(1, vec![h100s(2)])]);
    let (pass, failure) = (sample::verdict(1, 1), Some("too slow".to_owned()));
    let failed = Verdict { failure, expires_at: NOW + 5, ..sample::verdict(1, 2) };
    file(book, TRUSTED, &pass).unwrap();
    file(book, TRUSTED, &failed).unwrap();
    assert_eq!(standings(book, NOW), [(Level::Reported, Some(Flag::FailedAudit))]);

    assert_eq!(book.forget_verdicts(pass.expires_at - 1), []);
    assert_eq!(file(book, TRUSTED, &pass), Err(BookError::Replayed { offered: 1, held: 2 }));
    assert_eq!(book.forget_verdicts(NOW + 2 * Verdict::MAX_LIFETIME_S).len(), 1);
    assert_eq!((book.verdicts().bytes, book.verdicts().bytes_per_verifier.len()), (0, 0));
}

#[test]
fn one_chip_under_two_providers_flags_both_unless_only_a_stranger_says_so() {
    let book = &mut book(&[(1, vec![h100s(2)]), (2, vec![h100s(2)])]);
    file(book, TRUSTED, &attested(1, [1, 2])).unwrap();
    file(book, TRUSTED, &attested(2, [3, 4])).unwrap();
    file(book, STRANGER, &attested(2, [2, 3])).unwrap();
    assert_eq!(standings(book, NOW), [(Level::Attested, None); 2]);

    file(book, TRUSTED, &Verdict { sequence: 2, ..attested(2, [2, 3]) }).unwrap();
    assert_eq!(standings(book, NOW), [(Level::Reported, Some(Flag::SharedChip)); 2]);
    file(book, TRUSTED, &Verdict { sequence: 3, ..attested(2, [3, 4]) }).unwrap();
    assert_eq!(standings(book, NOW), [(Level::Attested, None); 2]);
}

#[test]
fn one_verifier_cannot_fill_the_table_and_can_still_take_back_a_pass() {
    let mut table = Verdicts::default();
    table.insert(sample::signed(TRUSTED, &sample::verdict(1, 1))).unwrap();
    table.bytes_per_verifier.insert(sample::identity(TRUSTED).key(), MAX_BYTES_PER_VERIFIER);
    let mut insert = |by, verdict| table.insert(sample::signed(by, &verdict)).map(drop);
    assert_eq!(insert(TRUSTED, sample::verdict(2, 1)), Err(BookError::TooManyVerdicts));
    assert_eq!(insert(STRANGER, sample::verdict(2, 1)), Ok(()));
    let failure = Some("x".repeat(400));
    assert_eq!(insert(TRUSTED, Verdict { failure, ..sample::verdict(1, 2) }), Ok(()));
}

#[test]
fn a_full_table_drops_its_oldest() {
    let mut table = Verdicts { bytes: MAX_BYTES - 2 * MIN_VERDICT_BYTES, ..Verdicts::default() };
    let issued =
        |by, at| sample::signed(by, &Verdict { issued_at: NOW + at, ..sample::verdict(1, 1) });
    for (by, at) in [(50, 5), (51, 0)] {
        assert_eq!(table.insert(issued(by, at)), Ok(vec![]));
    }
    assert_eq!(table.insert(issued(52, 9)), Ok(vec![Verdicts::key(&issued(51, 0))]));
    assert_eq!((table.list(None, NOW).count(), table.bytes), (2, MAX_BYTES));
}

#[test]
fn a_verdict_on_a_cards_largest_slice_covers_all_its_others() {
    for model in crate::Model::all() {
        let offer = |it: &crate::SliceModel| Offer {
            available: it.starts.len() as u32,
            vram_mib: it.vram_mib,
            ..sample::offer("H100", Some(&it.name), "2")
        };
        let offers: Vec<Offer> = model.slices().iter().map(offer).collect();
        let Some(Offer { slice, vram_mib, .. }) = offers.last().cloned() else { continue };
        let (book, mut verdict) = (&mut book(&[(1, offers)]), sample::verdict(1, 1));
        verdict.findings[0] = Finding { slice, vram_mib, count: 1, ..verdict.findings[0].clone() };
        file(book, TRUSTED, &verdict).unwrap();
        assert!(standings(book, NOW).iter().all(|it| it.0 == Level::Challenged), "{}", model.name);
    }
}

#[test]
fn a_flagged_offer_ranks_last_however_cheap() {
    let book = &mut book(&[(1, vec![sample::offer("H100", None, "0.01")]), (2, vec![h100s(1)])]);
    let failure = Some("too slow".to_owned());
    file(book, TRUSTED, &Verdict { failure, ..sample::verdict(1, 1) }).unwrap();
    let flagged = (Level::Reported, Some(Flag::FailedAudit));
    assert_eq!(standings(book, NOW), [(Level::Reported, None), flagged]);
}
