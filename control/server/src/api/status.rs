//! How the server itself is doing.

use std::sync::Arc;

use axum::{Extension, Json, response::IntoResponse};
use http::{StatusCode, header};
use prometheus_client::registry::Registry;
use serde::Serialize;
use utoipa::ToSchema;

use super::{caller::Caller, error::ApiError};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Serialize, ToSchema)]
pub(super) struct Health {
    status: &'static str,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Version {
    version: &'static str,
}

/// Liveness
#[utoipa::path(get, path = "/health", responses((status = 200, body = Health)))]
pub(super) async fn health() -> Json<Health> {
    Json(Health { status: "healthy" })
}

/// The server's version
#[utoipa::path(get, path = "/version", responses((status = 200, body = Version)))]
pub(super) async fn version() -> Json<Version> {
    Json(Version { version: env!("CARGO_PKG_VERSION") })
}

/// Prometheus metrics, for the operator's key
#[utoipa::path(get, path = "/metrics",
    responses((status = 200, body = String, content_type = "application/openmetrics-text")))]
pub(super) async fn metrics(
    caller: Caller,
    Extension(registry): Extension<Arc<Registry>>,
) -> Result<impl IntoResponse, ApiError> {
    caller.must_be_operator()?;
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], text))
}

/// Accept and discard the timings that OpenSandbox's clients report
#[utoipa::path(post, path = "/metrics/events", responses((status = 204)))]
pub(super) async fn client_timings() -> StatusCode {
    StatusCode::NO_CONTENT
}
