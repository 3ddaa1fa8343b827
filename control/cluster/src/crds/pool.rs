//! Pods that wait, enforced and with nothing running, to be claimed.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::{apis::meta::v1::Condition, util::intstr::IntOrString};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::any_object;

/// Warm pods for batches, and for create requests with extensions.poolRef.
#[derive(CustomResource, Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "sandbox.opensandbox.io", version = "v1alpha1", kind = "Pool")]
#[kube(namespaced, status = "PoolStatus")]
#[kube(printcolumn = r#"{"name": "Total", "type": "integer", "jsonPath": ".status.total"}"#)]
#[kube(
    printcolumn = r#"{"name": "Allocated", "type": "integer", "jsonPath": ".status.allocated"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Available", "type": "integer", "jsonPath": ".status.available"}"#
)]
#[kube(printcolumn = r#"{"name": "Updated", "type": "integer", "jsonPath": ".status.updated"}"#)]
#[kube(
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PoolSpec {
    /// A pod template with one container. An edit replaces the pods that nobody has claimed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub template: Option<Value>,
    pub capacity_spec: Capacity,
    /// Limits how many pods start at once.
    pub scale_strategy: Option<RateLimit>,
    /// Limits how much of the buffer a new template takes out at once.
    pub update_strategy: Option<RateLimit>,
    pub recycle_strategy: Option<Recycling>,
    // Kept so that they can be refused.
    #[serde(flatten)]
    pub unknown: BTreeMap<String, Value>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Capacity {
    /// With fewer unclaimed pods than this, more are made.
    pub buffer_min: usize,
    /// Unclaimed pods beyond this are deleted.
    pub buffer_max: usize,
    /// The least number of pods, claimed or not. It overrides bufferMax.
    pub pool_min: usize,
    /// The greatest number of pods, claimed or not. It overrides bufferMin.
    pub pool_max: usize,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RateLimit {
    /// A number of pods, or a percentage of the size that the pool should have. 25% if absent.
    pub max_unavailable: Option<IntOrString>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Recycling {
    /// Only Delete is accepted: a pod that was used never serves again.
    #[serde(rename = "type")]
    pub kind: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PoolStatus {
    pub observed_generation: i64,
    /// A digest of the pod that the template gives.
    pub revision: String,
    pub total: usize,
    /// How many pods are claimed.
    pub allocated: usize,
    /// How many can be claimed now.
    pub available: usize,
    /// How many are of this revision.
    pub updated: usize,
    /// Ready is true while the buffer is full and up to date, and otherwise says why it is not.
    pub conditions: Vec<Condition>,
}
