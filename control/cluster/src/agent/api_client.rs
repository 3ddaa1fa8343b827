//! An agent's client for the API replicas. It dials their pods directly, and so works without a
//! Service.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, header};
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use sandgate_server::{Error, chain};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    cache::{WatchCache, watch_role},
    error::{ApiResult, unavailable},
    labels,
    pod::{self, address},
    rpc::{
        protocol::{AGENT_API_PORT, API_NAME},
        transport::{RpcClient, post, read},
    },
};

/// The agent's projected token. The kubelet rotates it, so it is read for each call.
const TOKEN_FILE: &str = "/var/run/secrets/sandgate/token";
/// How long a call is retried: long enough to fail over to another replica, while an API caller
/// waits.
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_millis(250);

pub(super) struct ApiClient {
    replicas: WatchCache<Pod>,
    rpc: RpcClient,
}

impl ApiClient {
    pub(super) async fn start(
        client: &Client,
        ca_certificate: &[u8],
    ) -> Result<Arc<Self>, crate::error::Error> {
        let rpc = RpcClient::new(ca_certificate, None)?;
        Ok(Arc::new(Self { replicas: watch_role(client, labels::API).await, rpc }))
    }

    #[tracing::instrument(name = "api_call", level = "debug", skip_all, fields(path = path))]
    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        path: &str,
        message: &(impl Serialize + Sync),
    ) -> ApiResult<T> {
        let token = tokio::fs::read_to_string(TOKEN_FILE).await;
        let token =
            token.map_err(|error| unavailable(format!("cannot read {TOKEN_FILE}: {error}")))?;
        let mut request = post(path, message)?;
        let token =
            HeaderValue::try_from(format!("Bearer {}", token.trim())).map_err(unavailable)?;
        request.headers_mut().insert(header::AUTHORIZATION, token);

        let deadline = Instant::now() + RETRY_TIMEOUT;
        let mut cause = "none is running".to_owned();
        while Instant::now() < deadline {
            let mut replicas = self.replicas.all();
            replicas.sort_by_key(|replica| {
                (replica.metadata.deletion_timestamp.is_some(), !pod::is_ready(replica))
            });
            for address in replicas.iter().filter_map(|replica| address(replica)) {
                let sent =
                    self.rpc.send((address, AGENT_API_PORT).into(), API_NAME, request.clone());
                cause = match timeout(REPLY_TIMEOUT, sent).await {
                    Ok(Ok(reply)) => match read(reply).await {
                        Err(Error::Refused { status, message, .. }) if status.is_server_error() => {
                            message
                        }
                        answer => return answer,
                    },
                    Ok(Err(error)) => chain(&error),
                    Err(error) => error.to_string(),
                };
            }
            sleep(RETRY_DELAY).await;
        }
        Err(unavailable(format!("the node's agent can reach no API replica that works: {cause}")))
    }

    /// Retries for ever, for the calls that the agent cannot work without.
    pub(super) async fn call_until_ok<T: DeserializeOwned>(
        &self,
        path: &str,
        message: &(impl Serialize + Sync),
    ) -> T {
        loop {
            match self.call(path, message).await {
                Ok(answer) => return answer,
                Err(error) => tracing::warn!("will try {path} again: {}", chain(&error)),
            }
            sleep(4 * RETRY_DELAY).await;
        }
    }
}
