//! What a sandbox printed, what happened to it, and where to look further.
//!
//! The SDKs ask by `scope`, and get JSON. `osb devops` asks for a number of lines, and gets text.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Json,
    extract::State,
    response::{IntoResponse, Response},
};
use http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

use super::sandboxes::Sandbox;
use crate::{
    api::{Reply, error::ApiError, extract::Query, target::TargetSandbox},
    model::record,
    sandbox::Lifecycle,
};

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
pub(crate) struct DiagnosticContext {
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

/// The end of the entrypoint's output
#[utoipa::path(get, path = "/sandboxes/{id}/diagnostics/logs",
    params(
        ("scope" = Option<String>, Query, pattern = "^(container|all)$"),
        ("tail" = Option<u32>, Query, description = "Answer with this many lines, as text"),
    ),
    responses((status = 200, content((Diagnostic = "application/json"), (String = "text/plain")))))]
pub(crate) async fn get_logs(
    State(lifecycle): State<Arc<Lifecycle>>,
    TargetSandbox(id): TargetSandbox,
    mut query: Query,
) -> Result<Response, ApiError> {
    if query.one("since").is_some() {
        return Err(ApiError::unimplemented("since, as lines of output have no times"));
    }
    let lines = query.parsed("tail")?;
    let scope = scope(query, &["container", "all"])?;
    let text = lifecycle.logs(&id).await?;
    Ok(match lines {
        Some(lines) => tail(&text.0, lines).into_response(),
        None => Diagnostic::inline(id, "logs", scope, text).into_response(),
    })
}

/// The last hundred changes of state, snapshots and failed hooks
#[utoipa::path(get, path = "/sandboxes/{id}/diagnostics/events",
    params(
        ("scope" = Option<String>, Query, pattern = "^(runtime|lifecycle|all)$"),
        ("limit" = Option<u32>, Query, description = "Answer with this many lines, as text"),
    ),
    responses((status = 200, content((Diagnostic = "application/json"), (String = "text/plain")))))]
pub(crate) async fn get_events(
    State(lifecycle): State<Arc<Lifecycle>>,
    TargetSandbox(id): TargetSandbox,
    mut query: Query,
) -> Result<Response, ApiError> {
    let lines = query.parsed("limit")?;
    let scope = scope(query, &["runtime", "lifecycle", "all"])?;
    let text = lifecycle.events(&id)?;
    Ok(match lines {
        Some(lines) => tail(&text.0, lines).into_response(),
        None => Diagnostic::inline(id, "events", scope, text).into_response(),
    })
}

/// The runtime, and its own names for the sandbox
#[utoipa::path(get, path = "/sandboxes/{id}/diagnostics/context",
    responses((status = 200, body = DiagnosticContext)))]
pub(crate) async fn get_context(
    State(lifecycle): State<Arc<Lifecycle>>,
    TargetSandbox(id): TargetSandbox,
) -> Reply<DiagnosticContext> {
    let record = lifecycle.get(&id)?;
    let state = record.status.state;
    let backend_identifiers = match state.has_ended() {
        true => BTreeMap::new(),
        false => lifecycle.node.runtime.identifiers(&id).await,
    };
    let backend_type = record.runtime().to_owned();
    Ok(Json(DiagnosticContext { sandbox_id: id, backend_type, backend_identifiers, state }))
}

/// The sandbox and its context, as text
#[utoipa::path(get, path = "/sandboxes/{id}/diagnostics/inspect",
    responses((status = 200, body = String, content_type = "text/plain")))]
pub(crate) async fn inspect(
    server: State<Arc<Lifecycle>>,
    TargetSandbox(id): TargetSandbox,
) -> Result<String, ApiError> {
    let sandbox = Sandbox::of(&*server.get(&id)?);
    let Json(context) = get_context(server, TargetSandbox(id)).await?;
    Ok(format!("{:#}\n", serde_json::json!({"sandbox": sandbox, "context": context})))
}

/// All of the diagnostics, as text
#[utoipa::path(get, path = "/sandboxes/{id}/diagnostics/summary",
    params(("tail" = Option<u32>, Query), ("event_limit" = Option<u32>, Query)),
    responses((status = 200, body = String, content_type = "text/plain")))]
pub(crate) async fn summarise(
    server: State<Arc<Lifecycle>>,
    TargetSandbox(id): TargetSandbox,
    mut query: Query,
) -> Result<String, ApiError> {
    let events = tail(&server.events(&id)?.0, query.parsed("event_limit")?.unwrap_or(20));
    let output = tail(&server.logs(&id).await?.0, query.parsed("tail")?.unwrap_or(50));
    query.finish()?;
    Ok(format!(
        "{}\nEvents:\n{events}\nOutput:\n{output}",
        inspect(server, TargetSandbox(id)).await?
    ))
}

fn tail(text: &str, lines: usize) -> String {
    let length: usize = text.split_inclusive('\n').rev().take(lines).map(str::len).sum();
    text[text.len() - length..].to_owned()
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
