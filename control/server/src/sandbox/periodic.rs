//! Periodic hooks. The schedule is kept here, outside the sandbox, and execd runs each command.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Entry, Lifecycle, execd::Outcome, supervise::reach};
use crate::{
    error::chain,
    model::{
        hook::{Periodic, Schedule},
        record::State,
    },
};

impl Lifecycle {
    /// A run never overlaps the one before, and none is made up for after a pause or a restart.
    pub(super) async fn repeat(&self, entry: &Arc<Entry>, periodic: &Periodic) {
        let Ok(schedule) = Schedule::parse(&periodic.schedule) else { return };
        let (name, hook) = (&periodic.name, periodic.hook());
        while let Some(next) = schedule.after(Timestamp::now()) {
            reach(Some(next)).await;
            let Some(held) = entry.clone().hold().await else { return };
            let link = match (entry.record().status.state, held.link.clone()) {
                (State::Running, Some(link)) => link,
                (state, _) if state.has_ended() => return,
                _ => continue,
            };
            drop(held);
            let failure = match self.run_hook(&link, &hook).await {
                Ok(Outcome { timed_out: true, output, .. }) => format!("timed out. {output}"),
                Ok(Outcome { exit_code: 0, .. }) => continue,
                Ok(Outcome { exit_code, output, .. }) => {
                    format!("exited with code {exit_code}. {output}")
                }
                Err(error) => format!("could not be run: {}", chain(&error)),
            };
            entry.events.add("HOOK_FAILED", &format!("The hook {name:?} {failure}"));
        }
    }
}
