//! The REST API: OpenSandbox's lifecycle routes, with and without `/v1`, and our own.

mod create;
mod error;
mod list;
mod policy;
mod sandboxes;
mod subject;
mod vault;

use std::{io, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, Request, State},
    middleware::{Next, from_fn, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{MethodRouter, any, get, post},
    serve::ListenerExt,
};
use error::ApiError;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use prometheus_client::registry::Registry;
use serde_json::json;
pub use subject::SandboxApi;
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::{Lifecycle, new_id};

const MAX_BODY: usize = 1 << 20;
const REQUEST_ID: &str = "x-request-id";
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

/// OpenSandbox's routes that this version answers with 501. Each covers all that lies beneath it.
const UNIMPLEMENTED: [(&str, &str); 6] = [
    ("/snapshots", "snapshots"),
    ("/templates", "templates"),
    ("/sandboxes/{id}/snapshots", "snapshots"),
    ("/sandboxes/{id}/metadata", "metadata patches"),
    ("/sandboxes/{id}/proxy", "the server proxy"),
    ("/sandboxes/{id}/diagnostics", "diagnostics"),
];

pub struct Api {
    pub lifecycle: Arc<Lifecycle>,
    pub key: String,
    pub metrics: Registry,
}

impl Api {
    pub async fn serve(self, listener: TcpListener, shutdown: CancellationToken) -> io::Result<()> {
        // A connection that cannot take the option still works.
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        let server = axum::serve(listener, self.router())
            .with_graceful_shutdown(shutdown.clone().cancelled_owned());
        let overdue = async {
            shutdown.cancelled().await;
            tokio::time::sleep(SHUTDOWN_GRACE).await;
        };
        tokio::select! {
            result = server => result,
            () = overdue => Ok(()),
        }
    }

    fn router(self) -> Router {
        let health = get(async || Json(json!({"status": "healthy"})));
        let lifecycle = Router::new()
            .route("/sandboxes", post(create::create).get(list::list))
            .route("/sandboxes/{id}", get(sandboxes::get).delete(sandboxes::delete))
            .route("/sandboxes/{id}/pause", post(sandboxes::set_paused::<true>))
            .route("/sandboxes/{id}/resume", post(sandboxes::set_paused::<false>))
            .route("/sandboxes/{id}/renew-expiration", post(sandboxes::renew))
            .route("/sandboxes/{id}/endpoints/{port}", get(sandboxes::endpoint))
            .route("/sandboxes/{id}/networkpolicy", policy::routes())
            .nest("/sandboxes/{id}/credential-vault", vault::routes())
            // The clients report their own timings here. We measure ours.
            .route("/metrics/events", post(async || StatusCode::NO_CONTENT));
        let lifecycle = UNIMPLEMENTED
            .into_iter()
            .fold(lifecycle, |router, (path, feature)| refuse(router, path, feature));
        let metrics = Arc::new(self.metrics);

        let keyed = Router::new()
            .nest("/v1", lifecycle.clone().route("/health", health.clone()))
            .merge(lifecycle)
            .route("/metrics", get(async move || expose(&metrics)));
        let open = Router::new()
            .route("/health", health)
            .route("/version", get(async || Json(json!({"version": env!("CARGO_PKG_VERSION")}))));
        finish(keyed)
            .layer(from_fn_with_state(Arc::<str>::from(self.key), authenticate))
            .merge(open.method_not_allowed_fallback(wrong_method))
            .layer(from_fn(identify))
            .with_state(self.lifecycle)
    }
}

fn refuse<S: Clone + Send + Sync + 'static>(
    router: Router<S>,
    path: &str,
    feature: &'static str,
) -> Router<S> {
    let refusal: MethodRouter<S> = any(async move || ApiError::unimplemented(feature));
    router.route(&format!("{path}/{{*rest}}"), refusal.clone()).route(path, refusal)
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

async fn authenticate(
    State(key): State<Arc<str>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let refusal = |code, message| Err(ApiError::new(StatusCode::UNAUTHORIZED, code, message));
    match presented_key(request.headers()).map(|given| given.ct_eq(key.as_bytes()).into()) {
        Some(true) => Ok(next.run(request).await),
        Some(false) => refusal("INVALID_API_KEY", "the API key is wrong"),
        None => refusal("MISSING_API_KEY", "send the API key in the OPEN-SANDBOX-API-KEY header"),
    }
}

fn presented_key(headers: &HeaderMap) -> Option<&[u8]> {
    let value = |name| headers.get(name).map(HeaderValue::as_bytes);
    // A bearer token is what Prometheus sends.
    let bearer = || value("authorization")?.strip_prefix(b"Bearer ");
    value("open-sandbox-api-key").or_else(|| value("x-api-key")).or_else(bearer)
}

async fn identify(request: Request, next: Next) -> Response {
    let id = request.headers().get(REQUEST_ID).cloned().or_else(|| new_id().try_into().ok());
    let mut response = next.run(request).await;
    response.headers_mut().extend(id.map(|id| (header::HeaderName::from_static(REQUEST_ID), id)));
    response
}

fn expose(metrics: &Registry) -> Response {
    let mut text = String::new();
    match prometheus_client::encoding::text::encode(&mut text, metrics) {
        Ok(()) => (
            [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
            text,
        )
            .into_response(),
        Err(error) => {
            ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "INTERNAL_ERROR", error.to_string())
                .into_response()
        }
    }
}
