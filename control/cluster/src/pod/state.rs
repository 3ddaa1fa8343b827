//! What a pod's status says about its sandbox.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{ContainerState, Pod, PodCondition};
use kube::ResourceExt;

use super::pull_error::{self, PullError};
use crate::labels;

/// The waiting reasons that mean a container cannot start, although the kubelet keeps trying.
const STUCK_REASONS: [&str; 8] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "ImageInspectError",
    "CreateContainerConfigError",
    "CreateContainerError",
    "RunContainerError",
];

/// Why a pod cannot start, or was ended from outside.
pub(crate) struct Failure {
    /// One word, as Kubernetes or the agent spells it.
    pub reason: String,
    /// It quotes no registry, and so may be shown to callers.
    pub message: String,
    /// Set for a failed pull.
    pub pull: Option<PullError>,
    /// The kubelet's own message about a failed pull.
    private_message: Option<String>,
}

impl Failure {
    /// Logs what `message` leaves out.
    pub(crate) fn log(&self, pod: &str) {
        if let Some(message) = &self.private_message {
            pull_error::log(pod, message);
        }
    }
}

/// Whether the pod is enforced, alive and not being deleted. It may already have an owner.
///
/// The agent has heard from execd, so this does not wait for the kubelet, which can take a second
/// longer to report that the container runs.
pub(crate) fn is_available(pod: &Pod) -> bool {
    condition(pod, labels::ENFORCED).is_some_and(|enforced| enforced.status == "True")
        && pod.metadata.deletion_timestamp.is_none()
        && !has_ended(pod)
}

/// Whether the pod has stopped, or can never start.
pub(crate) fn has_ended(pod: &Pod) -> bool {
    matches!(phase(pod), Some("Succeeded" | "Failed"))
        || container(pod).is_some_and(|state| state.terminated.is_some())
        || unenforceable(pod).is_some()
}

/// A container's own exit is not a failure.
pub(crate) fn failure(pod: &Pod) -> Option<Failure> {
    let (reason, message) = reported_failure(pod)?;
    if !matches!(reason.as_str(), "ErrImagePull" | "ImagePullBackOff") {
        return Some(Failure { reason, message, pull: None, private_message: None });
    }
    let private_message = current(pod).and_then(|state| state.waiting.as_ref()?.message.clone());
    let error = PullError::classify(private_message.as_deref().unwrap_or_default());
    let image = pod.spec.as_ref().and_then(|spec| spec.containers.first()?.image.as_deref());
    let image = image.unwrap_or("the image");
    let message = format!("cannot pull {image}: {error}; Sandgate's log has the kubelet's message");
    Some(Failure { reason, message, pull: Some(error), private_message })
}

/// The reason and the message, as they are in the pod's status.
fn reported_failure(pod: &Pod) -> Option<(String, String)> {
    let told = |reason: &Option<String>, message: &Option<String>| {
        Some((reason.clone()?, message.clone().unwrap_or_default()))
    };
    if let Some(enforced) = unenforceable(pod) {
        // The agent also fails the gate of a pod that the kubelet cannot start. Use the kubelet's
        // reason with the agent's message.
        let waiting = current(pod).and_then(|state| state.waiting.as_ref()?.reason.clone());
        let reason = waiting.filter(|reason| STUCK_REASONS.contains(&reason.as_str()));
        let reason = reason.or(enforced.reason.clone()).or(Some("NotEnforced".into()));
        return told(&reason, &enforced.message);
    }
    let status = pod.status.as_ref()?;
    if phase(pod) == Some("Failed") && status.reason.is_some() {
        return told(&status.reason, &status.message);
    }
    let state = current(pod)?;
    match (&state.waiting, &state.terminated) {
        (Some(waiting), _) if waiting.message.as_deref().is_some_and(pull_error::may_pass) => None,
        (Some(waiting), _) if STUCK_REASONS.contains(&waiting.reason.as_deref()?) => {
            told(&waiting.reason, &waiting.message)
        }
        (_, Some(ended)) if ended.reason.as_deref() == Some("StartError") => {
            told(&ended.reason, &ended.message)
        }
        _ => None,
    }
}

/// The scheduler's message, while no node can take it.
pub(crate) fn unschedulable(pod: &Pod) -> Option<&str> {
    condition(pod, "PodScheduled").filter(|placed| placed.status == "False")?.message.as_deref()
}

/// Empty if nothing is to run but execd.
pub(crate) fn entrypoint(pod: &Pod) -> Vec<String> {
    let words = pod.annotations().get(labels::ENTRYPOINT);
    words.and_then(|words| serde_json::from_str(words).ok()).unwrap_or_default()
}

pub(crate) fn node(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub(crate) fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

fn unenforceable(pod: &Pod) -> Option<&PodCondition> {
    condition(pod, labels::ENFORCED).filter(|enforced| enforced.status == "False")
}

fn phase(pod: &Pod) -> Option<&str> {
    pod.status.as_ref()?.phase.as_deref()
}

pub(crate) fn container(pod: &Pod) -> Option<&ContainerState> {
    pod.status.as_ref()?.container_statuses.as_ref()?.first()?.state.as_ref()
}

/// The state of the barrier, the pod's only init container.
pub(crate) fn barrier(pod: &Pod) -> Option<&ContainerState> {
    pod.status.as_ref()?.init_container_statuses.as_ref()?.first()?.state.as_ref()
}

/// The barrier's state until that has been passed, and then the sandbox container's.
fn current(pod: &Pod) -> Option<&ContainerState> {
    let is_ahead = |state: &&ContainerState| {
        state.terminated.as_ref().is_none_or(|ended| ended.exit_code != 0)
    };
    barrier(pod).filter(is_ahead).or_else(|| container(pod))
}

pub(crate) fn is_ready(pod: &Pod) -> bool {
    condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
}

pub(crate) fn address(pod: &Pod) -> Option<IpAddr> {
    pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()
}

/// One for each family that the pod has.
pub(crate) fn addresses(pod: &Pod) -> Vec<IpAddr> {
    let listed = pod.status.iter().flat_map(|status| status.pod_ips.iter().flatten());
    listed.filter_map(|listed| listed.ip.parse().ok()).collect()
}
