//! The route table of OpenSandbox's execd API.

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{any, get};

use crate::api::ApiError;
use crate::command::{self, Commands};
use crate::launcher::Launcher;
use crate::{code, files, metrics, sandgate, terminal};

pub(crate) fn router(launcher: Launcher) -> Router {
    let commands = Commands::new(launcher.clone());
    let isolated = any(async || ApiError::not_implemented("isolated sessions"));
    Router::new()
        .route("/ping", get(StatusCode::OK))
        .merge(command::router(commands.clone()))
        .merge(code::router(launcher.clone(), commands))
        .merge(files::router())
        .merge(metrics::router())
        .merge(terminal::router(launcher.clone()))
        .merge(sandgate::router(launcher))
        .route("/v1/isolated", isolated.clone())
        .route("/v1/isolated/{*rest}", isolated)
        .fallback(no_route)
        .method_not_allowed_fallback(no_route)
}

async fn no_route(method: Method, uri: Uri) -> ApiError {
    ApiError::not_found(format!("there is no route {method} {}", uri.path()))
}
