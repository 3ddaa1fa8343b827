//! A cache of one kind of object in several namespaces. Watching each on its own needs no right
//! over the whole cluster.

use std::{collections::HashMap, fmt::Debug, pin::pin, sync::Arc, time::Duration};

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, Resource, ResourceExt,
    core::{DeserializeGuard, NamespaceResourceScope},
    runtime::watcher::{self, Event},
};
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use tokio::{sync::watch, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::{apiserver::WATCH_SECONDS, labels};

/// The first and the longest pause after a failure. kube's own backoff grows to a minute.
pub(crate) const RETRY: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(3));

type Objects<K> = HashMap<String, Arc<K>>;

pub(crate) struct Watched<K> {
    shared: Arc<Shared<K>>,
    _watches: Vec<AbortOnDropHandle<()>>,
}

struct Shared<K> {
    /// A namespace appears once it has been listed.
    namespaces: RwLock<HashMap<String, Objects<K>>>,
    changed: watch::Sender<()>,
}

impl<K> Watched<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + DeserializeOwned
        + Send
        + Sync
        + 'static,
{
    /// Returns once every namespace has been listed. Until then, it logs what is in the way.
    pub(crate) async fn start(
        client: &Client,
        namespaces: &[String],
        config: watcher::Config,
    ) -> Self {
        let shared =
            Arc::new(Shared { namespaces: RwLock::default(), changed: watch::Sender::new(()) });
        let mut changes = shared.changed.subscribe();
        let watches = namespaces.iter().map(|namespace| {
            let api = Api::namespaced(client.clone(), namespace);
            let follow = shared.clone().follow(api, namespace.clone(), config.clone());
            AbortOnDropHandle::new(tokio::spawn(follow))
        });
        let this = Self { _watches: watches.collect(), shared };
        let _ = changes.wait_for(|()| this.has_listed(namespaces)).await;
        this
    }

    pub(crate) fn get(&self, namespace: &str, name: &str) -> Option<Arc<K>> {
        self.shared.namespaces.read().get(namespace)?.get(name).cloned()
    }

    pub(crate) fn all(&self) -> Vec<Arc<K>> {
        self.shared.namespaces.read().values().flat_map(HashMap::values).cloned().collect()
    }

    /// Changes that come close together are seen as one.
    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.shared.changed.subscribe()
    }

    fn has_listed(&self, namespaces: &[String]) -> bool {
        let listed = self.shared.namespaces.read();
        namespaces.iter().all(|namespace| listed.contains_key(namespace))
    }
}

/// Our own pods, in the namespace of the installation.
pub(crate) async fn watch_role(client: &Client, role: &str) -> Watched<Pod> {
    let config = watcher::Config::default().labels(&labels::having_role(role));
    Watched::start(client, &[client.default_namespace().to_owned()], config).await
}

impl<K> Shared<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    async fn follow(
        self: Arc<Self>,
        api: Api<DeserializeGuard<K>>,
        namespace: String,
        config: watcher::Config,
    ) {
        let mut events = pin!(watcher::watcher(api, config.timeout(WATCH_SECONDS)));
        let (mut listing, mut pause) = (Objects::new(), RETRY.0);
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listing.clear(),
                Ok(Event::InitApply(object)) => put(&mut listing, object),
                Ok(Event::InitDone) => {
                    self.edit(&namespace, |objects| *objects = std::mem::take(&mut listing));
                    pause = RETRY.0;
                }
                Ok(Event::Apply(object)) => {
                    self.edit(&namespace, |objects| put(objects, object));
                    pause = RETRY.0;
                }
                Ok(Event::Delete(object)) => {
                    self.edit(&namespace, |objects| drop(objects.remove(&object.name_any())));
                }
                Err(error) => {
                    tracing::warn!(namespace, "cannot watch {}: {error}", K::plural(&()));
                    sleep(pause).await;
                    pause = RETRY.1.min(pause * 2);
                }
            }
        }
    }

    fn edit(&self, namespace: &str, edit: impl FnOnce(&mut Objects<K>)) {
        edit(self.namespaces.write().entry(namespace.to_owned()).or_default());
        self.changed.send_replace(());
    }
}

/// One that cannot be read keeps its last good form, and must not stop the watch of the others.
fn put<K: Resource<DynamicType = ()>>(objects: &mut Objects<K>, object: DeserializeGuard<K>) {
    let name = object.name_any();
    match object.0 {
        Ok(mut object) => {
            object.meta_mut().managed_fields = None;
            objects.insert(name, Arc::new(object));
        }
        Err(invalid) => {
            tracing::warn!("cannot read the {} {name}: {}", K::kind(&()), invalid.error)
        }
    }
}
