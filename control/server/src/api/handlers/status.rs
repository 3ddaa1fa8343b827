//! The server's own status: health, version, metrics and overview.

use std::sync::Arc;

use axum::{Extension, Json, extract::State, response::IntoResponse};
use http::{StatusCode, header};
use prometheus_client::registry::Registry;
use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    api::{auth::Caller, error::ApiError},
    policy_files::Catalog,
    pools::PoolLevel,
    sandbox::Lifecycle,
};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Serialize, ToSchema)]
pub(crate) struct Health {
    status: &'static str,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Version {
    version: &'static str,
}

/// As far as the caller may know of it.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Overview {
    version: &'static str,
    runtime: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<String>,
    /// The names that `extensions["sandgate.policy"]` takes.
    policies: Vec<String>,
    pools: Vec<PoolLevel>,
    /// Why some files keep older rules, and why some sandboxes are denied everything.
    policy_problems: Vec<String>,
}

impl Overview {
    pub(crate) fn new(
        caller: &Caller,
        runtime: &'static str,
        catalog: &Catalog,
        mut pools: Vec<PoolLevel>,
        policy_problems: Vec<String>,
    ) -> Self {
        let tenant = caller.0.as_deref();
        let mut policies: Vec<_> = catalog.names().map(str::to_owned).collect();
        policies.retain(|name| tenant.is_none_or(|tenant| tenant.policies.contains(name)));
        pools.retain(|pool| tenant.is_none_or(|tenant| tenant.pools.contains(&pool.name)));
        let version = env!("CARGO_PKG_VERSION");
        let tenant = caller.tenant().map(str::to_owned);
        Self { version, runtime, tenant, policies, pools, policy_problems }
    }
}

/// The runtime, the policy files and the pools
#[utoipa::path(get, path = "/overview", responses((status = 200, body = Overview)))]
pub(crate) async fn overview(
    State(lifecycle): State<Arc<Lifecycle>>,
    caller: Caller,
) -> Json<Overview> {
    let problems = lifecycle.policy_problems().into_iter().filter(|(record, _)| {
        caller.sees(record.as_ref().and_then(|record| record.tenant.as_deref()))
    });
    let problems = problems.map(|(_, problem)| problem).collect();
    let runtime = lifecycle.node.runtime.name();
    Json(Overview::new(
        &caller,
        runtime,
        &lifecycle.config.catalog(),
        lifecycle.pools.levels(),
        problems,
    ))
}

/// Liveness
#[utoipa::path(get, path = "/health", responses((status = 200, body = Health)))]
pub(crate) async fn health() -> Json<Health> {
    Json(Health { status: "healthy" })
}

/// The server's version
#[utoipa::path(get, path = "/version", responses((status = 200, body = Version)))]
pub(crate) async fn version() -> Json<Version> {
    Json(Version { version: env!("CARGO_PKG_VERSION") })
}

/// Prometheus metrics, for the operator's key
#[utoipa::path(get, path = "/metrics",
    responses((status = 200, body = String, content_type = "application/openmetrics-text")))]
pub(crate) async fn metrics(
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
pub(crate) async fn client_timings() -> StatusCode {
    StatusCode::NO_CONTENT
}
