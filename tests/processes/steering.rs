//! Changing a running provider: its prices, its cards, and its maintenance.

use gpumart_net::clock::format_time;
use serde_json::{Value, json};

use crate::harness::{Market, text, until};

const TWO_CARDS: &str = "--simulate L4:2 --price 36";

impl Market {
    /// Waits until the offers have these prices and free cards.
    #[track_caller]
    pub(crate) fn await_offers(&self, flags: &str, expected: Value) {
        let row = |it: &Value| json!([it["price_per_hour"], it["available"]]);
        until(&expected.to_string(), || {
            (Value::from_iter(self.offers(flags).iter().map(row)) == expected).then_some(())
        });
    }
}

#[test]
fn prices_and_kept_cards_change_at_once_and_outlast_a_restart() {
    let (market, host) = Market::selling(TWO_CARDS);
    let mut run = market.run("cat", "");
    run.send("one\n");
    run.expect("one\n");
    let set = market.call("host", "provide set --price 72 --spot-price 9 --keep 0");
    assert!(set.stdout.contains("Card 0 is kept, and its leases end by 20"), "{set:?}");
    market.await_offers("", json!([["72.00", 1]]));
    market.await_offers("--spot", json!([["9.00", 1]]));
    let lease = market.json("host", "provide leases")["leases"][0].take();
    assert_eq!(json!([lease["price_per_hour"], lease["type"]]), json!(["36.00", "on-demand"]));
    assert!(lease["ends_by"].is_u64(), "{lease}");
    market.json("host", "provide set --keep 0 --deadline 1h");
    run.expect("the host's owner will end this lease at 20");
    let receipt = run.finish().json(0);
    assert_eq!(receipt["price_per_hour"], "36.00");
    market.assert_billed(&receipt);

    drop(host);
    let host = market.provide("host", TWO_CARDS);
    assert!(host.process.stderr().contains("overrules the flags"));
    market.await_offers("", json!([["72.00", 1]]));
    market.json("host", "provide set --sell 0 --spot-price none");
    market.await_offers("", json!([["72.00", 2]]));
    assert!(market.offers("--spot").is_empty());
    market.json("host", "provide set --reset");
    market.await_offers("", json!([["36.00", 2]]));
}

#[test]
fn a_change_that_cannot_hold_is_refused_whole() {
    let market = Market::start();
    market.write("prices.toml", "price = 3");
    let _hosts = [("host", TWO_CARDS), ("filed", "--simulate T4 --config prices.toml")]
        .map(|(home, flags)| market.provide(home, flags));
    for (home, flags, code, why) in [
        ("host", "", 2, "--price"),
        ("host", "--price 1 --keep 7", 1, "no card has the index or UUID `7`"),
        ("host", "--price auto", 1, "needs a --floor"),
        ("host", "--floor 1", 1, "add --price auto"),
        ("host", "--price 0", 2, "above zero"),
        ("host", "--price 1 --deadline 1h", 2, "--keep"),
        ("host", "--keep 0 --deadline 2", 2, "as in 2m or 2h"),
        ("host", "--keep 0 --sell 0", 1, "both --keep and --sell"),
        ("filed", "--price 5", 1, "overrules this"),
        ("filed", "--price auto --floor 5 --spot-price 1", 1, "overrules this"),
    ] {
        market.call(home, &format!("provide set {flags}")).assert_refused(code, why);
    }
    assert_eq!(market.json("host", "provide cards")["prices"][0]["price"], "36.00");
}

#[test]
fn maintenance_is_announced_and_a_checkpointed_job_moves() {
    let (market, _host) = Market::selling("--simulate L4 --price 36");
    let _other = market.provide("other", "--simulate L4 --price 72");
    market.write("project/input", "given");
    let mut run = market.run("sleep", "--workdir project --checkpoint state --name job -- 999");
    run.expect("asleep");
    let mut logs = market.spawn("buyer", "logs -f job");
    logs.expect("asleep");
    let work = market.newest_work("host");
    std::fs::create_dir_all(work.join("state")).unwrap();
    std::fs::write(work.join("state/step"), "41").unwrap();

    market.json("host", "provide set --until 2h");
    run.expect("the host's owner will end this lease at 20");
    market.json("host", "provide set --until never");
    run.expect("no longer plans to end this lease");

    let drain = market.call("host", "provide drain --wait --deadline 3s");
    assert!(drain.stderr.contains("Waiting for 1 lease to end, by 20"), "{drain:?}");
    until("the next lease", || (run.stderr().matches("asleep").count() > 1).then_some(()));
    until("the log to follow", || {
        ((logs.stdout() + &logs.stderr()).matches("asleep").count() > 1).then_some(())
    });
    assert!(run.stderr().contains("announced maintenance"), "{}", run.stderr());
    assert_eq!(std::fs::read(market.newest_work("other").join("state/step")).unwrap(), b"41");
    market.json("buyer", "down job");

    market.json("host", "provide resume");
    let receipt = market.run("hello", "--max-price 40").finish().json(0);
    assert_eq!(receipt["end_reason"], "exited", "the deadline has outlasted its drain");
}

