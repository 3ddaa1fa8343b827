//! The routes for one sandbox: get, delete, pause, resume, renew and endpoints.

use std::{num::NonZeroU16, sync::Arc};

use axum::{
    Json,
    extract::{RawQuery, State},
};
use http::{HeaderMap, StatusCode, header};
use jiff::Timestamp;
use sandgate_gateway::{Endpoint, EndpointError};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    create::POLICY_EXTENSION,
    error::{ApiError, Body, Path},
};
use crate::{Lifecycle, lifecycle::Error, record::Record};

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Renewal {
    expires_at: Timestamp,
}

pub(super) async fn get(
    State(lifecycle): State<Arc<Lifecycle>>,
    Path(id): Path<String>,
) -> Result<Json<Value>, ApiError> {
    Ok(Json(describe(&*lifecycle.get(&id)?)))
}

pub(super) async fn delete(
    State(lifecycle): State<Arc<Lifecycle>>,
    Path(id): Path<String>,
) -> Result<StatusCode, ApiError> {
    lifecycle.delete(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn set_paused<const PAUSED: bool>(
    State(lifecycle): State<Arc<Lifecycle>>,
    Path(id): Path<String>,
) -> Result<StatusCode, ApiError> {
    lifecycle.set_paused(&id, PAUSED).await?;
    Ok(StatusCode::ACCEPTED)
}

pub(super) async fn renew(
    State(lifecycle): State<Arc<Lifecycle>>,
    Path(id): Path<String>,
    Body(renewal): Body<Renewal>,
) -> Result<Json<Renewal>, ApiError> {
    if renewal.expires_at <= Timestamp::now() {
        return Err(ApiError::new(
            StatusCode::BAD_REQUEST,
            "INVALID_EXPIRATION",
            "expiresAt must be in the future",
        ));
    }
    lifecycle.renew(&id, renewal.expires_at).await?;
    Ok(Json(renewal))
}

pub(super) async fn endpoint(
    State(lifecycle): State<Arc<Lifecycle>>,
    Path((id, port)): Path<(String, String)>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
) -> Result<Json<Endpoint>, ApiError> {
    let port: NonZeroU16 = port.parse().map_err(|_| {
        ApiError::new(StatusCode::BAD_REQUEST, "INVALID_PORT", "the port must be from 1 to 65535")
    })?;
    for (key, value) in form_urlencoded::parse(query.as_deref().unwrap_or_default().as_bytes()) {
        match &*key {
            "use_server_proxy" if value.eq_ignore_ascii_case("false") => {}
            "use_server_proxy" => return Err(ApiError::unimplemented("use_server_proxy")),
            "expires" => return Err(ApiError::unimplemented("signed endpoints (expires)")),
            _ => return Err(ApiError::invalid(format!("there is no query parameter {key:?}"))),
        }
    }
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    lifecycle.gateway.endpoint(&id, port.get(), host).map(Json).map_err(|error| match error {
        EndpointError::UnknownSandbox => Error::NotFound(id).into(),
        EndpointError::PortClosed => {
            ApiError::new(StatusCode::FORBIDDEN, "PORT_NOT_ALLOWED", error.to_string())
        }
    })
}

/// OpenSandbox's `Sandbox` object. The clients cannot parse a null, so absent fields are left out.
pub(super) fn describe(record: &Record) -> Value {
    let mut sandbox = json!({
        "id": record.id,
        "image": {"uri": record.image},
        "status": record.status,
        "metadata": record.metadata,
        "entrypoint": record.entrypoint,
        "createdAt": record.created_at,
    });
    if let Some(time) = record.expires_at {
        sandbox["expiresAt"] = json!(time);
    }
    if let Some(name) = &record.policy_file {
        sandbox["extensions"] = json!({POLICY_EXTENSION: name});
    }
    sandbox
}
