//! An API replica. It keeps nothing: what it reads and writes is in Kubernetes.

mod agent_api;
mod claim;
mod create;
mod metrics;
mod registry;
mod run;
mod service_range;
mod token_review;
mod volumes;

use std::{collections::HashSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response};
use k8s_openapi::api::core::v1::{LimitRange, Pod, Secret};
use kube::{ResourceExt, api::DeleteParams, runtime::watcher};
use parking_lot::Mutex;
use sandgate_server::{Error, Fleet, Placed, Placement, PoolLevel, Record, TENANT_HEADER};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

pub use registry::RegistryRules;
pub use run::{ApiParts, run_api};

use crate::{
    apiserver::gone_is_fine,
    cache::{Directory, Listing, Watched},
    crds::{Pool, Sandbox},
    error::{Answer, unavailable},
    gateway::{Gateways, Ingress},
    labels,
};

/// For an agent to stop a sandbox, and then for a batch to let go of it.
const DELETE_TIME: Duration = Duration::from_secs(15);

pub(crate) struct Replica {
    ingress: Arc<Ingress>,
    directory: Arc<Directory>,
    gateways: Gateways,
    pods: Watched<Pod>,
    pools: Watched<Pool>,
    limit_ranges: Watched<LimitRange>,
    registries: RegistryRules,
    /// The pooled pods that this replica has asked for, until they are gone.
    asked: Mutex<HashSet<String>>,
    /// Held while a quota is counted, so that only other replicas can race for it.
    counting: tokio::sync::Mutex<()>,
    /// Creates and deletes, which a caller who hangs up does not stop halfway.
    pub tasks: TaskTracker,
}

impl Replica {
    pub(crate) async fn start(ingress: Arc<Ingress>, registries: RegistryRules) -> Arc<Self> {
        let directory = ingress.directory.clone();
        let (client, namespaces) = (&directory.client, directory.settings.namespaces());
        let ours = watcher::Config::default().labels(&labels::having_role(labels::SANDBOX));
        let (gateways, pods, pools, limit_ranges) = tokio::join!(
            Gateways::start(client, ingress.caller.clone()),
            Watched::start(client, &namespaces, ours),
            Watched::start(client, &namespaces, <_>::default()),
            Watched::start(client, &namespaces, <_>::default()),
        );
        let (asked, counting, tasks) = Default::default();
        Arc::new(Self {
            ingress,
            directory,
            gateways,
            pods,
            pools,
            limit_ranges,
            registries,
            asked,
            counting,
            tasks,
        })
    }

    fn read(&self, id: &str, listing: &Listing) -> Placed {
        self.directory.read(listing, self.pods.get(listing.namespace(), id).as_deref())
    }

    /// The resource goes last, so that a failure leaves something to delete again.
    async fn remove(&self, namespace: &str, id: &str) -> Answer<()> {
        let (pods, secrets) =
            (self.directory.api::<Pod>(namespace), self.directory.api::<Secret>(namespace));
        let (params, vault) = (DeleteParams::background(), vault_name(id));
        let (pod, vault) = tokio::join!(pods.delete(id, &params), secrets.delete(&vault, &params));
        gone_is_fine(pod).and(gone_is_fine(vault))?;
        gone_is_fine(self.directory.api::<Sandbox>(namespace).delete(id, &params).await)
    }

    /// With its agent down, the kubelet ends its processes, and it stays filtered until then.
    async fn delete_now(&self, Placed { record, node }: Placed) -> Answer<()> {
        let id = &record.id;
        let mut is_done = false;
        if let Some(node) = node {
            let mut request = Request::delete(format!("/sandboxes/{id}"));
            if let Some(tenant) = &record.tenant {
                request = request.header(TENANT_HEADER, tenant);
            }
            let request = request.body(Bytes::new()).map_err(unavailable)?;
            let reply = timeout(DELETE_TIME, self.ingress.agents.send(&node, request)).await;
            is_done = matches!(reply, Ok(Ok(reply)) if reply.status().is_success());
        }
        if !is_done {
            self.remove(self.directory.settings.namespace_of(record.tenant.as_deref()), id).await?;
        }
        let mut batches = self.directory.batches.changes();
        let _ =
            timeout(DELETE_TIME, batches.wait_for(|()| self.directory.batches_with(id).is_empty()))
                .await;
        Ok(())
    }
}

#[async_trait]
impl Fleet for Replica {
    async fn get(&self, id: &str) -> Answer<Placed> {
        Ok(self.read(id, &self.ingress.look_up(id).await?))
    }

    async fn recall(&self, id: &str) -> Answer<Placed> {
        match self.ingress.recall(id).filter(|placed| placed.node.is_some()) {
            Some(placed) => Ok(placed),
            None => self.get(id).await,
        }
    }

    async fn list(&self, tenant: Option<&str>) -> Answer<Vec<Arc<Record>>> {
        let all = self.directory.list(tenant).await?;
        Ok(all.iter().map(|(id, listing)| self.read(id, listing).record).collect())
    }

    fn cached(&self) -> Vec<Arc<Record>> {
        self.ingress.records()
    }

    async fn create(self: Arc<Self>, placement: Placement) -> Answer<Record> {
        let tasks = self.tasks.clone();
        tasks
            .spawn(async move { self.create_now(placement).await })
            .await
            .unwrap_or(Err(Error::Interrupted))
    }

    async fn delete(self: Arc<Self>, placed: Placed) -> Answer<()> {
        let tasks = self.tasks.clone();
        tasks
            .spawn(async move { self.delete_now(placed).await })
            .await
            .unwrap_or(Err(Error::Interrupted))
    }

    fn nodes(&self) -> Vec<String> {
        self.ingress.agents.nodes()
    }

    async fn ask(&self, node: &str, request: Request<Bytes>) -> Answer<Response<Body>> {
        self.ingress.agents.send(node, request).await
    }

    async fn sync_gateways(&self, id: &str) -> Answer<()> {
        match self.ingress.look_up(id).await? {
            Listing::Own(sandbox) => self.gateways.publish(&sandbox).await,
            // Any change of its own would have given it a resource.
            Listing::Member(..) => Ok(()),
        }
    }

    fn pools(&self, tenant: Option<&str>) -> Vec<PoolLevel> {
        let namespace = self.directory.settings.namespace_of(tenant);
        let mut pools = self.pools.all();
        pools.retain(|pool| pool.namespace().as_deref() == Some(namespace));
        pools.sort_by_key(|pool| pool.name_any());
        let level = |pool: &Arc<Pool>| PoolLevel {
            name: pool.name_any(),
            image: claim::image(pool).to_owned(),
            size: pool.spec.capacity_spec.buffer_min,
            ready: self.waiting(pool).len(),
        };
        pools.iter().map(level).collect()
    }
}

fn vault_name(id: &str) -> String {
    format!("{}{id}", crate::pod::VAULT_PREFIX)
}
