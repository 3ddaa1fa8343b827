//! The `/files` routes: move files in and out in constant memory.

mod attributes;
mod download;
mod range;
mod staged;
mod upload;
mod window;

use axum::Router;
use axum::routing::{get, post};

pub(crate) fn router() -> Router {
    Router::new()
        .route("/files/upload", post(upload::upload))
        .route("/files/download", get(download::download))
}
