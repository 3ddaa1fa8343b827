//! Watches each sandbox for what happens without an API call: its exit, its expiry, its hooks, and
//! a pause through the runtime's own tools.

use std::{future::pending, sync::Arc, time::Duration};

use jiff::Timestamp;
use sandgate_runtime::{Cause, Exit};
use tokio::time::sleep;
use tracing::Instrument;

use super::{
    Lifecycle, operation_span,
    registry::{Entry, Locked},
};
use crate::{
    error::{Error, chain},
    model::{
        idle::IdlePolicy,
        record::{Record, State, Status},
    },
};

/// How much output is stored in the record of a sandbox that has ended.
pub(super) const MAX_STORED_OUTPUT: usize = 16 << 10;
const MAX_QUOTED_OUTPUT: usize = 1024;
const RETRY_DELAY: Duration = Duration::from_secs(5);
/// A long sleep is split up, because timers stop while the node is suspended, and do not follow a
/// change of its clock.
const MAX_SLEEP: Duration = Duration::from_secs(60);

/// Why the supervisor woke.
enum Wakeup {
    Expiry,
    Exit(Exit),
    Freezer,
}

impl Lifecycle {
    pub(super) fn supervise(self: &Arc<Self>, entry: Arc<Entry>) {
        self.start_background_tasks(&entry);
        let this = self.clone();
        self.tasks.spawn(async move {
            let mut changes = entry.record.subscribe();
            loop {
                let record = changes.borrow_and_update().clone();
                let is_alive = record.status.state.is_alive();
                let wakeup = tokio::select! {
                    () = this.stopping.cancelled() => return,
                    () = entry.deleted.cancelled() => return,
                    _ = changes.changed() => continue,
                    () = sleep_until(record.expires_at) => Wakeup::Expiry,
                    exit = this.node.runtime.wait(&record.id), if is_alive => Wakeup::Exit(exit),
                    () = this.node.runtime.freezer_event(&record.id), if is_alive => Wakeup::Freezer,
                };
                let Some(pass) = this.stopping.run_until_cancelled(this.enter()).await else { return };
                let Some(locked) = entry.clone().lock().await else { return };
                let span = operation_span("supervise", &record.id);
                let handled = this.handle_wakeup(locked, wakeup).instrument(span).await;
                this.tell_predecessors(&record.id).await;
                drop(pass);
                if let Err(error) = handled {
                    tracing::error!(sandbox = record.id, "will try again: {}", chain(&error));
                    this.stopping.run_until_cancelled(sleep(RETRY_DELAY)).await;
                }
            }
        });
    }

    /// Frees a sandbox's resources, and stores its final status with the end of its output.
    pub(super) async fn terminate(
        &self,
        locked: &mut Locked,
        status: impl FnOnce(&str) -> Status,
    ) -> Result<(), Error> {
        let record = locked.record();
        let last_output = self.node.output(&record.id, MAX_STORED_OUTPUT).await;
        let status = status(&last_output);
        self.node.free(&record.id, &mut locked.attachment).await?;
        self.commit(locked, Record { status, last_output, ..Record::clone(&record) }).await
    }

    /// Starts the tasks for the sandbox's periodic hooks, renewal policy and idle policy.
    fn start_background_tasks(self: &Arc<Self>, entry: &Arc<Entry>) {
        let record = entry.record();
        for hook in record.periodic.clone() {
            let this = self.clone();
            let owned = entry.clone();
            self.spawn_for(entry, async move { this.run_periodic_hook(&owned, &hook).await });
        }
        let Some(activity) = self.gateway.activity(&record.id) else { return };
        if let Some(policy) = record.renewal {
            let this = self.clone();
            let id = record.id.clone();
            let activity = activity.clone();
            self.spawn_for(
                entry,
                async move { this.renew_on_access(&id, &activity, policy).await },
            );
        }
        if let Some(IdlePolicy { idle_timeout_seconds: Some(seconds), active_probe, .. }) =
            record.idle.clone()
        {
            let this = self.clone();
            let owned = entry.clone();
            let period = Duration::from_secs(seconds.into());
            self.spawn_for(entry, async move {
                this.pause_when_idle(&owned, &activity, period, active_probe.as_ref()).await;
            });
        }
    }

    /// Runs `work` until the sandbox is deleted or the server stops, when it is simply dropped.
    fn spawn_for(&self, entry: &Entry, work: impl Future<Output = ()> + Send + 'static) {
        let work = entry.deleted.clone().run_until_cancelled_owned(work);
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(work));
    }

    /// Reads the record again under the lock, since a renewal may have won the race.
    async fn handle_wakeup(
        self: &Arc<Self>,
        mut locked: Locked,
        wakeup: Wakeup,
    ) -> Result<(), Error> {
        let record = locked.record();
        if record.expires_at.is_some_and(|time| time <= Timestamp::now()) {
            tracing::info!(sandbox = record.id, "expired");
            return self.remove(&mut locked).await;
        }
        let exit = match wakeup {
            Wakeup::Expiry => return Ok(()),
            Wakeup::Freezer => return self.follow_freezer(&locked).await,
            Wakeup::Exit(exit) => exit,
        };
        tracing::info!(sandbox = record.id, code = exit.code, "exited");
        self.terminate(&mut locked, |output| exit_status(exit, output)).await?;
        self.publish(&locked);
        Ok(())
    }
}

pub(super) fn exit_status(exit: Exit, output: &str) -> Status {
    let (state, reason, summary) = match (exit.cause, exit.code) {
        (Cause::OutOfMemory, _) => {
            (State::Failed, "OUT_OF_MEMORY", "The sandbox ran out of memory.".to_owned())
        }
        (Cause::DiskQuota, _) => {
            (State::Failed, "DISK_QUOTA_EXCEEDED", "The sandbox used too much disk.".to_owned())
        }
        (Cause::Removed, _) => {
            (State::Failed, "REMOVED", "Something else removed the sandbox's container.".to_owned())
        }
        (_, Some(0)) => {
            return Status::new(State::Terminated, "EXITED", "The entrypoint exited with code 0.");
        }
        (_, Some(code)) => {
            (State::Failed, "EXITED", format!("The entrypoint exited with code {code}."))
        }
        (_, None) => (
            State::Terminated,
            "EXITED",
            "The entrypoint exited. Its code is not known.".to_owned(),
        ),
    };
    match output[output.ceil_char_boundary(output.len().saturating_sub(MAX_QUOTED_OUTPUT))..].trim()
    {
        "" => Status::new(state, reason, summary),
        output => Status::new(state, reason, format!("{summary} Its last output: {output}")),
    }
}

pub(super) async fn sleep_until(time: Option<Timestamp>) {
    let Some(time) = time else { return pending().await };
    while let Ok(left) = Duration::try_from(time.duration_since(Timestamp::now())) {
        sleep(left.min(MAX_SLEEP)).await;
    }
}
