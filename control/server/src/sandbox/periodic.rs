//! Periodic hooks. The schedule is kept here, outside the sandbox, and execd runs each command.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Lifecycle, registry::Entry, supervise::sleep_until};
use crate::{
    error::chain,
    model::{
        hook::{Periodic, Schedule},
        record::State,
    },
    node::HookOutcome,
};

impl Lifecycle {
    /// Runs of one hook never overlap. A run that a pause or a restart missed is skipped.
    pub(super) async fn run_periodic_hook(&self, entry: &Arc<Entry>, periodic: &Periodic) {
        let Ok(schedule) = Schedule::parse(&periodic.schedule) else { return };
        let name = &periodic.name;
        let hook = periodic.hook();
        while let Some(next) = schedule.after(Timestamp::now()) {
            sleep_until(Some(next)).await;
            let pass = self.enter().await;
            let Some(locked) = entry.clone().lock().await else { return };
            let attachment = match (entry.record().status.state, locked.attachment.clone()) {
                (State::Running, Some(attachment)) => attachment,
                (state, _) if state.has_ended() => return,
                _ => continue,
            };
            drop((locked, pass));
            let failure = match self.node.run_hook(&attachment, &hook).await {
                Ok(HookOutcome { timed_out: true, output, .. }) => format!("timed out. {output}"),
                Ok(HookOutcome { exit_code: 0, .. }) => continue,
                Ok(HookOutcome { exit_code, output, .. }) => {
                    format!("exited with code {exit_code}. {output}")
                }
                Err(error) => format!("could not be run: {}", chain(&error)),
            };
            entry.events.add("HOOK_FAILED", &format!("The hook {name:?} {failure}"));
        }
    }
}
