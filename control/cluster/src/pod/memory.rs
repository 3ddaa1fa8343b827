//! The default memory limit, for a pod that gets none from its template or its namespace.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::{
    api::core::v1::{LimitRange, Pod, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};
use sandgate_server::memory_bytes;

use crate::settings::Settings;

const MEMORY: &str = "memory";

/// What Sandgate adds to the pods of one namespace that ask for no memory limit.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct DefaultMemory {
    /// In bytes. `None` if the operator wants no default, or a LimitRange supplies one.
    limit: Option<u64>,
    /// The request, in bytes, that a LimitRange gives a container that has none.
    namespace_request: Option<u64>,
}

impl DefaultMemory {
    /// `ranges` are the LimitRanges of the namespace. The apiserver has already filled in their
    /// `default` from `max`, and their `defaultRequest` from `default` or `min`.
    pub(crate) fn new(settings: &Settings, ranges: &[Arc<LimitRange>]) -> Self {
        let mut this = Self { limit: settings.default_memory, namespace_request: None };
        let items = ranges.iter().filter_map(|range| range.spec.as_ref()).flat_map(|it| &it.limits);
        for item in items.filter(|item| item.type_ == "Container") {
            if memory(&item.default).is_some() {
                this.limit = None;
            }
            let request = memory(&item.default_request).map(bytes);
            this.namespace_request = this.namespace_request.max(request);
        }
        this
    }

    /// The limit reserves nothing, so it does not change which nodes the pod fits on.
    pub(crate) fn apply(self, pod: &mut Pod) {
        let Some(limit) = self.limit else { return };
        let spec = pod.spec.get_or_insert_default();
        let resources = spec.containers[0].resources.get_or_insert_default();
        if has_limit(resources) || spec.resources.as_ref().is_some_and(has_limit) {
            return;
        }
        // The request is always written: Kubernetes would copy a missing one from the limit, before
        // any LimitRange is applied.
        let default_request = Quantity(self.namespace_request.unwrap_or(0).to_string());
        let requests = resources.requests.get_or_insert_default();
        let request = requests.entry(MEMORY.into()).or_insert(default_request);
        // Kubernetes refuses a limit below the request.
        let limit = Quantity(limit.max(bytes(request)).to_string());
        resources.limits.get_or_insert_default().insert(MEMORY.into(), limit);
    }
}

fn has_limit(resources: &ResourceRequirements) -> bool {
    memory(&resources.limits).is_some()
}

fn memory(amounts: &Option<BTreeMap<String, Quantity>>) -> Option<&Quantity> {
    amounts.as_ref()?.get(MEMORY)
}

/// `memory_bytes` refuses amounts that are too small to be a sandbox's limit. Those are rounded up,
/// so that a request still meets a LimitRange's `min`.
fn bytes(amount: &Quantity) -> u64 {
    const SMALLEST_LIMIT: u64 = 16 << 20;
    memory_bytes(&amount.0).unwrap_or(SMALLEST_LIMIT)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::tests::settings;

    fn resources_under(item: Value) -> Value {
        let range = serde_json::from_value(json!({"spec": {"limits": [item]}})).unwrap();
        let pod = json!({"spec": {"containers": [{"name": "main"}]}});
        let mut pod: Pod = serde_json::from_value(pod).unwrap();
        DefaultMemory::new(&settings(), &[Arc::new(range)]).apply(&mut pod);
        json!(pod)["spec"]["containers"][0]["resources"].clone()
    }

    #[test]
    fn a_limit_range_s_memory_defaults_come_before_ours() {
        let with_limit = json!({"type": "Container", "default": {"memory": "512Mi"}});
        assert_eq!(resources_under(with_limit), Value::Null);
        assert_eq!(
            resources_under(json!({"type": "Container", "defaultRequest": {"memory": "64Mi"}})),
            json!({"requests": {"memory": "67108864"}, "limits": {"memory": "4294967296"}})
        );
        assert_eq!(
            resources_under(json!({"type": "Container", "default": {"cpu": "1"}})),
            json!({"requests": {"memory": "0"}, "limits": {"memory": "4294967296"}})
        );
    }
}
