//! Snapshots of a sandbox's files. The record is written first and removed last, so the next start
//! knows of whatever a crash left half made.

use std::{collections::HashSet, slice, sync::Arc};

use tokio::sync::oneshot;

use super::{Held, Lifecycle, recover::tolerate};
use crate::{
    error::{Error, chain},
    model::{
        random::new_id,
        record,
        record::{Snapshot, SnapshotMode, SnapshotSource, SnapshotState, State, Status},
    },
};

impl Lifecycle {
    /// Returns once it has begun. The sandbox is frozen, and its lock held, until it has ended.
    pub(crate) async fn take_snapshot(
        self: &Arc<Self>,
        id: &str,
        name: Option<String>,
        mode: SnapshotMode,
    ) -> Result<Snapshot, Error> {
        let held = self.entry(id)?.hold().await.ok_or_else(|| Error::NotFound(id.to_owned()))?;
        let (this, (answer, answered)) = (self.clone(), oneshot::channel());
        self.tasks.spawn(async move {
            let begun = this.begin_snapshot(&held, name, mode).await;
            let snapshot = begun.as_ref().ok().cloned();
            let _ = answer.send(begun);
            if let Some(snapshot) = snapshot {
                this.finish_snapshot(&held, snapshot).await;
            }
        });
        answered.await.unwrap_or(Err(Error::Interrupted))
    }

    /// `tenant` is the caller's, to whom other tenants' snapshots do not exist.
    pub(crate) fn snapshot(&self, id: &str, tenant: Option<&str>) -> Result<Arc<Snapshot>, Error> {
        let found = self.snapshots.read().get(id).cloned();
        (found.filter(|snapshot| tenant.is_none() || snapshot.tenant.as_deref() == tenant))
            .ok_or_else(|| Error::UnknownSnapshot(id.to_owned()))
    }

    pub(crate) fn snapshots(&self) -> Vec<Arc<Snapshot>> {
        self.snapshots.read().values().cloned().collect()
    }

    /// Shows as `Failed` each that is stored as `Ready` but cannot be used now. That is never stored,
    /// since the files, or the other runtime, may come back.
    pub(crate) async fn verify_snapshots(&self, snapshots: &mut [Arc<Snapshot>]) {
        let is_ready = |snapshot: &Snapshot| snapshot.status.state == SnapshotState::Ready;
        let ids = snapshots.iter().filter(|it| is_ready(it)).map(|it| it.id.clone()).collect();
        // A runtime that does not answer has lost nothing, as far as is known.
        let missing = self.runtime.missing_snapshots(ids).await.unwrap_or_default();
        let missing: HashSet<String> = missing.into_iter().collect();
        for snapshot in snapshots.iter_mut().filter(|it| is_ready(it)) {
            let (reason, message) = if snapshot.runtime != self.runtime.name() {
                ("OTHER_RUNTIME", format!("It belongs to the {} runtime.", snapshot.runtime))
            } else if missing.contains(&snapshot.id) {
                ("FILES_MISSING", "Its files are no longer on the node.".to_owned())
            } else {
                continue;
            };
            let status = &mut Arc::make_mut(snapshot).status;
            (status.state, status.reason) = (SnapshotState::Failed, reason.to_owned());
            status.message = message;
        }
    }

    pub(crate) async fn delete_snapshot(
        self: &Arc<Self>,
        found: Arc<Snapshot>,
    ) -> Result<(), Error> {
        if found.status.state == SnapshotState::Creating {
            return Err(Error::SnapshotUnusable("is still being created".into()));
        }
        self.check_runtime(&found)?;
        let this = self.clone();
        let task = self.tasks.spawn(async move { this.remove_snapshot(&found).await });
        task.await.unwrap_or(Err(Error::Interrupted))
    }

    pub(super) async fn restorable(
        &self,
        id: &str,
        tenant: Option<&str>,
    ) -> Result<Arc<Snapshot>, Error> {
        let mut snapshot = self.snapshot(id, tenant)?;
        self.verify_snapshots(slice::from_mut(&mut snapshot)).await;
        let Status { state, message, .. } = &snapshot.status;
        if *state != SnapshotState::Ready {
            return Err(Error::SnapshotUnusable(format!("is {state:?}, and not Ready. {message}")));
        }
        Ok(snapshot)
    }

