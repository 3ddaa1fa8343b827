//! A held execd, which runs nothing until it is told what to run.
//!
//! That lets a sandbox be made before its policy is in force, or before anyone has asked for it.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONNECTION;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Extension, Router};
use serde::Deserialize;
use tokio::sync::{Mutex, oneshot};

use super::hook::Hook;
use crate::api::{ApiError, Json};
use crate::init;
use crate::launcher::{Argv, Launcher, Variables};
use crate::process::{Child, Reaper};
use crate::server::{Connection, Routes};

pub(crate) struct Started {
    /// Absent if nothing is to run but execd.
    pub(crate) entrypoint: Option<Child>,
    /// Closes once the reply to the start has been sent.
    pub(crate) connection: Connection,
}

/// A successful start replaces these routes with those that `full_api` builds.
pub(crate) fn held_router(
    reaper: Reaper,
    routes: Routes,
    full_api: fn(Launcher) -> Router,
    started: oneshot::Sender<Started>,
) -> Router {
    let held = async || conflict("NOT_STARTED", "the sandbox has not been started yet");
    Router::new()
        .route("/ping", get(StatusCode::OK))
        .route("/sandgate/start", post(start))
        .fallback(held)
        .method_not_allowed_fallback(held)
        .with_state(Arc::new(Hold { reaper, routes, full_api, started: Mutex::new(Some(started)) }))
}

pub(super) fn already_started() -> ApiError {
    conflict("ALREADY_STARTED", "the sandbox has already been started")
}

struct Hold {
    reaper: Reaper,
    routes: Routes,
    full_api: fn(Launcher) -> Router,
    /// Locked for the length of an attempt.
    started: Mutex<Option<oneshot::Sender<Started>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct StartRequest {
    entrypoint: Vec<String>,
    #[serde(default)]
    env: Variables,
    pre_start: Option<Hook>,
}

async fn start(
    State(hold): State<Arc<Hold>>,
    Extension(connection): Extension<Connection>,
    Json(request): Json<StartRequest>,
) -> Result<impl IntoResponse, ApiError> {
    let mut started = hold.started.lock().await;
    if started.is_none() {
        return Err(already_started());
    }
    let argv = (!request.entrypoint.is_empty())
        .then(|| Argv::try_from(request.entrypoint))
        .transpose()
        .map_err(|cause| refusal("INVALID_ENTRYPOINT", format!("the entrypoint {cause}")))?;
    let launcher = Launcher::new(hold.reaper.clone(), request.env);
    if let Some(hook) = request.pre_start
        && let Some(cause) = hook.failure(&hook.run(&launcher).await?)
    {
        return Err(refusal("PRE_START_FAILED", format!("the preStart hook {cause}")));
    }
    let run = |argv: Argv| {
        init::spawn(&hold.reaper, launcher.command(&argv)?).map_err(|cause| {
            refusal("INVALID_ENTRYPOINT", format!("cannot run {}: {cause}", argv.program()))
        })
    };
    let entrypoint = argv.map(run).transpose()?;

    hold.routes.set((hold.full_api)(launcher));
    if let Some(started) = started.take() {
        let _ = started.send(Started { entrypoint, connection });
    }
    Ok((StatusCode::NO_CONTENT, [(CONNECTION, "close")]))
}

fn refusal(code: &'static str, message: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, code, message)
}

fn conflict(code: &'static str, message: &str) -> ApiError {
    ApiError::new(StatusCode::CONFLICT, code, message)
}
