//! The observed state of one namespace. Each cache lags independently, also behind the controller's
//! own writes.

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
    cache::WatchCache,
    crds::{BatchSandbox, Pool, Sandbox},
    labels, pod,
};

pub(super) type Named<K> = BTreeMap<String, Arc<K>>;

/// Objects that are being deleted are left out.
#[derive(Default)]
pub(super) struct Observed {
    pub now: Timestamp,
    pub pods: Named<Pod>,
    pub sandboxes: Named<Sandbox>,
    pub batches: Named<BatchSandbox>,
    pub pools: Named<Pool>,
    pub limit_ranges: Vec<Arc<LimitRange>>,
    /// The nodes that have a ready agent.
    pub served: HashSet<String>,
}

impl Observed {
    pub(super) fn is_past(&self, moment: Timestamp, by: Duration) -> bool {
        Duration::try_from(self.now.duration_since(moment)).is_ok_and(|since| since >= by)
    }

    pub(super) fn is_older(&self, object: &impl Resource, than: Duration) -> bool {
        object.creation_timestamp().is_some_and(|created| self.is_past(created.0, than))
    }
}

pub(super) struct Caches {
    pods: WatchCache<Pod>,
    sandboxes: WatchCache<Sandbox>,
    batches: WatchCache<BatchSandbox>,
    pools: WatchCache<Pool>,
    limit_ranges: WatchCache<LimitRange>,
    changes: [watch::Receiver<()>; 4],
}

impl Caches {
    pub(super) async fn start(client: &Client, namespace: &str) -> Self {
        let namespaces = [namespace.to_owned()];
        let ours = Config::default().labels(&labels::having_role(labels::SANDBOX));
        let (pods, sandboxes, batches, pools, limit_ranges) = tokio::join!(
            WatchCache::start(client, &namespaces, ours),
            WatchCache::start(client, &namespaces, Config::default()),
            WatchCache::start(client, &namespaces, Config::default()),
            WatchCache::start(client, &namespaces, Config::default()),
            WatchCache::start(client, &namespaces, Config::default()),
        );
        let changes = [pods.changes(), sandboxes.changes(), batches.changes(), pools.changes()];
        Self { pods, sandboxes, batches, pools, limit_ranges, changes }
    }

    /// Resolves when a cache has changed since the last [`Self::observe`].
    pub(super) async fn changed(&mut self) {
        let _ = select_all(self.changes.iter_mut().map(|cache| Box::pin(cache.changed()))).await;
    }

    pub(super) fn observe(&mut self, agents: &WatchCache<Pod>) -> Observed {
        self.changes.iter_mut().for_each(watch::Receiver::mark_unchanged);
        let agents = agents.all();
        let ready = agents.iter().filter(|agent| pod::is_ready(agent));
        Observed {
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
