//! Waits for a pod's container to run, or says why it will not.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use sandgate_runtime::{
    Error,
    guest::{Container, Stage},
};
use tokio::{task::spawn_blocking, time::sleep};

use super::Pods;
use crate::pod;

/// For the watch to show a pod that an API replica has seen.
const LONGEST_LAG: Duration = Duration::from_secs(30);
/// The pause between looks, at first and when the pod is slow, as when its image is being pulled.
const PAUSE: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(200));
const SLOW: Duration = Duration::from_secs(5);

impl Pods {
    /// Returns the first of `stages` that runs.
    pub(super) async fn await_container(
        &self,
        id: &str,
        stages: &'static [Stage],
    ) -> Result<(Stage, Container), Error> {
        let (began, mut is_seen, mut looks) = (Instant::now(), false, 0_u32);
        loop {
            match self.get(id).filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
                None if !is_seen && began.elapsed() < LONGEST_LAG => {}
                None => return Err(Error::Unavailable("the sandbox's pod was deleted".into())),
                Some(pod) => {
                    is_seen = true;
                    if let Some((reason, message)) = pod::failure(&pod) {
                        return Err(explain(&reason, message));
                    }
                    if pod::has_ended(&pod) {
                        return Err(Error::Unavailable("the pod's container has ended".into()));
                    }
                    let spec = pod.spec.as_ref();
                    if spec.is_some_and(|spec| spec.host_network == Some(true)) {
                        let cause = "a pod on the node's network has no link of its own to filter";
                        return Err(Error::Unavailable(cause.into()));
                    }
                    // An admission webhook may have added one.
                    let ours = 1 + usize::from(pod::barrier_file(&pod).is_some());
                    if spec.is_some_and(|spec| {
                        spec.containers.len() + spec.init_containers.iter().flatten().count() > ours
                    }) {
                        let cause = "the pod has another container, which nothing holds back until it is filtered";
                        return Err(Error::Unavailable(cause.into()));
                    }
                    let running = stages.iter().copied().find(|stage| is_running(&pod, *stage));
                    let hidden = running
                        .filter(|_| spec.is_some_and(|spec| spec.runtime_class_name.is_some()));
                    let (finder, uid) = (self.finder.clone(), pod.uid().unwrap_or_default());
                    looks += 1;
                    let look = move || {
                        let cgroup = finder.find(&uid, running.is_some() || looks % 16 == 0)?;
                        let seen =
                            stages.iter().find_map(|stage| Some((*stage, cgroup.execd(*stage)?)));
                        seen.or_else(|| Some((hidden?, cgroup.networked()?)))
                    };
                    if let Ok(Some((stage, place))) = spawn_blocking(look).await
                        && let Some(container) = Container::open(place)
                    {
                        return Ok((stage, container));
                    }
                }
            }
            sleep(if began.elapsed() < SLOW { PAUSE.0 } else { PAUSE.1 }).await;
        }
    }
}

fn is_running(pod: &Pod, stage: Stage) -> bool {
    let state = match stage {
        Stage::Barrier => pod::barrier(pod),
        Stage::Sandbox => pod::container(pod),
    };
    state.is_some_and(|state| state.running.is_some())
}

/// The kubelet has one reason for every failed pull, so the registry's words must tell them apart.
fn explain(reason: &str, message: String) -> Error {
    // What is quoted, or has a slash, is a name or an address, and may say anything.
    let unquoted = message.split('"').step_by(2).flat_map(str::split_whitespace);
    let lower =
        Vec::from_iter(unquoted.filter(|word| !word.contains('/'))).join(" ").to_lowercase();
    let says = |words: &[&str]| words.iter().any(|word| lower.contains(word));
    match reason {
        "InvalidImageName" | "ErrImageNeverPull" => Error::UnknownImage(message),
        "ErrImagePull" | "ImagePullBackOff" => {
            if says(&["unauthorized", "authorization", "denied", "forbidden", "no basic auth"]) {
                Error::ImageDenied(message)
            } else if says(&["digest", "extract", "no match for platform", "unexpected commit"]) {
                Error::BadImage(message)
            } else if says(&["not found", "manifest unknown"]) {
                Error::UnknownImage(message)
            } else {
                Error::Pull(message)
            }
        }
        "CreateContainerError" | "ImageInspectError" => Error::BadImage(message),
        "CreateContainerConfigError" | "RunContainerError" | "StartError"
            if says(&["mount", "subpath"]) =>
        {
            Error::BadMount(message)
        }
        _ => Error::Unavailable(format!("{reason}: {message}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_s_name_does_not_decide_why_its_pull_failed() {
        let name = "registry.example/extract:denied";
        let of =
            |cause| explain("ErrImagePull", format!("failed to pull {name:?}: {name}: {cause}"));
        assert!(matches!(of("not found"), Error::UnknownImage(_)));
        assert!(matches!(of("401 Unauthorized"), Error::ImageDenied(_)));
        assert!(matches!(of("connection refused"), Error::Pull(_)));
    }
}
