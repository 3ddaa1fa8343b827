//! What all routes share: the error reply, extractors, upgrades and middleware.

mod error;
mod extract;
mod upgrade;

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;

pub(crate) use self::error::{ApiError, Context};
pub(crate) use self::extract::{Json, Path, Query, parse_json};
pub(crate) use self::upgrade::Upgrade;

/// Middleware that lets a change finish although its client has gone, so that none is left half
/// made. A request that only reads is dropped as usual.
pub(crate) async fn run_to_end(request: Request, next: Next) -> Result<Response, ApiError> {
    if request.method().is_safe() {
        return Ok(next.run(request).await);
    }
    tokio::spawn(next.run(request)).await.map_err(|cause| ApiError::runtime(cause.to_string()))
}
