//! Pausing and resuming. Only the processes stand still: policy, vault, tokens and expiry live
//! outside the sandbox, and can be changed meanwhile.

use std::sync::Arc;

use super::{Error, Lifecycle};
use crate::record::{State, Status};

impl Lifecycle {
    pub(crate) async fn set_paused(self: &Arc<Self>, id: &str, paused: bool) -> Result<(), Error> {
        self.change(id, async move |this, held| {
            let record = held.entry.record();
            let status = match (record.status.state, paused) {
                (State::Running, true) => {
                    Status::new(State::Paused, "PAUSED", "The sandbox is paused.")
                }
                (State::Paused, false) => {
                    Status::new(State::Running, "RESUMED", "The sandbox is running.")
                }
                (_, true) => return Err(Error::NotRunning),
                (_, false) => return Err(Error::NotPaused),
            };
            this.runtime.set_paused(&record.id, paused).await?;
            if let Err(error) = this.set_status(&held, status).await {
                this.runtime.set_paused(&record.id, !paused).await?;
                return Err(error);
            }
            this.publish(&held);
            Ok(())
        })
        .await
    }
}
