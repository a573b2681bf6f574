//! Jobs that lose their hardware, and go on elsewhere.

use std::fs;

use serde_json::json;

use crate::harness::{Market, text, until, usdc};

#[test]
fn a_spot_job_is_preempted_and_finishes_elsewhere_from_its_checkpoint() {
    let (market, first) = Market::selling("--simulate H100 --price 36 --spot-price 7.20");
    let mut spot = market.run("resume", "--bid 10.80 --budget 5 --out out");
    spot.expect("begun");
    let tiers = until("the new tier", || {
        Some(market.offers("--spot")).filter(|it| it.iter().any(|it| it["preempts"] == 1))
    });
    assert_eq!(json!([tiers.len(), tiers[0]["price_per_hour"]]), json!([1, "10.908"]));

    market.json("other", "wallet fund 10");
    let line = format!("run '{}' --json --gpu H100", crate::harness::program("hello"));
    market.call("other", &format!("{line} --bid 10.90")).assert_refused(125, "they have: 10.908");
    let mut on_demand = market.spawn("other", &line);
    on_demand.expect("a spot job gives way");
    let second = market.provide("second", "--simulate L4 --price 36 --spot-price 3.60");

    let exit = spot.finish();
    let last = exit.json(0);
    assert!(exit.stderr.contains("from begun warned"), "{}", exit.stderr);
    assert_eq!(market.read("out/checkpoint/state"), b"begun warned ");
    assert!(!market.path("out/.gpumart-preempted").exists());
    let [earlier] = &last["earlier"].as_array().unwrap()[..] else { panic!("{last}") };
    assert_eq!(
        json!([earlier["end_reason"], earlier["provider"]]),
        json!(["preempted", first.ready["peer_id"]])
    );
    assert!(earlier["seconds"].as_u64().unwrap() >= 30);
    assert_eq!(last["provider"], second.ready["peer_id"]);
    for receipt in [earlier, &last] {
        assert_eq!(receipt["price_per_hour"], "10.80");
        market.assert_billed(receipt);
    }
    let spent = usdc(&earlier["charged"]) + usdc(&last["charged"]);
    assert_eq!(usdc(&market.json("buyer", "wallet")["free"]), 100_000_000 - spent);
    let left = gpumart_protocol::Usdc::from_micros(5_000_000 - usdc(&earlier["charged"]));
    assert!(exit.stderr.contains(&format!("with {left} USDC of the budget left")));

    // Its wait for the card was not metered.
    let receipt = on_demand.finish().json(0);
    assert!(receipt["seconds"].as_u64().unwrap() < 30 && receipt["price_per_hour"] == "36.00");
    market.assert_billed(&receipt);
}

#[test]
fn a_job_whose_provider_vanishes_resumes_from_the_last_pull_and_that_provider_sinks() {
    let (market, first) = Market::selling("--simulate H100 --price 1");
    let key = first.ready["peer_id"].clone();
    let mut run =
        market.run("resume", "--checkpoint ./checkpoint/ --checkpoint-every 1s --patience 10s");
    run.expect("begun");
    let second = market.provide("second", "--simulate H100 --price 3");
    let pulls = || fs::read_dir(market.path("buyer/buyer/checkpoints")).unwrap().flatten();
    let is_whole = |copy: fs::DirEntry| {
        fs::read(copy.path().join("checkpoint/state")).is_ok_and(|it| !it.is_empty())
    };
    for _ in 0..2 {
        until("a pull", || pulls().any(is_whole).then_some(()));
        market.offers("");
    }
    drop(first);

    let exit = run.finish();
    let last = exit.json(0);
    assert!(exit.stderr.contains("from begun "), "{}", exit.stderr);
    assert_eq!(
        json!([last["provider"], last["earlier"][0]["end_reason"]]),
        json!([second.ready["peer_id"], "lost"])
    );
    assert_eq!(pulls().count(), 0);
    market.assert_billed(&last);

    let _back = market.provide("host", "--simulate H100:2 --price 1");
    let seen = market.json("buyer", "offers");
    assert_eq!(
        json!([seen[0]["reliability"], seen[1]["reliability"], seen[1]["provider"]]),
        json!([1.0, 0.0, key])
    );
    let lost = &last["earlier"][0];
    let attached = market.call("buyer", &format!("attach -d {}", text(&lost["lease"])));
    assert!(attached.stderr.contains(&format!("up to {} USDC", text(&lost["at_most"]))));
    assert_eq!(market.json("buyer", "offers --limit 1")[0]["price_per_hour"], "3.00");
    assert_eq!(market.json("buyer", "offers 'reliability>0.9'").as_array().unwrap().len(), 1);
    assert_eq!(text(&market.offers("")[0]["price_per_hour"]), "1.00");
}

