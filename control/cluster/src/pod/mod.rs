//! Builds a sandbox's pod, and reads its status. The pod's one container runs only execd, which
//! holds back the entrypoint, so no code of the image runs before the node's agent filters the pod.

mod barrier;
pub(crate) mod group;
mod memory;
mod pull_error;
pub(crate) mod pulls;
mod state;
mod strict;
#[cfg(test)]
pub(crate) mod tests;
mod validate;
mod volumes;

pub(crate) use barrier::{barrier_file, hide_execd, mount_targets};
use k8s_openapi::{
    api::core::v1::{
        Capabilities, Container, HostPathVolumeSource, Pod, PodDNSConfigOption, PodReadinessGate,
        PodSpec, PodTemplateSpec, ResourceRequirements, SeccompProfile, Sysctl, Volume,
        VolumeMount,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube::{ResourceExt, api::ObjectMeta};
pub(crate) use memory::DefaultMemory;
pub(crate) use pull_error::{PullError, prose};
use sandgate_egress::POD_EDGE_ADDRESS;
use sandgate_gateway::EXECD_PORT;
use sandgate_runtime::Limits;
use sandgate_runtime::pod as pod_runtime;
use sandgate_server::{InvalidAmount, cpu_millis, memory_bytes};
use serde_json::json;
pub(crate) use state::{
    Failure, address, addresses, barrier, condition, container, entrypoint, failure, has_ended,
    is_available, is_ready, node, unschedulable,
};
pub(crate) use strict::read;
pub(crate) use volumes::{claim_name, mount};

use crate::{error::FieldError, labels, settings::Settings};

/// With a sandbox's id, the name of the Secret that holds its vault.
const VAULT_PREFIX: &str = "sandgate-vault-";

const CONTAINER: &str = "sandbox";
const EXECD_VOLUME: &str = "sandgate-execd";
/// A sandbox cannot be moved, so neither autoscaler may evict it. A template can say otherwise.
const AGAINST_EVICTION: [(&str, &str); 2] = [
    ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
    ("karpenter.sh/do-not-disrupt", "true"),
];
/// With no grace period, the Pod object would be deleted before its processes had ended.
const GRACE_SECONDS: i64 = 1;

impl Settings {
    /// Refuses a template from which no pod could be made.
    pub fn with_template(self, template: &serde_json::Value) -> Result<Self, FieldError> {
        let template = read(template)?;
        let settings = Self { template, ..self };
        let trial = self::template(&settings, "image", <_>::default());
        build(&trial, "name", &settings.namespace, &settings)?;
        Ok(settings)
    }
}

/// Validates a template and builds a pod from it. The caller adds the owner, the default memory
/// limit and any other label of Sandgate's.
pub(crate) fn build(
    template: &PodTemplateSpec,
    name: &str,
    namespace: &str,
    settings: &Settings,
) -> Result<Pod, FieldError> {
    validate::template(template)?;
    let given = template.metadata.clone().unwrap_or_default();
    let mut spec = template.spec.clone().unwrap_or_default();
    let container = &mut spec.containers[0];
    let entrypoint = [container.command.take(), container.args.take()];
    let entrypoint: Vec<String> = entrypoint.into_iter().flatten().flatten().collect();
    hold(container);
    pulls::set_policy(&mut spec, namespace, settings);
    gate(&mut spec, settings);

    let metadata = ObjectMeta {
        name: Some(name.to_owned()),
        namespace: Some(namespace.to_owned()),
        labels: given.labels,
        annotations: given.annotations,
        ..ObjectMeta::default()
    };
    let mut pod = Pod { metadata, spec: Some(spec), status: None };
    pod.labels_mut().insert(labels::ROLE.into(), labels::SANDBOX.into());
    pod.annotations_mut().insert(labels::ENTRYPOINT.into(), json!(entrypoint).to_string());
    for (key, value) in AGAINST_EVICTION {
        pod.annotations_mut().entry(key.into()).or_insert_with(|| value.into());
    }
    Ok(pod)
}

/// The operator's template, with this image and these limits. A pod has no field for a limit on
/// processes, so its agent sets that.
pub(crate) fn template(settings: &Settings, image: &str, limits: Limits) -> PodTemplateSpec {
    let mut template = settings.template.clone();
    let containers = &mut template.spec.get_or_insert_default().containers;
    if containers.is_empty() {
        containers.push(Container::default());
    }
    containers[0].image = Some(image.to_owned());
    let resources = containers[0].resources.get_or_insert_default();
    if let Some(millis) = limits.cpu_millis {
        limit(resources, "cpu", format!("{millis}m"), cpu_millis);
    }
    if let Some(bytes) = limits.memory_bytes {
        limit(resources, "memory", bytes.to_string(), memory_bytes);
    }
    template
}

/// The name of the Secret that holds a sandbox's vault.
pub(crate) fn vault_name(id: &str) -> String {
    format!("{VAULT_PREFIX}{id}")
}

/// The template's request stays, unless it is above the limit, which Kubernetes would refuse.
fn limit(
    resources: &mut ResourceRequirements,
    name: &str,
    amount: String,
    parse: fn(&str) -> Result<u64, InvalidAmount>,
) {
    if let Some(request) = resources.requests.as_mut().and_then(|requests| requests.get_mut(name))
        && parse(&request.0).ok() > parse(&amount).ok()
    {
        request.0.clone_from(&amount);
    }
    resources.limits.get_or_insert_default().insert(name.into(), Quantity(amount));
}

fn hold(container: &mut Container) {
    if container.name.is_empty() {
        container.name = CONTAINER.into();
    }
    container.command = Some(pod_runtime::held_command(EXECD_PORT, POD_EDGE_ADDRESS));
    container.volume_mounts.get_or_insert_default().push(VolumeMount {
        name: EXECD_VOLUME.into(),
        mount_path: pod_runtime::EXECD_DIR.into(),
        read_only: Some(true),
        ..VolumeMount::default()
    });

    let security = container.security_context.get_or_insert_default();
    let dropped = security.capabilities.take().and_then(|given| given.drop).unwrap_or_default();
    let is_dropped = |name: &str| {
        let mut dropped = dropped.iter().map(|word| word.to_ascii_uppercase());
        dropped.any(|word| word == "ALL" || word.trim_start_matches("CAP_") == name)
    };
    let ours = pod_runtime::CAPABILITIES.iter().map(|name| name.trim_start_matches("CAP_"));
    let kept = ours.filter(|name| !is_dropped(name)).map(String::from).collect();
    security.capabilities = Some(Capabilities { add: Some(kept), drop: Some(vec!["ALL".into()]) });
    security.allow_privilege_escalation = Some(false);
}

fn gate(spec: &mut PodSpec, settings: &Settings) {
    let gate = PodReadinessGate { condition_type: labels::ENFORCED.into() };
    spec.readiness_gates.get_or_insert_default().push(gate);
    spec.restart_policy = Some("Never".into());
    spec.termination_grace_period_seconds = Some(GRACE_SECONDS);
    spec.automount_service_account_token = Some(false);
    spec.enable_service_links = Some(false);
    if spec.runtime_class_name.is_none() {
        spec.runtime_class_name.clone_from(&settings.runtime_class);
    }
    // `Directory` must already exist, so the pod waits on a node where no agent has ever run.
    let path = settings.share.to_string_lossy().into_owned();
    spec.volumes.get_or_insert_default().push(Volume {
        name: EXECD_VOLUME.into(),
        host_path: Some(HostPathVolumeSource { path, type_: Some("Directory".into()) }),
        ..Volume::default()
    });

    // The operator's choice of a user namespace holds for every template.
    if settings.template.spec.as_ref().is_some_and(|spec| spec.host_users == Some(false)) {
        spec.host_users = Some(false);
    }
    // In a user namespace the kernel refuses a group that is not mapped.
    let groups = if spec.host_users == Some(false) { "0 65535" } else { "0 2147483647" };
    // The other runtimes set these too. Kubernetes counts both as safe.
    let sysctls =
        [("net.ipv4.ip_unprivileged_port_start", "0"), ("net.ipv4.ping_group_range", groups)];

    let security = spec.security_context.get_or_insert_default();
    security.seccomp_profile =
        Some(SeccompProfile { type_: "RuntimeDefault".into(), localhost_profile: None });
    security.sysctls =
        Some(sysctls.map(|(name, value)| Sysctl { name: name.into(), value: value.into() }).into());
    // With the default `ndots:5`, most public names would first be tried in each search domain, and
    // each try would be logged as a denial. A Service is still found as `name` and
    // `name.namespace`.
    let options = spec.dns_config.get_or_insert_default().options.get_or_insert_default();
    if options.iter().all(|option| option.name.as_deref() != Some("ndots")) {
        options.push(PodDNSConfigOption { name: Some("ndots".into()), value: Some("2".into()) });
    }
}
