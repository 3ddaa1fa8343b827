//! Filters each sandbox pod that comes to the node, and says so in the pod's readiness gate.

use std::{collections::HashSet, sync::Arc};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::Agent;
use crate::{
    labels, pod,
    rpc::protocol::{Finding, Name, hub},
};

impl Agent {
    pub(super) async fn follow_pods(self: Arc<Self>) {
        let (mut known, mut changes) = (HashSet::new(), self.view.pods.changes());
        loop {
            let pods = self.view.pods.all();
            let present: HashSet<_> = pods.iter().map(|pod| pod.name_any()).collect();
            for pod in pods.into_iter().filter(|pod| !known.contains(&pod.name_any())) {
                tokio::spawn(self.clone().receive(pod));
            }
            for id in known.difference(&present) {
                let (lifecycle, id) = (self.lifecycle.clone(), id.clone());
                tokio::spawn(async move { lifecycle.vacate(&id).await });
            }
            known = present;
            let _ = changes.changed().await;
        }
    }

    async fn receive(self: Arc<Self>, pod: Arc<Pod>) {
        let said = pod::condition(&pod, labels::ENFORCED).map(|gate| gate.status == "True");
        if said == Some(false) || pod::has_ended(&pod) {
            return;
        }
        let of = Name { namespace: pod.namespace().unwrap_or_default(), name: pod.name_any() };
        let problem = self.lifecycle.prepare(&of.name).await.err();
        if let Some(problem) = &problem {
            tracing::warn!(sandbox = of.name, "cannot be enforced: {problem}");
        }
        if said != Some(problem.is_none()) {
            self.uplink.insist::<()>(hub::ENFORCED, &Finding { of, problem }).await;
        }
    }
}
