//! Which node is calling. Kubernetes binds a pod's token to the pod's node, and vouches for it.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use kube::{Api, Client};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{apiserver::from_kubernetes, error::Answer, rpc::protocol::AUDIENCE};

const NODE_CLAIM: &str = "authentication.kubernetes.io/node-name";
const REMEMBERED: Duration = Duration::from_secs(60);
/// Anyone on the pod network can ask for one.
const REVIEWS_AT_ONCE: usize = 8;

pub(super) struct Reviewer {
    api: Api<TokenReview>,
    user: String,
    known: Mutex<HashMap<String, (String, Instant)>>,
    turns: Semaphore,
}

impl Reviewer {
    pub(super) fn new(client: &Client, service_account: &str) -> Self {
        Self {
            api: Api::all(client.clone()),
            user: format!("system:serviceaccount:{}:{service_account}", client.default_namespace()),
            known: Mutex::default(),
            turns: Semaphore::new(REVIEWS_AT_ONCE),
        }
    }

    /// `None` unless it is an agent's.
    pub(super) async fn node_of(&self, token: &str) -> Answer<Option<String>> {
        if let Some((node, _)) =
            self.known.lock().get(token).filter(|(_, since)| since.elapsed() < REMEMBERED)
        {
            return Ok(Some(node.clone()));
        }
        let _turn = self.turns.acquire().await;
        let spec =
            TokenReviewSpec { audiences: Some(vec![AUDIENCE.into()]), token: Some(token.into()) };
        let review =
            self.api.create(&<_>::default(), &TokenReview { spec, ..<_>::default() }).await;
        let node =
            review.map_err(from_kubernetes)?.status.and_then(|status| node(status, &self.user));
        let mut known = self.known.lock();
        known.retain(|_, (_, since)| since.elapsed() < REMEMBERED);
        known.extend(node.clone().map(|node| (token.to_owned(), (node, Instant::now()))));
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
