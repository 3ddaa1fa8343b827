//! The `/command` routes: run a program, and follow or interrupt it.

mod background;
mod execution;
mod foreground;
mod history;
mod launch;
mod lines;
mod log;
mod session;
mod utf8;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use serde::Deserialize;

use self::execution::Execution;
use self::history::History;
use self::launch::{Launch, RunRequest};
use self::lines::Endings;
use self::session::Sessions;
use crate::api::{ApiError, Context, Json, Path, Query};
use crate::launcher::Launcher;

/// Programs on the SDKs expect bare lines, but `osb` prints events as they are, and needs their endings.
const KEEP_ENDINGS: &str = "EXECD_KEEP_LINE_ENDINGS";
const CURSOR_HEADER: &str = "execd-commands-tail-cursor";

pub(crate) fn router(commands: Commands) -> Router {
    Router::new()
        .route("/command", post(run).delete(interrupt))
        .route("/command/status/{id}", get(status))
        .route("/command/{id}/logs", get(logs))
        .route("/session", post(session::create))
        .route("/session/{id}", delete(session::delete))
        .route("/session/{id}/run", post(session::run))
        .with_state(commands)
}

#[derive(Clone)]
pub(crate) struct Commands {
    launcher: Launcher,
    history: History,
    sessions: Sessions,
}

impl Commands {
    pub(crate) fn new(launcher: Launcher) -> Self {
        Self { launcher, history: History::default(), sessions: Sessions::default() }
    }

    pub(crate) fn run_script(&self, script: String) -> Result<Response, ApiError> {
        self.run(RunRequest::script(script))
    }

    /// `id` names a command or a session. Returns once what it was running has ended.
    pub(crate) async fn interrupt(&self, id: &str) -> Result<(), ApiError> {
        match self.sessions.runs(id) {
            Some(runs) => end(&runs).await,
            None => end(&[self.history.get(id)?]).await,
        }
    }

    fn run(&self, request: RunRequest) -> Result<Response, ApiError> {
        let background = request.background;
        let reaper = &self.launcher.reaper;
        let launch = Launch::new(request, &self.launcher)?;
        if background {
            return background::start(launch, reaper, self.history.clone());
        }
        let keeps = self.launcher.variable(KEEP_ENDINGS).is_some_and(|value| value == "1");
        let endings = if keeps { Endings::Kept } else { Endings::Dropped };
        Ok(foreground::start(launch, endings, reaper, self.history.clone())?.1)
    }
}

async fn run(
    State(commands): State<Commands>,
    Json(request): Json<RunRequest>,
) -> Result<Response, ApiError> {
    commands.run(request)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct InterruptQuery {
    pub(crate) id: String,
}

async fn interrupt(
    State(commands): State<Commands>,
    Query(InterruptQuery { id }): Query<InterruptQuery>,
) -> Result<(), ApiError> {
    commands.interrupt(&id).await
}

async fn end(executions: &[Arc<Execution>]) -> Result<(), ApiError> {
    for execution in executions {
        execution.interrupt().cannot(format_args!("interrupt command {}", execution.id()))?;
    }
    for execution in executions {
        execution.finished().await;
    }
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
