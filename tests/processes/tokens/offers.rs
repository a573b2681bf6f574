//! Listing token offers, and auditing their models.

use super::*;

fn providers(market: &Market, home: &str, flags: &str) -> Value {
    market
        .json(home, &format!("models {flags}"))
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["provider"].clone())
        .collect()
}

#[test]
fn offers_are_filtered_and_compared_with_renting_and_follow_their_server() {
    let ((market, _host), server) =
        (Market::selling("--simulate L4 --price 0.40"), StandIn::start());
    let seller = market.sell(
        "a",
        &server,
        &format!("{PRICES} --country DE --revision 0123456789 --quantization BF16"),
    );
    let other_server = StandIn::start();
    let other = market.sell(
        "a",
        &other_server,
        "--model other --input-price 1/M --output-price 1 --context 1k",
    );
    let listed = &market.json("anyone", "models M@0123456")[0];
    let fields = [
        "model",
        "provider",
        "input_price",
        "cached_input_price",
        "output_price",
        "context",
        "free",
    ];
    assert_eq!(
        json!(fields.map(|it| &listed[it])),
        json!(["m", seller.ready["peer_id"], "2.00", "2.00", "10.00", 2048, 8])
    );
    for (flags, wanted) in [
        ("--region EU", &seller),
        ("--max-price 5", &other),
        ("--context 2k", &seller),
        ("--quantization bf16", &seller),
    ] {
        assert_eq!(
            providers(&market, "anyone", flags),
            json!([wanted.ready["peer_id"]]),
            "{flags}"
        );
    }
    assert_eq!(market.offers("").len(), 1);

    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4,
        "num_attention_heads": 8, "vocab_size": 1000, "max_position_embeddings": 8192, "torch_dtype": "bfloat16",
    });
    market.write("small/config.json", config.to_string());
    // Three tokens in and one out cost 4.00 for a million, and the card 0.40 an hour.
    let even = &market.json("anyone", "models m --size-from small")[0]["break_even"];
    assert_eq!(json!([even["gpu"], even["tokens_per_hour"]]), json!(["L4", 100_000]));
    let words = market.call("anyone", "models m --size-from small").stdout.replace('\n', " ");
    assert!(
        words.contains("cheaper above a steady 100000 tokens an hour (28 a second)"),
        "{words}"
    );

    let proxy = market.proxy("buyer", "--budget 1");
    drop(server);
    assert_eq!(proxy.ask(&chat(1)).refusal(502), "server_failed");
    other.stop();
    until("both to be withdrawn", || (providers(&market, "anyone", "") == json!([])).then_some(()));
    // A call that finds a seller in the proxy's own list of a moment ago gets that seller's error.
    let refused = until("a new list", || Some(proxy.ask(&chat(1))).filter(|it| it.status != 502));
    assert_eq!(refused.refusal(503), "no_seller");
    proxy.0.stop();
    assert_eq!(market.json("buyer", "wallet")["free"], "100.00");
}

#[test]
fn sell_names_what_is_wrong_with_its_flags() {
    let (market, server) = (Market::start(), StandIn::start());
    let _first = market.sell_words("taken", &server, "");
    market.write("broken/tokenizer.json", "{");
    for (home, flags, cause) in [
        ("a", "--context 4k", "--context is 4096, and the server has 2048"),
        ("a", "--cached-input-price 3", "cached input cannot cost more than input"),
        ("a", "--tokenizer broken", "its tokenizer.json cannot be read"),
        ("a", "--tokenizer missing", "it has no tokenizer.json"),
        ("a", "--quotas missing.toml", "cannot use the quotas in missing.toml"),
        ("taken", "", "another seller of m is running"),
    ] {
        market
            .call(home, &format!("sell --url {} {PRICES} {flags}", server.url))
            .assert_refused(1, cause);
    }
    let url = server.url.replace("//", "//user:password@");
    drop(server);
    let gone = market.call("a", &format!("sell --url {url} {PRICES}"));
    gone.assert_refused(1, "it does not answer");
    assert!(!gone.stderr.contains("password"), "{gone:?}");
}

#[test]
fn where_money_is_real_tokens_are_estimated_only_if_both_sides_ask_for_that() {
    let (market, server) = (Market::start(), StandIn::start());
    let network = std::fs::read_to_string(text(&market.ready["network"])).unwrap();
    market.write("real.toml", network.replace("allow_simulated = true", ""));
    let sell = format!("sell --network real.toml --url {} {PRICES}", server.url);
    market.call("a", &sell).assert_refused(1, "the tokens of m cannot be counted");

    let _counting = market.sell_words("a", &server, "--network real.toml");
    market.json("buyer", "wallet fund 100");
    let [plain, estimating] = ["", "--tokenizer none"]
        .map(|flag| market.proxy("buyer", &format!("--network real.toml --budget 1 {flag}")));
    assert_eq!([&plain, &estimating].map(|it| it.ask(&chat(1)).refusal(409)), ["no_tokenizer"; 2]);
    assert_eq!(server.knobs().calls, 0);

    let trusting =
        market.sell("b", &server, &format!("--network real.toml {PRICES} --tokenizer none"));
    assert_eq!(estimating.seller_of(&chat(1)), trusting.ready["peer_id"]);
}

#[test]
fn an_audit_holds_a_seller_to_its_quantization_and_its_verdict_steers_buyers() {
    let (market, [reference, near, far]) = (Market::start(), [(); 3].map(|()| StandIn::start()));
    (near.knobs().drift, far.knobs().drift) = (0.0625, 0.5);
    let honest = market.sell_words("honest", &near, "--quantization bf16");
    let liar =
        market.sell("liar", &far, "--model m --input-price 1 --output-price 1 --quantization bf16");
    let open = market.sell_words("open", &far, "--quantization q4_k_m");
    let [honest_id, liar_id, open_id] =
        [&honest, &liar, &open].map(|it| text(&it.ready["peer_id"]));
    market.json("buyer", "wallet fund 1");
    market.call("buyer", &format!("audit {liar_id}")).assert_refused(1, "with --reference");
    let audit = |id: &str, code| {
        market
            .call(
                "buyer",
                &format!(
                    "audit --json {} --reference {} {}",
                    &id[id.len() - 8..],
                    reference.url,
                    market.words()
                ),
            )
            .json(code)
    };
    let found = |report: Value| {
        json!([report["ok"], report["model"]["weights"], report["model"]["distance_micros"]])
    };
    assert_eq!(found(audit(honest_id, 0)), json!([true, "8-bit", 62_500]));
    assert_eq!(found(audit(open_id, 0)), json!([true, "4-bit", 500_000]));
    let failed = audit(liar_id, 1);
    assert_eq!(
        failed["failure"],
        "its log-probabilities are 0.50 from the reference's, as those of 4-bit weights are"
    );

    assert_eq!(providers(&market, "buyer", "")[2], liar_id);
    assert_eq!(providers(&market, "buyer", "--verified --quantization bf16"), json!([honest_id]));
    assert_eq!(providers(&market, "stranger", "--verified"), json!([]));
    assert_eq!(
        providers(&market, "stranger", &format!("--trust {}", text(&failed["verifier"])))[2],
        liar_id
    );
    assert_ne!(market.buy_words("--budget 1").seller_of(&chat(1)), liar_id);
}
