//! Keeps an image's code from running in execd's place before the pod is filtered.
//!
//! The container runtime follows an image's links when it mounts a volume, so an image can have a
//! volume cover any path that it knows. execd is therefore run from a random path. That is not enough
//! if another sandbox shares the volume: it can watch the mount point appear there, and plant a
//! program. Such a pod also gets a barrier, an init container that has no volume at any path that
//! the image knows, and ends only once the pod is filtered.

use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::{Container, Pod, Volume, VolumeMount};
use sandgate_runtime::pod as pod_runtime;
use sandgate_server::new_id;

use super::EXECD_VOLUME;

const BARRIER: &str = "sandgate-barrier";

/// Moves execd to a random path, and adds a barrier if a volume may be shared. Call it on each pod
/// that is created, after its last volume was added.
pub(crate) fn hide_execd(pod: &mut Pod) {
    let dir = format!("{}{}", pod_runtime::SECRET_DIR, new_id());
    let spec = pod.spec.get_or_insert_default();
    let Some(container) = spec.containers.first_mut() else { return };
    if let Some(program) = container.command.iter_mut().flatten().next() {
        *program = format!("{dir}/execd");
    }
    container.volume_mounts.get_or_insert_default().push(VolumeMount {
        name: EXECD_VOLUME.into(),
        mount_path: dir.clone(),
        read_only: Some(true),
        ..VolumeMount::default()
    });
    if spec.volumes.iter().flatten().any(may_be_shared) {
        spec.init_containers = Some(vec![barrier_for(container, &dir)]);
    }
}

/// The file that the pod's barrier waits for, if it has one.
pub(crate) fn barrier_file(pod: &Pod) -> Option<&Path> {
    let mut early = pod.spec.as_ref()?.init_containers.iter().flatten();
    early.find(|container| container.name == BARRIER)?.command.as_ref()?.last().map(Path::new)
}

/// Where the sandbox's container has volumes other than execd's.
pub(crate) fn mount_targets(pod: &Pod) -> Vec<PathBuf> {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let mounts = containers.flat_map(|container| container.volume_mounts.iter().flatten());
    mounts
        .filter(|mount| mount.name != EXECD_VOLUME)
        .map(|mount| (&mount.mount_path).into())
        .collect()
}

fn may_be_shared(volume: &Volume) -> bool {
    volume.name != EXECD_VOLUME
        && (volume.host_path.is_some()
            || volume.persistent_volume_claim.is_some()
            || volume.ephemeral.is_some())
}

/// The barrier has the container's resources, so that the pod's effective requests do not change.
fn barrier_for(container: &Container, dir: &str) -> Container {
    let mount = |(number, given): (usize, &VolumeMount)| {
        if given.name == EXECD_VOLUME {
            return Some(given.clone());
        }
        // The kubelet reports a bad subPath of the first container at once, and of a later one only
        // after its next retry, ten seconds on.
        let mount_path = format!("{dir}-{number}");
        given.sub_path.is_some().then(|| VolumeMount {
            mount_path,
            read_only: Some(true),
            ..given.clone()
        })
    };
    let mounts = container.volume_mounts.iter().flatten().enumerate().filter_map(mount);
    Container {
        name: BARRIER.into(),
        command: Some(pod_runtime::barrier_command(dir, &new_id())),
        image: container.image.clone(),
        image_pull_policy: container.image_pull_policy.clone(),
        resources: container.resources.clone(),
        security_context: container.security_context.clone(),
        volume_mounts: Some(mounts.collect()),
        ..Container::default()
    }
}
