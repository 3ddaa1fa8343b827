//! The `/files` and `/directories` routes.
//!
//! They work in constant memory, apart from the names of the directories being walked, and in short
//! steps between which other requests are served.

mod attributes;
mod change;
mod download;
mod identity;
mod info;
mod range;
mod relocate;
mod remove;
mod replace;
mod staged;
mod upload;
mod walk;
mod window;

use axum::Router;
use axum::middleware::from_fn;
use axum::routing::{delete, get, post};

use crate::api::{self, ApiError};

pub(crate) fn router() -> Router {
    let routes = Router::new()
        .route("/files", delete(remove::files))
        .route("/files/download", get(download::download))
        .route("/files/info", get(info::info))
        .route("/files/mv", post(relocate::relocate))
        .route("/files/permissions", post(change::permissions))
        .route("/files/replace", post(replace::replace))
        .route("/files/search", get(info::search))
        .route("/files/upload", post(upload::upload))
        .route("/directories", post(change::make_directories).delete(remove::directories))
        .route("/directories/list", get(info::list));
    let as_user = routes.clone().route_layer(from_fn(identity::assume));
    routes.nest("/v1/filesystem/{uid}/{gid}", as_user).route_layer(from_fn(api::run_to_end))
}

/// The values of a query in which only `path` appears, any number of times.
fn paths(query: Vec<(String, String)>) -> Result<Vec<String>, ApiError> {
    let path = |(key, value): (String, String)| match key.as_str() {
        "path" if value.is_empty() => Err(ApiError::invalid("a path is empty")),
        "path" => Ok(value),
        _ => Err(ApiError::invalid(format!("unknown parameter {key:?}"))),
    };
    query.into_iter().map(path).collect()
}
