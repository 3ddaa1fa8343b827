//! Waits for a pod's container to run, or says why it will not.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use sandgate_runtime::{
    Error,
    pod::{Container, Stage},
};
use tokio::{task::spawn_blocking, time::sleep};

use super::Pods;
use crate::pod::{self, Failure, PullError};

/// How long the cache may take to show a pod that an API replica has seen.
const MAX_CACHE_LAG: Duration = Duration::from_secs(30);
/// The polling interval at first, and once the pod is slow, as when its image is being pulled.
const POLL_INTERVAL: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(200));
const SLOW_AFTER: Duration = Duration::from_secs(5);

impl Pods {
    /// Returns the first of `stages` that runs.
    pub(super) async fn await_container(
        &self,
        id: &str,
        stages: &'static [Stage],
    ) -> Result<(Stage, Container), Error> {
        let began = Instant::now();
        let mut is_seen = false;
        let mut looks = 0_u32;
        loop {
            match self.get(id).filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
                None if !is_seen && began.elapsed() < MAX_CACHE_LAG => {}
                None => return Err(Error::Unavailable("the sandbox's pod was deleted".into())),
                Some(pod) => {
                    is_seen = true;
                    if let Some(failure) = pod::failure(&pod) {
                        failure.log(id);
                        return Err(to_error(failure));
                    }
                    if pod::has_ended(&pod) {
                        return Err(Error::Unavailable("the pod's container has ended".into()));
                    }
                    let spec = pod.spec.as_ref();
                    if spec.is_some_and(|spec| spec.host_network == Some(true)) {
                        let cause = "a pod on the node's network has no link of its own to filter";
                        return Err(Error::Unavailable(cause.into()));
                    }
                    // An admission webhook may have added a container.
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
                    let finder = self.finder.clone();
                    let uid = pod.uid().unwrap_or_default();
                    looks += 1;
                    let look = move || {
                        let cgroup =
                            finder.find(&uid, running.is_some() || looks.is_multiple_of(16))?;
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
            sleep(if began.elapsed() < SLOW_AFTER { POLL_INTERVAL.0 } else { POLL_INTERVAL.1 })
                .await;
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

fn to_error(Failure { reason, message, pull, .. }: Failure) -> Error {
    match (pull, reason.as_str()) {
        (Some(PullError::Denied), _) => Error::ImageDenied(message),
        (Some(PullError::BadImage), _) => Error::BadImage(message),
        (Some(PullError::NotFound), _) => Error::UnknownImage(message),
        (Some(PullError::Unreachable), _) => Error::Pull(message),
        (None, "InvalidImageName" | "ErrImageNeverPull") => Error::UnknownImage(message),
        (None, "CreateContainerError" | "ImageInspectError") => Error::BadImage(message),
        (None, "CreateContainerConfigError" | "RunContainerError" | "StartError")
            if is_about_a_mount(&message) =>
        {
            Error::BadMount(message)
        }
        (None, _) => Error::Unavailable(format!("{reason}: {message}")),
    }
}

fn is_about_a_mount(message: &str) -> bool {
    let text = pod::prose(message);
    text.contains("mount") || text.contains("subpath")
}
