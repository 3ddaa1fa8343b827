//! An agent's runtime: the sandbox pods of its node. The kubelet starts and removes them, and this
//! module writes nothing to Kubernetes.

mod logs;
mod startup;

use std::{
    collections::{BTreeMap, HashMap},
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, Pod};
use kube::{Client, ResourceExt, runtime::watcher};
use parking_lot::Mutex;
use sandgate_runtime::{
    Cause, Console, Error, Exit, Limits, Network, RecoveredSandbox, Runtime, Spec,
    pod::{Barriers, CgroupFinder, Container, RootfsSetup, Stage},
};
use serde_json::json;
use tokio::{sync::watch, task::spawn_blocking, time::timeout};

use crate::{cache::WatchCache, labels, pod};

/// The timeout for the kubelet to report how a container ended.
const STATUS_TIMEOUT: Duration = Duration::from_secs(10);
const KILL_TIMEOUT: Duration = Duration::from_secs(30);
const KILLED: i32 = 128 + 9;

pub(crate) struct PodsSettings {
    pub node: String,
    pub namespaces: Vec<String>,
    /// The runtime's state directory.
    pub dir: PathBuf,
    /// The directory that pods mount to get execd.
    pub share: PathBuf,
    pub roots: String,
    pub pids: u32,
}

pub(crate) struct Pods {
    watched: WatchCache<Pod>,
    node: String,
    namespaces: Vec<String>,
    /// A directory with a file for each prepared pod, which locates its container.
    marks: PathBuf,
    /// A directory with a file for each prepared pod that was never asked to start, which holds its
    /// variables.
    held: PathBuf,
    finder: Arc<CgroupFinder>,
    fitter: Arc<RootfsSetup>,
    barriers: Barriers,
    prepared: Mutex<HashMap<String, Prepared>>,
}

#[derive(Clone)]
struct Prepared {
    container: Arc<Container>,
    environment: BTreeMap<String, String>,
}

impl Pods {
    pub(crate) async fn start(client: Client, settings: PodsSettings) -> Result<Arc<Self>, Error> {
        let PodsSettings { node, namespaces, dir, share, roots, pids } = settings;
        let fitter = Arc::new(RootfsSetup::new(&dir, &share, &roots, pids)?);
        let marks = dir.join("prepared");
        let barriers = Barriers::new(&share).map_err(state_error)?;
        let held = dir.join("held");
        [&marks, &held].into_iter().try_for_each(fs::create_dir_all).map_err(state_error)?;
        let ours = watcher::Config::default().labels(&labels::having_role(labels::SANDBOX));
        let watched =
            WatchCache::start(&client, &namespaces, ours.fields(&format!("spec.nodeName={node}")))
                .await;
        let finder = Default::default();
        let prepared = Default::default();
        Ok(Arc::new(Self {
            watched,
            node,
            namespaces,
            marks,
            held,
            finder,
            fitter,
            barriers,
            prepared,
        }))
    }

    pub(crate) fn all(&self) -> Vec<Arc<Pod>> {
        self.watched.all()
    }

