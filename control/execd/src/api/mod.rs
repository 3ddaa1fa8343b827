//! The routes of OpenSandbox's execd API, and the conventions that they share.

mod error;
mod extract;
mod upgrade;

use axum::Router;
use axum::extract::Request;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::Response;
use axum::routing::{any, get};

pub(crate) use self::error::{ApiError, Context};
pub(crate) use self::extract::{Json, Path, Query, parse_json};
pub(crate) use self::upgrade::Upgrade;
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

/// Middleware that lets a change finish although its client has gone, so that none is left half
/// made. A request that only reads is dropped as usual.
pub(crate) async fn run_to_end(request: Request, next: Next) -> Result<Response, ApiError> {
    if request.method().is_safe() {
        return Ok(next.run(request).await);
    }
    tokio::spawn(next.run(request)).await.map_err(|cause| ApiError::runtime(cause.to_string()))
}

async fn no_route(method: Method, uri: Uri) -> ApiError {
    ApiError::not_found(format!("there is no route {method} {}", uri.path()))
}
