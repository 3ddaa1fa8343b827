//! A sandbox's `networkPolicy`.

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    routing::{MethodRouter, get},
};
use sandgate_policies::{Action, NetworkPolicy, NetworkRule, Target};
use serde_json::{Value, json};

use super::{
    error::{ApiError, Body},
    subject::Subject,
};
use crate::{Lifecycle, lifecycle::own_policy};

type Reply = Result<Json<Value>, ApiError>;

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
