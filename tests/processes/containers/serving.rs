//! A real llama.cpp with SmolLM2, under the stock OpenAI clients.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use super::{far::*, services::Served, *};
use crate::harness::{gpumart, installed, program, until};

fn model_file() -> String {
    format!("{}/SmolLM2-Q8_0.gguf", rig("LLAMA"))
}

/// Each stock client, asking one thing after another.
struct Clients([Process; 2]);

impl Clients {
    fn start(market: &Market, Served(service): &Served, url: &Value) -> Self {
        Self(
            [(installed("venv/bin/python"), "openai_load.py"), ("node".into(), "openai_load.mjs")]
                .map(|(runtime, script)| {
                    let mut command = Command::new(runtime);
                    command.arg(installed(script)).arg(format!("{}/v1", text(url)));
                    command.args([text(&service["api_key"]), text(&service["model"])]);
                    Process::spawn(command, market.scratch.path())
                }),
        )
    }

    /// Waits until each has had several more answers, none of which failed before it began.
    #[track_caller]
    fn assert_served(&self) {
        for client in &self.0 {
            let count = || {
                let printed = client.stdout();
                assert!(
                    printed.lines().all(|it| ["ok", "cut"].iter().any(|word| word.starts_with(it))),
                    "{printed}"
                );
                printed.matches("ok").count()
            };
            let before = count();
            until("answers", || (count() >= before + 4).then_some(()));
        }
    }

    fn cut(&self) -> usize {
        self.0.iter().map(|it| it.stdout().matches("cut").count()).sum()
    }

    fn finish(self) {
        self.assert_served();
        for client in self.0 {
            assert!(client.finish().output().lines().all(|it| it == "ok" || it == "cut"));
        }
    }
}

