//! A node's agent: the same lifecycle as on a single machine, with pods for a runtime and
//! resources for a database.

mod api_client;
mod batches;
mod edits;
mod pods;
mod ranges;
mod routes;
mod runtime;
mod store;

use std::{path::PathBuf, sync::Arc};

use api_client::Uplink;
use kube::{Client, ResourceExt, runtime::watcher};
use prometheus_client::registry::Registry;
use sandgate_egress::{Authority, Wiring, log::FlowLog};
use sandgate_gateway::Gateway;
use sandgate_runtime::Limits;
use sandgate_server::{Catalog, Lifecycle, Parts, Record, Start, Store, VaultKey, serve_health};
use store::Resources;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::{
    agent::{
        ranges::Ranges,
        runtime::{Pods, PodsSettings},
    },
    apiserver,
    cache::Watched,
    crds::{BatchSandbox, Sandbox},
    error::{Answer, Error},
    labels, records,
    rpc::{
        keys::fetch_authority,
        protocol::{CONTROL_PORT, Enrolment, HEALTH_PORT, Vaults, bind, hub},
        transport,
    },
    settings::Settings,
};

/// What an agent has from its node and its configuration.
pub struct AgentParts {
    pub node: String,
    pub cluster: Settings,
    pub sandboxes: sandgate_server::Settings,
    /// Its wiring is replaced.
    pub egress: sandgate_egress::Settings,
    pub catalog: Catalog,
    pub flows: Arc<FlowLog>,
    /// It listens nowhere. It keeps each sandbox's record of use.
    pub gateway: Arc<Gateway>,
    /// The node's own, as is the authority in it, so that no node can speak for another's origins.
    pub store: Store,
    pub authority: Arc<Authority>,
    /// The PEM certificates that sandboxes trust besides their image's.
    pub roots: String,
    /// For the runtime's own files.
    pub dir: PathBuf,
    pub metrics: Registry,
}

struct Agent {
    client: Client,
    view: View,
    lifecycle: Arc<Lifecycle>,
    ledger: Arc<Resources>,
    uplink: Arc<Uplink>,
    /// What every sandbox has under its own variables.
    env: std::collections::BTreeMap<String, String>,
    pids: u32,
}

/// What Kubernetes wants of this node.
struct View {
    node: String,
    settings: Arc<Settings>,
    default_policy: Option<String>,
    pods: Arc<Pods>,
    sandboxes: Watched<Sandbox>,
    batches: Watched<BatchSandbox>,
}

/// Until it has heard from an API replica and knows the cluster's addresses, it starts no sandbox and
/// changes nothing, and pods stay filtered as they were.
pub async fn run_agent(parts: AgentParts, shutdown: CancellationToken) -> Result<(), Error> {
    let AgentParts { node, sandboxes, catalog, roots, dir, mut metrics, .. } = parts;
    let (client, settings) = (apiserver::connect().await?, Arc::new(parts.cluster));
    let (env, pids, namespaces) = (sandboxes.env.clone(), sandboxes.pids, settings.namespaces());
    let arrive = async {
        let authority = fetch_authority(&client).await?;
        let uplink = Uplink::start(&client, &authority).await?;
        let enrolment: Enrolment = uplink.insist(hub::ENROL, &()).await;
        let share = settings.share.clone();
        let pods = Pods::start(
            client.clone(),
            PodsSettings { node: node.clone(), namespaces, dir, share, roots, pids },
        );
        let pods = pods.await.map_err(Error::during("follow the node's pods"))?;
        let default_policy = catalog.default_name().map(str::to_owned);
        let view = View::start(&client, node, settings.clone(), default_policy, pods).await;
        let ranges = Ranges::start(&client, &enrolment.service_ranges).await;
        let vaults: Vaults = uplink.insist(hub::VAULTS, &()).await;
        Ok::<_, Error>((authority, uplink, enrolment, view, ranges, vaults))
    };
    let Some(arrived) = shutdown.run_until_cancelled(arrive).await else { return Ok(()) };
    let (authority, uplink, Enrolment { identity, vault_key, .. }, view, ranges, vaults) = arrived?;
    let (control, health) = (bind(CONTROL_PORT).await?, bind(HEALTH_PORT).await?);
    let acceptor = identity.acceptor(Some(&authority))?;

    let ledger = Resources::new(uplink.clone(), settings);
    view.fill(&ledger, vaults, |record| catalog.may_use(&sandboxes, record));
    let parts = Parts {
        settings: sandbox_settings(sandboxes),
        store: parts.store,
        ledger: ledger.clone(),
        runtime: view.pods.clone(),
        gateway: parts.gateway,
        egress: sandgate_egress::Settings {
            wiring: Wiring::Cni { cluster: ranges.subscribe() },
            ..parts.egress
        },
        flows: parts.flows,
        catalog,
        key: VaultKey::parse(&vault_key.into())
            .map_err(Error::during("read the node's vault key"))?,
        authority: parts.authority,
    };
    let lifecycle = Lifecycle::start(parts, &mut metrics).await?;
    let agent =
        Arc::new(Agent { client, view, lifecycle: lifecycle.clone(), ledger, uplink, env, pids });

    let mut tasks = JoinSet::new();
    tasks.spawn(agent.clone().follow_pods());
    tasks.spawn(agent.clone().follow_edits());
    tasks.spawn(agent.clone().follow_batches());
    tasks.spawn(serve_health(health, metrics, shutdown.clone()));
    tracing::info!(node = agent.view.node, sandboxes = lifecycle.running(), "the agent is ready");
    transport::serve(control, acceptor, agent.routes(shutdown.clone()), shutdown).await;
    tasks.shutdown().await;
    Ok(lifecycle.stop().await?)
}

