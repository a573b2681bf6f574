use gpumart_protocol::{
    Label, Offer,
    sample::{self, NOW},
};
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::{Book, Demand, HardwareSpec};

/// Four RTX 4090s at 0.40 in Germany, for two more days, and a slice of an H100.
fn book() -> Book {
    let cards = Offer { available: 4, vram_mib: 24_564, ..sample::offer("RTX 4090", None, "0.40") };
    let offers = vec![cards, sample::offer("H100 SXM", Some("1g.10gb"), "0.30")];
    let mut announcement = sample::announcement(1, offers);
    announcement.host.available_until = Some(NOW + 2 * 86_400);
    announcement.host.network_mbps = Some(900);
    let mut book = Book::new(false);
    book.insert(sample::signed(1, &announcement), NOW).unwrap();
    book
}

fn finds(gpu: &str, text: &str) -> bool {
    let (query, count) =
        HardwareSpec { query: text, ..HardwareSpec::default() }.read(false).unwrap();
    let (book, demand) = (book(), Demand { query, count, ..Demand::default() });
    let found = book.matches(&demand, 9, NOW);
    assert_eq!(found.is_empty(), book.explain(&demand, NOW).is_some(), "{text}");
    found.iter().any(|listing| listing.offer.gpu == Label::lossy(gpu))
}

#[test]
fn applies_each_field_and_operator() {
    let [ours, other] = [1, 2].map(|seed| format!("provider={}", sample::identity(seed).key()));
    let id = sample::offer("H100 SXM", Some("1g.10gb"), "1").id;
    for (yes, no) in [
        ("gpu!='a<b'", "gpu='a<b'"),
        ("gpu_name=H100_SXM", "gpu='H100 NVL'"),
        ("GPU in [A100, \"H100\"]", "gpu notin [A100,H100]"),
        ("slice == 1G.10GB", "slice=none"),
        ("slice=any", "slice != 1g.10gb"),
        ("gpu_ram>=10", "vram>=10GiB"),
        ("available>1", "available>2"),
        ("price<=0.30", "price<0.30"),
        ("price>0 preempts=0", "price<0"),
        ("ram>=16GiB disk>100GB", "ram>=16GiB disk>1TB"),
        ("interconnect=none", "interconnect=nvlink"),
        ("geolocation=de", "country not in [DE]"),
        ("region=EU region=eea", "region!=EU"),
        ("evidence=reported runtime=wasm", "runtime=container"),
        ("type=on-demand", "type=spot"),
        ("total_flops>100", "total_flops>150"),
        (&ours, &other),
        (&format!("offer={id}"), "offer=0123456789abcdef"),
    ] {
        assert!(finds("H100 SXM", yes) && !finds("H100 SXM", no), "{yes} / {no}");
    }
}

#[test]
fn vasts_queries_mean_what_they_mean_there() {
    for (yes, no) in [
        ("gpu_name=RTX_4090 num_gpus>=2 gpu_ram>=24 dph<1.5 geolocation in [DE,SE]", "num_gpus>4"),
        ("num_gpus=4 dph_total<=1.60", "num_gpus=4 dph<1.60"),
        ("num_gpus in [3,8] gpu_total_ram>=72", "gpu_total_ram>=72"),
        ("num_gpus gte 2 cpu_cores eq 8 cpu_ram gt 32", "num_gpus gte 2 cpu_cores neq 8"),
        ("num_gpus=2 disk_space>200 total_flops>=330", "num_gpus=2 total_flops>330"),
        ("compute_cap>=860 compute_cap lte 8.9", "compute_cap>=900"),
        ("cuda_vers>=12.1 cuda_max_good lt 12.10", "cuda_vers>=12.5"),
        ("driver_version >= 535.86.05", "driver_version >= 550.127"),
        ("gpu_mem_bw>1000 inet_down>500", "gpu_mem_bw>1008"),
        ("duration>=2", "duration>2"),
        ("rentable=True verified=false", "verified=true"),
        ("reliability=* verified=any", "reliability>0.5"),
        ("geolocation nin[CN,US] cpu_arch=amd64 gpu_arch=NVIDIA", "cpu_arch=arm64"),
        ("min_bid=any", "min_bid<1"),
    ] {
        assert!(finds("RTX 4090", yes) && !finds("RTX 4090", no), "{yes} / {no}");
    }
}

#[test]
fn a_price_means_the_same_however_it_is_typed() {
    let test = |price: &str| format!("dph<={price}").parse::<Query>().unwrap().conditions.remove(0);
    for price in ["1.5", "$1.50", "1.50/h", "1,50", "$1,50/HR", "'1.50 USDC / hour'"] {
        assert_eq!(test(price).test, Predicate::Between(0, 1_500_000), "{price}");
    }
}

#[test]
fn an_error_points_at_its_condition() {
    for (text, why) in [
        ("gpu=H100 colour=red vram>9", "at `colour=red`: there is no field `colour`; the fields"),
        ("gpu_nmae=H100", "did you mean `gpu_name`?"),
        ("bw_nvlink>100", "interconnect=nvlink"),
        ("gpu", "needs one of"),
        ("vram ~9 gpu=A", "at `vram ~9`: `vram` needs one of"),
        ("gpu=A vram=>9 gpu=B", "at `vram=>9`: a value is missing, or the operator"),
        ("gpu>H100", "numeric field"),
        ("price<abc", "`abc` is not an amount"),
        ("dph<1,500", "at `dph<1,500`: `1,500` is not an amount of USDC: its comma is ambiguous"),
        ("dph<-1", "negative"),
        ("dph<1e99", "not an amount"),
        ("gpu_ram>=24000", "at `gpu_ram>=24000`: no offer comes near that; a bare number is in GB"),
        ("num_gpus=99999", "no offer comes near"),
        ("num_gpus=0", "at least one card"),
        ("num_gpus>=1.5", "whole number"),
        ("cpus>NaN", "write a number"),
        ("reliability>98", "from 0 to 1"),
        ("country!=Germany", "two-letter code"),
        ("country=EU", "region=EU"),
        ("region=Mars", "EU and EEA"),
        ("evidence!=simulatd", "the levels are"),
        ("provider!=12D3", "not a peer id"),
        ("vram>=", "missing"),
        ("gpu in [A100", "no `]`"),
        (&"gpu=A ".repeat(200), "at most 1024 bytes"),
    ] {
        let error = text.parse::<Query>().unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn an_order_sorts_by_each_field_in_turn() {
    let book = book();
    let mut found = book.matches(&Demand::default(), 9, NOW);
    let firsts = [("gpu_ram-", "RTX 4090"), ("country,dph", "H100 SXM"), ("num_gpus-", "RTX 4090")];
    for (order, first) in firsts {
        order.parse::<SortOrder>().unwrap().sort(&mut found, 1, NOW);
        assert_eq!(&*found[0].offer.gpu, first, "{order}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..Default::default() })]

    #[test]
    fn a_query_means_the_same_after_it_is_sent(
        text in r#"((gpu|vram|price|é) ?(=|>=| in | lt|é)(\[9, 1\]|"é 1"|9|é|\[|') ?){0,3}"#,
    ) {
        if let Ok(query) = text.parse::<Query>() {
            prop_assert_eq!(query.to_string().parse(), Ok(query));
        }
    }
}