    /// If pods of two namespaces have this name, the older one wins: the newer may be an
    /// impersonation.
    pub(crate) fn get(&self, id: &str) -> Option<Arc<Pod>> {
        let named = self.namespaces.iter().filter_map(|namespace| self.watched.get(namespace, id));
        named.min_by_key(|pod| pod.creation_timestamp())
    }

    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.watched.changes()
    }

    /// What a prepared pod's entrypoint gets over the container's own variables.
    pub(crate) fn environment(&self, id: &str) -> BTreeMap<String, String> {
        self.prepared.lock().get(id).map(|pod| pod.environment.clone()).unwrap_or_default()
    }

    /// Marks the pod as started. From now on, an agent that restarts ends the pod unless it has a
    /// record.
    pub(crate) fn note_start(&self, id: &str) -> Result<(), Error> {
        remove(&self.held.join(id))
    }

    fn container(&self, id: &str) -> Result<Arc<Container>, Error> {
        let container = self.prepared.lock().get(id).map(|pod| pod.container.clone());
        container.ok_or_else(|| Error::Unavailable("the sandbox's container is not running".into()))
    }

    fn network(&self, id: &str, container: &Container) -> Result<Network, Error> {
        let addresses = || self.get(id).map(|pod| pod::addresses(&pod)).unwrap_or_default();
        let own_stack = (!container.place.is_execd).then(addresses);
        Ok(Network { namespace: container.network()?, own_stack })
    }

    fn barrier_file(&self, id: &str) -> Option<PathBuf> {
        pod::barrier_file(&*self.get(id)?).map(Path::to_owned)
    }

    /// Records the sandbox's container, and sets up its files.
    async fn adopt(&self, id: &str, container: Container) -> Result<(), Error> {
        let container = Arc::new(container);
        let place =
            serde_json::to_vec(&container.place).map_err(|error| state_error(error.into()))?;
        fs::write(self.marks.join(id), place).map_err(state_error)?;
        let mut prepared = Prepared { container: container.clone(), environment: BTreeMap::new() };
        self.prepared.lock().insert(id.to_owned(), prepared.clone());
        // In a pod with a barrier the image's code may be running, so freeze it while its files are
        // set up.
        let freezes = container.place.is_execd && self.barrier_file(id).is_some();
        if freezes {
            container.set_frozen(true).await?;
        }
        let fitter = self.fitter.clone();
        let subject = container.clone();
        let fitted = spawn_blocking(move || fitter.fit(&subject)).await;
        prepared.environment = fitted.map_err(|error| state_error(error.into()))??;
        if freezes {
            container.set_frozen(false).await?;
        }
        fs::write(self.held.join(id), json!(prepared.environment).to_string())
            .map_err(state_error)?;
        self.prepared.lock().insert(id.to_owned(), prepared);
        Ok(())
    }

    async fn check_targets(&self, id: &str, barrier: Container) -> Result<(), Error> {
        let targets = self.get(id).map(|pod| pod::mount_targets(&pod)).unwrap_or_default();
        let fitter = self.fitter.clone();
        let checked = spawn_blocking(move || fitter.check_targets(&barrier, &targets)).await;
        checked.map_err(|error| state_error(error.into()))?
    }

    /// Resolves when the pod's status says how it ended, or it is being deleted.
    async fn reported_exit(&self, id: &str) -> Exit {
        let mut changes = self.changes();
        loop {
            let pod = self.get(id).filter(|pod| pod.metadata.deletion_timestamp.is_none());
            // The kubelet fails a pod with a reason of its own only when it evicts or rejects it.
            let pod =
                pod.filter(|pod| pod.status.as_ref().is_none_or(|status| status.reason.is_none()));
            let Some(pod) = pod else { return Exit { code: None, cause: Cause::Removed } };
            if let Some(ContainerStateTerminated { exit_code, reason, .. }) = terminated(&pod) {
                // The kubelet also reports OOMKilled when the kernel killed only a child process.
                let is_out_of_memory =
                    *exit_code == KILLED && reason.as_deref() == Some("OOMKilled");
                let cause = if is_out_of_memory { Cause::OutOfMemory } else { Cause::Ended };
                return Exit { code: u8::try_from(*exit_code).ok(), cause };
            }
            let _ = changes.changed().await;
        }
    }
}

