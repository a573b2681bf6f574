use gpumart_protocol::{B256, Offer, Trade, Usdc, sample};
use serde_json::{Value, json};

use super::*;
use crate::{
    allocator::{Claim, Lot},
    prices::Rates,
};

const H100: [(&str, &str); 2] = [("gpu.product", "NVIDIA-H100-80GB-HBM3"), ("gpu.memory", "81559")];

fn node(name: &str, labels: &[(&str, &str)], devices: &[(&str, u32)]) -> Value {
    let mut has =
        json!({ "cpu": "100", "memory": "1000Gi", "ephemeral-storage": "2Ti", "pods": "110" });
    for (kind, count) in devices {
        has[format!("nvidia.com/{kind}")] = count.to_string().into();
    }
    let labels =
        BTreeMap::from_iter(labels.iter().map(|(key, value)| (format!("nvidia.com/{key}"), value)));
    let conditions = json!([{ "type": "Ready", "status": "True" }]);
    json!({
        "metadata": { "name": name, "labels": labels },
        "status": { "capacity": has, "allocatable": has, "conditions": conditions },
    })
}

fn pod(node: &str, resource: &str, amount: u64, lease: Option<LeaseId>) -> PodUse {
    let requests = Amounts([(resource.into(), amount * 1000)].into());
    PodUse { node: node.into(), requests, lease }
}

struct Fixture(Lister, Allocator);

impl Fixture {
    fn new() -> Self {
        let mut allocator = Allocator::default();
        let price = Some(Usdc::from_micros(2_100_000));
        allocator.pools.reprice(&Rates { price, ..Rates::default() }.into());
        let provider = sample::identity(1).key();
        Self(Lister { provider, declared: vec![], listed: Nodes::new() }, allocator)
    }

    fn show(&mut self, nodes: &[Value], pods: &[PodUse]) -> Vec<String> {
        let read = |it: &Value| {
            let node: Node = serde_json::from_value(it.clone()).unwrap();
            (node.name_any(), node::read(node, &["ours".to_owned()]))
        };
        self.0.update(&mut self.1, &nodes.iter().map(read).collect(), pods.iter());
        let line = |Offer { available, gpu, slice, cpu_millis, price_per_hour, .. }| {
            let slice = slice.map(|it| format!(" {it}")).unwrap_or_default();
            format!("{available} × {gpu}{slice}, {cpu_millis}m, {price_per_hour}")
        };
        self.1.offers(0).into_iter().map(line).collect()
    }
}

#[test]
fn amd_cards_and_partitions_are_read_under_both_naming_strategies() {
    let amd = |name: &str, labels: &[(&str, &str)], resource: (&str, u32)| {
        let text = node(name, labels, &[resource]).to_string().replace("nvidia.com", "amd.com");
        serde_json::from_str::<Value>(&text).unwrap()
    };
    let mi300x = ("gpu.device-id", "74a1");
    let nodes = [
        amd("a", &[("gpu.device-id", "740f")], ("gpu", 8)),
        amd("b", &[mi300x, ("gpu.vram", "192G")], ("gpu", 8)),
        amd("c", &[mi300x, ("gpu.compute-memory-partition", "cpx_nps4")], ("gpu", 64)),
        amd("d", &[mi300x], ("dpx_nps1", 16)),
        amd("e", &[mi300x, ("gpu.vram", "24G")], ("gpu", 8)),
        amd("unsure", &[mi300x], ("gpu", 8)),
        amd("unknown", &[("gpu.device-id", "164e")], ("gpu", 1)),
    ];
    assert_eq!(
        Fixture::new().show(&nodes, &[]),
        [
            "8 × MI210, 10000m, 2.10",
            "8 × MI300X, 10000m, 2.10",
            "64 × MI300X 1g.24gb, 1250m, 0.2625",
            "16 × MI300X 4g.96gb, 5000m, 1.05",
            "8 × MI300X 1g.24gb, 10000m, 0.2625",
        ]
    );
}

#[test]
fn whole_cards_and_both_mig_strategies_are_read() {
    let single = [("gpu.product", "A100-SXM4-40GB-MIG-1g.5gb"), ("gpu.memory", "4864")];
    let mixed = [&H100[..], &[("mig-3g.40gb.memory", "40448")]].concat();
    let nodes = [
        node("a", &H100, &[("gpu", 8)]),
        node("b", &single, &[("gpu", 7)]),
        node("c", &mixed, &[("gpu", 2), ("mig-3g.40gb", 2), ("mig-1g.10gb", 0)]),
        node("d", &[H100[0], H100[1], ("gpu.replicas", "4")], &[("gpu", 32)]),
        node("e", &[], &[("gpu", 1)]),
    ];
    assert_eq!(
        Fixture::new().show(&nodes, &[]),
        [
            "8 × H100 SXM 80GB, 10000m, 2.10",
            "7 × A100 SXM 40GB 1g.5gb, 11428m, 0.30",
            "2 × H100 SXM 80GB, 28000m, 2.10",
            "2 × H100 SXM 80GB 3g.40gb, 12000m, 0.90",
        ]
    );
}