#[test]
fn a_detached_jobs_owner_sees_maintenance_wherever_they_look() {
    let (market, _host) = Market::selling("--simulate L4 --price 1");
    market.run("sleep", "-d --name job -- 9999").finish().json(0);
    let at = market.json("host", "provide drain --deadline 10m")["leases"][0]["ends_by"].take();
    let time = format_time(at.as_u64().unwrap());
    let mut attached = market.spawn("buyer", "attach job");
    attached.expect(&format!("will end this lease at {time}"));
    let row = market.json("buyer", "ps")[0].take();
    assert_eq!([&row["recalled_at"], &row["ends_at"]], [&at; 2]);
    assert_eq!(market.json("buyer", "jobs job")[0]["recalled_at"], at);
    for line in ["ps", "jobs", "jobs job"] {
        assert!(market.call("buyer", line).stdout.contains(&format!("lease at {time}")), "{line}");
    }
    market.json("host", "provide resume");
    attached.expect("no longer plans");
    assert!(!market.call("buyer", "ps").stdout.contains("owner"));
    market.json("buyer", "down job");
}

#[test]
fn a_host_that_keeps_every_card_has_not_left_the_market() {
    let (market, host) = Market::selling(TWO_CARDS);
    market.json("host", "provide set --keep 0,1");
    let route = format!("/v1/providers/{}", text(&host.ready["peer_id"]));
    let shown = market.shows(&route, |it| it["hosts"][0]["cards"] == json!([]));
    assert_eq!(shown["hosts"][0]["withdrawn"], false);
}

#[test]
fn maintenance_spares_a_reservation_that_begins_later() {
    let (market, _host) = Market::selling("--simulate L4:2 --price 36 --reserved-price 36");
    market.run("hello", "--start 3d --for 10m -d --name booked").finish().json(0);
    let mut run = market.run("sleep", "--no-restart -- 999");
    run.expect("asleep");
    market.json("host", "provide set --keep 0,1 --deadline 1s");
    let drained = market.call("host", "provide drain --wait --deadline 1s");
    assert!(drained.stderr.contains("unless its cards are for sale again"), "{drained:?}");
    let left = market.json("host", "provide leases")["leases"].take();
    assert_eq!(left.as_array().unwrap().len(), 1, "{left}");
    let [start, end] = ["starts_at", "ends_by"].map(|it| left[0][it].as_u64().unwrap());
    assert_eq!(start - end, 60);
    market.json("host", "provide resume");
    assert_eq!(market.json("host", "provide status")["paused"], "every card is kept");
    let resumed = market.json("host", "provide set --sell 0,1");
    assert_eq!(resumed["leases"][0]["ends_by"], start + 600);
    market.json("buyer", "down booked");
}

#[test]
fn a_time_to_leave_is_in_the_offers_and_resume_ends_it_once_it_has_passed() {
    let (market, _host) = Market::selling(TWO_CARDS);
    market.json("host", "provide set --until 1h");
    until("the time", || market.offers("")[0]["available_until"].as_u64());
    market.json("host", "provide set --until 1s");
    market.await_offers("", json!([]));
    market.json("host", "provide resume");
    market.await_offers("", json!([["36.00", 2]]));
    assert!(market.offers("")[0]["available_until"].is_null());
}

#[test]
fn an_automatic_price_starts_at_the_index_and_never_under_its_floor() {
    let market = Market::start();
    let _others = [("a", 1), ("b", 3)]
        .map(|(home, price)| market.provide(home, &format!("--simulate L4 --price {price}")));
    market.shows("/v1/prices", |it| it["items"][0]["index"] == "2.00");
    let flags = "--simulate L4,T4 --price auto --floor 0.80";
    let host = market.provide("host", flags);
    let own = format!("'provider={}'", text(&host.ready["peer_id"]));
    market.await_offers(&own, json!([["0.80", 1], ["2.00", 1]]));
    market.json("host", "provide set --floor 15");
    market.shows("/v1/prices", |it| it["items"][1]["index"] == "15.00");
    market.json("host", "provide set --floor 1.50");
    market.await_offers(&own, json!([["1.50", 1], ["3.00", 1]]));

    market.json("b", "provide set --price 9");
    drop(host);
    let _host = market.provide("host", flags);
    let prices = market.json("host", "provide cards")["prices"].take();
    assert_eq!(json!([prices[0]["price"], prices[1]["price"]]), json!(["3.00", "1.50"]));
}

#[test]
#[ignore = "takes ten minutes: run scripts/slow-tests prices"]
fn long_an_idle_hosts_automatic_price_falls_by_one_step_in_ten_minutes() {
    let market = Market::start();
    let _other = market.provide("other", "--simulate L4 --price 2");
    market.shows("/v1/prices", |it| it["items"][0]["index"] == "2.00");
    let host = market.provide("host", "--simulate L4 --price auto --floor 0.80");
    let own = format!("'provider={}'", text(&host.ready["peer_id"]));
    std::thread::sleep(std::time::Duration::from_secs(540));
    market.await_offers(&own, json!([["2.00", 1]]));
    market.await_offers(&own, json!([["1.981", 1]]));
}
