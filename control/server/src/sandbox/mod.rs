//! The life of a sandbox.
//!
//! Each sandbox has one lock, which every change holds from reading its record to publishing the
//! result, so racing changes take turns. Each change runs in a task of its own, so a caller that
//! hangs up cannot stop one halfway.

mod allow;
mod create;
mod create_spec;
mod edit;
mod events;
mod execd;
mod grants;
mod idle;
mod inherit;
mod pause;
mod periodic;
mod pool;
mod quota;
mod recover;
mod reload;
mod route;
mod scheduled;
mod snapshot;
mod supervise;
mod volumes;

use std::{
    collections::{HashMap, HashSet},
    fmt,
    sync::{Arc, Weak},
};

pub(crate) use allow::{Denial, Remedy};
pub use create_spec::Basis;
pub(crate) use create_spec::Order;
use create_spec::check_metadata_size;
use events::Events;
pub use execd::Start;
pub(crate) use grants::own_policy;
use jiff::Timestamp;
use parking_lot::RwLock;
use pool::Pool;
use prometheus_client::metrics::{counter::Counter, histogram::Histogram};
pub(crate) use quota::check_allowance;
pub use recover::Parts;
use route::IngressFlows;
pub(crate) use route::route_for;
use sandgate_egress::{Egress, Sandbox, log::FlowLog};
use sandgate_gateway::Gateway;
use sandgate_runtime::Runtime;
use scheduled::Berth;
pub use scheduled::Terms;
use tokio::sync::{Mutex, OwnedMutexGuard, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
pub use volumes::Claim;

use crate::{
    error::Error,
    model::{
        record::{Record, Snapshot, Status},
        settings::Settings,
    },
    policy_files::Catalog,
    record_store::Ledger,
    store::Store,
    vault::VaultKey,
};

pub struct Lifecycle {
    pub(crate) settings: Settings,
    store: Store,
    ledger: Arc<dyn Ledger>,
    pub(crate) runtime: Arc<dyn Runtime>,
    egress: Arc<Egress>,
    pub gateway: Arc<Gateway>,
    ingress: IngressFlows,
    pub(crate) flows: Arc<FlowLog>,
    catalog: RwLock<Arc<Catalog>>,
    key: VaultKey,
    sandboxes: RwLock<HashMap<String, Arc<Entry>>>,
    snapshots: RwLock<HashMap<String, Arc<Snapshot>>>,
    pub(crate) pools: Vec<Arc<Pool>>,
    berths: parking_lot::Mutex<HashMap<String, Arc<Mutex<Berth>>>>,
    /// The named volumes that were made for creates of which none has succeeded yet. It is held
    /// while one is made or removed.
    fresh_volumes: Mutex<HashSet<String>>,
    create_seconds: Histogram,
    reloads: Counter,
    tasks: TaskTracker,
    stopping: CancellationToken,
}

struct Entry {
    /// As last acknowledged. Readers do not wait for a change that is under way.
    record: watch::Sender<Arc<Record>>,
    /// The sandbox's place in egress, while it has one.
    link: Arc<Mutex<Option<Arc<Sandbox>>>>,
    /// The same as it was last published, for a visitor who must not wait for a change.
    reachable: parking_lot::Mutex<Weak<Sandbox>>,
    events: Events,
    /// Why the policy files as they are now could not be put in force for it.
    stale: parking_lot::Mutex<Option<String>>,
    deleted: CancellationToken,
}

/// A sandbox whose lock is held.
struct Held {
    entry: Arc<Entry>,
    link: OwnedMutexGuard<Option<Arc<Sandbox>>>,
}

impl Lifecycle {
    /// Finishes the changes under way. Sandboxes keep running, and stay filtered.
    pub async fn stop(&self) -> Result<(), Error> {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        let stopped = self.egress.stop().await;
        self.flows.flush().await;
        Ok(stopped?)
    }

    pub fn running(&self) -> usize {
        self.list().iter().filter(|record| record.status.state.is_alive()).count()
    }

    pub fn get(&self, id: &str) -> Result<Arc<Record>, Error> {
        Ok(self.entry(id)?.record())
    }

    pub fn list(&self) -> Vec<Arc<Record>> {
        self.sandboxes.read().values().map(|entry| entry.record()).collect()
    }

    pub(crate) fn lost_events(&self) -> u64 {
        self.egress.lost_events().count()
    }

    pub async fn delete(self: &Arc<Self>, id: &str) -> Result<(), Error> {
        self.change(id, async |this, mut held| this.remove(&mut held).await).await
    }

    pub(crate) async fn renew(
        self: &Arc<Self>,
        id: &str,
        expires_at: Timestamp,
    ) -> Result<(), Error> {
        self.change(id, async move |this, held| {
            let record = held.entry.record();
            record.expires_at.ok_or(Error::NoExpiry)?;
            this.commit(&held, Record { expires_at: Some(expires_at), ..Record::clone(&record) })
                .await
        })
        .await
    }

    /// `None` deletes a key.
    pub(crate) async fn patch_metadata(
        self: &Arc<Self>,
        id: &str,
        patch: Vec<(String, Option<String>)>,
    ) -> Result<Arc<Record>, Error> {
        self.change(id, async move |this, held| {
            let mut record = Record::clone(&held.entry.record());
            for (key, value) in patch {
                match value {
                    Some(value) => record.metadata.insert(key, value),
                    None => record.metadata.remove(&key),
                };
            }
            check_metadata_size(&record.metadata, held.entry.record().metadata.len())?;
            this.commit(&held, record).await.map(|()| held.entry.record())
        })
        .await
    }

    pub(crate) fn catalog(&self) -> Arc<Catalog> {
        self.catalog.read().clone()
    }

    fn entry(&self, id: &str) -> Result<Arc<Entry>, Error> {
        self.sandboxes.read().get(id).cloned().ok_or_else(|| Error::NotFound(id.to_owned()))
    }

    async fn change<T, F>(
        self: &Arc<Self>,
        id: &str,
        work: impl FnOnce(Arc<Self>, Held) -> F,
    ) -> Result<T, Error>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let held = self.entry(id)?.hold().await.ok_or_else(|| Error::NotFound(id.to_owned()))?;
        self.tasks.spawn(work(self.clone(), held)).await.unwrap_or(Err(Error::Interrupted))
    }

    async fn commit(&self, held: &Held, record: Record) -> Result<(), Error> {
        self.ledger.put(&record).await?;
        let status = record.status.clone();
        let old = held.entry.record.send_replace(Arc::new(record));
        if old.status.last_transition_at != status.last_transition_at {
            held.entry.events.add_status(&status);
        }
        Ok(())
    }

    async fn set_status(&self, held: &Held, status: Status) -> Result<(), Error> {
        self.commit(held, Record { status, ..Record::clone(&held.entry.record()) }).await
    }

    async fn release(&self, held: &mut Held) -> Result<(), Error> {
        self.free(&held.entry.record().id, &mut held.link).await
    }

    /// Frees all that a sandbox holds on the node. Its processes go first, so that their
    /// connections can still say goodbye.
    async fn free(&self, id: &str, link: &mut Option<Arc<Sandbox>>) -> Result<(), Error> {
        let destroyed = self.runtime.destroy(id).await;
        if let Some(attached) = link {
            self.egress.detach(attached).await?;
            *link = None;
        }
        Ok(destroyed?)
    }

    /// The record goes last, so that a failure leaves something to delete again.
    async fn remove(&self, held: &mut Held) -> Result<(), Error> {
        let id = &held.entry.record().id;
        self.release(held).await?;
        self.leave_volumes(held).await;
        self.ledger.delete(id).await?;
        self.forget(held);
        tracing::info!(sandbox = id, "deleted");
        Ok(())
    }

    fn forget(&self, held: &Held) {
        let id = &held.entry.record().id;
        self.gateway.withdraw(id);
        self.flows.release(id);
        self.sandboxes.write().remove(id);
        held.entry.deleted.cancel();
    }
}

impl Entry {
    fn held(record: Record, link: Option<Arc<Sandbox>>) -> Held {
        let link = Arc::new(Mutex::new(link));
        let guard = link.clone().try_lock_owned().expect("the lock is not shared yet");
        let events = Events::default();
        events.add_status(&record.status);
        let record = watch::Sender::new(Arc::new(record));
        let (reachable, stale, deleted) = Default::default();
        let entry = Arc::new(Self { record, link, reachable, events, stale, deleted });
        Held { entry, link: guard }
    }

    fn record(&self) -> Arc<Record> {
        self.record.borrow().clone()
    }

    /// `None` if the sandbox was deleted while we waited.
    async fn hold(self: Arc<Self>) -> Option<Held> {
        let link = self.link.clone().lock_owned().await;
        (!self.deleted.is_cancelled()).then_some(Held { entry: self, link })
    }
}

impl fmt::Debug for Lifecycle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Lifecycle").finish_non_exhaustive()
    }
}
