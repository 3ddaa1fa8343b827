//! Cleans up what a dead agent or API replica left behind. Each step has a grace period, so that a
//! live one acts first.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use super::{
    plan::Pass,
    write::{Change, Write},
};
use crate::{crds::Sandbox, labels, pod};

const AFTER_EXPIRY: Duration = Duration::from_secs(30);
const AFTER_START_TIMEOUT: Duration = Duration::from_secs(60);
const WITHOUT_POD: Duration = Duration::from_secs(5);
/// Long enough for an agent to restart.
const WITHOUT_AGENT: Duration = Duration::from_secs(15);

/// When each sandbox was first seen without a pod, and each pod without an agent, by name.
#[derive(Default)]
pub(super) struct Housekeeper {
    podless: HashMap<String, Timestamp>,
    unserved: HashMap<String, Timestamp>,
}

impl Housekeeper {
    pub(super) fn sweep(&mut self, pass: &mut Pass) {
        self.sweep_sandboxes(pass);
        self.sweep_pods(pass);
    }

    fn sweep_sandboxes(&mut self, pass: &mut Pass) {
        let observed = pass.observed;
        let before = std::mem::take(&mut self.podless);
        for (name, sandbox) in &observed.sandboxes {
            if is_over(sandbox, pass) {
                // Delete a member's pod, which ends its membership. For any other sandbox delete
                // the resource, and the pod is then deleted as unowned.
                let is_member = sandbox.labels().contains_key(labels::BATCH);
                pass.writes.push(match observed.pods.get(name) {
                    Some(pod) if is_member => Write::to(&**pod, Change::DeletePod),
                    _ => Write::to(&**sandbox, Change::DeleteSandbox),
                });
            } else if needs_pod(sandbox) && !observed.pods.contains_key(name) {
                let since = before.get(name).copied().unwrap_or(observed.now);
                self.podless.insert(name.clone(), since);
                if observed.is_past(since, WITHOUT_POD) {
                    pass.writes.push(Write::to(&**sandbox, Change::MarkRemoved));
                }
            }
        }
    }

    /// A pod that was enforced stays so without its agent: the filter is in the kernel.
    fn sweep_pods(&mut self, pass: &mut Pass) {
        let observed = pass.observed;
        let before = std::mem::take(&mut self.unserved);
        for (name, pod) in &observed.pods {
            let Some(node) = pod::node(pod).filter(|node| !observed.served.contains(*node)) else {
                continue;
            };
            if pod::condition(pod, labels::ENFORCED).is_some() || pod::has_ended(pod) {
                continue;
            }
            let since = before.get(name).copied().unwrap_or(observed.now);
            self.unserved.insert(name.clone(), since);
            if observed.is_past(since, WITHOUT_AGENT) {
                pass.writes.push(Write::to(&**pod, Change::FailUnserved { node: node.to_owned() }));
            }
        }
    }
}

fn is_over(sandbox: &Sandbox, pass: &Pass) -> bool {
    let observed = pass.observed;
    let expiry = sandbox.spec.expires_at.as_ref().and_then(|time| time.parse().ok());
    let longest_start = pass.settings.start_timeout.saturating_add(AFTER_START_TIMEOUT);
    expiry.is_some_and(|expiry| observed.is_past(expiry, AFTER_EXPIRY))
        || (is_starting(sandbox) && observed.is_older(sandbox, longest_start))
        || !pass.is_taken(&sandbox.name_any())
}

fn is_starting(sandbox: &Sandbox) -> bool {
    sandbox.status.as_ref().is_some_and(|it| it.state == "Pending" && it.reason == "STARTING")
}

fn needs_pod(sandbox: &Sandbox) -> bool {
    let state = sandbox.status.as_ref().map(|status| status.state.as_str());
    !is_starting(sandbox) && !matches!(state, Some("Terminated" | "Failed"))
}
