//! How to reach a sandbox's ports.

use std::{num::NonZeroU16, sync::Arc};

use axum::{Json, extract::State};
use http::{HeaderMap, StatusCode, header};
use sandgate_gateway::{Endpoint, EndpointError};
use utoipa_axum::routes;

use super::{
    Reply, Routes,
    error::ApiError,
    extract::{Path, Query},
    subject::Subject,
};
use crate::{Lifecycle, lifecycle::Error};

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(get_endpoint))
}

/// A gateway address for a port, and the headers to send to it
#[utoipa::path(get, path = "/sandboxes/{id}/endpoints/{port}",
    params(("port" = u16, Path, minimum = 1, maximum = 65535)),
    responses((status = 200, body = Object)))]
async fn get_endpoint(
    State(lifecycle): State<Arc<Lifecycle>>,
    Subject(id): Subject,
    Path((_, port)): Path<(String, String)>,
    mut query: Query,
    headers: HeaderMap,
) -> Reply<Endpoint> {
    let port: NonZeroU16 = port.parse().map_err(|_| {
        ApiError::new(StatusCode::BAD_REQUEST, "INVALID_PORT", "the port must be from 1 to 65535")
    })?;
    if query.flag("use_server_proxy")? {
        return Err(ApiError::unimplemented("use_server_proxy"));
    }
    if query.one("expires").is_some() {
        return Err(ApiError::unimplemented("signed endpoints (expires)"));
    }
    query.finish()?;
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    lifecycle.gateway.endpoint(&id, port.get(), host).map(Json).map_err(|error| match error {
        EndpointError::UnknownSandbox => Error::NotFound(id).into(),
        EndpointError::PortClosed => {
            ApiError::new(StatusCode::FORBIDDEN, "PORT_NOT_ALLOWED", error.to_string())
        }
    })
}
