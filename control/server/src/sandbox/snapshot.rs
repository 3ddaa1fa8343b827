//! Runs snapshot operations under the sandbox's lock, in tasks that outlive their callers.

use std::sync::Arc;

use tokio::sync::oneshot;
use tracing::Instrument;

use super::{Lifecycle, operation_span};
use crate::{
    error::{Error, chain},
    model::record::{Snapshot, SnapshotMode, State},
};

impl Lifecycle {
    /// Returns once the snapshot has begun. The sandbox stays frozen and locked until it has ended.
    pub(crate) async fn take_snapshot(
        self: &Arc<Self>,
        id: &str,
        name: Option<String>,
        mode: SnapshotMode,
    ) -> Result<Snapshot, Error> {
        let locked = self.sandboxes.lock(id).await?;
        let this = self.clone();
        let (reply, replied) = oneshot::channel();
        let work = async move {
            let record = locked.record();
            let quota = this.config.tenant_of(&record).and_then(|it| it.quota.snapshots);
            let begin = async {
                // A snapshot's size is known only afterwards, but none is empty.
                if let Some((account, _turn)) = this.storage_account(&record).await? {
                    account.require(1)?;
                }
                this.snapshots.begin(&record, name, mode, quota).await
            };
            let begun = begin.await;
            let snapshot = begun.as_ref().ok().cloned();
            let _ = reply.send(begun);
            let Some(snapshot) = snapshot else { return };
            let events = &locked.entry.events;
            let charge = this.charge_snapshot(&record, &snapshot.id);
            match this
                .snapshots
                .capture(&snapshot, record.status.state == State::Paused, charge)
                .await
            {
                Ok(()) => events.add("SNAPSHOT", &format!("Took the snapshot {}.", snapshot.id)),
                Err(error) => events.add("SNAPSHOT_FAILED", &chain(&error)),
            }
        };
        self.spawn_change(work.instrument(operation_span("snapshot", id))).await;
        replied.await.unwrap_or(Err(Error::Interrupted))
    }

    pub(crate) async fn delete_snapshot(
        self: &Arc<Self>,
        snapshot: Arc<Snapshot>,
    ) -> Result<(), Error> {
        let this = self.clone();
        let span = operation_span("delete_snapshot", &snapshot.sandbox);
        self.run_to_completion(span, async move { this.snapshots.delete(&snapshot).await }).await
    }
}
