//! The objects of one lease: a pod on each of its nodes, their network policy, and a pull secret.
//!
//! | container | image | |
//! |---|---|---|
//! | `kit` | BusyBox | runs first, until the worker has sent it this executable |
//! | `job` | the buyer's | its first process is [`gpumart_guest::init`] |
//! | `keeper` | BusyBox | outlives the job, so that its files can be fetched however it ends |

use gpumart_guest::link::{
    SELF_VARIABLE,
    pod::{DATA_FOLDER, DISMISSED, ORPHAN_TIMEOUT_S},
};
use gpumart_protocol::{Image, Job, Label, Limits, Login};
use k8s_openapi::api::{
    core::v1::{Pod, Secret},
    networking::v1::NetworkPolicy,
};
use kube::Resource;
use serde_json::{Result, Value, from_value, json};

use super::{AMD_KIND, AMD_VENDOR, GPU_TAINTS, Kubernetes, NVIDIA_RUNTIME, VENDOR};
use crate::{
    container::{NOT_PUBLIC, Pinned, blanked_variables},
    job::Hardware,
};

/// The label that holds an object's lease id.
pub const LEASE_LABEL: &str = "gpumart/lease";
/// The container that receives the agent bundle.
pub(crate) const BUNDLE: &str = "kit";
pub(crate) const JOB: &str = "job";
pub(crate) const KEEPER: &str = "keeper";
/// The CPU that a pod's keeper container requests.
pub const KEEPER_CPU_MILLIS: u64 = 10;
/// The memory that a pod's keeper container requests.
pub const KEEPER_RAM_MIB: u64 = 32;
/// The uid for an image whose user is root or is not numeric.
const DEFAULT_USER: i32 = 1000;
const BUNDLE_MIB: u64 = 512;
/// The time for fetching files after an eviction and the job's grace period.
const FETCH_S: u64 = 30;

/// A lease's part of one node.
#[derive(Debug, Clone)]
pub(crate) struct NodeShare {
    pub(crate) node: String,
    kind: String,
    pub(crate) devices: Vec<Label>,
}

impl NodeShare {
    fn resource(&self) -> String {
        match self.kind.strip_prefix(AMD_KIND) {
            Some(name) => format!("{AMD_VENDOR}{name}"),
            None => format!("{VENDOR}{}", self.kind),
        }
    }

    fn taint(&self) -> &'static str {
        GPU_TAINTS[usize::from(self.is_amd())]
    }

    pub(super) fn is_amd(&self) -> bool {
        self.kind.starts_with(AMD_KIND)
    }

    /// Lists the nodes in rank order. It is empty for devices of the daemon's own host.
    pub(crate) fn all(Hardware { devices, per_node, .. }: &Hardware) -> Vec<Self> {
        let share = |devices: &[Label]| {
            let mut parts = devices[0].split('/').map(str::to_owned);
            Some(Self { node: parts.next()?, kind: parts.next()?, devices: devices.to_vec() })
        };
        devices.chunks(per_node.unwrap_or(1)).filter_map(share).collect()
    }
}

pub(crate) struct PodTemplate<'a> {
    pub(crate) settings: &'a Kubernetes,
    pub(crate) lease: &'a str,
    pub(crate) image: &'a Pinned,
    pub(crate) has_login: bool,
    /// The agent bundle's mount path, and the command that starts it.
    pub(crate) bundle: (&'a str, &'a [String]),
    pub(crate) limits: Limits,
    pub(crate) cpu_millis: u32,
    pub(crate) mounts: &'a [Mount<'a>],
    pub(crate) claims: &'a [ClaimMount],
    pub(crate) grace_s: u64,
}

#[derive(Clone)]
pub(crate) struct ClaimMount {
    pub(crate) name: String,
    pub(crate) target: String,
}

pub(crate) struct Mount<'a> {
    pub(crate) target: &'a str,
    pub(crate) upload: &'a str,
    pub(crate) is_file: bool,
}

/// The name of a lease's network policy and pull secret.
pub(crate) fn name(lease: &str) -> String {
    format!("gpumart-{lease}")
}

pub(crate) fn pod_name(lease: &str, rank: usize) -> String {
    format!("gpumart-{lease}-{rank}")
}

