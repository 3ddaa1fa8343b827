//! The lifecycle of this node's sandboxes.
//!
//! Each sandbox has one lock, which every change holds from reading the record to publishing the
//! result, so racing changes take turns. Each change runs in a task of its own, so a caller that
//! disconnects cannot stop it halfway.

mod allow;
mod approvals;
mod create;
mod edit;
mod events;
mod handover;
mod idle;
mod leftovers;
mod metrics;
mod pause;
mod periodic;
mod policy_file;
mod pressure;
mod recover;
mod registry;
mod reload;
mod route;
mod scheduled;
mod share_metrics;
mod snapshot;
mod storage;
mod supervise;

use std::sync::Arc;

pub(crate) use allow::{AllowOutcome, Denial};
use jiff::Timestamp;
pub(crate) use leftovers::Leftovers;
use metrics::LifecycleMetrics;
pub use recover::Dependencies;
use registry::{Locked, Sandboxes};
use route::IngressFlows;
use sandgate_egress::flowlog::{FlowLog, Metadata};
use sandgate_gateway::Gateway;
pub use scheduled::MutableSpec;
use scheduled::PreparedSlots;
use tokio::task::JoinHandle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{Instrument, Span};

use crate::{
    audit::AuditTrail,
    error::Error,
    gate::Gate,
    handover::Predecessors,
    model::record::{Record, Status},
    node::Node,
    operator::{OperatorConfig, check_metadata_size},
    pools::Pools,
    record_store::RecordStore,
    snapshots::Snapshots,
    vault::VaultKey,
    volumes::Volumes,
};

pub struct Lifecycle {
    pub(crate) config: Arc<OperatorConfig>,
    pub(crate) node: Arc<Node>,
    pub gateway: Arc<Gateway>,
    pub(crate) flows: Arc<FlowLog>,
    ingress_flows: IngressFlows,
    pub(crate) audit: AuditTrail,

    records: Arc<dyn RecordStore>,
    vault_key: VaultKey,
    sandboxes: Sandboxes,
    slots: PreparedSlots,
    pub(crate) pools: Pools,
    pub(crate) snapshots: Snapshots,
    pub(crate) volumes: Volumes,
    /// Held from reading a tenant's use of storage to adding to it.
    storage_turn: tokio::sync::Mutex<()>,

    pub(crate) gate: Gate,
    pub(crate) predecessors: Predecessors,

    metrics: LifecycleMetrics,
    tasks: TaskTracker,
    pub(crate) stopping: CancellationToken,
}

impl Lifecycle {
    /// Finishes the changes under way. Sandboxes keep running, and stay filtered.
    pub async fn stop(&self) -> Result<(), Error> {
        self.stopping.cancel();
        self.tasks.close();
        tokio::join!(self.tasks.wait(), self.pools.empty());
        self.predecessors.close().await;
        let stopped = self.node.egress.stop().await;
        self.flows.flush().await;
        Ok(stopped?)
    }

    /// The number of sandboxes that are running or paused.
    pub fn running(&self) -> usize {
        self.list().iter().filter(|record| record.status.state.is_alive()).count()
    }

    pub fn get(&self, id: &str) -> Result<Arc<Record>, Error> {
        Ok(self.sandboxes.get(id)?.record())
    }

    pub fn list(&self) -> Vec<Arc<Record>> {
        self.sandboxes.records()
    }

    pub async fn delete(self: &Arc<Self>, id: &str) -> Result<(), Error> {
        self.change("delete", id, async |this, mut locked| this.remove(&mut locked).await).await
    }

    pub(crate) async fn renew(
        self: &Arc<Self>,
        id: &str,
        expires_at: Timestamp,
    ) -> Result<(), Error> {
        self.change("renew", id, async move |this, locked| {
            let mut record = Record::clone(&locked.record());
            record.expires_at.replace(expires_at).ok_or(Error::NoExpiry)?;
            this.commit(&locked, record).await
        })
        .await
    }

    /// A value of `None` deletes its key.
    pub(crate) async fn patch_metadata(
        self: &Arc<Self>,
        id: &str,
        patch: Vec<(String, Option<String>)>,
    ) -> Result<Arc<Record>, Error> {
        self.change("patch_metadata", id, async move |this, locked| {
            let mut record = Record::clone(&locked.record());
            for (key, value) in patch {
                match value {
                    Some(value) => record.metadata.insert(key, value),
                    None => record.metadata.remove(&key),
                };
            }
            check_metadata_size(&record.metadata, locked.record().metadata.len())?;
            this.commit(&locked, record).await?;
            label_flows(&this.flows, &locked.record());
            Ok(locked.record())
        })
        .await
    }

    /// Takes the sandbox's lock, and runs `work` to completion. `operation` names its span.
    async fn change<T, F>(
        self: &Arc<Self>,
        operation: &'static str,
        id: &str,
        work: impl FnOnce(Arc<Self>, Locked) -> F,
    ) -> Result<T, Error>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let _pass = self.try_enter().await?;
        let work = work(self.clone(), self.sandboxes.lock(id).await?);
        let (this, sandbox) = (self.clone(), id.to_owned());
        self.run_to_completion(operation_span(operation, id), async move {
            let outcome = work.await;
            this.tell_predecessors(&sandbox).await;
            outcome
        })
        .await
    }

    /// Runs `work` in its own task, which goes on if the caller is dropped.
    async fn run_to_completion<T: Send + 'static>(
        &self,
        span: Span,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        self.spawn_change(work.instrument(span)).await.await.unwrap_or(Err(Error::Interrupted))
    }

    /// Starts a task that neither a stop nor an upgrade cuts short.
    async fn spawn_change<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        let pass = self.enter().await;
        self.tasks.spawn(async move {
            let _pass = pass;
            work.await
        })
    }

    /// Stores `record`, and then shows it to readers.
    async fn commit(&self, locked: &Locked, record: Record) -> Result<(), Error> {
        self.records.put(&record).await?;
        tracing::debug!(state = record.status.state.as_str(), "record stored");
        let status = record.status.clone();
        let old = locked.entry.record.send_replace(Arc::new(record));
        if old.status.last_transition_at != status.last_transition_at {
            locked.entry.events.add_status(&status);
        }
        Ok(())
    }

    async fn set_status(&self, locked: &Locked, status: Status) -> Result<(), Error> {
        self.commit(locked, Record { status, ..Record::clone(&locked.record()) }).await
    }

    /// The record is deleted last, so that after a failure the delete can be repeated.
    async fn remove(&self, locked: &mut Locked) -> Result<(), Error> {
        let record = locked.record();
        self.node.free(&record.id, &mut locked.attachment).await?;
        self.volumes.release(&record).await;
        self.records.delete(&record.id).await?;
        self.unregister(locked);
        tracing::info!(sandbox = record.id, "deleted");
        Ok(())
    }

    fn unregister(&self, locked: &Locked) {
        let id = &locked.record().id;
        self.gateway.withdraw(id);
        self.flows.release(id);
        self.sandboxes.remove(id);
        locked.entry.deleted.cancel();
    }
}

/// Gives the sandbox's later flows its owner and its metadata.
fn label_flows(flows: &FlowLog, record: &Record) {
    flows.admit(&record.id, record.owner());
    flows.set_metadata(&record.id, Metadata::new(&record.metadata));
}

fn operation_span(operation: &'static str, sandbox: &str) -> Span {
    tracing::debug_span!("lifecycle", operation, sandbox)
}