#[test]
fn only_what_could_be_scheduled_is_offered() {
    let (mut lab, whole) = (Fixture::new(), node("a", &H100, &[("gpu", 8)]));
    let mut free = |change: &dyn Fn(&mut Value), pods: &[PodUse]| {
        let mut node = whole.clone();
        change(&mut node);
        lab.show(&[node], pods).first().map_or(0, |line| line[..1].parse().unwrap())
    };
    let tainted = |key: &'static str| {
        let spec = json!({ "taints": [{ "key": key, "effect": "NoSchedule" }] });
        move |it: &mut Value| it["spec"] = spec.clone()
    };
    assert_eq!(free(&|_| {}, &[pod("a", "nvidia.com/gpu", 3, None), pod("b", "cpu", 99, None)]), 5);
    assert_eq!(free(&|_| {}, &[pod("a", "cpu", 75, None)]), 2);
    assert_eq!(free(&|it| it["status"]["allocatable"]["nvidia.com/gpu"] = "7".into(), &[]), 7);
    assert_eq!(free(&|it| it["status"]["conditions"][0]["status"] = "Unknown".into(), &[]), 0);
    assert_eq!(free(&|it| it["spec"] = json!({ "unschedulable": true }), &[]), 0);
    assert_eq!(["theirs", "ours", "nvidia.com/gpu"].map(|key| free(&tainted(key), &[])), [0, 8, 8]);
    assert!(lab.show(&[], &[]).is_empty());
}

#[test]
fn a_lease_of_several_hosts_gets_all_or_none_and_its_pods_count_once() {
    let (mut lab, lease) = (Fixture::new(), LeaseId::of_channel(B256::ZERO));
    let other = [("gpu.product", "NVIDIA-L4"), ("gpu.memory", "23034")];
    let nodes = [("a", H100), ("b", other), ("c", H100), ("d", H100)]
        .map(|(name, it)| node(name, &it, &[("gpu", 4)]));
    let busy = || pod("c", "nvidia.com/gpu", 2, None);
    lab.show(&nodes, &[busy()]);
    let offer = lab.1.offers(0)[0].id;
    let mut take =
        |nodes| lab.1.take(lease, Lot { offer, count: 3, nodes }, Claim::on_demand(9, 0), 0);
    assert!(take(3).is_none());
    let hosts = String::from_iter(take(2).unwrap().places.iter().map(|it| &it.card[..1]));
    assert_eq!(hosts, "aaaddd");

    let pods = [busy(), pod("a", "nvidia.com/gpu", 3, Some(lease))];
    let free =
        |lab: &mut Fixture| String::from_iter(lab.show(&nodes, &pods).iter().map(|it| &it[..1]));
    assert_eq!(free(&mut lab), "1421");
    lab.1.grants.release(lease);
    assert_eq!(free(&mut lab), "1424");

    lab.show(&nodes[..3], &[busy()]);
    let lot = Lot { offer, count: 2, nodes: 3 };
    let doubled = lab.1.take(lease, lot, Claim::on_demand(9, 0), 0).unwrap();
    assert_eq!(String::from_iter(doubled.places.iter().map(|it| &it.card[..1])), "aaaacc");
}

#[test]
fn a_node_that_changes_keeps_its_trades() {
    let (mut lab, mut node) = (Fixture::new(), node("a", &H100, &[("gpu", 8)]));
    lab.show(std::slice::from_ref(&node), &[]);
    let Offer { id, gpu, slice, price_per_hour, .. } = lab.1.offers(0).remove(0);
    let lease_type = Label::lossy("spot");
    let trade = Trade { at_ms: 1, gpu, slice, count: 1, lease_type, price_per_hour, seconds: 9 };
    lab.1.pools.note_trade(id, trade.clone());
    node["metadata"]["labels"]["pool"] = "training".into();
    lab.show(&[node], &[]);
    assert_eq!(lab.1.host_offers(&Label::lossy("a"), 0).trades.0, [trade]);
}

#[test]
fn a_mistyped_label_is_shown_the_nearest() {
    let labels = ["pool=training", "zone=a"].map(str::to_owned).into();
    let hint = near_misses("zone,pol=training", &labels);
    assert_eq!(hint, "\n  none has `pol=training`; the nearest is `pool=training`");
}
