//! The API and the gateway, each as one replica of many.

use std::sync::Arc;

use prometheus_client::registry::Registry;
use sandgate_gateway::{Gateway, Tls};
use sandgate_server::{Catalog, FleetApi, Rulebook, serve_health};
use tokio::{net::TcpListener, runtime::Handle};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    Error, Settings, channel,
    directory::Directory,
    ingress::Ingress,
    keys::Keys,
    protocol::{CONTROL_PORT, HUB_PORT, bind},
    reconciler,
    replica::{Hub, PoolLevels, Replica},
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

/// Serves the API and the agents, and reconciles while it is the leader. `key` is the operator's.
pub async fn run_api(
    parts: ReplicaParts,
    (key, tls): (String, Option<Tls>),
    agent_service_account: &str,
    shutdown: CancellationToken,
) -> Result<(), Error> {
    let ReplicaParts { cluster, sandboxes, catalog, gateway, mut metrics, listener } = parts;
    let settings = Arc::new(Settings { mounts: sandboxes.mounts_with(Vec::new()), ..cluster });
    let client = crate::connect().await?;
    let mut pools = Vec::new();
    for pool in &sandboxes.pools {
        let tenants = sandboxes.tenants.iter().filter(|tenant| tenant.pools.contains(&pool.name));
        let owners = [None].into_iter().chain(tenants.map(|tenant| Some(tenant.name.as_str())));
        pools.extend(owners.map(|owner| (settings.namespace_of(owner).to_owned(), pool.clone())));
    }
    let start = async {
        let keys = Keys::establish(&client).await?;
        let ingress =
            ingress(&client, keys.clone(), settings.clone(), (sandboxes, catalog), gateway).await?;
        Ok::<_, Error>((keys, Replica::start(ingress.clone()).await, ingress))
    };
    let Some(started) = shutdown.run_until_cancelled(start).await else { return Ok(()) };
    let (keys, replica, ingress) = started?;
    metrics.register_collector(Box::new(PoolLevels(replica.clone())));

    // It stops last, since the creates that are being finished need it.
    let hub_shutdown = CancellationToken::new();
    let hub = channel::serve(
        bind(HUB_PORT).await?,
        keys.replica()?.acceptor(None)?,
        Hub::routes(replica.clone(), agent_service_account),
        hub_shutdown.clone(),
    );
    let api = FleetApi {
        fleet: replica.clone(),
        rulebook: ingress.rulebook.clone(),
        gateway: ingress.gateway.clone(),
        policy: ingress,
    };
    let api = async {
        api.serve((listener, tls), key, metrics, shutdown.clone()).await;
        replica.tasks.close();
        replica.tasks.wait().await;
        hub_shutdown.cancel();
    };
    tracing::info!("the API is ready");
    let reconciler = tokio::spawn(reconciler::run(client, settings, pools, shutdown.clone()));
    let (_, _, reconciled) = tokio::join!(api, hub, reconciler);
    reconciled.map_err(Error::during("reconcile"))
}

pub async fn run_gateway(
    parts: ReplicaParts,
    (public, workers): (TcpListener, Vec<Handle>),
    shutdown: CancellationToken,
) -> Result<(), Error> {
    let ReplicaParts { cluster, sandboxes, catalog, gateway, metrics, listener } = parts;
    let client = crate::connect().await?;
    // Before the first listing, so that a revocation which that misses waits here for us.
    let control = bind(CONTROL_PORT).await?;
    let start = async {
        let keys = Keys::fetch(&client).await?;
        ingress(&client, keys, Arc::new(cluster), (sandboxes, catalog), gateway.clone()).await
    };
    let Some(ingress) = shutdown.run_until_cancelled(start).await else { return Ok(()) };
    let ingress = ingress?;
    let keys = &ingress.directory.keys;
    let acceptor = keys.replica()?.acceptor(Some(&keys.authority))?;
    // It stops last, since links can be revoked while the gateway drains.
    let control = channel::serve(control, acceptor, ingress.routes(), CancellationToken::new());
    let _control = AbortOnDropHandle::new(tokio::spawn(control));
    tracing::info!("the gateway is ready");
    tokio::join!(
        gateway.serve(public, ingress, workers, shutdown.clone()),
        serve_health(listener, metrics, shutdown),
    );
    Ok(())
}

async fn ingress(
    client: &kube::Client,
    keys: Arc<Keys>,
    settings: Arc<Settings>,
    (sandboxes, catalog): (sandgate_server::Settings, Catalog),
    gateway: Arc<Gateway>,
) -> Result<Arc<Ingress>, Error> {
    let default_policy = catalog.default_name().map(str::to_owned);
    let directory = Directory::start(client.clone(), settings, keys, default_policy).await;
    Ingress::start(directory, Rulebook::new(sandboxes, catalog), gateway).await
}
