//! Bringing changed policy files into running sandboxes.

use std::sync::Arc;

use sandgate_egress::Grants;

use super::{Entry, Lifecycle, grants::files};
use crate::{
    error::{Error, chain},
    model::record::Record,
    policy_files::Catalog,
};

impl Lifecycle {
    /// Why some files keep older rules, and why some sandboxes are denied everything.
    pub(crate) fn policy_problems(&self) -> Vec<(Option<Arc<Record>>, String)> {
        let catalog = self.catalog();
        let entries: Vec<_> = self.sandboxes.read().values().cloned().collect();
        let stale = entries
            .iter()
            .filter_map(|entry| Some((Some(entry.record()), entry.stale.lock().clone()?)));
        catalog.problems_for(self.list()).into_iter().chain(stale).collect()
    }

    pub(super) async fn follow_policy_files(self: Arc<Self>) {
        while let Some(next) = self.stopping.run_until_cancelled(self.catalog().successor()).await {
            self.switch_to(next);
        }
    }

    fn switch_to(self: &Arc<Self>, new: Arc<Catalog>) {
        let old = std::mem::replace(&mut *self.catalog.write(), new.clone());
        let mut entries: Vec<_> = self.sandboxes.read().values().cloned().collect();
        entries.retain(|entry| {
            let identities = |catalog| {
                let files = files(catalog, &entry.record()).into_iter();
                Vec::from_iter(files.map(|(_, loaded)| loaded.as_ref().map(Arc::as_ptr)))
            };
            identities(&old) != identities(&new)
        });
        tracing::info!(sandboxes = entries.len(), "read the policy files again");
        self.reloads.inc();
        // Each in its own task, since one may be held for long by a pull or a snapshot.
        for entry in entries {
            let this = self.clone();
            self.tasks.spawn(async move {
                if let Err(error) = this.refresh(entry.clone()).await {
                    let (sandbox, cause) = (&entry.record().id, chain(&error));
                    tracing::error!(sandbox, "cannot take the new policy files: {cause}");
                    entry.events.add("POLICY_NOT_RELOADED", &cause);
                    *entry.stale.lock() = Some(format!("sandbox {sandbox}: {cause}"));
                }
            });
        }
    }

    async fn refresh(self: &Arc<Self>, entry: Arc<Entry>) -> Result<(), Error> {
        let Some(held) = entry.hold().await else { return Ok(()) };
        let Some(link) = held.link.as_ref() else { return Ok(()) };
        self.publish(&held);
        match self.rules(&held.entry.record()).await {
            Ok(rules) => self.egress.apply(link, rules).await?,
            // Its caller chose the rules that do not fit, and must not keep a looser guardrail by it.
            Err(error) => {
                let closed = Grants::closed("its rules do not fit the new policy files");
                self.egress.apply(link, self.egress.compile(closed).await?).await?;
                return Err(error);
            }
        }
        *held.entry.stale.lock() = None;
        held.entry.events.add("POLICY_RELOADED", "Its policy files changed, and are in force.");
        Ok(())
    }
}
