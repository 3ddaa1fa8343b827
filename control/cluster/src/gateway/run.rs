//! Runs a gateway replica.

use std::sync::Arc;

use prometheus_client::registry::Registry;
use sandgate_gateway::Gateway;
use sandgate_server::{Catalog, OperatorConfig, serve_health};
use tokio::{net::TcpListener, runtime::Handle};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{Ingress, api_keys};
use crate::{
    apiserver,
    cache::SandboxCache,
    error::Error,
    rpc::{
        keys::Keys,
        protocol::{CONTROL_PORT, bind},
        transport,
    },
    settings::Settings,
};

/// What either kind of replica has from its configuration.
pub struct ReplicaParts {
    pub cluster: Settings,
    pub sandboxes: sandgate_server::Settings,
    pub catalog: Catalog,
    pub gateway: Arc<Gateway>,
    pub metrics: Registry,
    /// For the API, or for the gateway's health and metrics.
    pub listener: TcpListener,
}

pub async fn run_gateway(
    parts: ReplicaParts,
    (public, workers): (TcpListener, Vec<Handle>),
    shutdown: CancellationToken,
) -> Result<(), Error> {
    let ReplicaParts { cluster, sandboxes, catalog, gateway, metrics, listener } = parts;
    let client = apiserver::connect().await?;
    // Bind before the first listing, so that a revocation which the listing misses waits in the
    // accept queue.
    let control = bind(CONTROL_PORT).await?;
    let start = async {
        let keys = Keys::fetch(&client).await?;
        start_ingress(&client, keys, Arc::new(cluster), (sandboxes, catalog), gateway.clone()).await
    };
    let Some(ingress) = shutdown.run_until_cancelled(start).await else { return Ok(()) };
    let ingress = ingress?;
    let keys = &ingress.cache.keys;
    let acceptor = keys.replica()?.acceptor(Some(&keys.ca_certificate))?;
    // The control listener stops last, since signed URLs can be revoked while the gateway drains.
    let control = transport::serve(control, acceptor, ingress.routes(), CancellationToken::new());
    let _control = AbortOnDropHandle::new(tokio::spawn(control));
    let api_keys = api_keys::follow(client, keys.clone(), gateway.clone());
    let _api_keys = AbortOnDropHandle::new(tokio::spawn(api_keys));
    tracing::info!("the gateway is ready");
    tokio::join!(
        gateway.serve(public, ingress, workers, shutdown.clone()),
        serve_health(listener, Arc::new(metrics), shutdown.into()),
    );
    Ok(())
}

pub(crate) async fn start_ingress(
    client: &kube::Client,
    keys: Arc<Keys>,
    settings: Arc<Settings>,
    (sandboxes, catalog): (sandgate_server::Settings, Catalog),
    gateway: Arc<Gateway>,
) -> Result<Arc<Ingress>, Error> {
    let default_policy = catalog.default_name().map(str::to_owned);
    let cache = SandboxCache::start(client.clone(), settings, keys, default_policy).await;
    Ingress::start(cache, OperatorConfig::new(sandboxes, catalog), gateway).await
}
