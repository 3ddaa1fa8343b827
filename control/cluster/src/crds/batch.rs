//! Many sandboxes in one resource. The reconciler writes the status, except for `nodes`, where
//! each agent writes its own entry.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::any_object;

/// A number of like sandboxes, claimed from a pool or made from a template.
#[derive(CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[kube(group = "sandbox.opensandbox.io", version = "v1alpha1", kind = "BatchSandbox")]
#[kube(plural = "batchsandboxes", shortname = "bsbx", namespaced, status = "BatchStatus")]
#[kube(printcolumn = r#"{"name": "Desired", "type": "integer", "jsonPath": ".spec.replicas"}"#)]
#[kube(printcolumn = r#"{"name": "Total", "type": "integer", "jsonPath": ".status.replicas"}"#)]
#[kube(printcolumn = r#"{"name": "Ready", "type": "integer", "jsonPath": ".status.ready"}"#)]
#[kube(printcolumn = r#"{"name": "Phase", "type": "string", "jsonPath": ".status.phase"}"#)]
#[kube(printcolumn = r#"{"name": "Expires", "type": "string", "jsonPath": ".spec.expireTime"}"#)]
#[kube(
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub(crate) struct BatchSpec {
    #[serde(default = "one")]
    #[schemars(range(max = 2_147_483_647))]
    pub replicas: u32,
    /// A Pool of the same namespace. Give either this or a template.
    pub pool_ref: Option<String>,
    /// A pod template with one container.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub template: Option<Value>,
    /// When the batch is deleted, with its sandboxes.
    #[schemars(extend("format" = "date-time"))]
    pub expire_time: Option<String>,
    /// Freezes every process of every member.
    pub pause: Option<bool>,
    /// The name of a policy file.
    pub policy: Option<String>,
    /// As in the API. With neither this nor a policy, members may reach the public internet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub network_policy: Option<Value>,
    /// Whether the members' endpoints need a token.
    #[serde(default)]
    pub secure_access: bool,
    // Kept so that they can be refused: a misspelt policy that was pruned would mean no policy.
    #[serde(flatten)]
    pub unknown: BTreeMap<String, Value>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct BatchStatus {
    pub observed_generation: i64,
    pub phase: Phase,
    /// How many members there are.
    pub replicas: usize,
    /// How many of them have an enforced pod.
    pub allocated: usize,
    /// How many of them run.
    pub ready: usize,
    /// Ready, Paused and PodFailed.
    pub conditions: Vec<Condition>,
    pub members: Vec<Member>,
    /// What each node's agent has done with its members.
    pub nodes: BTreeMap<String, NodeReport>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum Phase {
    #[default]
    Pending,
    Succeed,
    Pausing,
    Paused,
    Resuming,
    Failed,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Member {
    /// The id of the sandbox, and the name of its pod.
    pub name: String,
    /// Set once the pod is enforced, which hands it to that node's agent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct NodeReport {
    /// The generation of the spec that the agent has acted on.
    pub observed_generation: i64,
    pub running: BTreeSet<String>,
    pub paused: BTreeSet<String>,
    pub ended: BTreeMap<String, Termination>,
    /// Pods that another owner got first.
    pub refused: BTreeSet<String>,
    /// Why that generation is not in force, if it is not.
    pub problem: String,
    /// The terms that were last put in force.
    pub given: AppliedSpec,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct AppliedSpec {
    /// A digest of policy, networkPolicy and secureAccess.
    pub rules: String,
    pub paused: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct Termination {
    /// Terminated or Failed.
    pub state: String,
    pub reason: String,
    pub message: String,
}

impl BatchSandbox {
    pub(crate) fn members(&self) -> &[Member] {
        self.status.as_ref().map_or(&[], |status| &status.members)
    }

    pub(crate) fn report(&self, node: &str) -> Option<&NodeReport> {
        self.status.as_ref()?.nodes.get(node)
    }
}

fn one() -> u32 {
    1
}
