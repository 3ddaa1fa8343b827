//! Authenticates an agent. Kubernetes binds a pod's token to the pod's node, and a TokenReview
//! names that node.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use kube::{Api, Client};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{apiserver::from_kubernetes, error::ApiResult, rpc::protocol::AUDIENCE};

const NODE_CLAIM: &str = "authentication.kubernetes.io/node-name";
const CACHE_TTL: Duration = Duration::from_secs(60);
/// Anyone on the pod network can cause a review, so they are limited.
const MAX_CONCURRENT_REVIEWS: usize = 8;

pub(super) struct TokenReviewer {
    api: Api<TokenReview>,
    user: String,
    known: Mutex<HashMap<String, (String, Instant)>>,
    permits: Semaphore,
}

impl TokenReviewer {
    pub(super) fn new(client: &Client, service_account: &str) -> Self {
        Self {
            api: Api::all(client.clone()),
            user: format!("system:serviceaccount:{}:{service_account}", client.default_namespace()),
            known: Mutex::default(),
            permits: Semaphore::new(MAX_CONCURRENT_REVIEWS),
        }
    }

    /// Returns `None` unless the token is an agent's.
    pub(super) async fn node_of(&self, token: &str) -> ApiResult<Option<String>> {
        if let Some((node, _)) =
            self.known.lock().get(token).filter(|(_, since)| since.elapsed() < CACHE_TTL)
        {
            return Ok(Some(node.clone()));
        }
        let _permit = self.permits.acquire().await;
        let spec =
            TokenReviewSpec { audiences: Some(vec![AUDIENCE.into()]), token: Some(token.into()) };
        let review =
            self.api.create(&<_>::default(), &TokenReview { spec, ..<_>::default() }).await;
        let node =
            review.map_err(from_kubernetes)?.status.and_then(|status| node(status, &self.user));
        let mut known = self.known.lock();
        known.retain(|_, (_, since)| since.elapsed() < CACHE_TTL);
        if let Some(node) = &node {
            known.insert(token.to_owned(), (node.clone(), Instant::now()));
        }
        Ok(node)
    }
}

fn node(status: TokenReviewStatus, agent: &str) -> Option<String> {
    let is_for_us =
        status.authenticated? && status.audiences?.iter().any(|audience| audience == AUDIENCE);
    let user = status.user.filter(|user| is_for_us && user.username.as_deref() == Some(agent))?;
    user.extra?.remove(NODE_CLAIM)?.pop()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_agent_s_token_for_us_names_a_node() {
        let good = json!({"authenticated": true, "audiences": [AUDIENCE],
            "user": {"username": "agent", "extra": {NODE_CLAIM: ["a"]}}});
        let with = |pointer: &str, value| {
            let mut status = good.clone();
            *status.pointer_mut(pointer).unwrap() = value;
            node(serde_json::from_value(status).unwrap(), "agent")
        };
        assert_eq!(with("/authenticated", json!(true)).as_deref(), Some("a"));
        assert_eq!(with("/authenticated", json!(false)), None);
        assert_eq!(with("/audiences", json!(["kubernetes"])), None);
        assert_eq!(with("/user/username", json!("another")), None);
        assert_eq!(with("/user/extra", json!({})), None);
    }
}
