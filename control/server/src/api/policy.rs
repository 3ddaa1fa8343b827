//! A sandbox's `networkPolicy`, served in two places: on the lifecycle API under the API key, and
//! at the sandbox's port 18080 endpoint under that sandbox's token.

use std::sync::Arc;

use async_trait::async_trait;
use axum::{
    Json, Router,
    extract::{FromRequestParts, State},
    routing::{MethodRouter, get},
};
use bytes::Bytes;
use http::request::Parts;
use sandgate_gateway::PolicyApi;
use sandgate_policies::{Action, NetworkPolicy, NetworkRule, Target};
use serde_json::{Value, json};
use tower::ServiceExt;

use super::{
    error::{ApiError, Body, Path},
    finish, refuse,
};
use crate::{Lifecycle, lifecycle::own_policy};

type Reply = Result<Json<Value>, ApiError>;

/// What the gateway serves in place of a sandbox's port 18080.
pub struct SandboxApi(Router);

/// The sandbox that the gateway routed to, or else the one in the path.
#[derive(Clone)]
struct Subject(String);

impl SandboxApi {
    pub fn new(lifecycle: Arc<Lifecycle>) -> Arc<Self> {
        let router = Router::new().route("/policy", routes()).route("/healthz", get(async || "ok"));
        Arc::new(Self(
            finish(refuse(router, "/credential-vault", "the credential vault"))
                .with_state(lifecycle),
        ))
    }
}

pub(super) fn routes() -> MethodRouter<Arc<Lifecycle>> {
    get(show).put(replace).post(replace).patch(patch).delete(remove)
}

async fn show(State(lifecycle): State<Arc<Lifecycle>>, Subject(id): Subject) -> Reply {
    Ok(status(own_policy(&*lifecycle.get(&id)?)))
}

async fn replace(
    State(lifecycle): State<Arc<Lifecycle>>,
    Subject(id): Subject,
    Body(new): Body<NetworkPolicy>,
) -> Reply {
    Ok(status(lifecycle.edit_policy(&id, |policy| *policy = new).await?))
}

async fn patch(
    State(lifecycle): State<Arc<Lifecycle>>,
    Subject(id): Subject,
    Body(rules): Body<Vec<NetworkRule>>,
) -> Reply {
    if rules.is_empty() {
        return Err(ApiError::invalid("send at least one rule"));
    }
    Ok(status(lifecycle.edit_policy(&id, |policy| policy.patch(rules)).await?))
}

async fn remove(
    State(lifecycle): State<Arc<Lifecycle>>,
    Subject(id): Subject,
    Body(targets): Body<Vec<Target>>,
) -> Reply {
    if targets.is_empty() {
        return Err(ApiError::invalid("send at least one target"));
    }
    Ok(status(lifecycle.edit_policy(&id, move |policy| policy.remove(&targets)).await?))
}

fn status(policy: NetworkPolicy) -> Json<Value> {
    let mode = match (policy.default_action, policy.egress.is_empty()) {
        (_, false) => "enforcing",
        (Action::Allow, true) => "allow_all",
        (Action::Deny, true) => "deny_all",
    };
    Json(json!({"status": "ok", "mode": mode, "enforcementMode": "dns+ebpf", "policy": policy}))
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

impl<S: Send + Sync> FromRequestParts<S> for Subject {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        match parts.extensions.remove() {
            Some(routed) => Ok(routed),
            None => Path::from_request_parts(parts, state).await.map(|Path(id)| Self(id)),
        }
    }
}
