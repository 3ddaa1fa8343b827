//! Starting up: the database says what should exist, and the node is brought into line with it.

use std::{collections::HashMap, sync::Arc};

use futures_util::{StreamExt, stream};
use prometheus_client::registry::Registry;
use sandgate_egress::{CertificateAuthority, Grants, Starting, flowlog::FlowLog};
use sandgate_gateway::Gateway;
use sandgate_runtime::Runtime;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Instrument;

use super::{
    Lifecycle,
    approvals::WebhookApprover,
    create::is_provisional,
    metrics::{LifecycleCollector, LifecycleMetrics},
    operation_span,
    registry::{Locked, Sandboxes},
    route::IngressFlows,
    scheduled::PreparedSlots,
    supervise::exit_status,
};
use crate::{
    audit::AuditTrail,
    error::{Error, chain},
    handover::Takeover,
    metrics::FlowMetrics,
    model::{
        record::{Record, State, Status},
        settings::Settings,
    },
    node::{MAX_CONCURRENT_REMOVALS, Node},
    operator::OperatorConfig,
    policy_files::Catalog,
    pools::Pools,
    record_store::RecordStore,
    snapshots::Snapshots,
    store::Store,
    vault::VaultKey,
    volumes::Volumes,
};

/// The inputs of [`Lifecycle::start`].
pub struct Dependencies {
    pub settings: Settings,
    pub store: Store,
    /// Where sandboxes' records are kept. On a single node, this is `store`.
    pub record_store: Arc<dyn RecordStore>,
    pub runtime: Arc<dyn Runtime>,
    pub gateway: Arc<Gateway>,
    pub egress: sandgate_egress::Settings,
    pub flows: Arc<FlowLog>,
    pub catalog: Catalog,
    pub key: VaultKey,
    pub authority: Arc<CertificateAuthority>,
    /// Present if an earlier process is still serving the node.
    pub takeover: Option<Takeover>,
}

impl Lifecycle {
    /// Takes over the sandboxes that still run, and removes whatever has no record.
    pub async fn start(
        dependencies: Dependencies,
        registry: &mut Registry,
    ) -> Result<Arc<Self>, Error> {
        let Dependencies {
            settings,
            store,
            record_store,
            runtime,
            gateway,
            egress,
            flows,
            catalog,
            key,
            authority,
            takeover,
        } = dependencies;
        let config = OperatorConfig::new(settings, catalog);
        let records = record_store.all().await?;
        refuse_another_runtime(&records, runtime.name())?;
        let mut found: HashMap<_, _> =
            runtime.recover().await?.into_iter().map(|found| (found.id, found.running)).collect();
        let survivors = (records.iter())
            .filter(|record| record.status.state.is_alive() && found.get(&record.id) == Some(&true))
            .map(|record| (record.id.clone(), surviving_grants(&config, &key, record)))
            .collect();
        for record in &records {
            super::label_flows(&flows, record);
        }
        let audit = AuditTrail::open(store.clone(), config.settings.audit.clone()).await?;
        audit.add_file_changes(&config.catalog()).await;
        let sink = Arc::new((FlowMetrics::new(registry), flows.clone()));
        let ingress_flows = IngressFlows(sink.clone());
        gateway.report_to(Box::new(ingress_flows.clone()));
        let starting = match takeover {
            Some(_) => Starting::inheriting(egress, survivors).await?,
            None => Starting::open(egress, survivors).await?,
        };
        let sockets = takeover.as_ref().map(Takeover::edge_sockets);
        let (egress, mut attachments) = starting.finish(authority, sink, sockets).await?;

        let node = Arc::new(Node { runtime: runtime.clone(), egress, config: config.clone() });
        let this = Arc::new(Self {
            pools: Pools::new(&config.settings.pools, &node),
            snapshots: Snapshots::new(runtime.clone(), store),
            volumes: Volumes::new(runtime, &records),
            storage_turn: <_>::default(),
            config,
            node,
            gateway,
            flows,
            ingress_flows,
            audit,
            records: record_store,
            vault_key: key,
            sandboxes: Sandboxes::default(),
            slots: PreparedSlots::default(),
            gate: <_>::default(),
            predecessors: takeover.as_ref().map(|it| it.0.clone()).unwrap_or_default(),
            metrics: LifecycleMetrics::new(registry),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
        });
        registry.register_collector(Box::new(LifecycleCollector(Arc::downgrade(&this))));

        let mut entries = Vec::new();
        let mut unfinished = Vec::new();
        for record in records {
            let attachment = attachments.remove(&record.id);
            let was_running = found.remove(&record.id);
            let mut locked = Locked::new(record, attachment);
            let id = locked.record().id.clone();
            this.sandboxes.restore(&locked.entry);
            if is_provisional(&locked.record()) {
                unfinished.push((id, locked));
                continue;
            }
            let adopt = this.adopt(&mut locked, was_running == Some(true));
            log_recovery_failure(&id, adopt.instrument(operation_span("recover", &id)).await);
            this.publish(&locked);
            entries.push(locked.entry);
        }
        if !found.is_empty() {
            tracing::info!("removing {} sandboxes that were never handed out", found.len());
        }
        let orphans = stream::iter(found.keys()).map(async |id| {
            log_recovery_failure(id, this.node.runtime.destroy(id).await.map_err(Error::from))
        });
        orphans.buffer_unordered(MAX_CONCURRENT_REMOVALS).collect::<()>().await;
        this.snapshots.recover().await?;
        // Remove the sandboxes whose create a crash interrupted, with their temporary volumes.
        for (id, mut locked) in unfinished {
            log_recovery_failure(&id, this.remove(&mut locked).await);
        }
        if takeover.is_some() {
            this.complete_takeover().await;
        }
        for entry in entries {
            this.supervise(entry);
        }
        this.node.egress.consult_webhook(WebhookApprover(this.clone()));
        this.tasks.spawn(this.clone().follow_policy_files());
        let sharing = this.clone().share_the_node();
        this.tasks.spawn(this.stopping.clone().run_until_cancelled_owned(sharing));
        this.pools.start_filling();
        Ok(this)
    }

