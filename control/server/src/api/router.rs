//! What surrounds the route table: authentication, the routes that need no key, the fallbacks,
//! request ids and tracing.

use std::sync::Arc;

use axum::{
    Extension, Router,
    extract::{DefaultBodyLimit, Request, State},
    middleware::{Next, from_fn, from_fn_with_state},
    response::Response,
    routing::{any, get},
};
use http::{HeaderValue, Method, StatusCode, Uri, header};
use prometheus_client::registry::Registry;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    ApiError, MAX_BODY_BYTES,
    auth::{self, ApiKeys},
    console, extract,
    handlers::status,
    openapi, trace_context,
};
use crate::{model::random::new_id, sandbox::Lifecycle};

const REQUEST_ID: &str = "x-request-id";

/// Puts `routes` and `proxy` behind the API keys, and adds the routes that need no sandbox.
pub(super) fn with_common_routes<S: Clone + Send + Sync + 'static>(
    routes: Router<S>,
    proxy: Router<S>,
    keys: ApiKeys,
    metrics: Arc<Registry>,
    shutdown: CancellationToken,
) -> Router<S> {
    let templates = any(async || ApiError::unimplemented("templates, which need microVMs"));
    let routes = (routes.route("/templates", templates.clone()))
        .route("/templates/{*rest}", templates)
        .layer(from_fn(extract::buffer_body));
    let authenticated = Router::new()
        .nest("/v1", routes.clone().route("/health", get(status::health)))
        .route("/metrics", get(status::metrics));
    let authenticated_paths = OpenApiRouter::new()
        .nest("/v1", super::routes::for_node())
        .routes(routes!(status::metrics))
        .into_openapi();
    let (open, open_paths) = OpenApiRouter::new()
        .routes(routes!(status::health))
        .routes(routes!(status::version))
        .routes(routes!(openapi::show))
        .split_for_parts();
    with_fallbacks(authenticated.merge(routes).merge(proxy))
        .layer(from_fn_with_state(Arc::new(keys), auth::authenticate))
        .merge(open.merge(console::routes()).method_not_allowed_fallback(wrong_method))
        .layer(Extension(shutdown))
        .layer(Extension(openapi::assemble(authenticated_paths, open_paths)))
        .layer(Extension(metrics))
        .layer(from_fn(add_request_id))
        .layer(from_fn(trace))
}

/// Adds the JSON errors for an unknown path or method, and the limit on bodies.
pub(super) fn with_fallbacks<S: Clone + Send + Sync + 'static>(router: Router<S>) -> Router<S> {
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
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

async fn wrong_method(method: Method) -> ApiError {
    ApiError::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "METHOD_NOT_ALLOWED",
        format!("this route does not take {method}"),
    )
}

async fn add_request_id(request: Request, next: Next) -> Response {
    let id = request.headers().get(REQUEST_ID).cloned().or_else(|| new_id().try_into().ok());
    let mut response = next.run(request).await;
    response.headers_mut().extend(id.map(|id| (header::HeaderName::from_static(REQUEST_ID), id)));
    // These responses are sent before the body is read, so the connection cannot be reused.
    if matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::PAYLOAD_TOO_LARGE) {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// Keeps an upgrade waiting until the response begins. A request that arrives on an old connection
/// after one is refused, since this process no longer knows the node.
pub(super) async fn pass_gate(
    State(lifecycle): State<Arc<Lifecycle>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let _pass = lifecycle.try_enter().await?;
    Ok(next.run(request).await)
}

/// Runs the request in a span.
pub(super) async fn trace(request: Request, next: Next) -> Response {
    let span = tracing::debug_span!(
        "api_request",
        method = %request.method(),
        path = loggable_path(request.uri()),
        otel.kind = "server",
    );
    trace_context::adopt(&span, request.headers());
    let response = next.run(request).instrument(span.clone()).await;
    trace_context::finish(&span, response.status());
    tracing::debug!(parent: &span, status = response.status().as_u16(), "responded");
    response
}

/// Leaves out the query, and the part of a path that is proxied, since either may hold a secret.
fn loggable_path(uri: &Uri) -> &str {
    let path = uri.path();
    path.find("/proxy/").map_or(path, |start| &path[..start + "/proxy".len()])
}
