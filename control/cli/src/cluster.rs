//! The three roles on Kubernetes: `sandgate serve` is an API replica, and `sandgate cluster` runs
//! the other two.

use std::{
    env,
    io::{self, Write},
    path::PathBuf,
};

use anyhow::Context;
use clap::Subcommand;
use prometheus_client::registry::Registry;
use sandgate_cluster::{AgentParts, AgentStart, ApiParts, RegistryRules, ReplicaParts};
use sandgate_egress::flowlog::{self, FlowLog};
use sandgate_gateway::Gateway;
use sandgate_server::{Catalog, Store, open_authority};

use crate::{
    config::{Config, Kubernetes},
    launch::{self, until_signalled},
    node::{keys, listener::listen, preflight, workers},
};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Filter the sandboxes of the node that NODE_NAME names
    Agent {
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Run one replica of the gateway
    Gateway {
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Print the custom resource definitions
    Definitions,
}

pub(crate) fn execute(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Agent { config } => launch::daemon(Config::load(Some(&config))?, agent),
        Command::Gateway { config } => launch::daemon(Config::load(Some(&config))?, gateway),
        Command::Definitions => {
            Ok(io::stdout().write_all(sandgate_cluster::definitions().as_bytes())?)
        }
    }
}

pub(crate) async fn api(
    mut config: Config,
    kubernetes: Kubernetes,
    metrics: Registry,
) -> anyhow::Result<()> {
    let key = config.api_key.take().context(
        "replicas must share an API key; set [server] api_key or OPENSANDBOX_SERVER_API_KEY",
    )?;
    let api = ApiParts {
        key,
        tls: config.api_tls.take(),
        agent_service_account: kubernetes.agent_service_account.clone(),
        registries: RegistryRules {
            trusted: config.local.images.trusted_registries.clone(),
            internal: config.egress.internal.clone(),
            allow_internal: config.egress.allow_internal.clone(),
        },
    };
    let parts = replica(config, kubernetes, metrics)?;
    Ok(sandgate_cluster::run_api(parts, api, until_signalled()?).await?)
}

async fn gateway(mut config: Config, metrics: Registry) -> anyhow::Result<()> {
    let kubernetes = take_kubernetes(&mut config)?;
    let public = listen(config.gateway.address)
        .context("the gateway cannot listen; set [gateway] listen")?;
    let parts = replica(config, kubernetes, metrics)?;
    Ok(sandgate_cluster::run_gateway(parts, (public, workers::start()?), until_signalled()?)
        .await?)
}

async fn agent(mut config: Config, metrics: Registry) -> anyhow::Result<()> {
    let kubernetes = take_kubernetes(&mut config)?;
    let node = env::var("NODE_NAME").context("set NODE_NAME to the name of this node")?;
    config.sandboxes.audit.node = Some(node.clone());
    preflight::check(None)?;
    // The kubelet gives this only to pods of a system class.
    if let Err(error) = std::fs::write("/proc/self/oom_score_adj", "-997") {
        tracing::warn!("the agent may be killed before a sandbox if memory runs out: {error}");
    }
    let (state, dir) = (config.private_dir("")?, config.private_dir("agent")?);
    keys::load_webhook_secret(&mut config)?;
    let stop = until_signalled()?;
    let Some(start) = stop.run_until_cancelled(AgentStart::begin(dir.clone())).await else {
        return Ok(());
    };
    let start = start?;
    let catalog = Catalog::open(config.policies.clone(), Some(dir.join("last-good-policies")))?;
    let database = dir.join("authority.db");
    let store = Store::open(&database).with_context(|| database.display().to_string())?;
    let key = keys::vault_key(&dir.join("authority.key"), store.authority().await?.is_some())?;
    let authority = open_authority(&store, &key).await?;
    let (flows, timed) =
        (state.join("flows.db"), flowlog::Settings { timed_ids: true, ..config.flows.clone() });
    let flows = FlowLog::open(&flows, &timed, &config.egress)
        .with_context(|| flows.display().to_string())?;

    let parts = AgentParts {
        node,
        cluster: kubernetes.settings,
        roots: config.sandbox_roots(&authority),
        dir: config.private_dir("agent/pods")?,
        sandboxes: config.sandboxes,
        egress: sandgate_egress::Settings {
            dir: dir.join("network"),
            workers: workers::start()?,
            ..config.egress
        },
        catalog,
        flows,
        gateway: Gateway::new(config.gateway, &mut Registry::default()),
        store,
        authority,
        metrics,
        drain_timeout: config.drain_timeout,
    };
    Ok(sandgate_cluster::run_agent(start, parts, stop).await?)
}

fn replica(
    config: Config,
    kubernetes: Kubernetes,
    mut metrics: Registry,
) -> anyhow::Result<ReplicaParts> {
    preflight::prepare_process()?;
    Ok(ReplicaParts {
        cluster: kubernetes.settings,
        sandboxes: config.sandboxes,
        catalog: Catalog::open(config.policies, None)?,
        gateway: Gateway::new(config.gateway, &mut metrics),
        listener: listen(config.api).context("cannot listen; set [server] port")?,
        metrics,
    })
}

fn take_kubernetes(config: &mut Config) -> anyhow::Result<Kubernetes> {
    config.kubernetes.take().context("this command needs [runtime] type = \"kubernetes\"")
}
