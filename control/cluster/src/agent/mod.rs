//! The agent role: the same lifecycle as on a single machine, with pods as its runtime and custom
//! resources as its database.

mod api_client;
mod batches;
mod edits;
mod groups;
mod pods;
mod ranges;
mod routes;
mod runtime;
mod start;
mod store;
mod tokens;
mod view;

use std::{path::PathBuf, sync::Arc, time::Duration};

use api_client::ApiClient;
use groups::GroupPods;
use kube::Client;
use prometheus_client::registry::Registry;
use sandgate_egress::{CertificateAuthority, Wiring, flowlog::FlowLog};
use sandgate_gateway::Gateway;
use sandgate_runtime::Limits;
use sandgate_server::{
    Catalog, Dependencies, Lifecycle, Listeners, ProcessSpec, Record, Store, Tenure, VaultKey,
    serve_health,
};
pub use start::AgentStart;
use store::ResourceStore;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use view::NodeView;

use crate::{
    agent::{
        ranges::ClusterRanges,
        runtime::{Pods, PodsSettings},
    },
    error::{ApiResult, Error},
    records,
    rpc::{
        protocol::{Enrolment, Vaults, api},
        transport,
    },
    settings::Settings,
};

/// What an agent has from its node and its configuration.
pub struct AgentParts {
    pub node: String,
    pub cluster: Settings,
    pub sandboxes: sandgate_server::Settings,
    /// The agent replaces its `wiring` and its `token_store`.
    pub egress: sandgate_egress::Settings,
    pub catalog: Catalog,
    pub flows: Arc<FlowLog>,
    /// This gateway has no listener. It only tracks each sandbox's activity.
    pub gateway: Arc<Gateway>,
    /// The node's own store, with its own CA, so that no node can forge certificates for another's
    /// sandboxes.
    pub store: Store,
    pub authority: Arc<CertificateAuthority>,
    /// The PEM certificates that sandboxes trust besides their image's.
    pub roots: String,
    /// For the runtime's own files.
    pub dir: PathBuf,
    pub metrics: Registry,
    pub drain_timeout: Duration,
}

struct Agent {
    client: Client,
    view: NodeView,
    groups: GroupPods,
    lifecycle: Arc<Lifecycle>,
    resources: Arc<ResourceStore>,
    api: Arc<ApiClient>,
    /// The default environment, which a sandbox's own variables override.
    env: std::collections::BTreeMap<String, String>,
    pids: u32,
}