    pub(super) async fn recover_snapshots(&self) -> Result<(), Error> {
        for snapshot in self.store.snapshots().await? {
            self.snapshots.write().insert(snapshot.id.clone(), Arc::new(snapshot.clone()));
            let finished = match snapshot.status.state {
                _ if self.check_runtime(&snapshot).is_err() => continue,
                SnapshotState::Creating => self.fail_snapshot(&snapshot, &Error::Interrupted).await,
                SnapshotState::Deleting => self.remove_snapshot(&snapshot).await,
                SnapshotState::Ready | SnapshotState::Failed => continue,
            };
            tolerate(&snapshot.id, finished);
        }
        Ok(())
    }

    async fn begin_snapshot(
        &self,
        held: &Held,
        name: Option<String>,
        mode: SnapshotMode,
    ) -> Result<Snapshot, Error> {
        let record = held.entry.record();
        if !record.status.state.is_alive() {
            return Err(Error::NotRunning);
        }
        let snapshot = Snapshot {
            id: new_id(),
            sandbox: record.id.clone(),
            name,
            tenant: record.extras.tenant.clone(),
            runtime: self.runtime.name().into(),
            image: record.image.clone(),
            created_at: record::now(),
            status: Status::new(
                SnapshotState::Creating,
                "CREATING",
                "The snapshot is being taken.",
            ),
            mode,
            source: Some(SnapshotSource::of(&record)),
        };
        self.admit_snapshot(&snapshot)?;
        if let Err(error) = self.store.put_snapshot(&snapshot).await {
            self.snapshots.write().remove(&snapshot.id);
            return Err(error.into());
        }
        Ok(snapshot)
    }

    async fn finish_snapshot(&self, held: &Held, snapshot: Snapshot) {
        let (id, was_paused) =
            (&snapshot.sandbox, held.entry.record().status.state == State::Paused);
        let taken = async {
            self.runtime.set_paused(id, true).await?;
            let captured = self.runtime.snapshot(id, &snapshot.id).await;
            self.runtime.set_paused(id, was_paused).await.and(captured)?;
            let status = Status::new(SnapshotState::Ready, "READY", "The snapshot is ready.");
            self.set_snapshot_status(&snapshot, status).await
        };
        let Err(error) = taken.await else {
            return held
                .entry
                .events
                .add("SNAPSHOT", &format!("Took the snapshot {}.", snapshot.id));
        };
        held.entry.events.add("SNAPSHOT_FAILED", &chain(&error));
        if let Err(error) = self.fail_snapshot(&snapshot, &error).await {
            tracing::error!(snapshot = snapshot.id, "cannot clean up: {}", chain(&error));
        }
    }

    /// It shows as failed even if that cannot be stored, as on a full disk.
    async fn fail_snapshot(&self, snapshot: &Snapshot, cause: &Error) -> Result<(), Error> {
        let removed = self.runtime.remove_snapshot(&snapshot.id).await;
        let status = Status::new(SnapshotState::Failed, "FAILED", chain(cause));
        let failed = Snapshot { status, ..snapshot.clone() };
        let stored = self.store.put_snapshot(&failed).await;
        self.snapshots.write().insert(failed.id.clone(), Arc::new(failed));
        Ok(removed.map(|()| stored)??)
    }

    async fn remove_snapshot(&self, snapshot: &Snapshot) -> Result<(), Error> {
        let status =
            Status::new(SnapshotState::Deleting, "DELETING", "The snapshot is being deleted.");
        self.set_snapshot_status(snapshot, status).await?;
        self.runtime.remove_snapshot(&snapshot.id).await?;
        self.store.delete_snapshot(&snapshot.id).await?;
        self.snapshots.write().remove(&snapshot.id);
        Ok(())
    }

    async fn set_snapshot_status(
        &self,
        snapshot: &Snapshot,
        status: Status<SnapshotState>,
    ) -> Result<(), Error> {
        let snapshot = Snapshot { status, ..snapshot.clone() };
        self.store.put_snapshot(&snapshot).await?;
        self.snapshots.write().insert(snapshot.id.clone(), Arc::new(snapshot));
        Ok(())
    }

    fn check_runtime(&self, snapshot: &Snapshot) -> Result<(), Error> {
        if snapshot.runtime == self.runtime.name() {
            return Ok(());
        }
        Err(Error::SnapshotUnusable(format!("belongs to the {} runtime", snapshot.runtime)))
    }
}
