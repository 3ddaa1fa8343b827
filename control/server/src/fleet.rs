//! Many nodes behind one API. Each node has its own [`Lifecycle`](crate::Lifecycle), and an API
//! replica holds only the operator's settings and policy files.

use std::sync::Arc;

use async_trait::async_trait;
use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response};

use crate::{
    error::Error,
    model::{create_spec::CreateSpec, record::Record},
    pools::PoolLevel,
};

#[async_trait]
pub trait Fleet: Send + Sync + 'static {
    /// The sandbox as any replica last acknowledged it. This replica's gateway then has its route.
    async fn get(&self, id: &str) -> Result<ScheduledSandbox, Error>;

    /// As [`Self::get`], but from this replica's cache, which may be a moment old.
    async fn recall(&self, id: &str) -> Result<ScheduledSandbox, Error>;

    async fn list(&self, tenant: Option<&str>) -> Result<Vec<Arc<Record>>, Error>;

    /// Every tenant's records, from this replica's cache. They may be a moment old.
    fn cached(&self) -> Vec<Arc<Record>>;

    /// Returns once a node has the policy in force and has started the entrypoint.
    async fn create(self: Arc<Self>, placement: CreateSpec) -> Result<Record, Error>;

    async fn delete(self: Arc<Self>, placed: ScheduledSandbox) -> Result<(), Error>;

    /// The names of the nodes that have an agent.
    fn nodes(&self) -> Vec<String>;

    /// Passes a request to the routes of [`node_routes`](crate::node_routes).
    async fn ask(&self, node: &str, request: Request<Bytes>) -> Result<Response<Body>, Error>;

    /// Returns once every gateway follows the sandbox's record as it is now.
    async fn sync_gateways(&self, id: &str) -> Result<(), Error>;

    fn pools(&self, tenant: Option<&str>) -> Vec<PoolLevel>;
}

#[derive(Clone)]
pub struct ScheduledSandbox {
    pub record: Arc<Record>,
    /// `None` until the sandbox is scheduled.
    pub node: Option<String>,
}