impl Agent {
    /// The id in `namespace.id`, if this node has that sandbox. Whoever may write resources in
    /// one namespace can give them the id of a sandbox in another.
    fn local_id<'a>(&self, target: &'a str) -> Option<&'a str> {
        let (namespace, id) = target.split_once('.')?;
        self.ledger.get(id).filter(|stored| stored.namespace == namespace).map(|_| id)
    }

    /// Fails with `Taken` if another has started that pod.
    async fn start(
        &self,
        record: Record,
        mut start: Start,
        batch: Option<String>,
    ) -> Answer<Arc<Record>> {
        let id = record.id.clone();
        // A failure is kept, and comes back below as the error that it was.
        let _ = self.lifecycle.prepare(&id).await;
        let pod = self.view.pods.get(&id);
        let namespace = self.view.settings.namespace_of(record.tenant.as_deref());
        if pod.as_ref().is_some_and(|pod| pod.metadata.namespace.as_deref() != Some(namespace)) {
            return Err(sandgate_server::Error::Taken);
        }
        let limits =
            Limits { pids: self.pids, ..pod.as_deref().map(records::limits).unwrap_or_default() };
        start.env = self.view.pods.environment(&id).into_iter().chain(start.env).collect();
        self.view.pods.note_start(&id)?;
        let (ledger, noted) = (self.ledger.clone(), record.clone());
        self.lifecycle
            .start_placed(record, start, limits, move || ledger.open(&noted, batch, None))
            .await
    }
}

impl View {
    async fn start(
        client: &Client,
        node: String,
        settings: Arc<Settings>,
        default_policy: Option<String>,
        pods: Arc<Pods>,
    ) -> Self {
        let (namespaces, here) = (
            settings.namespaces(),
            watcher::Config::default().fields(&format!("spec.node={node}")),
        );
        let (sandboxes, batches) = tokio::join!(
            Watched::start(client, &namespaces, here),
            Watched::start(client, &namespaces, <_>::default()),
        );
        Self { node, settings, default_policy, pods, sandboxes, batches }
    }

    /// Lists what an earlier agent had acknowledged. A resource may since have been edited to name
    /// a policy file that its tenant may not use, and that sandbox is closed.
    fn fill(&self, ledger: &Resources, mut vaults: Vaults, may_use: impl Fn(&Record) -> bool) {
        let vet = |record| match may_use(&record) {
            true => record,
            false => Record { policy_file: None, network_policy: Some(<_>::default()), ..record },
        };
        for sandbox in self.sandboxes.all() {
            let mut record = vet(records::read(&sandbox, &self.settings).record);
            if !self.is_imitation(&*sandbox, &record.id) {
                record.sealed_vault = vaults.remove(&record.id);
                // The least version, so that the resource as it is now counts as an edit to check.
                ledger.adopt(record, sandbox.labels().get(labels::BATCH).cloned(), Some(0));
            }
        }
        for batch in self.batches.all() {
            for member in self.members(&batch) {
                let record = vet(self.read_member(&batch, member).record);
                if record.status.state.is_alive()
                    && ledger.get(&record.id).is_none()
                    && !self.is_imitation(&*batch, &record.id)
                {
                    ledger.adopt(record, Some(batch.name_any()), None);
                }
            }
        }
    }

    /// Whether a resource names a pod of another namespace.
    fn is_imitation(&self, resource: &impl ResourceExt, id: &str) -> bool {
        self.pods.get(id).is_some_and(|pod| pod.namespace() != resource.namespace())
    }
}

/// Pools and tenants' quotas span nodes, and are kept by the reconciler and the API replicas.
fn sandbox_settings(mut settings: sandgate_server::Settings) -> sandgate_server::Settings {
    settings.pools.clear();
    for tenant in settings.tenants.iter_mut().filter_map(Arc::get_mut) {
        tenant.allowance = <_>::default();
    }
    settings
}
