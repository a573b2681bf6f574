//! Checks at start-up that we have every permission that a lease needs in the cluster.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use kube::Api;
use serde_json::json;

use super::{Cluster, manifest};

/// Each resource, its verbs, and whether they are needed only in the leases' namespace.
const RIGHTS: [(&str, &[&str], bool); 6] = [
    ("nodes", &["get", "list", "watch"], false),
    ("pods", &["list", "watch"], false),
    ("pods", &["create", "delete"], true),
    // A WebSocket begins as a GET.
    ("pods/exec", &["get", "create"], true),
    ("secrets", &["create", "delete"], true),
    ("networkpolicies", &["create", "delete"], true),
];

const CLAIM_RIGHTS: (&str, &[&str], bool) = ("persistentvolumeclaims", &["create", "delete"], true);

impl Cluster {
    /// Fails with a list of the missing permissions, or if a dry run of a lease's pod is refused.
    pub async fn check_rights(&self) -> Result<()> {
        let namespace = self.settings.namespace.as_str();
        let for_volumes = self.settings.storage_class.is_some().then_some(&CLAIM_RIGHTS);
        let all = RIGHTS.iter().chain(for_volumes).flat_map(|(what, verbs, is_local)| {
            verbs.iter().map(|verb| self.lacks(verb, what, *is_local))
        });
        let missing = Vec::from_iter(try_join_all(all).await?.into_iter().flatten());
        ensure!(
            missing.is_empty(),
            "in this cluster, gpumart may not {}\n  \
             deploy/kubernetes/rights.yaml has the rights that it needs",
            missing.join(", ")
        );
        let tried = self.create(&manifest::trial(&self.settings)?, true).await;
        tried.map(drop).with_context(|| format!("no lease could start in namespace {namespace}"))
    }

    async fn lacks(&self, verb: &str, what: &str, is_local: bool) -> Result<Option<String>> {
        let namespace = is_local.then_some(&self.settings.namespace);
        let (resource, subresource) = what.split_once('/').unwrap_or((what, ""));
        let group = if resource == "networkpolicies" { "networking.k8s.io" } else { "" };
        let asked = json!({
            "verb": verb, "group": group, "resource": resource, "subresource": subresource,
            "namespace": namespace,
        });
        let review = serde_json::from_value(json!({ "spec": { "resourceAttributes": asked } }))?;
        let reviews = Api::<SelfSubjectAccessReview>::all(self.client.clone());
        let answer = self.call(reviews.create(&Default::default(), &review)).await?;
        let place = namespace.map(|it| format!(" in {it}")).unwrap_or_default();
        Ok((!answer.status.is_some_and(|it| it.allowed)).then(|| format!("{verb} {what}{place}")))
    }
}