pub(super) fn selector(lease: &str) -> String {
    format!("{LEASE_LABEL}={lease}")
}

/// A pod's disk limit, including its agent bundle and its output.
pub(crate) fn most_disk_mib(limits: &Limits) -> u64 {
    limits.disk_mib + limits.output_mib + BUNDLE_MIB
}

pub(super) fn metadata(name: String, lease: &str) -> Value {
    let labels = json!({ LEASE_LABEL: lease, "app.kubernetes.io/managed-by": "gpumart" });
    json!({ "name": name, "labels": labels })
}

fn mebibytes(mib: u64) -> String {
    format!("{mib}Mi")
}

/// The kubelet gives a claim's files to the pod's group, whichever user wrote them.
fn add_claim(pod: &mut Value, name: &str, group: i32) {
    pod["securityContext"]["fsGroup"] = group.into();
    let volume = json!({ "name": name, "persistentVolumeClaim": { "claimName": name } });
    pod["volumes"].as_array_mut().into_iter().for_each(|all| all.push(volume.clone()));
}

/// The files are in a folder, and so apart from a disk's `lost+found`.
fn claim_mount(name: &str, target: &str) -> Value {
    json!({ "name": name, "mountPath": target, "subPath": "files" })
}

fn confined(mut container: Value) -> Value {
    container["securityContext"] =
        json!({ "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } });
    container
}

impl PodTemplate<'_> {
    /// Its `owner` is the lease's policy: EKS applies none to a pod that has no owner.
    pub(crate) fn pod(
        &self,
        rank: usize,
        share: &NodeShare,
        owner: Option<&NetworkPolicy>,
    ) -> Result<Pod> {
        let (settings, limits) = (self.settings, &self.limits);
        let ids = self.image.config.user.iter().flat_map(|it| it.split(':'));
        let mut ids = ids.map(|it| it.parse::<i32>().ok().filter(|id| *id > 0));
        let user = ids.next().flatten().unwrap_or(DEFAULT_USER);
        let group = ids.next().flatten().unwrap_or(user);
        let dns = settings.containers.internet.iter().flat_map(|it| &it.dns).take(3);
        let mut dns = Vec::from_iter(dns.map(ToString::to_string));
        dns.extend(dns.is_empty().then(|| "127.0.0.1".to_owned()));
        let taints = settings.tolerations.iter().map(String::as_str).chain([share.taint()]);
        let tolerations =
            Vec::from_iter(taints.map(|key| json!({ "key": key, "operator": "Exists" })));
        let secret = self.has_login.then(|| json!({ "name": name(self.lease) }));
        let pull_s = settings.containers.longest_pull().as_secs();
        let shm = json!({ "medium": "Memory", "sizeLimit": mebibytes(limits.memory_mib / 2) });
        let node = json!({ "key": "metadata.name", "operator": "In", "values": [share.node] });
        let wait = format!(
            "trap 'exit 1' TERM; for _ in $(seq {}); do [ -e \"$0/ready\" ] && exit; \
             sleep 0.1; done; exit 1",
            ORPHAN_TIMEOUT_S * 10
        );
        let keep = format!("until [ -e {DATA_FOLDER}/{DISMISSED} ]; do sleep 0.5; done");
        // In a cluster of both makers' cards, AMD's nodes have no handler for NVIDIA's class.
        let runtime = settings.containers.runtime.as_ref();
        let runtime = runtime.filter(|it| !share.is_amd() || *it != NVIDIA_RUNTIME);
        let mut spec = json!({
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": self.grace_s + FETCH_S,
            "activeDeadlineSeconds": limits.seconds + pull_s + 2 * ORPHAN_TIMEOUT_S,
            "runtimeClassName": runtime,
            // The cluster's own name server would reveal all its services to the job.
            "dnsPolicy": "None",
            "dnsConfig": { "nameservers": dns },
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": user,
                "runAsGroup": group,
                "seccompProfile": { "type": "RuntimeDefault" },
            },
            "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": {
                "nodeSelectorTerms": [{ "matchFields": [node] }],
            } } },
            "tolerations": tolerations,
            "imagePullSecrets": Vec::from_iter(secret),
            "volumes": [
                { "name": "kit", "emptyDir": {} },
                { "name": "data", "emptyDir": {} },
                { "name": "shm", "emptyDir": shm },
            ],
            "initContainers": [self.helper(BUNDLE, &wait)],
            "containers": [self.job(share)?, self.helper(KEEPER, &keep)],
        });
        self.claims.iter().for_each(|it| add_claim(&mut spec, &it.name, group));
        let mut metadata = metadata(pod_name(self.lease, rank), self.lease);
        metadata["ownerReferences"] = json!(owner.and_then(|it| it.owner_ref(&())).map(|it| [it]));
        // Autoscalers would otherwise evict it to free its node.
        metadata["annotations"] = json!({
            "karpenter.sh/do-not-disrupt": "true",
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        });
        from_value(json!({ "metadata": metadata, "spec": spec }))
    }

    fn mounts(&self, container: &str) -> Vec<Value> {
        vec![
            json!({ "name": "kit", "mountPath": self.bundle.0, "readOnly": container != BUNDLE }),
            json!({ "name": "data", "mountPath": DATA_FOLDER }),
        ]
    }

    fn helper(&self, name: &str, script: &str) -> Value {
        let (cpu, memory) = (format!("{KEEPER_CPU_MILLIS}m"), mebibytes(KEEPER_RAM_MIB));
        // The pod's limit on disk is the sum of its containers'.
        let limits =
            json!({ "cpu": "1", "memory": mebibytes(BUNDLE_MIB), "ephemeral-storage": "1Mi" });
        confined(json!({
            "name": name,
            "image": self.settings.helper_image.full(),
            "command": ["sh", "-c", script, self.bundle.0],
            "env": [{ "name": "NVIDIA_VISIBLE_DEVICES", "value": "void" }],
            "volumeMounts": self.mounts(name),
            "resources": {
                "requests": { "cpu": cpu, "memory": memory, "ephemeral-storage": "0" },
                "limits": limits,
            },
        }))
    }

    /// The job's own variables go over the link, so the cluster never holds a secret.
    fn job(&self, share: &NodeShare) -> Result<Value> {
        // The device plugin sets `NVIDIA_VISIBLE_DEVICES`, and a pod's own value would override it.
        let is_plain = |name: &str| name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
        let blanked = blanked_variables(&self.image.config).filter(|it| is_plain(it));
        let own = serde_json::to_string(self.bundle.1)?;
        let env = blanked.map(|name| (name, "")).chain([(SELF_VARIABLE, &*own)]);
        let mut mounts = self.mounts(JOB);
        mounts.push(json!({ "name": "data", "mountPath": Job::WORK_FOLDER, "subPath": "work" }));
        mounts.push(json!({ "name": "shm", "mountPath": "/dev/shm" }));
        for Mount { target, upload, .. } in self.mounts {
            let source = format!("work/{upload}");
            let source = source.trim_end_matches('/');
            mounts.push(json!({ "name": "data", "mountPath": target, "subPath": source }));
        }
        mounts.extend(self.claims.iter().map(|it| claim_mount(&it.name, &it.target)));
        let amounts = |disk_mib| {
            json!({
                "cpu": format!("{}m", self.cpu_millis),
                "memory": mebibytes(self.limits.memory_mib),
                "ephemeral-storage": mebibytes(disk_mib),
                share.resource(): share.devices.len().to_string(),
            })
        };
        let (least_mib, most_mib) = (self.limits.disk_mib, most_disk_mib(&self.limits));
        Ok(confined(json!({
            "name": JOB,
            "image": self.image.name,
            "command": self.bundle.1,
            "args": ["reside"],
            "workingDir": "/",
            "env": Vec::from_iter(env.map(|(name, value)| json!({ "name": name, "value": value }))),
            "volumeMounts": mounts,
            "resources": { "requests": amounts(least_mib), "limits": amounts(most_mib) },
        })))
    }

    pub(crate) fn secret(&self, image: &Image, login: &Login) -> Result<Secret> {
        let login = json!({ "username": login.username, "password": login.password.0 });
        let auths = json!({ image.registry(): login });
        from_value(json!({
            "metadata": metadata(name(self.lease), self.lease),
            "type": "kubernetes.io/dockerconfigjson",
            "stringData": { ".dockerconfigjson": json!({ "auths": auths }).to_string() },
        }))
    }
}