/// Runs the agent. Until it has reached an API replica and knows the cluster's addresses, it starts
/// no sandbox and changes nothing, and pods stay filtered as they were.
pub async fn run_agent(
    start: AgentStart,
    dependencies: AgentParts,
    shutdown: CancellationToken,
) -> Result<(), Error> {
    let AgentParts { node, sandboxes, catalog, roots, dir, mut metrics, drain_timeout, .. } =
        dependencies;
    let AgentStart { client, ca_certificate, api, enrolment, .. } = start;
    let settings = Arc::new(dependencies.cluster);
    let env = sandboxes.env.clone();
    let pids = sandboxes.pids;
    let namespaces = settings.namespaces();
    let join = async {
        let share = settings.share.clone();
        let pods = Pods::start(
            client.clone(),
            PodsSettings { node: node.clone(), namespaces, dir, share, roots, pids },
        );
        let pods = pods.await.map_err(Error::during("follow the node's pods"))?;
        let default_policy = catalog.default_name().map(str::to_owned);
        let view = NodeView::start(&client, node, settings.clone(), default_policy, pods).await;
        let ranges = ClusterRanges::start(&client, &enrolment.service_ranges).await;
        let vaults: Vaults = api.call_until_ok(api::VAULTS, &()).await;
        let groups = GroupPods::start(&client, settings.clone()).await;
        let services = ranges::services(&client, &enrolment.service_ranges).await;
        Ok::<_, Error>((view, ranges, vaults, groups, services))
    };
    let Some(joined) = shutdown.run_until_cancelled(join).await else { return Ok(()) };
    let (view, ranges, vaults, groups, services) = joined?;
    let [control, health] = start::listeners(start.inherited).await?;
    let Enrolment { identity, vault_key, .. } = enrolment;
    let leaves_as_pod = settings.leaves_as_pod;
    let acceptor = identity.acceptor(Some(&ca_certificate))?;

    let resources = ResourceStore::new(api.clone(), settings);
    view.fill(&resources, vaults, |record| catalog.may_use(&sandboxes, record));
    let dependencies = Dependencies {
        settings: sandbox_settings(sandboxes),
        store: dependencies.store,
        record_store: resources.clone(),
        runtime: view.pods.clone(),
        gateway: dependencies.gateway,
        egress: sandgate_egress::Settings {
            wiring: Wiring::Cni {
                cluster: ranges.subscribe(),
                members: groups.members(),
                services,
                leaves_as_pod,
            },
            token_store: Arc::new(tokens::ClusterTokens(api.clone())),
            ..dependencies.egress
        },
        flows: dependencies.flows,
        catalog,
        key: VaultKey::parse(&vault_key.into())
            .map_err(Error::during("read the node's vault key"))?,
        authority: dependencies.authority,
        takeover: start.takeover,
    };
    let lifecycle = Lifecycle::start(dependencies, &mut metrics).await?;
    let agent = Arc::new(Agent {
        client,
        view,
        groups,
        lifecycle: lifecycle.clone(),
        resources,
        api,
        env,
        pids,
    });

    let mut tasks = JoinSet::new();
    tasks.spawn(agent.clone().follow_pods());
    tasks.spawn(agent.clone().follow_edits());
    tasks.spawn(agent.clone().follow_batches());
    tasks.spawn(agent.clone().follow_groups());
    tasks.spawn(agent.clone().confirm_groups());
    let (served, metrics) = (agent.clone(), Arc::new(metrics));
    let listeners = Listeners::default()
        .with(control, move |it, shutdown| {
            transport::serve(
                it,
                acceptor.clone(),
                served.routes(shutdown.begun().clone()),
                shutdown,
            )
        })
        .with_unpaused(health, move |it, shutdown| serve_health(it, metrics.clone(), shutdown));
    let tenure = Tenure::begin(lifecycle.clone(), (start.dir, start.lock), listeners, &[]);
    let tenure = tenure.map_err(Error::during("listen"))?;
    start::report_started();
    tracing::info!(node = agent.view.node, sandboxes = lifecycle.running(), "the agent is ready");
    let run = tenure.run(&shutdown, async || tasks.shutdown().await);
    let Some(drain) = run.await? else { return Ok(()) };
    let successor_ended = drain.successor_ended().map_err(Error::during("watch the new agent"))?;
    // SIGTERM comes as soon as the new pod is ready, and the pod's grace period is for this.
    drain.run(drain_timeout, &CancellationToken::new(), async |_| {}).await;
    // The kubelet would restart a container that ended unasked, and that would take the node back.
    shutdown.run_until_cancelled(successor_ended).await;
    Ok(())
}

impl Agent {
    /// The id in `namespace.id`, if this node has that sandbox. Whoever may write resources in
    /// one namespace can give them the id of a sandbox in another.
    fn local_id<'a>(&self, target: &'a str) -> Option<&'a str> {
        let (namespace, id) = target.split_once('.')?;
        self.resources.get(id).filter(|stored| stored.namespace == namespace).map(|_| id)
    }

    /// Fails with `Taken` if another has started that pod.
    #[tracing::instrument(name = "start", level = "debug", skip_all, fields(sandbox = record.id))]
    async fn start(
        &self,
        record: Record,
        mut start: ProcessSpec,
        batch: Option<String>,
    ) -> ApiResult<Arc<Record>> {
        let id = record.id.clone();
        // The lifecycle remembers a failure here, and returns it again from the start below.
        let _ = self.lifecycle.prepare(&id).await;
        let _pass = self.lifecycle.try_enter().await?;
        let pod = self.view.pods.get(&id);
        let namespace = self.view.settings.namespace_of(record.tenant.as_deref());
        if pod.as_ref().is_some_and(|pod| pod.metadata.namespace.as_deref() != Some(namespace)) {
            return Err(sandgate_server::Error::Taken);
        }
        let limits =
            Limits { pids: self.pids, ..pod.as_deref().map(records::limits).unwrap_or_default() };
        start.env = self.view.pods.environment(&id).into_iter().chain(start.env).collect();
        self.view.pods.note_start(&id)?;
        let resources = self.resources.clone();
        let noted = record.clone();
        self.lifecycle
            .start_scheduled(record, start, limits, move || resources.open(&noted, batch, None))
            .await
    }
}

/// Pools and tenants' quotas span nodes, and are kept by the reconciler and the API replicas.
fn sandbox_settings(mut settings: sandgate_server::Settings) -> sandgate_server::Settings {
    settings.pools.clear();
    for tenant in settings.tenants.iter_mut().filter_map(Arc::get_mut) {
        tenant.quota = <_>::default();
    }
    settings
}
