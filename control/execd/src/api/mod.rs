//! The routes of OpenSandbox's execd API, and the conventions that they share.

mod error;
mod extract;
mod upgrade;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{any, get};

pub(crate) use self::error::{ApiError, Context};
pub(crate) use self::extract::{Json, Path, Query, parse_json};
pub(crate) use self::upgrade::Upgrade;
use crate::launcher::Launcher;
use crate::{command, files, sandgate, terminal};

/// Each feature of the protocol that execd lacks, and its routes.
const UNIMPLEMENTED: &[(&str, &[&str])] = &[
    ("the code interpreter", &["/code", "/code/context", "/code/contexts", "/code/contexts/{id}"]),
    ("bash sessions", &["/session", "/session/{id}", "/session/{id}/run"]),
    ("file information", &["/files/info"]),
    ("deleting files", &["/files"]),
    ("changing file permissions", &["/files/permissions"]),
    ("moving files", &["/files/mv"]),
    ("searching for files", &["/files/search"]),
    ("replacing text in files", &["/files/replace"]),
    ("directory operations", &["/directories", "/directories/list"]),
    ("file access as another user", &["/v1/filesystem/{*rest}"]),
    ("sandbox metrics", &["/metrics", "/metrics/watch"]),
    ("isolated sessions", &["/v1/isolated", "/v1/isolated/{*rest}"]),
];

pub(crate) fn router(launcher: Launcher) -> Router {
    let mut router = Router::new()
        .route("/ping", get(StatusCode::OK))
        .merge(command::router(launcher.clone()))
        .merge(terminal::router(launcher.clone()))
        .merge(sandgate::router(launcher))
        .merge(files::router());
    for &(feature, paths) in UNIMPLEMENTED {
        for path in paths {
            router = router.route(path, any(async move || ApiError::not_implemented(feature)));
        }
    }
    router.fallback(no_route).method_not_allowed_fallback(no_route)
}

async fn no_route(method: Method, uri: Uri) -> ApiError {
    ApiError::not_found(format!("there is no route {method} {}", uri.path()))
}
