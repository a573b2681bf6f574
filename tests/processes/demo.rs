//! The README's first command.

use std::fs;

use crate::harness::{Process, gpumart, text, usdc};

#[test]
fn the_demo_rents_the_cheapest_slice_saves_a_picture_and_buys_tokens() {
    let scratch = tempfile::tempdir().unwrap();
    let demo = Process::spawn(gpumart("demo --json"), scratch.path()).finish();
    let receipt = demo.json(0);
    let hardware = ["gpu", "slice", "price_per_hour", "evidence"].map(|name| text(&receipt[name]));
    assert_eq!(hardware, ["A100 SXM 80GB", "1g.10gb", "0.18", "simulated"]);
    let money = ["deposited", "charged", "refunded"].map(|name| usdc(&receipt[name]));
    assert_eq!(money, [30_000, 10_000, 20_000]);
    assert!(demo.stderr.contains("5.00 USDC before, and 4.99 now"), "{}", demo.stderr);
    for said in
        ["I am a stand-in, and no model.", "4 in, 15 out", "0.000128 USDC, and 0.099872 refunded"]
    {
        assert!(demo.stderr.contains(said), "{}", demo.stderr);
    }

    let picture = fs::read(scratch.path().join(text(&receipt["files"][0]))).unwrap();
    assert!(
        picture.starts_with(b"\x89PNG\r\n\x1a\n") && picture.ends_with(b"IEND\xae\x42\x60\x82")
    );
}
