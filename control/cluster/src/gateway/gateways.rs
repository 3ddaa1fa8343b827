//! Pushes a change to every gateway before the API acknowledges it. Their watches would deliver it
//! too, but later.

use std::{sync::Arc, time::Duration};

use axum::{Json, Router, extract::State, routing};
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, ResourceExt};
use sandgate_server::chain;
use tokio::time::timeout;

use super::Ingress;
use crate::{
    cache::{SandboxEntry, WatchCache, watch_role},
    crds::Sandbox,
    error::{ApiResult, unavailable},
    labels,
    pod::{self, address},
    rpc::{
        protocol::{API_NAME, CONTROL_PORT, gateway},
        transport::{RpcClient, post, read},
    },
};

const CONFIRM_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Gateways {
    pods: WatchCache<Pod>,
    rpc: Arc<RpcClient>,
}

impl Gateways {
    pub(crate) async fn start(client: &Client, rpc: Arc<RpcClient>) -> Self {
        Self { pods: watch_role(client, labels::GATEWAY).await, rpc }
    }

    /// Fails unless every ready gateway confirms. One that is not ready, as on a lost node, gets no
    /// traffic from its Service, and may never answer again.
    pub(crate) async fn publish(&self, sandbox: &Sandbox) -> ApiResult<()> {
        let pods = self.pods.all();
        let outcomes = join_all(pods.iter().map(|pod| self.publish_to(pod, sandbox))).await;
        for (pod, outcome) in pods.iter().zip(outcomes) {
            if let Err(error) = outcome
                && pod::is_ready(pod)
            {
                return Err(unavailable(format!(
                    "the change is stored, but the gateway {} has not confirmed it; try again: {}",
                    pod.name_any(),
                    chain(&error)
                )));
            }
        }
        Ok(())
    }

    async fn publish_to(&self, pod: &Pod, sandbox: &Sandbox) -> ApiResult<()> {
        let Some(address) = address(pod).filter(|_| !pod::has_ended(pod)) else { return Ok(()) };
        let request = post(gateway::PUBLISH, sandbox)?;
        let sent = self.rpc.send((address, CONTROL_PORT).into(), API_NAME, request);
        match timeout(CONFIRM_TIMEOUT, sent).await.map_err(unavailable)? {
            Ok(reply) => read(reply).await,
            Err(error) => Err(unavailable(chain(&error))),
        }
    }
}

impl Ingress {
    /// What a gateway answers to API replicas.
    pub(crate) fn routes(self: &Arc<Self>) -> Router {
        Router::new().route(gateway::PUBLISH, routing::post(publish)).with_state(self.clone())
    }
}

async fn publish(State(ingress): State<Arc<Ingress>>, Json(sandbox): Json<Sandbox>) {
    ingress.publish_ahead(&sandbox.name_any(), &SandboxEntry::Own(Arc::new(sandbox)));
}
