//! Pausing and resuming. Only the processes stand still: policy, vault, tokens and expiry live
//! outside the sandbox, and can be changed meanwhile.

use std::sync::Arc;

use super::{Held, Lifecycle};
use crate::{
    error::Error,
    model::record::{State, Status},
};

impl Lifecycle {
    pub async fn set_paused(self: &Arc<Self>, id: &str, paused: bool) -> Result<(), Error> {
        self.change(id, async move |this, held| {
            let record = held.entry.record();
            let status = match (record.status.state, paused) {
                (State::Running, true) | (State::Paused, false) => status(paused),
                (_, true) => return Err(Error::NotRunning),
                (_, false) => return Err(Error::NotPaused),
            };
            this.freeze_or_thaw(&held, status).await?;
            this.publish(&held);
            Ok(())
        })
        .await
    }

    /// Records a pause or a resume that someone made with the runtime's own tools. Our own changes
    /// hold the lock until the record agrees, so they show no difference here.
    pub(super) async fn follow_freezer(self: &Arc<Self>, held: &Held) -> Result<(), Error> {
        let record = held.entry.record();
        let status = match (record.status.state, self.runtime.is_frozen(&record.id).await?) {
            (State::Running, Some(true)) => status(true),
            (State::Paused, Some(false)) => status(false),
            _ => return Ok(()),
        };
        self.set_status(held, status).await?;
        self.publish(held);
        Ok(())
    }

    pub(super) async fn freeze_or_thaw(&self, held: &Held, status: Status) -> Result<(), Error> {
        let (id, paused) = (&held.entry.record().id, status.state == State::Paused);
        self.runtime.set_paused(id, paused).await?;
        let stored = self.set_status(held, status).await;
        if stored.is_err() {
            self.runtime.set_paused(id, !paused).await?;
        }
        stored
    }
}

pub(super) fn status(paused: bool) -> Status {
    match paused {
        true => Status::new(State::Paused, "PAUSED", "The sandbox is paused."),
        false => Status::new(State::Running, "RESUMED", "The sandbox is running."),
    }
}
