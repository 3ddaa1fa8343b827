//! What a sandbox printed, what happened to it, and where to look further.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Json, extract::State};
use http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Reply, Routes, error::ApiError, extract::Query, subject::Subject};
use crate::{Lifecycle, record};

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Diagnostic {
    sandbox_id: String,
    kind: &'static str,
    scope: String,
    delivery: &'static str,
    content_type: &'static str,
    content_length: usize,
    content: String,
    truncated: bool,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct DiagnosticContext {
    sandbox_id: String,
    backend_type: String,
    backend_identifiers: BTreeMap<String, String>,
    state: record::State,
}

impl Diagnostic {
    fn inline(id: String, kind: &'static str, scope: String, text: (String, bool)) -> Json<Self> {
        let (content, truncated) = text;
        Json(Self {
            sandbox_id: id,
            kind,
            scope,
            delivery: "inline",
            content_type: "text/plain; charset=utf-8",
            content_length: content.len(),
            content,
            truncated,
        })
    }
}

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(get_logs)).routes(routes!(get_events)).routes(routes!(get_context))
}

/// The end of the entrypoint's output
#[utoipa::path(get, path = "/sandboxes/{id}/diagnostics/logs",
    params(("scope" = Option<String>, Query, pattern = "^(container|all)$")),
    responses((status = 200, body = Diagnostic)))]
async fn get_logs(
    State(lifecycle): State<Arc<Lifecycle>>,
    Subject(id): Subject,
    query: Query,
) -> Reply<Diagnostic> {
    let scope = scope(query, &["container", "all"])?;
    let text = lifecycle.logs(&id).await?;
    Ok(Diagnostic::inline(id, "logs", scope, text))
}

/// The last hundred changes of state, snapshots and failed hooks
#[utoipa::path(get, path = "/sandboxes/{id}/diagnostics/events",
    params(("scope" = Option<String>, Query, pattern = "^(runtime|lifecycle|all)$")),
    responses((status = 200, body = Diagnostic)))]
async fn get_events(
    State(lifecycle): State<Arc<Lifecycle>>,
    Subject(id): Subject,
    query: Query,
) -> Reply<Diagnostic> {
    let scope = scope(query, &["runtime", "lifecycle", "all"])?;
    let text = lifecycle.events(&id)?;
    Ok(Diagnostic::inline(id, "events", scope, text))
}

/// The runtime, and its own names for the sandbox
#[utoipa::path(get, path = "/sandboxes/{id}/diagnostics/context",
    responses((status = 200, body = DiagnosticContext)))]
async fn get_context(
    State(lifecycle): State<Arc<Lifecycle>>,
    Subject(id): Subject,
) -> Reply<DiagnosticContext> {
    let record = lifecycle.get(&id)?;
    let state = record.status.state;
    let backend_identifiers = match state.has_ended() {
        true => BTreeMap::new(),
        false => lifecycle.runtime.identifiers(&id).await,
    };
    let backend_type = record.runtime().to_owned();
    Ok(Json(DiagnosticContext { sandbox_id: id, backend_type, backend_identifiers, state }))
}

fn scope(mut query: Query, known: &[&str]) -> Result<String, ApiError> {
    let scope = query.one("scope").map_or("all".into(), |scope| scope.trim().to_ascii_lowercase());
    query.finish()?;
    if known.contains(&scope.as_str()) {
        return Ok(scope);
    }
    let message = format!("there is no scope {scope:?} here; use one of {}", known.join(", "));
    Err(ApiError::new(StatusCode::BAD_REQUEST, "DIAGNOSTICS_SCOPE_UNSUPPORTED", message))
}