#[async_trait]
impl Runtime for Pods {
    fn name(&self) -> &'static str {
        "kubernetes"
    }

    fn divides_the_node(&self) -> bool {
        true
    }

    async fn await_scheduled(&self, id: &str) {
        if self.container(id).is_err() {
            // `create` meets the same failure, and reports it.
            let _ = self.await_container(id, &[Stage::Barrier, Stage::Sandbox]).await;
        }
    }

    async fn create(&self, Spec { id, .. }: &Spec) -> Result<Network, Error> {
        if let Ok(container) = self.container(id) {
            return self.network(id, &container);
        }
        let (stage, container) =
            self.await_container(id, &[Stage::Barrier, Stage::Sandbox]).await?;
        let network = self.network(id, &container)?;
        match stage {
            Stage::Barrier => self.check_targets(id, container).await?,
            Stage::Sandbox => self.adopt(id, container).await?,
        }
        Ok(network)
    }

    /// The pod is filtered by now, so its barrier may be lifted.
    async fn start(&self, Spec { id, .. }: &Spec) -> Result<Console, Error> {
        if self.container(id).is_err() {
            let lifted = self.barrier_file(id).map(|file| self.barriers.lift(&file));
            let _lifted = lifted.transpose().map_err(state_error)?;
            let (_, container) = self.await_container(id, &[Stage::Sandbox]).await?;
            self.adopt(id, container).await?;
        }
        Ok(Console::None)
    }

    async fn wait(&self, id: &str) -> Exit {
        let container = self.container(id).ok();
        let unreported = async {
            if let Some(container) = &container {
                container.ended().await;
            }
            tokio::time::sleep(STATUS_TIMEOUT).await;
        };
        tokio::select! {
            exit = self.reported_exit(id) => exit,
            () = unreported => Exit::default(),
        }
    }

    async fn set_paused(&self, id: &str, paused: bool) -> Result<(), Error> {
        self.container(id)?.set_frozen(paused).await
    }

    async fn set_limits(&self, id: &str, limits: Limits) -> Result<(), Error> {
        self.container(id)?.limit(limits)
    }

    async fn output(&self, id: &str, most: u64) -> Vec<u8> {
        let Some(pod) = self.get(id) else { return Vec::new() };
        spawn_blocking(move || logs::tail(&pod, most)).await.unwrap_or_default()
    }

    async fn identifiers(&self, id: &str) -> BTreeMap<String, String> {
        let pod = self.get(id).map(|pod| format!("{}/{id}", pod.namespace().unwrap_or_default()));
        let pid = self.container(id).ok().map(|container| container.place.pid.to_string());
        let all = [("node", Some(self.node.clone())), ("pod", pod), ("pid", pid)];
        all.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
    }

    /// A pod is never restarted, so one whose container was killed cannot be claimed again.
    async fn destroy(&self, id: &str) -> Result<(), Error> {
        if let Ok(container) = self.container(id) {
            let killed = timeout(KILL_TIMEOUT, container.kill()).await;
            killed.map_err(|_| Error::Unavailable("the sandbox's processes do not end".into()))?;
        }
        self.prepared.lock().remove(id);
        remove(&self.held.join(id)).and_then(|()| remove(&self.marks.join(id)))
    }

    async fn recover(&self) -> Result<Vec<RecoveredSandbox>, Error> {
        let mut found = Vec::new();
        for mark in fs::read_dir(&self.marks).map_err(state_error)? {
            let mark = mark.map_err(state_error)?;
            let id = mark.file_name().to_string_lossy().into_owned();
            let place = serde_json::from_slice(&fs::read(mark.path()).map_err(state_error)?);
            let container = place.ok().and_then(Container::open).map(Arc::new);
            let held = fs::read(self.held.join(&id)).ok().filter(|_| container.is_some());
            let environment = held.and_then(|json| serde_json::from_slice(&json).ok());
            // A pod that was never started, as in a pool, is not reported, and is prepared again.
            if environment.is_none() {
                found.push(RecoveredSandbox { id: id.clone(), running: container.is_some() });
            }
            let environment = environment.unwrap_or_default();
            let prepared = container.map(|container| (id, Prepared { container, environment }));
            self.prepared.lock().extend(prepared);
        }
        Ok(found)
    }
}

fn terminated(pod: &Pod) -> Option<&ContainerStateTerminated> {
    pod::container(pod)?.terminated.as_ref()
}

fn remove(file: &Path) -> Result<(), Error> {
    match fs::remove_file(file) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(state_error(error)),
        _ => Ok(()),
    }
}

fn state_error(source: io::Error) -> Error {
    Error::System { doing: "keep the node's state", source: source.into() }
}
