//! Starting up: the database says what should exist, and the node is brought into line with it.

use std::{collections::HashMap, sync::Arc};

use futures_util::{StreamExt, stream};
use prometheus_client::{
    metrics::histogram::{Histogram, exponential_buckets},
    registry::Registry,
};
use sandgate_egress::{Authority, Egress, Grants, log::FlowLog};
use sandgate_gateway::Gateway;
use sandgate_runtime::Runtime;

use super::{
    Entry, Held, Lifecycle,
    grants::grants,
    pool::{Pool, REMOVALS_AT_ONCE},
    route::IngressFlows,
    supervise::exit_status,
    volumes::is_provisional,
};
use crate::{
    error::Error,
    metrics::{Census, FlowMetrics},
    model::{
        record::{Record, State, Status},
        settings::Settings,
    },
    policy_files::Catalog,
    record_store::Ledger,
    store::Store,
    vault::VaultKey,
};

/// What a lifecycle is made of.
pub struct Parts {
    pub settings: Settings,
    pub store: Store,
    /// On a single node, this is `store` too.
    pub ledger: Arc<dyn Ledger>,
    pub runtime: Arc<dyn Runtime>,
    pub gateway: Arc<Gateway>,
    pub egress: sandgate_egress::Settings,
    pub flows: Arc<FlowLog>,
    pub catalog: Catalog,
    pub key: VaultKey,
    pub authority: Arc<Authority>,
}

impl Lifecycle {
    /// Takes over the sandboxes that still run, and removes whatever has no record.
    pub async fn start(parts: Parts, registry: &mut Registry) -> Result<Arc<Self>, Error> {
        let Parts {
            settings,
            store,
            ledger,
            runtime,
            gateway,
            egress,
            flows,
            catalog,
            key,
            authority,
        } = parts;
        let records = ledger.all().await?;
        refuse_another_runtime(&records, runtime.name())?;
        let mut found: HashMap<_, _> =
            runtime.recover().await?.into_iter().map(|found| (found.id, found.running)).collect();
        let survivors = (records.iter())
            .filter(|record| record.status.state.is_alive() && found.get(&record.id) == Some(&true))
            .map(|record| (record.id.clone(), surviving_grants(&settings, &catalog, &key, record)))
            .collect();
        records.iter().for_each(|record| flows.admit(&record.id, record.owner()));
        let sink = Arc::new((FlowMetrics::new(registry), flows.clone()));
        let ingress = IngressFlows(sink.clone());
        gateway.report_to(Box::new(ingress.clone()));
        let (egress, mut links) = Egress::start(egress, authority, survivors, sink).await?;

        let this = Arc::new(Self {
            pools: settings.pools.iter().cloned().map(Pool::new).collect(),
            settings,
            store,
            ledger,
            runtime,
            egress,
            gateway,
            ingress,
            berths: Default::default(),
            flows,
            catalog: Arc::new(catalog).into(),
            reloads: Default::default(),
            key,
            sandboxes: Default::default(),
            snapshots: Default::default(),
            fresh_volumes: Default::default(),
            create_seconds: Histogram::new(exponential_buckets(0.0125, 2.0, 10)),
            tasks: Default::default(),
            stopping: Default::default(),
        });
        registry.register(
            "create_seconds",
            "Time from a create request to a ready sandbox",
            this.create_seconds.clone(),
        );
        let help = "Times that changed policy files were read again";
        registry.register("policy_reloads", help, this.reloads.clone());
        registry.register_collector(Box::new(Census(Arc::downgrade(&this))));

        let (mut entries, mut unfinished) = (Vec::new(), Vec::new());
        for record in records {
            let (link, was_running) = (links.remove(&record.id), found.remove(&record.id));
            let mut held = Entry::held(record, link);
            let id = held.entry.record().id.clone();
            this.sandboxes.write().insert(id.clone(), held.entry.clone());
            if is_provisional(&held.entry.record()) {
                unfinished.push((id, held));
                continue;
            }
            tolerate(&id, this.adopt(&mut held, was_running == Some(true)).await);
            this.publish(&held);
            entries.push(held.entry);
        }
        if !found.is_empty() {
            tracing::info!("removing {} sandboxes that were never handed out", found.len());
        }
        let strays = stream::iter(found.keys())
            .map(async |id| tolerate(id, this.runtime.destroy(id).await.map_err(Error::from)));
        strays.buffer_unordered(REMOVALS_AT_ONCE).collect::<()>().await;
        this.recover_snapshots().await?;
        // Only now, so that one which goes knows who else mounts its volumes.
        for (id, mut held) in unfinished {
            tolerate(&id, this.remove(&mut held).await);
        }
        entries.into_iter().for_each(|entry| this.supervise(entry));
        this.tasks.spawn(this.clone().follow_policy_files());
        for pool in &this.pools {
            this.tasks.spawn(this.clone().tend(pool.clone()));
        }
        Ok(this)
    }

    async fn adopt(&self, held: &mut Held, was_running: bool) -> Result<(), Error> {
        let (id, state) = (held.entry.record().id.clone(), held.entry.record().status.state);
        let failed = |reason, message| move |_: &str| Status::new(State::Failed, reason, message);
        if held.link.is_some() {
            // A crash may have come between the freezer and the record.
            self.runtime.set_paused(&id, state == State::Paused).await?;
        } else if state == State::Pending {
            let message = "Sandgate stopped while the preStart hook was running.";
            self.end(held, failed("PRE_START_FAILED", message)).await?;
        } else if state.is_alive() && was_running {
            let message = "The sandbox's network was removed while Sandgate was stopped.";
            self.end(held, failed("NETWORK_LOST", message)).await?;
        } else if state.is_alive() {
            let exit = self.runtime.wait(&id).await;
            self.end(held, |output| exit_status(exit, output)).await?;
        }
        Ok(())
    }
}

/// One that cannot be cleaned up has no link, and must not keep the others without a server.
pub(super) fn tolerate(id: &str, outcome: Result<(), Error>) {
    if let Err(error) = outcome {
        tracing::error!("cannot recover {id}: {}", crate::chain(&error));
    }
}

/// They would be taken for dead, and run on unseen.
fn refuse_another_runtime(records: &[Record], ours: &str) -> Result<(), Error> {
    let mut others = records
        .iter()
        .filter(|record| record.runtime() != ours && !record.status.state.has_ended());
    others.next().map_or(Ok(()), |first| {
        Err(Error::OtherRuntime { runtime: first.runtime().into(), count: 1 + others.count() })
    })
}

/// If they cannot be read, the sandbox is closed, and the others are not held up.
fn surviving_grants(
    settings: &Settings,
    catalog: &Catalog,
    key: &VaultKey,
    record: &Record,
) -> Grants {
    let sandbox = &record.id;
    if let Some(name) = record.policy_file.as_ref().filter(|name| !catalog.has(name)) {
        tracing::warn!(sandbox, "denying everything, because {name}.toml is missing");
    }
    grants(settings, catalog, key, record).unwrap_or_else(|error| {
        tracing::warn!(sandbox, "denying everything: {}", crate::chain(&error));
        Grants::closed("the policy cannot be read")
    })
}
