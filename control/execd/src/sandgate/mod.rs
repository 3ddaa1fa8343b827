//! The `/sandgate` routes, which serve the server and the gateway and are no part of OpenSandbox's
//! protocol.

mod hook;
mod start;
mod tunnel;

use axum::Router;
use axum::routing::{get, post};

pub(crate) use self::start::{Started, held_router};
use crate::launcher::Launcher;

pub(crate) fn router(launcher: Launcher) -> Router {
    Router::new()
        .route("/sandgate/start", post(async || start::already_started()))
        .route("/sandgate/run", post(hook::run))
        .route("/sandgate/tunnel/{port}", get(tunnel::open))
        .with_state(launcher)
}
