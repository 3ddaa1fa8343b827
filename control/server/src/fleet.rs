//! Many nodes behind one API. Each node has its own [`Lifecycle`](crate::Lifecycle), and an API
//! replica holds nothing but the operator's rules.

use std::sync::Arc;

use async_trait::async_trait;
use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response};
use sandgate_gateway::{Backend, Route};
use sandgate_runtime::Mount;
use tokio::sync::watch;

use crate::{
    api::PoolLevel,
    error::Error,
    model::{record::Record, settings::Settings},
    policy_files::Catalog,
    sandbox::{Basis, Claim, Order, Start, check_allowance, route_for},
};

#[async_trait]
pub trait Fleet: Send + Sync + 'static {
    /// As last acknowledged, by any replica. This replica's gateway then has its route.
    async fn get(&self, id: &str) -> Result<Placed, Error>;

    /// As [`Self::get`], but it may be a moment old, and costs no request.
    async fn recall(&self, id: &str) -> Result<Placed, Error>;

    async fn list(&self, tenant: Option<&str>) -> Result<Vec<Arc<Record>>, Error>;

    /// Every tenant's records, from this replica's cache. They may be a moment old.
    fn cached(&self) -> Vec<Arc<Record>>;

    /// Returns once a node has the policy in force and has started the entrypoint.
    async fn create(self: Arc<Self>, placement: Placement) -> Result<Record, Error>;

    async fn delete(self: Arc<Self>, placed: Placed) -> Result<(), Error>;

    /// Those that have an agent.
    fn nodes(&self) -> Vec<String>;

    /// Passes a request to the routes of [`node_routes`](crate::node_routes).
    async fn ask(&self, node: &str, request: Request<Bytes>) -> Result<Response<Body>, Error>;

    /// Returns once every gateway follows the sandbox's record as it is now.
    async fn sync_gateways(&self, id: &str) -> Result<(), Error>;

    fn pools(&self, tenant: Option<&str>) -> Vec<PoolLevel>;
}

#[derive(Clone)]
pub struct Placed {
    pub record: Arc<Record>,
    /// Absent until it is scheduled.
    pub node: Option<String>,
}

/// A sandbox that is to be made. For one from a pool, the id and the image are still open.
pub struct Placement {
    pub record: Record,
    pub basis: Basis,
    pub start: Start,
    pub mounts: Vec<Mount>,
    pub claims: Vec<Claim>,
}

/// The operator's settings, and the policy files as they are now.
pub struct Rulebook {
    pub settings: Settings,
    catalog: watch::Sender<Arc<Catalog>>,
}

impl Rulebook {
    pub fn new(settings: Settings, catalog: Catalog) -> Arc<Self> {
        Arc::new(Self { settings, catalog: watch::Sender::new(Arc::new(catalog)) })
    }

    pub async fn follow_policy_files(&self) {
        loop {
            self.catalog.send_replace(self.catalog().successor().await);
        }
    }

    /// After each, routes must be made again.
    pub fn changes(&self) -> watch::Receiver<Arc<Catalog>> {
        self.catalog.subscribe()
    }

    pub fn route(&self, record: &Record, backend: Backend) -> Route {
        route_for(&self.settings, &self.catalog(), record, backend)
    }

    pub fn has_quota(&self, tenant: &str) -> bool {
        self.settings.tenant(tenant).is_some_and(|tenant| {
            let most = &tenant.allowance;
            most.sandboxes.or(most.cpu_millis).or(most.memory_bytes).is_some()
        })
    }

    /// Whether `new` fits in its tenant's quota beside the rest of `all`.
    pub fn check_room(&self, all: Vec<Arc<Record>>, new: &Record) -> Result<(), Error> {
        check_allowance(&self.settings, all.into_iter().filter(|other| other.id != new.id), new)
    }

    pub(crate) fn catalog(&self) -> Arc<Catalog> {
        self.catalog.borrow().clone()
    }

    pub(crate) fn place(&self, order: Order) -> Result<Placement, Error> {
        let mut placement = order.into_placement(&self.settings, &self.catalog(), "kubernetes")?;
        // So that a mistake is refused before a pod is made for it.
        placement.record.network_policy.iter().try_for_each(|own| own.compile().map(drop))?;
        placement.mounts = self.settings.mounts_with(placement.mounts);
        Ok(placement)
    }
}
