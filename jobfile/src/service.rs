//! How a job is served: what a file or the command line says of it, and SkyPilot's `service`.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::ensure;
use gpumart_protocol::{Hidden, Label, TokenPrices, Usdc};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    JobFile, count,
    variables::{Values, fill, names},
    yaml::{Fields, Yaml},
};

/// The note on a file's replicas, which holds unless the file is served.
pub(crate) const ONE_COPY: &str = "this runs one copy; `gpumart serve` runs it as a service";
const KEYS: [&str; 7] = [
    "readiness_probe",
    "replicas",
    "replica_policy",
    "ports",
    "load_balancing_policy",
    "load_balancer",
    "tls",
];
const PROBE: [&str; 7] = [
    "path",
    "post_data",
    "headers",
    "initial_delay_seconds",
    "timeout_seconds",
    "endpoint_probe_interval_seconds",
    "consecutive_failure_threshold_timeout",
];
const POLICY: [&str; 9] = [
    "min_replicas",
    "max_replicas",
    "num_overprovision",
    "target_qps_per_replica",
    "upscale_delay_seconds",
    "downscale_delay_seconds",
    "base_ondemand_fallback_replicas",
    "dynamic_ondemand_fallback",
    "spot_placer",
];
/// SkyPilot's own defaults, which are slower than ours.
const UP_DELAY: Duration = Duration::from_secs(300);
const DOWN_DELAY: Duration = Duration::from_secs(1200);

/// A service. Each field is the `gpumart serve` flag with the same name, if there is one.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServiceSpec {
    /// The port of its server, in the container.
    pub port: Option<u16>,
    /// The local address of the service, as `[HOST:]PORT`.
    pub listen: Option<String>,
    /// The key that clients must send. The default is a random one.
    pub api_key: Option<Hidden>,
    /// Whether clients need no key.
    pub no_api_key: bool,
    /// Whether it is a new version of the service that has its name.
    pub update: bool,
    /// How its tokens are sold, if they are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sell: Option<Sale>,
    /// The fewest replicas, and the most.
    pub replicas: Option<[u32; 2]>,
    /// How many replicas to have beyond those that the load needs.
    pub spare: Option<u32>,
    /// The most requests that a replica takes at once.
    pub concurrency: Option<u32>,
    /// The open requests for each replica, at which it scales.
    pub target_concurrency: Option<f64>,
    /// The requests a second for each replica, at which it scales instead.
    pub target_rate: Option<f64>,
    /// How long more replicas must be needed before they are added.
    pub up_delay: Option<Duration>,
    /// How long fewer must be enough before any is removed.
    pub down_delay: Option<Duration>,
    /// How many of a spot service's replicas are on demand all the same.
    pub on_demand: Option<u32>,
    /// Whether on-demand replicas stand in for spot ones that cannot be had.
    pub fallback: Option<bool>,
    /// The most that its replicas together may cost for an hour.
    pub max_hourly: Option<Usdc>,
    /// The most requests that may be in flight or waiting.
    pub max_requests: Option<u32>,
    /// Whether replicas take turns, whatever their load.
    pub round_robin: bool,
    /// The path that a ready replica answers with a success.
    pub probe: Option<String>,
    /// The JSON that the probe posts.
    pub probe_body: Option<Value>,
    /// The probe's headers.
    pub probe_headers: BTreeMap<String, Hidden>,
    /// How long a probe may take.
    pub probe_timeout: Option<Duration>,
    /// How often a ready replica is probed.
    pub probe_every: Option<Duration>,
    /// How long a replica may take to get ready, once its container runs.
    pub start_timeout: Option<Duration>,
    /// How long one that was ready may fail its probes.
    pub unready_timeout: Option<Duration>,
}

/// The terms on which a service's tokens are sold.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sale {
    /// The model's name on the market, if not that of the model that is served.
    pub model: Option<Label>,
    /// Its prices.
    pub prices: TokenPrices,
    /// The absolute path of the folder with its tokenizer.
    pub tokenizer: Option<PathBuf>,
}

impl ServiceSpec {
    /// Takes from `file` whatever this leaves open.
    #[must_use]
    pub fn or(self, file: Self) -> Self {
        let file_rate = file.target_rate.filter(|_| self.target_concurrency.is_none());
        // The file's body and headers are for the file's path.
        let probed = if self.probe.is_some() { self.clone() } else { file.clone() };
        Self {
            port: self.port.or(file.port),
            replicas: self.replicas.or(file.replicas),
            spare: self.spare.or(file.spare),
            target_rate: self.target_rate.or(file_rate),
            up_delay: self.up_delay.or(file.up_delay),
            down_delay: self.down_delay.or(file.down_delay),
            on_demand: self.on_demand.or(file.on_demand),
            fallback: self.fallback.or(file.fallback),
            round_robin: self.round_robin || file.round_robin,
            probe: probed.probe,
            probe_body: probed.probe_body,
            probe_headers: file.probe_headers.into_iter().chain(self.probe_headers).collect(),
            probe_timeout: self.probe_timeout.or(file.probe_timeout),
            probe_every: self.probe_every.or(file.probe_every),
            start_timeout: self.start_timeout.or(file.start_timeout),
            unready_timeout: self.unready_timeout.or(file.unready_timeout),
            ..self
        }
    }

