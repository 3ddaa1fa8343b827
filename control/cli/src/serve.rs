//! `sandgate serve`: the API, the gateway and egress in one process.

use std::{
    io::{self, Write},
    path::PathBuf,
    sync::Arc,
};

use anyhow::Context;
use prometheus_client::registry::Registry;
use sandgate_egress::flowlog::FlowLog;
use sandgate_gateway::Gateway;
use sandgate_runtime::{Docker, Local, Login, Source};
use sandgate_server::{
    Api, Catalog, Dependencies, Inheritance, Lifecycle, Listeners, SandboxApi, Store, Tenure,
    open_authority,
};

use crate::{
    config::Config,
    launch::until_signalled,
    node::{
        disk_reserve, keys,
        listener::{inherit_or_listen, scheme},
        memory, preflight, state_lock, workers,
    },
    upgrade::{Upgrades, notify_ready},
};

/// `path` is where `config` came from. With `take_over`, another server has the node.
pub(crate) async fn serve(
    mut config: Config,
    mut metrics: Registry,
    path: Option<PathBuf>,
    take_over: bool,
) -> anyhow::Result<()> {
    if let Some(kubernetes) = config.kubernetes.take() {
        return crate::cluster::api(config, kubernetes, metrics).await;
    }
    preflight::check(config.docker.is_none().then_some(&config.local.program))?;
    let stop = until_signalled()?;
    let mut upgrades = Upgrades::new(path)?;
    let (lock, mut inherited, takeover) = if take_over {
        let claimed = Inheritance::claim(&config.egress.dir.join("node")).await;
        let Inheritance { lock, listeners, takeover } = claimed.context("cannot take over")?;
        (Some(lock), listeners, Some(takeover))
    } else {
        (None, Vec::new(), None)
    };
    // Whatever is likely to fail comes before the first change to the node.
    let api_listener = inherit_or_listen(&mut inherited, config.api)
        .context("the API cannot listen; set [server] port")?;
    let gateway_listener = inherit_or_listen(&mut inherited, config.gateway.address)
        .context("the gateway cannot listen; set [gateway] listen")?;
    drop(inherited);
    let (api_address, gateway_address) =
        (api_listener.local_addr()?, gateway_listener.local_addr()?);

    let (state, node) = (config.private_dir("")?, config.private_dir("node")?);
    let lock = lock.map_or_else(|| state_lock::lock(&node), Ok)?;
    let room = disk_reserve::release(&state);
    keys::load_webhook_secret(&mut config)?;
    let catalog = Catalog::open(config.policies.clone(), Some(state.join("last-good-policies")))?;
    let (database, key_file) = (config.database(), config.vault_key_file()?);
    let store = Store::open(&database).with_context(|| database.display().to_string())?;
    keys::settle_rotation(&key_file, &store).await?;
    let vault_key = keys::vault_key(&key_file, store.authority().await?.is_some())?;
    let authority = open_authority(&store, &vault_key).await?;
    let roots = config.sandbox_roots(&authority);
    let runtime = match config.docker {
        Some(docker) => Docker::connect(&node.join("docker"), &roots, docker).await?,
        None => {
            let local =
                Local::new(&node.join("runtime"), &node.join("cache"), &roots, config.local)
                    .await?;
            local.warm(&Source::host(), &Login::default()).await?;
            Arc::new(local)
        }
    };
    let (key, key_notice) = match config.api_key {
        Some(key) => (key, "as configured".to_owned()),
        None => keys::api_key(&state.join("api_key")).map(|key| (key.clone(), key))?,
    };

    let flows = state.join("flows.db");
    let flows = FlowLog::open(&flows, &config.flows, &config.egress)
        .with_context(|| flows.display().to_string())?;

    let workers = workers::start()?;
    let gateway_tls = config.gateway.tls.clone();
    let gateway = Gateway::new(
        sandgate_gateway::Settings { address: gateway_address, ..config.gateway },
        &mut metrics,
    );
    let dependencies = Dependencies {
        record_store: Arc::new(store.clone()),
        store: store.clone(),
        runtime,
        key: vault_key,
        authority,
        gateway: gateway.clone(),
        egress: sandgate_egress::Settings {
            dir: node.join("network"),
            workers: workers.clone(),
            ..config.egress
        },
        flows,
        catalog,
        settings: config.sandboxes,
        takeover,
    };
    let lifecycle = Lifecycle::start(dependencies, &mut metrics).await?;
    if let Err(error) = store.reserve() {
        tracing::warn!("no disk is set aside for the database, so a full one stops it: {error}");
    }
    drop(room);

    let (api_scheme, gateway_scheme) =
        (scheme(config.api_tls.as_ref()), scheme(gateway_tls.as_ref()));
    let policy = SandboxApi::new(lifecycle.clone());
    let api = Api { lifecycle: lifecycle.clone(), key: key.clone(), metrics: Arc::new(metrics) };
    let listeners = Listeners::default()
        .with(api_listener, move |it, shutdown| {
            api.clone().serve(it, config.api_tls.clone(), shutdown)
        })
        .with(gateway_listener, move |it, shutdown| {
            gateway.clone().serve(it, policy.clone(), workers.clone(), shutdown)
        });
    let reloads = Upgrades::listen(&node).context("cannot listen for reloads")?;
    let tenure = Tenure::begin(lifecycle.clone(), (node, lock), listeners, &[&key])?;
    if !take_over {
        notify_ready();
    }
    // stdout may be closed, which must not stop the server.
    let _ = writeln!(
        io::stdout(),
        "Sandgate is ready.\n  API      {api_scheme}://{api_address}\n  Console  {api_scheme}://{api_address}/\n  Gateway  {gateway_scheme}://{gateway_address}\n  API key  {key_notice}"
    );

    tokio::spawn(memory::give_back_with_workers());
    let drain = tokio::select! {
        drain = tenure.run(&stop, async || {}) => drain?,
        never = upgrades.follow(reloads, &stop) => match never {},
    };
    if let Some(drain) = drain {
        let pid = drain.successor();
        upgrades.let_go(pid);
        drain
            .run(config.drain_timeout, &stop, async |serves| upgrades.conclude(pid, serves).await)
            .await;
        return Ok(());
    }
    match lifecycle.running() {
        0 => tracing::info!("stopped"),
        count => tracing::info!(
            "stopped; {count} sandboxes keep running, filtered, until the next start takes them over"
        ),
    }
    Ok(())
}