/// Kills the provider of a replica, which then falls silent.
fn kill_host_of(replica: &Value, hosts: &mut Vec<Daemon>) {
    hosts.retain(|it| it.ready["peer_id"] != replica["provider"]);
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn no_request_fails_through_a_preemption_an_update_a_scale_down_and_two_deaths() {
    let mut market = Market::start();
    let flags = host_flags(&format!("--hub {HUB} --spot-price 1.80"))
        .replace("A30 --mig --price 36", "L4:2 --price 3.60");
    let mut hosts = Vec::from_iter(["a", "b", "c"].map(|home| market.provide(home, &flags)));
    market.give_keys("owner");
    market.json("buyer", "wallet fund 100");
    market.json("other", "wallet fund 100");
    until("the offers", || (market.offers("").len() == 3).then_some(()));
    let files = [
        ("SmolLM2-Q8_0.gguf", &fs::read(model_file()).unwrap()[..]),
        ("SmolLM2-Q4_K_M.gguf", b"not wanted"),
    ];
    publish_model("test/SmolLM2-GGUF", &files);
    let serve = |more: &str| {
        let model = "--model test/SmolLM2-GGUF --quantization q8_0 --context 512 --concurrency 2";
        Served(market.json(
            "buyer",
            &format!(
                "serve {model} --image {} --name llm --spot --budget 40 {more}",
                image("llama")
            ),
        ))
    };
    let service = serve("--replicas 2");
    let clients = Clients::start(&market, &service, &service.0["url"]);
    clients.assert_served();
    let first = market.await_replicas("llm", 2);
    assert!(
        first[0]["provider"] != first[1]["provider"] && first.iter().all(|it| it["spot"] == true)
    );
    assert_eq!(
        market.shell("find a b c -name '*.gguf' -printf '%f\n'").finish().output(),
        "SmolLM2-Q8_0.gguf\n".repeat(2)
    );

    // Another buyer takes both cards of one host.
    let line = format!(
        "run '{}' --gpu L4:2 --where provider={}",
        program("hello"),
        text(&first[0]["provider"])
    );
    market.json("other", &line);
    until("another in its place", || {
        let now = market.await_replicas("llm", 2);
        now.iter().all(|it| it["lease"] != first[0]["lease"]).then_some(())
    });
    clients.assert_served();

    let cut = clients.cut();
    serve("--replicas 2 --update -- --temp 0");
    assert!(market.await_replicas("llm", 2).iter().all(|it| it["version"] == 2));
    serve("--replicas 1 --update -- --temp 0");
    let only = market.await_replicas("llm", 1);
    clients.assert_served();
    assert_eq!(clients.cut(), cut);

    // With one replica, requests are held until another has started.
    kill_host_of(&only[0], &mut hosts);
    clients.assert_served();
    serve("--replicas 2 --update -- --temp 0");
    let last = market.await_replicas("llm", 2);
    assert_ne!(last[0]["provider"], last[1]["provider"]);
    let status = market.json("buyer", "top llm");
    assert!(
        status["tokens"].as_u64() > Some(100) && status["first_token_p95_s"].is_f64(),
        "{status}"
    );
    clients.finish();

    let url = market.json("buyer", "share llm")["url"].clone();
    until("the keepers", || {
        market
            .json("buyer", "ps")
            .as_array()?
            .iter()
            .filter(|it| it["state"] == "running")
            .all(|it| it["keepers"] != json!([]))
            .then_some(())
    });
    let engine = market.signal_engine("buyer", Signal::STOP);
    let clients = Clients::start(&market, &service, &url);
    clients.assert_served();
    kill_host_of(&last[0], &mut hosts);
    clients.assert_served();
    clients.finish();
    rustix::process::kill_process(engine, Signal::KILL).unwrap();
}

#[test]
#[ignore = "needs llama.cpp: run scripts/wider-tests"]
fn the_size_of_smollm2_is_what_llama_cpp_allocates() {
    let scratch = tempfile::tempdir().unwrap();
    let size = |model: &str| {
        let line = format!("size {model} --context 3000 --concurrency 3 --json --home home");
        Process::spawn(gpumart(&line), scratch.path()).finish().json(0)
    };
    let mut command = Command::new(format!("{}/layer/app/bin/llama-server", rig("LLAMA")));
    command
        .args(["--model", &model_file()])
        .args("--ctx-size 9000 --parallel 3 --no-warmup --fit off -lv 4 --host s.sock".split(' '));
    let mut server = Process::spawn(command, scratch.path());
    server.expect("model loaded");
    let (log, ours) = (server.stdout() + &server.stderr(), size(&model_file()));
    for (field, words, error) in [
        ("weights_bytes", "model buffer size =", 0.001),
        ("kv_bytes", "KV buffer size =", 0.001),
        ("compute_bytes", "compute buffer size =", 0.03),
    ] {
        let mib: f64 =
            log.rsplit_once(words).unwrap().1.split_whitespace().next().unwrap().parse().unwrap();
        assert!(
            (ours[field].as_f64().unwrap() / 1_048_576.0 / mib - 1.0).abs() < error,
            "{field} of {ours} is not {mib} MiB"
        );
    }
    let counted = size(&format!("{}/config.json --quantization q8_0", rig("LLAMA")));
    let ratio =
        counted["weights_bytes"].as_f64().unwrap() / ours["weights_bytes"].as_f64().unwrap();
    assert!(
        (ratio - 1.0).abs() < 0.01 && counted["kv_bytes_per_token"] == ours["kv_bytes_per_token"],
        "{counted}"
    );
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_local_model_is_served_on_the_cheapest_slice_that_fits() {
    let (market, _host) = selling("");
    let line = format!("serve --model {} --image {} --context 256", model_file(), image("llama"));
    let service = Served(market.json("buyer", &line));
    assert_eq!(service.get("/v1/models").json(200)["data"][0]["id"], "SmolLM2-Q8_0");
    assert_eq!(market.lease("smollm2-q8_0")["slice"], "1g.6gb");
    assert_eq!(market.json("buyer", "down smollm2-q8_0")["state"], "cancelled");
}

#[test]
#[ignore = "needs an engine: run scripts/wider-tests"]
fn a_services_tokens_are_sold_until_it_ends() {
    let ((market, _host), tokenizer) = (selling(""), format!("--tokenizer {}", rig("LLAMA")));
    let sale = format!("--sell --sell-as m --input-price 2 --output-price 10 {tokenizer}");
    let line = format!(
        "serve --name llm --model {} --image {} --context 256 {sale}",
        model_file(),
        image("llama")
    );
    market.call("buyer", &format!("{line} --replicas 0..1")).assert_refused(1, "at least 1");
    market.json("buyer", &line);
    let offer = until("the offer", || market.json("other", "models m").get(0).cloned());
    assert_eq!(json!([offer["context"], offer["concurrency"]]), json!([256, 4]));
    until("its status", || {
        market.json("buyer", "top llm")["sale"]
            .as_str()?
            .contains(text(&offer["provider"]))
            .then_some(())
    });

    market.json("other", "wallet fund 1");
    let proxy = market.proxy("other", &format!("--budget 1 {tokenizer}"));
    let call = json!({ "model": "m", "messages": [{ "role": "user", "content": "Count to ten." }], "max_tokens": 3 });
    assert_eq!(proxy.seller_of(&call), offer["provider"]);
    market.json("buyer", "down llm");
    let earned = until("the settlement", || market.json("buyer", "earnings").get(0).cloned());
    assert_eq!(
        json!([earned["input_tokens"], earned["output_tokens"], earned["charged"]]),
        json!([34, 3, "0.000098"])
    );
    assert_eq!(market.json("other", "models"), json!([]));
    proxy.0.stop();
}
