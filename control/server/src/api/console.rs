//! The console's own files. They hold no data: that comes from the API, with the key.

use axum::Router;

pub(super) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new()
}
