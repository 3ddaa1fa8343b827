//! The REST API: OpenSandbox's lifecycle routes, with and without `/v1`, and our own.

mod actor;
mod auth;
mod console;
mod error;
mod extract;
mod fleet;
mod handlers;
mod listener;
mod openapi;
mod policy_port;
mod router;
mod routes;
mod target;
mod trace_context;

use std::sync::Arc;

use auth::ApiKeys;
pub use auth::TENANT_HEADER;
use axum::{
    Extension, Json, Router,
    middleware::{from_fn, from_fn_with_state},
    routing::get,
};
pub use error::ApiError;
pub use fleet::FleetApi;
use handlers::{proxy, status};
pub use policy_port::SandboxApi;
use prometheus_client::registry::Registry;
use router::{pass_gate, trace, with_common_routes, with_fallbacks};
use sandgate_gateway::{Shutdown, Tls};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::sandbox::Lifecycle;

const MAX_BODY_BYTES: usize = 1 << 20;

type Reply<T> = Result<Json<T>, ApiError>;

#[derive(Clone)]
pub struct Api {
    pub lifecycle: Arc<Lifecycle>,
    /// The operator's API key.
    pub key: String,
    pub metrics: Arc<Registry>,
}

impl Api {
    pub async fn serve(self, listener: TcpListener, tls: Option<Tls>, shutdown: Shutdown) {
        listener::serve(listener, tls, self.router(shutdown.begun().clone()), shutdown).await;
    }

    fn router(self, shutdown: CancellationToken) -> Router {
        let keys = ApiKeys::new(self.key, &self.lifecycle.config.settings, &self.lifecycle.gateway);
        let gate = from_fn_with_state(self.lifecycle.clone(), pass_gate);
        let routes = Router::from(routes::for_node()).layer(gate);
        let proxy = proxy::routes(SandboxApi::new(self.lifecycle.clone()));
        with_common_routes(routes, proxy, keys, self.metrics, shutdown).with_state(self.lifecycle)
    }
}

/// The routes that a node serves to the replicas of a [`FleetApi`]. They check no key, so their
/// listener must admit only replicas.
pub fn node_routes(lifecycle: Arc<Lifecycle>, shutdown: CancellationToken) -> Router {
    with_fallbacks(Router::from(routes::for_node()).merge(handlers::endpoints::for_replicas()))
        .layer(from_fn_with_state(lifecycle.clone(), auth::trust_tenant_header))
        .layer(from_fn_with_state(lifecycle.clone(), pass_gate))
        .layer(Extension(shutdown))
        .layer(from_fn(trace))
        .with_state(lifecycle)
}

/// Serves `/health` and `/metrics`, with no key, for a process that has no API.
pub async fn serve_health(listener: TcpListener, metrics: Arc<Registry>, shutdown: Shutdown) {
    let router = Router::new()
        .route("/health", get(status::health))
        .route("/metrics", get(status::metrics))
        .layer(Extension(auth::Caller(None)))
        .layer(Extension(metrics));
    listener::serve(listener, None, with_fallbacks(router), shutdown).await;
}
