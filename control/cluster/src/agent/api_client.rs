//! An agent's line to the API replicas. It dials their pods, and so needs no Service to work.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, header};
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use sandgate_server::{Error, chain};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    cache::{Watched, watch_role},
    error::{Answer, unavailable},
    labels,
    pod::{self, address},
    rpc::{
        protocol::{API_NAME, HUB_PORT},
        transport::{Caller, post, read},
    },
};

/// The kubelet replaces it before it expires.
const TOKEN_FILE: &str = "/var/run/secrets/sandgate/token";
/// Long enough for the loss of one replica, and short enough for a caller who waits.
const PATIENCE: Duration = Duration::from_secs(10);
const REPLY_TIME: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(250);

pub(super) struct Uplink {
    replicas: Watched<Pod>,
    caller: Caller,
}

impl Uplink {
    pub(super) async fn start(
        client: &Client,
        authority: &[u8],
    ) -> Result<Arc<Self>, crate::error::Error> {
        let caller = Caller::new(authority, None)?;
        Ok(Arc::new(Self { replicas: watch_role(client, labels::API).await, caller }))
    }

    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        path: &str,
        message: &(impl Serialize + Sync),
    ) -> Answer<T> {
        let token = tokio::fs::read_to_string(TOKEN_FILE).await;
        let token =
            token.map_err(|error| unavailable(format!("cannot read {TOKEN_FILE}: {error}")))?;
        let mut request = post(path, message)?;
        let token =
            HeaderValue::try_from(format!("Bearer {}", token.trim())).map_err(unavailable)?;
        request.headers_mut().insert(header::AUTHORIZATION, token);

        let (give_up, mut cause) = (Instant::now() + PATIENCE, "none is running".to_owned());
        while Instant::now() < give_up {
            let mut replicas = self.replicas.all();
            replicas.sort_by_key(|replica| {
                (replica.metadata.deletion_timestamp.is_some(), !pod::is_ready(replica))
            });
            for address in replicas.iter().filter_map(|replica| address(replica)) {
                let sent = self.caller.send((address, HUB_PORT).into(), API_NAME, request.clone());
                cause = match timeout(REPLY_TIME, sent).await {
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
            sleep(RETRY).await;
        }
        Err(unavailable(format!("the node's agent can reach no API replica that works: {cause}")))
    }

    /// For what the agent cannot do without.
    pub(super) async fn insist<T: DeserializeOwned>(
        &self,
        path: &str,
        message: &(impl Serialize + Sync),
    ) -> T {
        loop {
            match self.call(path, message).await {
                Ok(answer) => return answer,
                Err(error) => tracing::warn!("will try {path} again: {}", chain(&error)),
            }
            sleep(4 * RETRY).await;
        }
    }
}
