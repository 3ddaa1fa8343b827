//! Snapshots of a sandbox's files.

use std::{slice, sync::Arc};

use axum::{
    Json,
    extract::{Request, State},
    response::IntoResponse,
};
use http::{StatusCode, header};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::list::{ListParams, Page};
use crate::{
    api::{
        Reply,
        auth::Caller,
        error::ApiError,
        extract::{Path, Query, optional_body},
        target::TargetSandbox,
    },
    model::{
        record,
        record::{SnapshotMode, SnapshotState, Status},
    },
    sandbox::Lifecycle,
};

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Snapshot {
    id: String,
    sandbox_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    mode: SnapshotMode,
    status: Status<SnapshotState>,
    #[schema(value_type = String, format = DateTime)]
    created_at: Timestamp,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SnapshotRequest {
    #[schema(min_length = 1, max_length = 256)]
    name: Option<String>,
    mode: Option<SnapshotMode>,
}

impl Snapshot {
    fn of(snapshot: &record::Snapshot) -> Self {
        Self {
            id: snapshot.id.clone(),
            sandbox_id: snapshot.sandbox.clone(),
            name: snapshot.name.clone(),
            mode: snapshot.mode,
            status: snapshot.status.clone(),
            created_at: snapshot.created_at,
        }
    }
}

/// Begin a snapshot. The sandbox is frozen until it is Ready
#[utoipa::path(post, path = "/sandboxes/{id}/snapshots", request_body = Option<SnapshotRequest>,
    responses((status = 202, body = Snapshot)))]
pub(crate) async fn create_snapshot(
    State(lifecycle): State<Arc<Lifecycle>>,
    TargetSandbox(id): TargetSandbox,
    request: Request,
) -> Result<impl IntoResponse, ApiError> {
    let SnapshotRequest { name, mode } = optional_body(request).await?.unwrap_or_default();
    if name.as_ref().is_some_and(|name| !(1..=256).contains(&name.chars().count())) {
        return Err(ApiError::invalid("name must have 1 to 256 characters"));
    }
    let snapshot = lifecycle.take_snapshot(&id, name, mode.unwrap_or_default()).await?;
    let location = [(header::LOCATION, format!("/v1/snapshots/{}", snapshot.id))];
    Ok((StatusCode::ACCEPTED, location, Json(Snapshot::of(&snapshot))))
}

/// List snapshots
#[utoipa::path(get, path = "/snapshots",
    params(
        ("sandboxId" = Option<String>, Query),
        ("name" = Option<String>, Query),
        ("state" = Option<Vec<String>>, Query, description = "Any of these, in any case"),
        ("page" = Option<u32>, Query, minimum = 1),
        ("pageSize" = Option<u32>, Query, minimum = 1, maximum = 200),
    ),
    responses((status = 200, body = Page<Snapshot>)))]
pub(crate) async fn list_snapshots(
    State(lifecycle): State<Arc<Lifecycle>>,
    caller: Caller,
    mut query: Query,
) -> Reply<Page<Snapshot>> {
    let sandbox = query.one("sandboxId");
    let name = query.one("name");
    let selection = ListParams::from(query)?;
    let mut all = lifecycle.snapshots.list();
    all.retain(|snapshot| {
        caller.sees(snapshot.tenant.as_deref())
            && sandbox.as_ref().is_none_or(|sandbox| *sandbox == snapshot.sandbox)
            && (name.is_none() || name == snapshot.name)
    });
    lifecycle.snapshots.verify(&mut all).await;
    all.retain(|snapshot| selection.admits(&format!("{:?}", snapshot.status.state)));
    all.sort_by(|a, b| (b.created_at, &b.id).cmp(&(a.created_at, &a.id)));
    Ok(selection.page(&all, Snapshot::of))
}

/// Get a snapshot
#[utoipa::path(get, path = "/snapshots/{snapshotId}", responses((status = 200, body = Snapshot)))]
pub(crate) async fn get_snapshot(
    State(lifecycle): State<Arc<Lifecycle>>,
    caller: Caller,
    Path(id): Path<String>,
) -> Reply<Snapshot> {
    let mut snapshot = lifecycle.snapshots.get(&id, caller.tenant())?;
    lifecycle.snapshots.verify(slice::from_mut(&mut snapshot)).await;
    Ok(Json(Snapshot::of(&snapshot)))
}

/// Delete a snapshot. Sandboxes that were made from it keep working
#[utoipa::path(delete, path = "/snapshots/{snapshotId}", responses((status = 204)))]
pub(crate) async fn delete_snapshot(
    State(lifecycle): State<Arc<Lifecycle>>,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<StatusCode, ApiError> {
    lifecycle.delete_snapshot(lifecycle.snapshots.get(&id, caller.tenant())?).await?;
    Ok(StatusCode::NO_CONTENT)
}
