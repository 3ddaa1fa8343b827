//! The policy port: a sandbox's policy and vault at its port 18080, under that sandbox's token. The
//! handlers are those that the lifecycle API serves under the API key.

use std::sync::Arc;

use async_trait::async_trait;
use axum::{
    Router,
    middleware::{from_fn, from_fn_with_state},
    routing::get,
};
use bytes::Bytes;
use sandgate_gateway::PolicyApi;
use tower::ServiceExt;

use super::{
    router::{pass_gate, trace, with_fallbacks},
    routes,
    target::TargetSandbox,
};
use crate::sandbox::Lifecycle;

/// What the gateway serves in place of a sandbox's port 18080.
pub struct SandboxApi(Router);

impl SandboxApi {
    pub fn new(lifecycle: Arc<Lifecycle>) -> Arc<Self> {
        let router = routes::for_policy_port().route("/healthz", get(async || "ok"));
        let router = router.layer(from_fn_with_state(lifecycle.clone(), pass_gate));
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
        request.extensions_mut().insert(TargetSandbox(sandbox.to_owned()));
        let Ok(response) = self.0.clone().oneshot(request.map(axum::body::Body::from)).await;
        let (head, body) = response.into_parts();
        // These handlers answer from memory, so reading the body cannot fail.
        http::Response::from_parts(
            head,
            axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default(),
        )
    }
}
