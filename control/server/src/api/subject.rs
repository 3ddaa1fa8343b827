//! Policy and vault are served in two places: on the lifecycle API under the API key, and at the
//! sandbox's port 18080 endpoint under that sandbox's token. The same handlers serve both.

use std::{collections::HashMap, sync::Arc};

use async_trait::async_trait;
use axum::{Router, extract::FromRequestParts, middleware::from_fn, routing::get};
use bytes::Bytes;
use http::request::Parts;
use sandgate_gateway::PolicyApi;
use tower::ServiceExt;

use super::{
    auth::Caller,
    error::ApiError,
    extract::Path,
    router::{trace, with_fallbacks},
    routes,
};
use crate::{error::Error, sandbox::Lifecycle};

/// What the gateway serves in place of a sandbox's port 18080.
pub struct SandboxApi(Router);

/// The sandbox that the gateway routed to, or else the one in the path, if the caller may know of it.
#[derive(Clone)]
pub(crate) struct Subject(pub String);

impl SandboxApi {
    pub fn new(lifecycle: Arc<Lifecycle>) -> Arc<Self> {
        let router = routes::for_policy_port().route("/healthz", get(async || "ok"));
        Arc::new(Self(with_fallbacks(router).layer(from_fn(trace)).with_state(lifecycle)))
    }
}

#[async_trait]
impl PolicyApi for SandboxApi {
    async fn answer(
        &self,
        sandbox: &str,
        mut request: http::Request<Bytes>,
    ) -> http::Response<Bytes> {
        request.extensions_mut().insert(Subject(sandbox.to_owned()));
        let Ok(response) = self.0.clone().oneshot(request.map(axum::body::Body::from)).await;
        let (head, body) = response.into_parts();
        // These handlers answer from memory, so reading the body cannot fail.
        http::Response::from_parts(
            head,
            axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default(),
        )
    }
}

impl FromRequestParts<Arc<Lifecycle>> for Subject {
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
