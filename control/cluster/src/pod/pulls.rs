//! A pod's `imagePullPolicy`. By default the kubelet hands a cached image to any pod that names it,
//! whoever's credentials pulled it.

use k8s_openapi::api::core::v1::PodSpec;

use crate::settings::Settings;

const ALWAYS: &str = "Always";

/// With tenants, each pod must show the registry that it may have its images, whatever its template
/// says. The operator's `image_pull_policy` lifts that for the operator's namespace alone.
pub(super) fn set_policy(spec: &mut PodSpec, namespace: &str, settings: &Settings) {
    let is_exempt = namespace == settings.namespace && settings.image_pull_policy.is_some();
    if !settings.tenants.is_empty() && !is_exempt {
        return always(spec);
    }
    for container in &mut spec.containers {
        if container.image_pull_policy.is_none() {
            container.image_pull_policy.clone_from(&settings.image_pull_policy);
        }
    }
}

/// Makes the kubelet ask the registry for each of the pod's images, even if the node has it.
pub(crate) fn always(spec: &mut PodSpec) {
    let containers = spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten());
    let volumes = spec.volumes.iter_mut().flatten().filter_map(|volume| volume.image.as_mut());
    (containers.map(|container| &mut container.image_pull_policy))
        .chain(volumes.map(|image| &mut image.pull_policy))
        .for_each(|policy| *policy = Some(ALWAYS.into()));
}
