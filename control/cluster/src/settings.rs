//! The `[kubernetes]` settings, and the namespace of each tenant.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use k8s_openapi::api::core::v1::PodTemplateSpec;
use sandgate_runtime::Mount;

#[derive(Debug, Clone)]
pub struct Settings {
    /// The namespace of the operator's own sandboxes.
    pub namespace: String,
    /// The namespace of each tenant, by the tenant's name. No two share one.
    pub tenants: BTreeMap<String, String>,
    /// The directory of each node in which its agent keeps execd.
    pub share: PathBuf,
    /// The runtime class of pods whose template names none.
    pub runtime_class: Option<String>,
    pub image_pull_policy: Option<String>,
    /// Whether the web lanes and DNS leave through a pod's own link, and not from its node.
    pub leaves_as_pod: bool,
    /// The template for pods that the API or a `[[pool]]` makes.
    pub template: PodTemplateSpec,
    /// The mounts that every sandbox gets.
    pub mounts: Vec<Mount>,
    /// The memory limit, in bytes, of a pod that gets none from its template or a LimitRange.
    pub default_memory: Option<u64>,
    /// How long a pod may take to be scheduled, pulled and enforced.
    pub start_timeout: Duration,
}

impl Settings {
    /// Every namespace that holds sandboxes.
    pub(crate) fn namespaces(&self) -> Vec<String> {
        [&self.namespace].into_iter().chain(self.tenants.values()).cloned().collect()
    }

    pub(crate) fn namespace_of(&self, tenant: Option<&str>) -> &str {
        tenant.and_then(|name| self.tenants.get(name)).unwrap_or(&self.namespace)
    }

    pub(crate) fn tenant_in(&self, namespace: &str) -> Option<&str> {
        self.tenants.iter().find(|(_, own)| *own == namespace).map(|(name, _)| name.as_str())
    }
}
