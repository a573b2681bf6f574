use super::{Effect::*, Event::*, *};

/// Costs 1,000 micro-USDC a second, so the minimum charge buys ten seconds.
const TARIFF: Tariff = Tariff {
    price_per_hour: Usdc::from_micros(3_600_000),
    count: 1,
    min_charge: Tariff::DEFAULT_MIN_CHARGE,
};

fn feed(state: &mut Lifecycle, events: impl IntoIterator<Item = Event>) -> Vec<Effect> {
    events.into_iter().filter_map(|event| state.handle(event)).collect()
}

fn paid(hold: bool, seconds: u64) -> Lifecycle {
    let mut state = Lifecycle::new(hold);
    assert_eq!(state.handle(Paid { seconds }), (!hold).then_some(Launch));
    state
}

fn bill(state: &Lifecycle) -> (String, u64, u64) {
    (state.outcome().unwrap().reason.to_string(), state.seconds(), state.charge(&TARIFF).micros())
}

fn ended(reason: EndReason) -> Event {
    JobEnded(reason.into())
}

#[test]
fn only_the_job_is_metered_within_the_allowance() {
    let mut state = paid(true, 60);
    let events = [Tick { ms: 500_000 }, Start, Start, Tick { ms: 99_000 }, Ran { ms: 20_001 }];
    assert_eq!(feed(&mut state, events), [Launch]);
    assert_eq!(feed(&mut state, [ended(EndReason::Exited), ended(EndReason::Trapped)]), [Close]);
    assert_eq!(bill(&state), ("exited".into(), 21, 21_000));
}

#[test]
fn the_meter_starts_when_the_allowance_runs_out() {
    let mut state = paid(true, 60);
    feed(&mut state, [Tick { ms: 590_000 }, Heartbeat, Tick { ms: 40_000 }, Start]);
    feed(&mut state, [Ran { ms: 5000 }, ended(EndReason::Exited)]);
    assert_eq!(bill(&state), ("exited".into(), 35, 35_000));
}

#[test]
fn an_abandoned_hold_costs_the_minimum_however_much_was_prepaid() {
    let mut state = paid(true, 3600);
    assert_eq!(feed(&mut state, [Tick { ms: 600_000 }]), []);
    assert_eq!(feed(&mut state, [Tick { ms: 50 }]), [Close]);
    assert_eq!(bill(&state), ("abandoned".into(), 0, 10_000));
}

#[test]
fn an_unpaid_job_runs_on_for_a_tenth_and_a_minute_at_most() {
    for (seconds, last_ms) in [(100, 110_000), (10_000, 10_060_000)] {
        let mut state = paid(false, seconds / 2);
        let events = [Paid { seconds: seconds / 2 }, Ran { ms: last_ms }, Tick { ms: 1 }];
        assert_eq!(feed(&mut state, events), []);
        assert_eq!(feed(&mut state, [Ran { ms: last_ms + 1 }, Tick { ms: 1 }]), [Stop]);
        assert_eq!(state.phase(), LeaseState::Running);
        assert_eq!(feed(&mut state, [ended(EndReason::Stopped)]), [Close]);
        assert_eq!(bill(&state).0, "unpaid");
    }
}

#[test]
fn a_restart_gives_a_minute_to_catch_up() {
    let mut state = paid(false, 60);
    assert_eq!(feed(&mut state, [Restarted, Ran { ms: 300_000 }, Tick { ms: 59_999 }]), []);
    assert_eq!(feed(&mut state, [Tick { ms: 1 }]), [Stop]);
}

#[test]
fn the_providers_failure_is_free_only_before_the_start() {
    let mut funding = Lifecycle::new(false);
    assert_eq!(feed(&mut funding, [Restarted, Tick { ms: 59_999 }]), []);
    assert_eq!(feed(&mut funding, [Tick { ms: 1 }]), [Close]);
    assert_eq!(bill(&funding), ("provider_failed".into(), 0, 0));

    let mut starting = paid(false, 60);
    feed(&mut starting, [Tick { ms: 620_000 }, ended(EndReason::ProviderFailed)]);
    assert_eq!(bill(&starting), ("provider_failed".into(), 0, 0));

    let mut running = paid(false, 60);
    feed(&mut running, [Ran { ms: 15_000 }, Tick { ms: 9000 }, ended(EndReason::ProviderFailed)]);
    assert_eq!(bill(&running), ("provider_failed".into(), 15, 15_000));
}

#[test]
fn a_job_that_exits_while_it_is_being_stopped_keeps_its_own_end() {
    let mut state = paid(false, 60);
    feed(&mut state, [Ran { ms: 1 }, End(EndReason::Stopped.into()), ended(EndReason::Exited)]);
    assert_eq!(bill(&state), ("exited".into(), 1, 10_000));
}

