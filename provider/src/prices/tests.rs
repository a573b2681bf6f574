use super::*;

const FILE: &str = r#"
price = 1
spot_price = "$0.35/h"

[[gpu]]
model = "H100"
price = 2.10
reserved_price = "1,40"

[[gpu]]
model = "h100_pcie"
price = 1.89

[[gpu]]
model = "H100"
slice = "1G.10GB"
price = 0.45
"#;

#[test]
fn each_card_and_slice_has_the_price_of_its_own_narrowest_entry() {
    let prices = Prices::parse(FILE).unwrap();
    for (gpu, slice, parts, wanted) in [
        ("L4", None, 7, "1.00 0.35 -"),
        ("H100 SXM 80GB", None, 7, "2.10 0.35 1.40"),
        ("H100 PCIe", None, 7, "1.89 0.35 1.40"),
        ("H100 SXM 80GB", Some("1g.10gb"), 1, "0.45 0.05 0.20"),
        ("H100 PCIe", Some("2g.20gb"), 2, "0.54 0.10 0.40"),
    ] {
        let rates = prices.rates(gpu, slice.map(Label::lossy).as_ref(), parts, 7);
        let shown = [rates.price, rates.spot, rates.reserved]
            .map(|rate| rate.map_or("-".to_owned(), |rate| rate.to_string()));
        assert_eq!(shown.join(" "), wanted, "{gpu} {slice:?}");
    }
    let sxm = Label::lossy("H100 SXM 80GB");
    assert_eq!(prices.unused(&[(&sxm, None)]), ["h100_pcie", "H100 1g.10gb"]);
}

#[test]
fn a_fault_is_named() {
    for (text, why) in [
        ("prize = 2", "unknown field `prize`"),
        ("price = '1,500'", "ambiguous"),
        ("price = -1", "negative"),
        ("price = 0", "above zero"),
        ("price = nan", "not an amount"),
        ("booking_percent = 26", "at most 25"),
        ("[[pool]]\nnodes = 'fast'\nprice = 1", "KEY=VALUE"),
        ("[[pool]]\nnodes = 'a!=b'\nprice = 1", "KEY=VALUE"),
        ("version = 2\nnew = 1", "version 2"),
        ("[[gpu]]\nmodel = 'L4'", "L4 has no price"),
        ("gpu = [{model = 'rtx4090', price = 1}, {model = 'RTX 4090', price = 2}]", "two entries"),
    ] {
        let error = Prices::parse(text).unwrap_err().to_string();
        assert!(error.contains(why), "{text}: {error}");
    }
}

#[test]
fn a_percentage_may_be_quoted() {
    for text in ["15", "'15'", "'15 %'"] {
        let prices = Prices::parse(&format!("booking_percent = {text}"));
        assert_eq!(prices.unwrap().booking_percent, 15);
    }
}
