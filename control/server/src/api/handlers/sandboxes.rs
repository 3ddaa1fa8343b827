//! The routes for one sandbox: get, delete, pause, resume and renew.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Json, extract::State};
use http::StatusCode;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::create::POLICY_EXTENSION;
use crate::{
    api::{Reply, error::ApiError, extract::Body, target::TargetSandbox},
    model::record::{Platform, Record, Status},
    sandbox::Lifecycle,
};

type Done = Result<StatusCode, ApiError>;

/// The clients cannot parse a null, so absent fields are left out.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Sandbox {
    id: String,
    /// `{uri}`, unless it came from a snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    image: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    snapshot_id: Option<String>,
    /// Names the pool that it came from.
    #[serde(skip_serializing_if = "Option::is_none")]
    allocation: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    platform: Option<Platform>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<String>,
    #[schema(value_type = Status<crate::model::record::State>)]
    status: Status,
    metadata: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    extensions: BTreeMap<String, String>,
    entrypoint: Vec<String>,
    #[schema(value_type = String, format = DateTime)]
    created_at: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, format = DateTime)]
    expires_at: Option<Timestamp>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Renewal {
    #[schema(value_type = String, format = DateTime)]
    expires_at: Timestamp,
}

impl Sandbox {
    pub(crate) fn of(record: &Record) -> Self {
        let mut extensions = record.extensions.clone();
        extensions.extend(record.policy_file.clone().map(|name| (POLICY_EXTENSION.into(), name)));
        let allocation = |pool| json!({"mode": "pool", "poolRef": pool, "state": "allocated"});
        Self {
            id: record.id.clone(),
            image: record.snapshot.is_none().then(|| json!({"uri": record.image})),
            snapshot_id: record.snapshot.clone(),
            allocation: record.pool.as_ref().map(allocation),
            platform: record.platform.clone(),
            tenant: record.tenant.clone(),
            status: record.status.clone(),
            metadata: record.metadata.clone(),
            extensions,
            entrypoint: record.entrypoint.clone(),
            created_at: record.created_at,
            expires_at: record.expires_at,
        }
    }
}

/// Get a sandbox
#[utoipa::path(get, path = "/sandboxes/{id}", responses((status = 200, body = Sandbox)))]
pub(crate) async fn get_sandbox(
    State(lifecycle): State<Arc<Lifecycle>>,
    TargetSandbox(id): TargetSandbox,
) -> Reply<Sandbox> {
    Ok(Json(Sandbox::of(&*lifecycle.get(&id)?)))
}

/// Delete a sandbox. Nothing of it is left at the answer
#[utoipa::path(delete, path = "/sandboxes/{id}", responses((status = 204)))]
pub(crate) async fn delete_sandbox(
    State(lifecycle): State<Arc<Lifecycle>>,
    TargetSandbox(id): TargetSandbox,
) -> Done {
    lifecycle.delete(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Freeze a sandbox's processes
#[utoipa::path(post, path = "/sandboxes/{id}/pause", responses((status = 202)))]
pub(crate) async fn pause(
    State(lifecycle): State<Arc<Lifecycle>>,
    TargetSandbox(id): TargetSandbox,
) -> Done {
    lifecycle.set_paused(&id, true).await?;
    Ok(StatusCode::ACCEPTED)
}

/// Thaw them
#[utoipa::path(post, path = "/sandboxes/{id}/resume", responses((status = 202)))]
pub(crate) async fn resume(
    State(lifecycle): State<Arc<Lifecycle>>,
    TargetSandbox(id): TargetSandbox,
) -> Done {
    lifecycle.set_paused(&id, false).await?;
    Ok(StatusCode::ACCEPTED)
}

/// Set the expiry to any future time
#[utoipa::path(post, path = "/sandboxes/{id}/renew-expiration", request_body = Renewal,
    responses((status = 200, body = Renewal)))]
pub(crate) async fn renew(
    State(lifecycle): State<Arc<Lifecycle>>,
    TargetSandbox(id): TargetSandbox,
    Body(renewal): Body<Renewal>,
) -> Reply<Renewal> {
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