    /// Expands the variables in its probe, and returns those of its path and headers that have no value.
    pub(crate) fn fill(&mut self, variables: &Values) -> Vec<String> {
        let (headers, mut missing) =
            (self.probe_headers.values_mut().map(|it| &mut it.0), Vec::new());
        for text in self.probe.iter_mut().chain(headers) {
            missing.extend(names(text).filter(|it| !variables.contains_key(*it)).map(String::from));
            *text = fill(text, variables);
        }
        let mut values = Vec::from_iter(&mut self.probe_body);
        while let Some(value) = values.pop() {
            match value {
                Value::String(text) => *text = fill(text, variables),
                Value::Array(items) => values.extend(items),
                Value::Object(entries) => values.extend(entries.values_mut()),
                _ => {}
            }
        }
        missing
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    time.ok_or("write a number of seconds")
}

/// Reads SkyPilot's `service`. Its notes count only if the file is served.
pub(crate) fn read(node: &Yaml, file: &mut JobFile) -> anyhow::Result<()> {
    file.warn(Some(node), ONE_COPY);
    let (service, own_notes) = (node.fields(&KEYS)?, file.notes.len());
    let mut spec = ServiceSpec {
        port: service.read("ports", str::parse)?,
        replicas: service.read("replicas", count)?.map(|it| [it; 2]),
        fallback: Some(false),
        ..ServiceSpec::default()
    };
    match service.get("readiness_probe") {
        Some(probe) if probe.is_map() => read_probe(&probe.fields(&PROBE)?, &mut spec)?,
        probe => spec.probe = probe.map(|it| it.read(str::parse)).transpose()?,
    }
    if let Some(policy) = service.get("replica_policy") {
        ensure!(spec.replicas.is_none(), policy.fault("give either this or `replicas`"));
        read_policy(&policy.fields(&POLICY)?, &mut spec, file)?;
    }
    spec.round_robin =
        service.read("load_balancing_policy", |text| match &*text.to_ascii_lowercase() {
            "round_robin" => Ok(true),
            "least_load" | "instance_aware_least_load" => Ok(false),
            _ => Err("write least_load or round_robin"),
        })? == Some(true);
    let balancer = service.fields("load_balancer", &["stream_timeout_seconds"])?;
    file.warn(balancer.get("stream_timeout_seconds"), "a stream has no time limit");
    file.refuse(
        service.get("tls"),
        "the address is plain HTTP on this machine; share it at a gateway that has TLS",
    );
    (file.service, file.service_notes) = (spec, file.notes.split_off(own_notes));
    Ok(())
}

fn read_probe(probe: &Fields<'_>, spec: &mut ServiceSpec) -> anyhow::Result<()> {
    spec.probe = probe.read("path", str::parse)?;
    spec.probe_body = match probe.get("post_data") {
        Some(node) if node.is_map() => Some(node.to_json()),
        _ => probe.read("post_data", |text| serde_json::from_str(text))?,
    };
    for (name, value) in probe.entries("headers")? {
        spec.probe_headers.insert(name.to_ascii_lowercase(), Hidden(value.text()?.trim().into()));
    }
    spec.start_timeout = probe.read("initial_delay_seconds", seconds)?;
    spec.probe_timeout = probe.read("timeout_seconds", seconds)?;
    spec.probe_every = probe.read("endpoint_probe_interval_seconds", seconds)?;
    spec.unready_timeout = probe.read("consecutive_failure_threshold_timeout", seconds)?;
    Ok(())
}

fn read_policy(
    policy: &Fields<'_>,
    spec: &mut ServiceSpec,
    file: &mut JobFile,
) -> anyhow::Result<()> {
    let min = policy.read("min_replicas", count)?.unwrap_or(1);
    spec.replicas = Some([min, policy.read("max_replicas", count)?.unwrap_or(min.max(1))]);
    spec.spare = policy.read("num_overprovision", count)?;
    spec.target_rate = match policy.get("target_qps_per_replica") {
        Some(node) if node.is_map() => {
            file.warn(Some(node), "each replica has the lowest of these, whatever its card");
            let rates = node.entries()?.iter().map(|(_, it)| it.read(str::parse));
            rates.collect::<anyhow::Result<Vec<f64>>>()?.into_iter().reduce(f64::min)
        }
        _ => policy.read("target_qps_per_replica", str::parse)?,
    };
    spec.up_delay = policy.read("upscale_delay_seconds", seconds)?.or(Some(UP_DELAY));
    spec.down_delay = policy.read("downscale_delay_seconds", seconds)?.or(Some(DOWN_DELAY));
    spec.on_demand = policy.read("base_ondemand_fallback_replicas", count)?;
    spec.fallback = policy.flag("dynamic_ondemand_fallback")?.or(spec.fallback);
    file.warn(
        policy.get("spot_placer"),
        "replicas are always spread, and avoid a host that has pre-empted one",
    );
    Ok(())
}
