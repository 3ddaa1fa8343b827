//! The REST API: OpenSandbox's lifecycle routes, with and without `/v1`, and our own.

mod auth;
mod console;
mod error;
mod extract;
mod fleet;
mod handlers;
mod listener;
mod openapi;
mod subject;

use std::sync::Arc;

use auth::Keys;
pub use auth::TENANT_HEADER;
use axum::{
    Extension, Json, Router,
    extract::{DefaultBodyLimit, Request},
    middleware::{Next, from_fn, from_fn_with_state},
    response::Response,
    routing::{any, get},
};
pub use error::ApiError;
pub use fleet::FleetApi;
pub use handlers::volumes::is_label;
use handlers::{
    allow, create, diagnostics, effective, endpoints, flows, list, metadata, policy, proxy,
    sandboxes, snapshots, status, vault,
};
use http::{HeaderValue, Method, StatusCode, Uri, header};
use prometheus_client::registry::Registry;
use sandgate_gateway::Tls;
pub use subject::SandboxApi;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{model::random::new_id, sandbox::Lifecycle};

const MAX_BODY: usize = 1 << 20;
const REQUEST_ID: &str = "x-request-id";

/// Routes together with their description, so that neither can exist without the other.
type Routes = OpenApiRouter<Arc<Lifecycle>>;
type Reply<T> = Result<Json<T>, ApiError>;

pub struct Api {
    pub lifecycle: Arc<Lifecycle>,
    /// The operator's.
    pub key: String,
    pub metrics: Registry,
}

impl Api {
    pub async fn serve(self, listener: TcpListener, tls: Option<Tls>, shutdown: CancellationToken) {
        listener::serve(listener, tls, self.router(shutdown.clone()), shutdown).await;
    }

    fn router(self, shutdown: CancellationToken) -> Router {
        let keys = Keys::new(self.key, &self.lifecycle.config.settings);
        let routes = Router::from(lifecycle_routes());
        let proxy = proxy::routes(SandboxApi::new(self.lifecycle.clone()));
        assemble(routes, proxy, keys, self.metrics, shutdown).with_state(self.lifecycle)
    }
}

/// What a node answers to the replicas of a [`FleetApi`]. Its listener must admit nobody else.
pub fn node_routes(lifecycle: Arc<Lifecycle>, shutdown: CancellationToken) -> Router {
    finish(Router::from(lifecycle_routes()))
        .layer(from_fn_with_state(lifecycle.clone(), auth::believe))
        .layer(Extension(shutdown))
        .with_state(lifecycle)
}

/// Serves `/health` and `/metrics`, with no key, for a process that has no API.
pub async fn serve_health(listener: TcpListener, metrics: Registry, shutdown: CancellationToken) {
    let router = Router::new()
        .route("/health", get(status::health))
        .route("/metrics", get(status::metrics))
        .layer(Extension(auth::Caller(None)))
        .layer(Extension(Arc::new(metrics)));
    listener::serve(listener, None, finish(router), shutdown).await;
}

fn lifecycle_routes() -> Routes {
    Routes::new()
        .routes(routes!(create::create, list::sandboxes))
        .routes(routes!(metadata::patch))
        .routes(routes!(status::client_timings))
        .merge(sandboxes::routes())
        .merge(endpoints::routes())
        .merge(snapshots::routes())
        .merge(diagnostics::routes())
        .routes(routes!(status::overview))
        .merge(flows::routes())
        .merge(effective::routes())
        .merge(allow::routes())
        .merge(policy::routes())
        .merge(vault::routes())
}

/// Puts `routes`, which must be those of [`lifecycle_routes`], behind the keys, and adds the rest.
fn assemble<S: Clone + Send + Sync + 'static>(
    routes: Router<S>,
    proxy: Router<S>,
    keys: Keys,
    metrics: Registry,
    shutdown: CancellationToken,
) -> Router<S> {
    let templates = any(async || ApiError::unimplemented("templates, which need microVMs"));
    let routes = (routes.route("/templates", templates.clone()))
        .route("/templates/{*rest}", templates)
        .layer(from_fn(extract::gather));
    let keyed = Router::new()
        .nest("/v1", routes.clone().route("/health", get(status::health)))
        .route("/metrics", get(status::metrics));
    let keyed_paths = Routes::new()
        .nest("/v1", lifecycle_routes())
        .routes(routes!(status::metrics))
        .into_openapi();
    let (open, open_paths) = OpenApiRouter::new()
        .routes(routes!(status::health))
        .routes(routes!(status::version))
        .routes(routes!(openapi::show))
        .split_for_parts();
    finish(keyed.merge(routes).merge(proxy))
        .layer(from_fn_with_state(Arc::new(keys), auth::authenticate))
        .merge(open.merge(console::routes()).method_not_allowed_fallback(wrong_method))
        .layer(Extension(shutdown))
        .layer(Extension(openapi::assemble(keyed_paths, open_paths)))
        .layer(Extension(Arc::new(metrics)))
        .layer(from_fn(identify))
}

fn finish<S: Clone + Send + Sync + 'static>(router: Router<S>) -> Router<S> {
    let no_route = async |uri: Uri| {
        ApiError::new(
            StatusCode::NOT_FOUND,
            "NOT_FOUND",
            format!("there is no route {}", uri.path()),
        )
    };
    router
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(DefaultBodyLimit::max(MAX_BODY))
}

async fn wrong_method(method: Method) -> ApiError {
    ApiError::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "METHOD_NOT_ALLOWED",
        format!("this route does not take {method}"),
    )
}

async fn identify(request: Request, next: Next) -> Response {
    let id = request.headers().get(REQUEST_ID).cloned().or_else(|| new_id().try_into().ok());
    let mut response = next.run(request).await;
    response.headers_mut().extend(id.map(|id| (header::HeaderName::from_static(REQUEST_ID), id)));
    // These come before the body is read, so the connection may not last.
    if matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::PAYLOAD_TOO_LARGE) {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}
