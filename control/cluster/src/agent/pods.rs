//! Filters each sandbox pod that comes to the node, and says so in the pod's readiness gate.

use std::{collections::HashSet, sync::Arc};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::Agent;
use crate::{
    labels, pod,
    rpc::protocol::{ConditionReport, ObjectName, api},
};

impl Agent {
    pub(super) async fn follow_pods(self: Arc<Self>) {
        let mut known = HashSet::new();
        let mut changes = self.view.pods.changes();
        loop {
            let pods = self.view.pods.all();
            let present: HashSet<_> = pods.iter().map(|pod| pod.name_any()).collect();
            for pod in pods.into_iter().filter(|pod| !known.contains(&pod.name_any())) {
                tokio::spawn(self.clone().enforce_pod(pod));
            }
            for id in known.difference(&present) {
                let lifecycle = self.lifecycle.clone();
                let id = id.clone();
                tokio::spawn(async move { lifecycle.vacate(&id).await });
            }
            known = present;
            let _ = changes.changed().await;
        }
    }

    #[tracing::instrument(name = "enforce", level = "debug", skip_all, fields(sandbox = pod.name_any()))]
    async fn enforce_pod(self: Arc<Self>, pod: Arc<Pod>) {
        let reported = pod::condition(&pod, labels::ENFORCED).map(|gate| gate.status == "True");
        if reported == Some(false) || pod::has_ended(&pod) {
            return;
        }
        let of =
            ObjectName { namespace: pod.namespace().unwrap_or_default(), name: pod.name_any() };
        let problem = self.lifecycle.prepare(&of.name).await.err();
        // After an upgrade, this is for the new agent to find out.
        if self.lifecycle.try_enter().await.is_err() {
            return;
        }
        if let Some(problem) = &problem {
            tracing::warn!(sandbox = of.name, "cannot be enforced: {problem}");
        }
        if reported != Some(problem.is_none()) {
            self.api.call_until_ok::<()>(api::ENFORCED, &ConditionReport { of, problem }).await;
        }
    }
}
