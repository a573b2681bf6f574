//! Derives a lease's outcome from a pod's status. The cluster's messages go only to `worker.log`.

use gpumart_net::clock;
use gpumart_protocol::{EndReason, Limits, Terms};
use k8s_openapi::api::core::v1::{ContainerState, Pod};

use crate::{
    container::{is_transient, out_of_memory},
    job::Outcome,
    kubernetes::manifest::JOB,
};

fn states(pod: &Pod) -> impl Iterator<Item = (&str, &ContainerState)> {
    let all =
        pod.status.iter().flat_map(|it| [&it.init_container_statuses, &it.container_statuses]);
    all.flatten().flatten().filter_map(|it| Some((&*it.name, it.state.as_ref()?)))
}

pub(super) fn is_running(pod: &Pod, container: &str) -> bool {
    states(pod).any(|(name, state)| name == container && state.running.is_some())
}

pub(super) fn unschedulable(pod: &Pod) -> Option<&str> {
    let mut conditions = pod.status.iter().flat_map(|it| &it.conditions).flatten();
    let refused = conditions.find(|it| it.type_ == "PodScheduled" && it.status == "False")?;
    Some(refused.message.as_deref().unwrap_or_default())
}

/// Returns the outcome if the pod has ended. `blame` is the reason to use for a failed pull.
pub(super) fn ending(pod: Option<&Pod>, limits: &Limits, blame: &EndReason) -> Option<Outcome> {
    let Some(pod) = pod.filter(|pod| pod.metadata.deletion_timestamp.is_none()) else {
        return Some(Outcome::because(EndReason::Evicted, "its pod was deleted"));
    };
    let end = |reason, words: &str, theirs: &Option<String>| {
        eprintln!("{words}: {}", theirs.as_deref().unwrap_or_default());
        Some(Outcome::because(reason, words))
    };
    let status = pod.status.as_ref()?;
    if status.reason.as_deref() == Some("Evicted") {
        let message = status.message.as_deref().unwrap_or_default();
        if message.contains("exceed") && !message.contains("node was low") {
            let words = format!("the job's files are limited to {} MiB", limits.disk_mib);
            return end(EndReason::DiskLimit, &words, &status.message);
        }
        return end(EndReason::Evicted, "its node has evicted its pod", &status.message);
    }
    for (name, state) in states(pod) {
        if let Some(ended) = state.terminated.as_ref().filter(|_| name == JOB) {
            return match ended.reason.as_deref() {
                Some("OOMKilled") => Some(out_of_memory(limits, None)),
                _ => end(EndReason::ProviderFailed, "its container was stopped", &ended.message),
            };
        }
        let Some(waiting) = &state.waiting else { continue };
        match waiting.reason.as_deref().unwrap_or_default() {
            // The kubelet tries a failed pull once more before it backs off.
            "ImagePullBackOff" if name == JOB => {
                let words = waiting.message.as_deref().unwrap_or_default();
                // Only an early failure is excused: a buyer's own registry could stall for hours.
                let born = pod.metadata.creation_timestamp.as_ref().map(|it| it.0.as_second());
                let age_s = clock::now().saturating_sub(born.unwrap_or(0) as u64);
                let is_excused = is_transient(words) && age_s <= Terms::STARTUP_ALLOWANCE_S;
                let reason = if is_excused { EndReason::ProviderFailed } else { blame.clone() };
                return end(reason, "its node cannot pull the image", &waiting.message);
            }
            reason if reason == "ImagePullBackOff" || reason.ends_with("Error") => {
                let words = format!("its pod cannot start: {reason}");
                return end(EndReason::ProviderFailed, &words, &waiting.message);
            }
            _ => {}
        }
    }
    let is_over = matches!(status.phase.as_deref(), Some("Failed" | "Succeeded"));
    is_over.then(|| end(EndReason::ProviderFailed, "its pod has failed", &status.message))?
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_what_the_job_did_is_put_down_to_its_buyer() {
        let limits = Limits { seconds: 1, memory_mib: 1, disk_mib: 1, output_mib: 1 };
        let of = |name: &str, state: Value| {
            json!({ "containerStatuses": [{
                "name": name, "state": state,
                "image": "", "imageID": "", "ready": true, "restartCount": 0,
            }] })
        };
        let evicted =
            |message: &str| json!({ "phase": "Failed", "reason": "Evicted", "message": message });
        let waiting = |reason: &str| json!({ "waiting": { "reason": reason } });
        let killed = json!({ "terminated": { "exitCode": 137, "reason": "OOMKilled" } });
        let over_limit = "Pod ephemeral local storage usage exceeds the total limit";
        let node_low = "The node was low on resource: memory. Usage exceeds its request";
        let refused = json!({ "phase": "Failed", "reason": "UnexpectedAdmissionError" });
        for (status, reason) in [
            (of("job", json!({ "running": {} })), None),
            (of("job", waiting("ErrImagePull")), None),
            (of("keeper", json!({ "terminated": { "exitCode": 0 } })), None),
            (of("job", waiting("ImagePullBackOff")), Some(EndReason::BadImage)),
            (of("keeper", waiting("ImagePullBackOff")), Some(EndReason::ProviderFailed)),
            (of("job", killed), Some(EndReason::MemoryLimit)),
            (evicted(over_limit), Some(EndReason::DiskLimit)),
            (evicted(node_low), Some(EndReason::Evicted)),
            (refused, Some(EndReason::ProviderFailed)),
        ] {
            let pod = serde_json::from_value(json!({ "status": status })).unwrap();
            let outcome = ending(Some(&pod), &limits, &EndReason::BadImage);
            assert_eq!(outcome.map(|it| it.reason), reason, "{status}");
        }
    }
}
