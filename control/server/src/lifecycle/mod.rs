//! The life of a sandbox.
//!
//! Each sandbox has one lock, which every change holds from reading its record to publishing the
//! result, so racing changes take turns. Each change runs in a task of its own, so a caller that
//! hangs up cannot stop one halfway.

mod create;
mod edit;
mod pause;
mod recover;
mod route;
mod supervise;

use std::{collections::HashMap, fmt, sync::Arc};

pub(crate) use create::Order;
pub(crate) use edit::own_policy;
use jiff::Timestamp;
use parking_lot::RwLock;
use prometheus_client::metrics::histogram::Histogram;
pub use recover::Parts;
use sandgate_egress::{AuthorityError, Egress, Sandbox, Unenforceable};
use sandgate_gateway::{Access, Gateway};
use sandgate_policies::Invalid;
use sandgate_runtime::Runtime;
use tokio::sync::{Mutex, OwnedMutexGuard, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Catalog, Store, VaultKey, record::Record, seal::SealError, store::StoreError, vault::VaultError,
};

pub struct Lifecycle {
    store: Store,
    runtime: Arc<dyn Runtime>,
    egress: Arc<Egress>,
    pub(crate) gateway: Arc<Gateway>,
    catalog: Catalog,
    key: VaultKey,
    access: Access,
    sandboxes: RwLock<HashMap<String, Arc<Entry>>>,
    create_seconds: Histogram,
    tasks: TaskTracker,
    stopping: CancellationToken,
}

struct Entry {
    /// As last acknowledged. Readers do not wait for a change that is under way.
    record: watch::Sender<Arc<Record>>,
    /// The sandbox's place in egress, while it has one.
    link: Arc<Mutex<Option<Arc<Sandbox>>>>,
    deleted: CancellationToken,
}

/// A sandbox whose lock is held.
struct Held {
    entry: Arc<Entry>,
    link: OwnedMutexGuard<Option<Arc<Sandbox>>>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no sandbox {0:?}")]
    NotFound(String),
    #[error("the sandbox is not running")]
    NotRunning,
    #[error("the sandbox is not paused")]
    NotPaused,
    #[error("the sandbox was created without a timeout, so it does not expire")]
    NoExpiry,
    #[error("there is no policy file named {0:?}")]
    UnknownPolicy(String),
    #[error(transparent)]
    Policy(#[from] Invalid),
    #[error("the policy cannot be enforced")]
    Unenforceable(#[from] Unenforceable),
    #[error("the entrypoint could not be started: {0}")]
    Entrypoint(String),
    #[error("the sandbox started, but its execd did not answer")]
    Unresponsive,
    #[error("the operation was interrupted")]
    Interrupted,
    #[error(transparent)]
    Runtime(#[from] sandgate_runtime::Error),
    #[error(transparent)]
    Egress(#[from] sandgate_egress::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Vault(#[from] VaultError),
    #[error(transparent)]
    Seal(#[from] SealError),
    #[error("the sandbox's stored vault is damaged")]
    DamagedVault,
    #[error(transparent)]
    Authority(#[from] AuthorityError),
}

impl Lifecycle {
    /// Finishes the changes under way. Sandboxes keep running, and stay filtered.
    pub async fn stop(&self) -> Result<(), Error> {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        Ok(self.egress.stop().await?)
    }

    pub fn running(&self) -> usize {
        self.list().iter().filter(|record| record.status.state.is_alive()).count()
    }

    pub(crate) fn get(&self, id: &str) -> Result<Arc<Record>, Error> {
        Ok(self.entry(id)?.record())
    }

    pub(crate) fn list(&self) -> Vec<Arc<Record>> {
        self.sandboxes.read().values().map(|entry| entry.record()).collect()
    }

    pub(crate) fn lost_events(&self) -> u64 {
        self.egress.lost_events().count()
    }

    pub(crate) async fn delete(self: &Arc<Self>, id: &str) -> Result<(), Error> {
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
        self.store.put(&record).await?;
        held.entry.record.send_replace(Arc::new(record));
        Ok(())
    }

    /// Frees all that the sandbox holds on the node. Its processes go first, so that their
    /// connections can still say goodbye.
    async fn release(&self, held: &mut Held) -> Result<(), Error> {
        let destroyed = self.runtime.destroy(&held.entry.record().id).await;
        if let Some(link) = held.link.as_ref() {
            self.egress.detach(link).await?;
            *held.link = None;
        }
        Ok(destroyed?)
    }

    /// The record goes last, so that a failure leaves something to delete again.
    async fn remove(&self, held: &mut Held) -> Result<(), Error> {
        let id = &held.entry.record().id;
        self.release(held).await?;
        self.store.delete(id).await?;
        self.forget(held);
        tracing::info!(sandbox = id, "deleted");
        Ok(())
    }

    fn forget(&self, held: &Held) {
        let id = &held.entry.record().id;
        self.gateway.withdraw(id);
        self.sandboxes.write().remove(id);
        held.entry.deleted.cancel();
    }

    fn admit(&self, record: Record, link: Option<Arc<Sandbox>>) -> Held {
        let link = Arc::new(Mutex::new(link));
        let guard = link.clone().try_lock_owned().expect("the lock is not shared yet");
        let id = record.id.clone();
        let entry = Arc::new(Entry {
            record: watch::Sender::new(Arc::new(record)),
            link,
            deleted: CancellationToken::new(),
        });
        self.sandboxes.write().insert(id, entry.clone());
        Held { entry, link: guard }
    }
}

impl Entry {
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
