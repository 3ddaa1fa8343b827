//! The `/command` routes: run a program, and follow or interrupt it.

mod background;
mod execution;
mod foreground;
mod frame;
mod history;
mod launch;
mod lines;
mod log;
mod utf8;

use axum::Router;
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use serde::Deserialize;

use self::history::History;
use self::launch::{Launch, RunRequest};
use crate::api::{ApiError, Context, Json, Path, Query};
use crate::launcher::Launcher;

const CURSOR_HEADER: &str = "execd-commands-tail-cursor";

pub(crate) fn router(launcher: Launcher) -> Router {
    Router::new()
        .route("/command", post(run).delete(interrupt))
        .route("/command/status/{id}", get(status))
        .route("/command/{id}/logs", get(logs))
        .with_state(Commands { launcher, history: History::default() })
}

#[derive(Clone)]
struct Commands {
    launcher: Launcher,
    history: History,
}

async fn run(
    State(Commands { launcher, history }): State<Commands>,
    Json(request): Json<RunRequest>,
) -> Result<impl IntoResponse, ApiError> {
    let start = if request.background { background::start } else { foreground::start };
    let frames = start(Launch::new(request, &launcher)?, &launcher.reaper, history)?;
    Ok(([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")], frames))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct InterruptQuery {
    id: String,
}

async fn interrupt(
    State(commands): State<Commands>,
    Query(InterruptQuery { id }): Query<InterruptQuery>,
) -> Result<(), ApiError> {
    let execution = commands.history.get(&id)?;
    execution.interrupt().cannot(format_args!("interrupt command {id}"))?;
    execution.finished().await;
    Ok(())
}

async fn status(
    State(commands): State<Commands>,
    Path(id): Path<String>,
) -> Result<impl IntoResponse, ApiError> {
    Ok(axum::Json(commands.history.get(&id)?.status()))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LogsQuery {
    #[serde(default)]
    cursor: u64,
}

async fn logs(
    State(commands): State<Commands>,
    Path(id): Path<String>,
    Query(LogsQuery { cursor }): Query<LogsQuery>,
) -> Result<impl IntoResponse, ApiError> {
    let execution = commands.history.get(&id)?;
    let log = execution.log().ok_or_else(|| {
        ApiError::invalid(format!("command {id} ran in the foreground, so it has no log"))
    })?;
    let (text, cursor) = log.read(cursor);
    Ok(([(CURSOR_HEADER, cursor.to_string())], text))
}
