//! One namespace as the caches have it. Each cache lags on its own, behind our writes too.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::select_all;
use k8s_openapi::{
    api::core::v1::{LimitRange, Pod},
    jiff::Timestamp,
};
use kube::{Client, Resource, ResourceExt, runtime::watcher::Config};
use tokio::sync::watch;

use crate::{
    cache::Watched,
    crds::{BatchSandbox, Pool, Sandbox},
    labels, pod,
};

pub(super) type Named<K> = BTreeMap<String, Arc<K>>;

/// What is being deleted counts as gone.
#[derive(Default)]
pub(super) struct World {
    pub now: Timestamp,
    pub pods: Named<Pod>,
    pub sandboxes: Named<Sandbox>,
    pub batches: Named<BatchSandbox>,
    pub pools: Named<Pool>,
    pub limit_ranges: Vec<Arc<LimitRange>>,
    /// The nodes that have a ready agent.
    pub served: HashSet<String>,
}

impl World {
    pub(super) fn is_past(&self, moment: Timestamp, by: Duration) -> bool {
        Duration::try_from(self.now.duration_since(moment)).is_ok_and(|since| since >= by)
    }

    pub(super) fn is_older(&self, object: &impl Resource, than: Duration) -> bool {
        object.creation_timestamp().is_some_and(|created| self.is_past(created.0, than))
    }
}

pub(super) struct Caches {
    pods: Watched<Pod>,
    sandboxes: Watched<Sandbox>,
    batches: Watched<BatchSandbox>,
    pools: Watched<Pool>,
    limit_ranges: Watched<LimitRange>,
    changes: [watch::Receiver<()>; 4],
}

impl Caches {
    pub(super) async fn start(client: &Client, namespace: &str) -> Self {
        let namespaces = [namespace.to_owned()];
        let ours = Config::default().labels(&labels::having_role(labels::SANDBOX));
        let (pods, sandboxes, batches, pools, limit_ranges) = tokio::join!(
            Watched::start(client, &namespaces, ours),
            Watched::start(client, &namespaces, Config::default()),
            Watched::start(client, &namespaces, Config::default()),
            Watched::start(client, &namespaces, Config::default()),
            Watched::start(client, &namespaces, Config::default()),
        );
        let changes = [pods.changes(), sandboxes.changes(), batches.changes(), pools.changes()];
        Self { pods, sandboxes, batches, pools, limit_ranges, changes }
    }

    /// Resolves when something is newer than the last world.
    pub(super) async fn changed(&mut self) {
        let _ = select_all(self.changes.iter_mut().map(|cache| Box::pin(cache.changed()))).await;
    }

    pub(super) fn world(&mut self, agents: &Watched<Pod>) -> World {
        self.changes.iter_mut().for_each(watch::Receiver::mark_unchanged);
        let agents = agents.all();
        let ready = agents.iter().filter(|agent| pod::is_ready(agent));
        World {
            now: Timestamp::now(),
            pods: named(self.pods.all()),
            sandboxes: named(self.sandboxes.all()),
            batches: named(self.batches.all()),
            pools: named(self.pools.all()),
            limit_ranges: self.limit_ranges.all(),
            served: ready.filter_map(|agent| pod::node(agent)).map(String::from).collect(),
        }
    }
}

fn named<K: Resource>(objects: Vec<Arc<K>>) -> Named<K> {
    let live = objects.into_iter().filter(|object| object.meta().deletion_timestamp.is_none());
    live.map(|object| (object.name_any(), object)).collect()
}
