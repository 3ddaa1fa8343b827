//! The addresses of the cluster's Services, pods and nodes. They can be public, as GKE's Services and
//! most IPv6 addresses are, and a sandbox must not reach them as if they were the internet.

mod sources;

use std::{collections::HashMap, mem, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use futures_util::StreamExt;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Service;
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, ListParams},
    runtime::watcher::{self, Event},
};
use parking_lot::Mutex;
use sandgate_egress::Services;
use sandgate_policies::Node;
use sources::{SOURCES, Source};
use tokio::{sync::watch, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::{apiserver::WATCH_SECONDS, cache::Backoff};

/// How often to ask again for a kind of object that the cluster does not serve.
const UNSERVED_RETRY_DELAY: Duration = Duration::from_secs(60);

/// The public ranges of each object that has any, by its uid.
type Objects = HashMap<String, Vec<IpNet>>;

pub(crate) struct ClusterRanges {
    shared: Arc<Shared>,
    _watches: Vec<AbortOnDropHandle<()>>,
}

struct Shared {
    fixed: Vec<IpNet>,
    /// By the index in [`SOURCES`]. A source appears once it has been listed.
    listed: Mutex<HashMap<usize, Objects>>,
    merged: watch::Sender<Vec<IpNet>>,
    /// Tells which ranges are private everywhere. Those are left out, so on most clusters a new pod
    /// changes no sandbox's table.
    plain_node: Node,
}

impl ClusterRanges {
    /// Returns once every source has been listed. Until then, it logs what is in the way.
    pub(crate) async fn start(client: &Client, fixed: &[IpNet]) -> Self {
        let listed = Default::default();
        let merged = Default::default();
        let plain_node = Default::default();
        let shared = Arc::new(Shared { fixed: fixed.to_vec(), listed, merged, plain_node });
        let mut changes = shared.merged.subscribe();
        let watches = (0..SOURCES.len()).map(|index| {
            AbortOnDropHandle::new(tokio::spawn(shared.clone().follow(client.clone(), index)))
        });
        let this = Self { _watches: watches.collect(), shared };
        while this.shared.listed.lock().len() < SOURCES.len() {
            let _ = changes.changed().await;
        }
        this
    }

    /// Sorted, and merged as far as they can be.
    pub(crate) fn subscribe(&self) -> watch::Receiver<Vec<IpNet>> {
        self.shared.merged.subscribe()
    }
}

/// `fixed` are the ranges of an apiserver that has no `ServiceCIDR`.
pub(crate) async fn services(client: &Client, fixed: &[IpNet]) -> Option<Services> {
    let mut ranges = fixed.to_vec();
    for source in SOURCES.iter().filter(|source| source.plural == "servicecidrs") {
        let listed = source.watch(client.clone()).0.list(&ListParams::default()).await;
        match listed {
            Ok(listed) => ranges.extend(listed.iter().flat_map(|it| source.ranges(&it.data))),
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            Err(error) => tracing::warn!("cannot list the ranges of Services: {error}"),
        }
    }
    Some(Services { any: apiserver_service(client).await?, ranges })
}

/// The address of the `kubernetes` Service, which every cluster has.
async fn apiserver_service(client: &Client) -> Option<SocketAddr> {
    // An agent may list Services, and may not get one.
    let named = ListParams::default().fields("metadata.name=kubernetes");
    let found = Api::<Service>::namespaced(client.clone(), "default").list(&named).await;
    let found =
        found.inspect_err(|error| tracing::warn!("cannot find the kubernetes Service: {error}"));
    let spec = found.ok()?.items.pop()?.spec?;
    let port = spec.ports?.first()?.port.try_into().ok()?;
    Some(SocketAddr::new(spec.cluster_ip?.parse().ok()?, port))
}

impl Shared {
    /// Watches one source. While the watch fails, the addresses that it has shown stay closed. It
    /// is not a reflector, which would keep every pod and Service of the cluster in memory.
    async fn follow(self: Arc<Self>, client: Client, index: usize) {
        let source = &SOURCES[index];
        let (api, config) = source.watch(client);
        let mut events = pin!(watcher::watcher(api, config.timeout(WATCH_SECONDS)));
        let mut listing = Objects::new();
        let mut backoff = Backoff::new();
        while let Some(event) = events.next().await {
            if event.is_ok() && !matches!(event, Ok(Event::Init)) {
                backoff = Backoff::new();
            }
            match event {
                Ok(Event::Init) => listing.clear(),
                Ok(Event::InitApply(object)) => _ = self.put(&mut listing, source, &object),
                Ok(Event::InitDone) => self.edit(index, |objects| {
                    *objects = mem::take(&mut listing);
                    true
                }),
                Ok(Event::Apply(object)) => {
                    self.edit(index, |objects| self.put(objects, source, &object));
                }
                Ok(Event::Delete(object)) => {
                    self.edit(index, |objects| objects.remove(&key(&object)).is_some());
                }
                Err(error) if is_unserved(&error) => {
                    if !self.listed.lock().contains_key(&index) {
                        self.edit(index, |_| true);
                    }
                    sleep(UNSERVED_RETRY_DELAY).await;
                }
                Err(error) => {
                    tracing::warn!("cannot learn the addresses of {}: {error}", source.plural);
                    backoff.wait().await;
                }
            }
        }
    }

    /// Returns whether that changed anything.
    fn put(&self, objects: &mut Objects, source: &Source, object: &DynamicObject) -> bool {
        let mut ranges = source.ranges(&object.data);
        ranges.retain(|range| !self.plain_node.is_private(*range));
        if ranges.is_empty() {
            return objects.remove(&key(object)).is_some();
        }
        objects.insert(key(object), ranges.clone()) != Some(ranges)
    }

    /// `edit` returns whether it changed anything.
    fn edit(&self, index: usize, edit: impl FnOnce(&mut Objects) -> bool) {
        let mut listed = self.listed.lock();
        if edit(listed.entry(index).or_default()) {
            let learned = listed.values().flat_map(HashMap::values).flatten();
            let all = learned.chain(&self.fixed).copied().collect();
            self.merged.send_replace(IpNet::aggregate(&all));
        }
    }
}

fn key(object: &DynamicObject) -> String {
    object.uid().unwrap_or_default()
}

fn is_unserved(error: &watcher::Error) -> bool {
    use watcher::Error::{InitialListFailed, WatchStartFailed};
    matches!(error, InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status)) if status.code == 404)
}
