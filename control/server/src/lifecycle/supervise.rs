//! Watches each sandbox for the two things that happen unasked: its exit, and its expiry.

use std::{future::pending, sync::Arc, time::Duration};

use jiff::Timestamp;
use sandgate_runtime::Exit;
use tokio::time::sleep;

use super::{Entry, Error, Held, Lifecycle};
use crate::{
    chain,
    record::{Record, State, Status},
};

const RETRY: Duration = Duration::from_secs(5);
/// Timers stand still while the node is suspended, and do not follow a change of its clock.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

impl Lifecycle {
    pub(super) fn supervise(self: &Arc<Self>, entry: Arc<Entry>) {
        let this = self.clone();
        self.tasks.spawn(async move {
            let mut changes = entry.record.subscribe();
            loop {
                let record = changes.borrow_and_update().clone();
                let exit = tokio::select! {
                    () = this.stopping.cancelled() => return,
                    () = entry.deleted.cancelled() => return,
                    _ = changes.changed() => continue,
                    () = reach(record.expires_at) => None,
                    exit = this.runtime.wait(&record.id), if record.status.state.is_alive() => Some(exit),
                };
                let Some(held) = entry.clone().hold().await else { return };
                if let Err(error) = this.settle(held, exit).await {
                    tracing::error!(sandbox = record.id, "will try again: {}", chain(&error));
                    this.stopping.run_until_cancelled(sleep(RETRY)).await;
                }
            }
        });
    }

    pub(super) async fn exit_status(&self, id: &str, exit: Exit) -> Status {
        let (state, summary) = match exit.code {
            Some(0) => {
                return Status::new(
                    State::Terminated,
                    "EXITED",
                    "The entrypoint exited with code 0.",
                );
            }
            Some(code) => (State::Failed, format!("The entrypoint exited with code {code}.")),
            None => (State::Terminated, "The entrypoint exited. Its code is not known.".to_owned()),
        };
        match self.runtime.last_output(id).await {
            output if output.is_empty() => Status::new(state, "EXITED", summary),
            output => Status::new(state, "EXITED", format!("{summary} Its last output: {output}")),
        }
    }

    /// Reads the record again under the lock, since a renewal may have won the race.
    async fn settle(&self, mut held: Held, exit: Option<Exit>) -> Result<(), Error> {
        let record = held.entry.record();
        if record.expires_at.is_some_and(|time| time <= Timestamp::now()) {
            tracing::info!(sandbox = record.id, "expired");
            return self.remove(&mut held).await;
        }
        let Some(exit) = exit else { return Ok(()) };
        tracing::info!(sandbox = record.id, code = exit.code, "exited");
        let status = self.exit_status(&record.id, exit).await;
        self.release(&mut held).await?;
        self.commit(&held, Record { status, ..Record::clone(&record) }).await?;
        self.publish(&held);
        Ok(())
    }
}

async fn reach(time: Option<Timestamp>) {
    let Some(time) = time else { return pending().await };
    while let Ok(left) = Duration::try_from(time.duration_since(Timestamp::now())) {
        sleep(left.min(LONGEST_SLEEP)).await;
    }
}