#[test]
fn a_job_that_ended_unpaid_while_we_were_away_waits_for_its_buyer() {
    let mut state = paid(false, 60);
    assert_eq!(feed(&mut state, [Restarted, Ran { ms: 72_000 }, ended(EndReason::Exited)]), []);
    assert_eq!(feed(&mut state, [Paid { seconds: 72 }, ended(EndReason::Exited)]), [Close]);
    assert_eq!(bill(&state), ("exited".into(), 72, 72_000));
}

#[test]
fn an_eviction_costs_the_time_that_the_job_ran_and_nothing_before_that() {
    for (ran, charged) in [(None, 0), (Some(Ran { ms: 30_000 }), 30_000)] {
        let mut state = paid(false, 60);
        let end = [End(EndReason::Evicted.into()), ended(EndReason::Stopped)];
        assert_eq!(feed(&mut state, ran.into_iter().chain(end)), [Stop, Close]);
        assert_eq!(bill(&state), ("evicted".into(), charged / 1000, charged));
    }
}

#[test]
fn nothing_is_billed_after_a_hardware_fault_however_the_job_then_ends() {
    let fault = || Event::End(Outcome::because(EndReason::HardwareFault, "XID 79"));
    let crashed = Outcome { exit_code: Some(1), ..EndReason::Exited.into() };
    let cases = [(Some(4500), false, 5), (Some(4500), true, 5), (None, false, 0)];
    for (ran_ms, was_stopping, seconds) in cases {
        let mut state = paid(false, 60);
        ran_ms.map(|ms| state.handle(Event::Ran { ms }));
        was_stopping.then(|| state.handle(Event::End(EndReason::Stopped.into())));
        assert_eq!(state.handle(fault()), Some(Effect::Stop));
        // A job on a dead card can hang in the driver for long.
        state.handle(Event::Ran { ms: 900_000 });
        state.handle(Event::Tick { ms: 900_000 });
        assert_eq!(state.handle(Event::JobEnded(crashed.clone())), Some(Effect::Close));
        assert_eq!((state.seconds(), state.is_free()), (seconds, ran_ms.is_none()));
        assert_eq!(state.outcome().unwrap().reason, EndReason::HardwareFault);
    }
}

#[test]
fn a_spot_job_runs_on_for_its_notice_and_one_that_has_not_begun_ends_free() {
    let mut state = paid(false, 60);
    assert_eq!(feed(&mut state, [Ran { ms: 5000 }, Notice, Tick { ms: 29_999 }, Notice]), [Warn]);
    let events = [Tick { ms: 1 }, Ran { ms: 35_000 }, ended(EndReason::Stopped)];
    assert_eq!(feed(&mut state, events), [Stop, Close]);
    assert_eq!(bill(&state), ("preempted".into(), 35, 35_000));

    let mut state = paid(false, 60);
    feed(&mut state, [Ran { ms: 20_000 }, Notice, ended(EndReason::Exited)]);
    assert_eq!(bill(&state).0, "exited");

    let mut state = paid(true, 60);
    assert_eq!(feed(&mut state, [Notice]), [Close]);
    assert_eq!(bill(&state), ("preempted".into(), 0, 0));
}

#[test]
fn waiting_for_hardware_is_free_however_long() {
    for hold in [false, true] {
        let mut state = Lifecycle::waiting(hold);
        assert_eq!(feed(&mut state, [Paid { seconds: 10 }, Tick { ms: 86_400_000 }, Start]), []);
        assert_eq!(feed(&mut state, [Equipped, Tick { ms: 1000 }, Ran { ms: 11_000 }]), [Launch]);
        assert_eq!(state.seconds(), 11);
    }
}

#[test]
fn a_lease_that_a_quota_ends_says_so() {
    for (more, detail) in [(None, Some("quota")), (Some(Paid { seconds: 1 }), None)] {
        let mut state = paid(false, 10);
        feed(&mut state, [Refused("quota".into())].into_iter().chain(more));
        feed(&mut state, [Ran { ms: 20_000 }, Tick { ms: 1 }, ended(EndReason::Stopped)]);
        let outcome = state.outcome().unwrap();
        assert_eq!((&outcome.reason, outcome.detail.as_deref()), (&EndReason::Unpaid, detail));
    }
}

#[test]
fn a_volume_whose_host_was_away_gets_a_day_to_be_paid_and_no_other_does() {
    const HOUR_MS: u64 = 3_600_000;
    for (jump_ms, hours_kept) in [(HOUR_MS, 0), (100 * HOUR_MS, 23)] {
        let mut volume = Lifecycle { is_volume: true, ..Lifecycle::new(false) };
        for event in [Event::Paid { seconds: 60 }, Event::Restarted, Event::Ran { ms: jump_ms }] {
            volume.handle(event);
        }
        assert_eq!(
            (0..99).position(|_| volume.handle(Event::Tick { ms: HOUR_MS }).is_some()),
            Some(hours_kept)
        );
    }
}
