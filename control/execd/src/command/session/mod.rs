//! The `/session` routes: commands that share a shell's state.
//!
//! Each run is a shell of its own, which takes up the state that the last one left. So `exit`, a
//! timeout or an interrupt ends the run and not the session, and an idle session has no process.

mod state;

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract;
use axum::response::Response;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::state::{Pending, State};
use super::execution::Execution;
use super::launch::Launch;
use super::lines::Endings;
use super::{Commands, foreground};
use crate::api::{ApiError, Json, Path};
use crate::id;

#[derive(Clone, Default)]
pub(super) struct Sessions(Arc<Mutex<HashMap<String, Session>>>);

impl Sessions {
    /// The latest runs of a session, if it exists.
    pub(super) fn runs(&self, id: &str) -> Option<Vec<Arc<Execution>>> {
        let sessions = self.0.lock();
        Some(sessions.get(id)?.runs.iter().map(|(execution, _)| Arc::clone(execution)).collect())
    }
}

struct Session {
    state: State,
    /// Those whose state has not been taken up yet, oldest first.
    runs: Vec<(Arc<Execution>, Pending)>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct CreateRequest {
    cwd: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Created {
    session_id: String,
}

pub(super) async fn create(
    extract::State(commands): extract::State<Commands>,
    request: Option<Json<CreateRequest>>,
) -> Result<axum::Json<Created>, ApiError> {
    let cwd = request.and_then(|Json(request)| request.cwd).unwrap_or_default();
    let session = Session { state: State::new(&commands.launcher, &cwd)?, runs: Vec::new() };
    let session_id = id::random()?;
    commands.sessions.0.lock().insert(session_id.clone(), session);
    Ok(axum::Json(Created { session_id }))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RunRequest {
    command: String,
    cwd: Option<String>,
    /// In milliseconds. Zero means none.
    timeout: Option<u64>,
}

pub(super) async fn run(
    extract::State(Commands { launcher, history, sessions }): extract::State<Commands>,
    Path(id): Path<String>,
    Json(RunRequest { command: script, cwd, timeout }): Json<RunRequest>,
) -> Result<Response, ApiError> {
    let mut sessions = sessions.0.lock();
    let Session { state, runs } = sessions.get_mut(&id).ok_or_else(|| unknown(&id))?;
    if script.trim().is_empty() {
        return Err(ApiError::invalid("command is empty"));
    }
    for (_, pending) in runs.extract_if(.., |(execution, _)| execution.has_finished()) {
        state.absorb(pending);
    }

    let (shell, pending) = state.resume(&launcher, &script, &cwd.unwrap_or_default())?;
    let launch = Launch::prepared(shell, script, timeout);
    let (execution, response) =
        foreground::start(launch, Endings::Kept, &launcher.reaper, history)?;
    runs.push((execution, pending));
    Ok(response)
}

pub(super) async fn delete(
    extract::State(commands): extract::State<Commands>,
    Path(id): Path<String>,
) -> Result<(), ApiError> {
    let runs = commands.sessions.runs(&id).ok_or_else(|| unknown(&id))?;
    commands.sessions.0.lock().remove(&id);
    super::end(&runs).await
}

fn unknown(id: &str) -> ApiError {
    ApiError::not_found(format!("no session has the id {id:?}"))
}
