//! The memory limit of a pod that asks for none.

use k8s_openapi::{
    api::core::v1::{PodSpec, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};
use sandgate_server::memory_bytes;

const MEMORY: &str = "memory";

/// The default is a ceiling and no reservation: it does not change where the pod fits.
pub(super) fn limit_by_default(spec: &mut PodSpec, bytes: u64) {
    let resources = spec.containers[0].resources.get_or_insert_default();
    if has_limit(resources) || spec.resources.as_ref().is_some_and(has_limit) {
        return;
    }
    // With no request, Kubernetes would reserve the whole limit.
    let requests = resources.requests.get_or_insert_default();
    let request = requests.entry(MEMORY.into()).or_insert_with(|| Quantity("0".into()));
    // It refuses a limit below the request.
    let bytes = bytes.max(memory_bytes(&request.0).unwrap_or_default());
    resources.limits.get_or_insert_default().insert(MEMORY.into(), Quantity(bytes.to_string()));
}

fn has_limit(resources: &ResourceRequirements) -> bool {
    resources.limits.as_ref().is_some_and(|limits| limits.contains_key(MEMORY))
}
