//! Parses Kubernetes resource quantities, and sums what a pod requests.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{PodSpec, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};

/// One unit of a resource, in thousandths.
pub(super) const ONE: u64 = 1000;

/// Thousandths of each resource, by its name.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Amounts(pub(super) BTreeMap<String, u64>);

fn thousandths(Quantity(text): &Quantity) -> Option<u64> {
    const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    let number = text.trim_end_matches(char::is_alphabetic);
    let place =
        |all: &[&str]| all.iter().position(|it| *it == &text[number.len()..]).map(|at| at as i32);
    let binary = place(&BINARY).map(|at| 1024_f64.powi(at + 1) * 1000.0);
    let scale = binary.or(place(&DECIMAL).map(|at| 1000_f64.powi(at - 2)))?;
    Some((number.parse::<f64>().ok()? * scale).round() as u64)
}

impl Amounts {
    pub(super) fn read(all: Option<&BTreeMap<String, Quantity>>) -> Self {
        let read = |(name, amount): (&String, _)| Some((name.clone(), thousandths(amount)?));
        Self(all.into_iter().flatten().filter_map(read).collect())
    }

    /// Counts a pod as the scheduler does: the most that its containers need at any one time.
    pub(super) fn of_pod(pod: &PodSpec) -> Self {
        let requests = |it: &Option<ResourceRequirements>| {
            Self::read(it.as_ref().and_then(|it| it.requests.as_ref()))
        };
        let (mut running, mut peak) = (Self::default(), requests(&pod.resources));
        for container in pod.init_containers.iter().flatten() {
            let mut meanwhile = running.clone();
            meanwhile.add(&requests(&container.resources));
            peak.combine(&meanwhile, u64::max);
            if container.restart_policy.as_deref() == Some("Always") {
                running = meanwhile;
            }
        }
        pod.containers.iter().for_each(|container| running.add(&requests(&container.resources)));
        peak.combine(&running, u64::max);
        peak.add(&Self::read(pod.overhead.as_ref()));
        peak.0.insert("pods".to_owned(), ONE);
        peak
    }

    pub(super) fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    pub(super) fn subtract(&mut self, other: &Self) {
        self.combine(other, u64::saturating_sub);
    }

    /// A resource of which this has less than is `needed`, GPUs first.
    pub(super) fn lacks<'a>(&self, needed: &'a Self) -> Option<&'a str> {
        let short = needed.0.iter().filter(|(name, amount)| self.get(name) < **amount);
        short.map(|(name, _)| &**name).max_by_key(|name| name.contains('/'))
    }

    fn combine(&mut self, other: &Self, how: fn(u64, u64) -> u64) {
        for (name, amount) in &other.0 {
            match self.0.get_mut(name) {
                Some(own) => *own = how(*own, *amount),
                None => _ = self.0.insert(name.clone(), how(0, *amount)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_form_of_quantity_is_read() {
        let read = ["2", "250m", "1.5", "129e6", "1Ki", "2Gi", "3G", "5000000n", "1Xi", ""]
            .map(|text| thousandths(&Quantity(text.to_owned())));
        let known = [2000, 250, 1500, 129_000_000_000, 1_024_000, 2000 << 30, 3_000_000_000_000, 5];
        assert_eq!(read[..], [&known.map(Some)[..], &[None, None]].concat());
    }

    #[test]
    fn a_pod_needs_its_largest_init_container_and_all_of_its_sidecars() {
        let asks = |cpu: &str, memory: &str| {
            let requests = json!({ "cpu": cpu, "memory": memory });
            json!({ "name": "a", "resources": { "requests": requests } })
        };
        let mut sidecar = asks("1", "1");
        sidecar["restartPolicy"] = "Always".into();
        let pod = json!({
            "initContainers": [sidecar, asks("8", "1")],
            "containers": [asks("2", "3"), asks("2", "4")],
            "overhead": { "cpu": "100m" },
        });
        let all = Amounts::of_pod(&serde_json::from_value(pod).unwrap());
        assert_eq!(["cpu", "memory", "pods"].map(|name| all.get(name)), [9100, 8000, 1000]);
    }
}
