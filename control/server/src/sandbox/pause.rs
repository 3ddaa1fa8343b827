//! Pausing and resuming. Only the processes are frozen: policy, vault, tokens and expiry live
//! outside the sandbox, and can be changed meanwhile.

use std::sync::Arc;

use super::{Lifecycle, registry::Locked};
use crate::{
    error::Error,
    model::record::{State, Status},
};

impl Lifecycle {
    pub async fn set_paused(self: &Arc<Self>, id: &str, paused: bool) -> Result<(), Error> {
        self.change(if paused { "pause" } else { "resume" }, id, async move |this, locked| {
            let record = locked.record();
            let status = match (record.status.state, paused) {
                (State::Running, true) | (State::Paused, false) => status(paused),
                (_, true) => return Err(Error::NotRunning),
                (_, false) => return Err(Error::NotPaused),
            };
            this.freeze_or_thaw(&locked, status).await?;
            this.publish(&locked);
            Ok(())
        })
        .await
    }

    /// Records a pause or a resume that someone made with the runtime's own tools. Our own changes
    /// hold the lock until the record agrees, so they show no difference here.
    pub(super) async fn follow_freezer(self: &Arc<Self>, locked: &Locked) -> Result<(), Error> {
        let record = locked.record();
        let status = match (record.status.state, self.node.runtime.is_frozen(&record.id).await?) {
            (State::Running, Some(true)) => status(true),
            (State::Paused, Some(false)) => status(false),
            _ => return Ok(()),
        };
        self.set_status(locked, status).await?;
        self.publish(locked);
        Ok(())
    }

    pub(super) async fn freeze_or_thaw(
        &self,
        locked: &Locked,
        status: Status,
    ) -> Result<(), Error> {
        let id = &locked.record().id;
        let paused = status.state == State::Paused;
        self.node.runtime.set_paused(id, paused).await?;
        let stored = self.set_status(locked, status).await;
        if stored.is_err() {
            self.node.runtime.set_paused(id, !paused).await?;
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
