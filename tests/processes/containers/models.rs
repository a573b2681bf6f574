//! Models from the stand-in hub: fetched once for a host, and shared only if public.

use super::{far::*, *};
use crate::harness::{noise, until};

const WEIGHT_BYTES: usize = 200 << 20;

fn hub_flags(more: &str) -> String {
    format!("--hub {HUB} {more}")
}

fn with_hub(more: &str) -> (Market, Daemon) {
    let (mut market, host) = selling(&hub_flags(more));
    market.give_keys("owner");
    (market, host)
}

fn publish(name: &str, bytes: usize) {
    let weights = noise(1 << 20).repeat(bytes >> 20);
    let others = [("config.json", &b"{}"[..]), ("empty", b""), ("onnx/model.onnx", b"other")];
    publish_model(name, &[&others[..], &[("model.safetensors", &weights)]].concat());
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_second_job_downloads_nothing_and_passes_over_a_cheaper_host() {
    let (mut market, host) = with_hub("");
    publish("test/shared", WEIGHT_BYTES);
    assert_eq!(seen(CDN, "test/shared"), 0);
    let script = "cd $HF_HUB_CACHE/models--test--shared; cd snapshots/$(cat ../*shared/refs/main)
        ls; wc -c <model.safetensors; ! echo spoiled >>config.json; ! touch /models/test/shared/a";
    let run = |market: &Market, flags: &str| {
        let exit = market.script(flags, script).finish();
        let listed = format!("config.json\nempty\nmodel.safetensors\n{WEIGHT_BYTES}\n");
        assert!(exit.stderr.contains(&listed), "{exit:?}");
        exit
    };
    run(&market, "--data hf://test/shared").json(0);
    assert_eq!(seen(CDN, "test/shared"), 1);

    let flags = host_flags(&hub_flags("")).replace("--price 36", "--price 34.2");
    let cheaper = market.provide("cheaper", &flags);
    // It is another buyer's job, so only the host's own word shows what it holds.
    std::fs::rename(market.path("buyer"), market.path("first")).unwrap();
    market.json("buyer", "wallet fund 100");
    market.buyer_env.insert("HF_TOKEN", "hf_unused".into());
    until("both offers", || (market.offers(SLICE).len() == 2).then_some(()));
    let again = run(&market, "--data hf://test/shared@main");
    assert_eq!(again.json(0)["provider"], host.ready["peer_id"], "{}", again.stderr);
    assert!(again.stderr.contains("it has test/shared (200.00 MiB)"), "{}", again.stderr);
    assert_eq!(seen(CDN, "test/shared"), 1);

    assert_eq!(market.script("", "true").finish().json(0)["provider"], cheaper.ready["peer_id"]);
    let long = run(&market, "--data hf://test/shared --for 1h --budget 50");
    assert_eq!(long.json(0)["provider"], cheaper.ready["peer_id"]);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_gated_model_is_fetched_for_one_lease_and_its_token_stays_home() {
    let (mut market, _host) = with_hub("--internet");
    publish("test/gated", 2 << 20);
    let run = |market: &Market| {
        let script = "cat $HF_HUB_CACHE/*gated/snapshots/*/* | wc -c; env >env";
        market.script("--data hf://test/gated", script).finish()
    };
    run(&market).assert_refused(125, "it is gated");
    assert_eq!(seen(CDN, "test/gated"), 0);
    market.write("user/.cache/huggingface/token", "hf_sesame\n");
    for count in [1, 2] {
        let exit = run(&market);
        assert!(exit.stderr.contains("2097154\n"), "{exit:?}");
        assert_eq!(seen(CDN, "test/gated"), count);
    }
    assert_eq!(market.files_holding("host", "hf_sesame"), "");
    assert_eq!(market.shell("find host -path '*/models/*'").finish().output(), "");

    market.buyer_env.insert("HF_TOKEN", "hf_wrong".into());
    run(&market).assert_refused(125, "it is gated");
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_damaged_download_is_never_shared_and_the_cache_keeps_to_its_size() {
    let (market, _host) = with_hub("--model-cache 10MiB");
    let run = |name: &str| {
        let script =
            format!("cmp -n 1048576 /models/{name}/*tensors /models/{name}/*tensors 0 1048576");
        market.script(&format!("--no-restart --data hf://{name}"), &script).finish()
    };
    for (name, fault) in [("test/cut", "cut"), ("test/flipped", "flip")] {
        publish(name, 6 << 20);
        spoil(CDN, name, fault, 2);
    }
    run("test/cut").json(0);
    let failed = run("test/flipped").json(125);
    assert!(text(&failed["detail"]).contains("the wrong hash"), "{failed}");
    assert_eq!(failed["charged"], "0.00");
    run("test/flipped").json(0);
    let held = market.shell("find host -name model.safetensors | wc -l").finish();
    assert_eq!(held.output(), "1\n");

    publish("test/large", 11 << 20);
    run("test/large").assert_refused(125, "keeps models of up to 10 MiB");
}
