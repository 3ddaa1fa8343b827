//! Finding the sandbox that a request is about.

use std::{collections::HashMap, sync::Arc};

use axum::extract::FromRequestParts;
use http::request::Parts;

use super::{auth::Caller, error::ApiError, extract::Path};
use crate::{error::Error, sandbox::Lifecycle};

/// A sandbox's id. On the policy port, the gateway has set it after checking that sandbox's token.
/// Elsewhere it comes from the path, and another tenant's sandbox is reported as not found.
#[derive(Clone)]
pub(crate) struct TargetSandbox(pub String);

impl FromRequestParts<Arc<Lifecycle>> for TargetSandbox {
    type Rejection = ApiError;

    async fn from_request_parts(
        parts: &mut Parts,
        lifecycle: &Arc<Lifecycle>,
    ) -> Result<Self, ApiError> {
        if let Some(routed) = parts.extensions.remove() {
            return Ok(routed);
        }
        let caller = Caller::from_request_parts(parts, lifecycle).await?;
        let Path(mut path) =
            Path::<HashMap<String, String>>::from_request_parts(parts, lifecycle).await?;
        let id = path.remove("id").unwrap_or_default();
        if !caller.sees(lifecycle.get(&id)?.tenant.as_deref()) {
            return Err(Error::NotFound(id).into());
        }
        Ok(Self(id))
    }
}