    async fn adopt(&self, locked: &mut Locked, was_running: bool) -> Result<(), Error> {
        let id = locked.record().id.clone();
        let state = locked.record().status.state;
        let failed = |reason, message| move |_: &str| Status::new(State::Failed, reason, message);
        if locked.attachment.is_some() {
            // A crash may have come between freezing or thawing and storing the record.
            self.node.runtime.set_paused(&id, state == State::Paused).await?;
        } else if state == State::Pending {
            let message = "Sandgate stopped while the preStart hook was running.";
            self.terminate(locked, failed("PRE_START_FAILED", message)).await?;
        } else if state.is_alive() && was_running {
            let message = "The sandbox's network was removed while Sandgate was stopped.";
            self.terminate(locked, failed("NETWORK_LOST", message)).await?;
        } else if state.is_alive() {
            let exit = self.node.runtime.wait(&id).await;
            self.terminate(locked, |output| exit_status(exit, output)).await?;
        }
        Ok(())
    }
}

/// A sandbox that cannot be cleaned up has no network, and must not stop the server from starting.
fn log_recovery_failure(id: &str, outcome: Result<(), Error>) {
    if let Err(error) = outcome {
        tracing::error!("cannot recover {id}: {}", chain(&error));
    }
}

/// Another runtime's sandboxes would be taken for dead, and would keep running unsupervised.
fn refuse_another_runtime(records: &[Record], ours: &str) -> Result<(), Error> {
    let mut others = records
        .iter()
        .filter(|record| record.runtime() != ours && !record.status.state.has_ended());
    others.next().map_or(Ok(()), |first| {
        Err(Error::OtherRuntime { runtime: first.runtime().into(), count: 1 + others.count() })
    })
}

/// A sandbox whose rules cannot be read is denied everything, so that the others can start.
fn surviving_grants(config: &OperatorConfig, key: &VaultKey, record: &Record) -> Grants {
    let sandbox = &record.id;
    if let Some(name) = record.policy_file.as_ref().filter(|name| !config.catalog().has(name)) {
        tracing::warn!(sandbox, "denying everything, because {name}.toml is missing");
    }
    config.grants(record, key).unwrap_or_else(|error| {
        tracing::warn!(sandbox, "denying everything: {}", chain(&error));
        Grants::closed("the policy cannot be read")
    })
}