/// A lease's pods reach each other, and the internet if the operator allows that.
pub(crate) fn policy(settings: &Kubernetes, lease: &str) -> Result<NetworkPolicy> {
    let own = json!({ "matchLabels": { LEASE_LABEL: lease } });
    let range =
        |protocol, from: u16, to: u16| json!({ "protocol": protocol, "port": from, "endPort": to });
    let internet = settings.containers.internet.as_ref().map(|_| {
        json!({
            "to": [{ "ipBlock": { "cidr": "0.0.0.0/0", "except": NOT_PUBLIC } }],
            // Spam from a job would have the provider's address blocked.
            "ports": [range("TCP", 1, 24), range("TCP", 26, u16::MAX), range("UDP", 1, u16::MAX)],
        })
    });
    let egress =
        Vec::from_iter([json!({ "to": [{ "podSelector": own }] })].into_iter().chain(internet));
    let rules = json!({
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [{ "from": [{ "podSelector": own }] }],
        "egress": egress,
    });
    policy_of(lease, lease, rules)
}

pub(super) fn policy_of(id: &str, lease: &str, mut rules: Value) -> Result<NetworkPolicy> {
    rules["podSelector"] = json!({ "matchLabels": { LEASE_LABEL: lease } });
    from_value(json!({ "metadata": metadata(name(id), lease), "spec": rules }))
}