#[test]
fn a_higher_bid_preempts_across_a_restart_and_a_job_with_nowhere_to_go_keeps_its_checkpoint() {
    let flags = "--simulate H100 --price 36 --spot-price 3.60";
    let (market, host) = Market::selling(flags);
    let mut spot = market.run("resume", "--spot --wait 1s");
    spot.expect("begun");
    let free = market.provide("free", "--simulate L4 --price 36 --spot-price 4");
    for (flags, why) in [("--bid 5 --where 'dph<4.5'", "within"), ("--where type=spot", "--spot")] {
        market.run("hello", flags).finish().assert_refused(125, why);
    }
    // Both would cost the bid, and one needs no pre-emption.
    assert_eq!(market.run("hello", "--bid 5").finish().json(0)["gpu"], "L4");
    free.stop();

    market.run("sleep", "--gpu H100 --bid 5 -d --name higher -- 600").finish().json(0);
    spot.expect("the job has 30 s to save");
    drop(host);
    let _host = market.provide("host", flags);
    let failure = spot.finish().json(125);
    let [receipt] = &failure["earlier"].as_array().unwrap()[..] else { panic!("{failure}") };
    assert_eq!(
        json!([receipt["end_reason"], receipt["price_per_hour"]]),
        json!(["preempted", "3.60"])
    );
    market.assert_billed(receipt);
    assert_eq!(
        market.read(&format!("{}/checkpoint/state", text(&failure["checkpoint"]))),
        b"begun warned "
    );

    assert_eq!(market.json("buyer", "down higher")["price_per_hour"], "5.00");
    let resume = format!("-d --resume {} -- 600", text(&receipt["lease"]));
    let taker = market.run("sleep", &resume).finish().json(0);
    let has = |name| market.path(&market.at_host(&taker, name)).exists();
    assert!(has("work/checkpoint/state") && !has("work/.gpumart-preempted"));
    market.json("buyer", &format!("down {}", text(&taker["lease"])));
}

#[test]
fn a_checkpoint_that_never_reached_the_next_host_is_kept() {
    let (market, _host) = Market::selling("--simulate H100 --price 1");
    let mut run = market.run("resume", "--checkpoint checkpoint");
    run.expect("begun");
    let _next = market.provide("next", "--simulate L4 --price 2");
    market.json("host", "provide drain");
    // The next upload fails, since a file of the checkpoint's is gone.
    let lease = market.json("buyer", "ps")[0].clone();
    market.write(&market.at_host(&lease, "work/checkpoint/a"), "first");
    market.json("next", "provide drain");
    until("the withdrawals", || market.offers("").is_empty().then_some(()));
    market.json("host", &format!("provide evict {} --reason test", text(&lease["lease"])));
    run.expect("a bid stands");
    let copy = fs::read_dir(market.path("buyer/buyer/checkpoints")).unwrap().flatten().next();
    let copy = copy.unwrap().path().join("checkpoint");
    fs::remove_file(copy.join("a")).unwrap();
    market.json("next", "provide resume");

    let exit = run.finish();
    assert_eq!(exit.json(125)["earlier"][0]["end_reason"], "evicted");
    assert!(exit.stderr.contains("the last checkpoint, in"), "{}", exit.stderr);
    assert_eq!(fs::read(copy.join("state")).unwrap(), b"begun ");
}

#[cfg(target_os = "linux")]
#[test]
fn a_slice_is_made_only_once_the_spot_slice_in_its_place_is_gone() {
    use crate::driver::{H100, Rig, machine};

    let market = Market::start();
    let rig = Rig::new(&market, "host", &machine(&[H100], &[0]));
    let _host = rig.provide("--spot-price 0.70");
    market.json("buyer", "wallet fund 100");
    market.occupy("spot", "--slice 7g.80gb --spot");
    let before = rig.instances();
    let program = crate::harness::program("sleep");
    market.json("buyer", &format!("run '{program}' --slice 1g.10gb -d --name firm -- 600"));
    assert_eq!(rig.instances(), before);
    until("the handover", || (market.lease("firm")["state"] == "running").then_some(()));
    assert_eq!(market.json("buyer", "down spot")["end_reason"], "preempted");
    assert!(rig.instances().len() == 1 && rig.instances() != before);
    market.json("buyer", "down firm");
}