pub(super) fn trial(settings: &Kubernetes) -> Result<Pod> {
    sample(settings, "trial", "trial", None)
}

/// A pod like a lease's on `node`, whose one container is the keeper, and runs `script`.
pub(super) fn helper_pod(
    settings: &Kubernetes,
    lease: &str,
    node: &str,
    script: &str,
    owner: &NetworkPolicy,
) -> Result<Pod> {
    let mut pod = sample(settings, lease, node, Some(owner))?;
    if let Some(spec) = &mut pod.spec {
        spec.init_containers = None;
        spec.containers.retain(|container| container.name == KEEPER);
        let command = ["sh", "-c", script].map(str::to_owned);
        spec.containers.iter_mut().for_each(|keeper| keeper.command = Some(command.to_vec()));
    }
    Ok(pod)
}

/// A pod on any node whose keeper has a claim as its work folder, and room for the agent bundle.
pub(super) fn claim_reader(
    settings: &Kubernetes,
    lease: &str,
    claim: &str,
    bundle: &str,
    owner: &NetworkPolicy,
) -> Result<Pod> {
    let pod = helper_pod(settings, lease, "", "trap exit TERM; sleep 86400 & wait", owner)?;
    let mut pod = serde_json::to_value(pod)?;
    let spec = &mut pod["spec"];
    add_claim(spec, claim, DEFAULT_USER);
    (spec["affinity"], spec["runtimeClassName"], spec["activeDeadlineSeconds"]) =
        (Value::Null, Value::Null, 86_400.into());
    let keeper = &mut spec["containers"][0];
    keeper["volumeMounts"] = json!([{ "name": "kit", "mountPath": bundle }, claim_mount(claim, &format!("{DATA_FOLDER}/work"))]);
    keeper["resources"]["limits"]["ephemeral-storage"] = mebibytes(BUNDLE_MIB).into();
    from_value(pod)
}

fn sample(
    settings: &Kubernetes,
    lease: &str,
    node: &str,
    owner: Option<&NetworkPolicy>,
) -> Result<Pod> {
    let plan = PodTemplate {
        settings,
        lease,
        image: &Pinned { name: settings.helper_image.full(), config: Default::default() },
        has_login: false,
        bundle: ("/kit", &["true".to_owned()]),
        limits: Limits { seconds: 1, memory_mib: 64, disk_mib: 64, output_mib: 1 },
        cpu_millis: 100,
        mounts: &[],
        claims: &[],
        grace_s: 0,
    };
    let share = NodeShare { node: node.to_owned(), kind: "gpu".to_owned(), devices: Vec::new() };
    plan.pod(0, &share, owner)
}
