//! Applying changed policy files to running sandboxes.

use std::sync::Arc;

use sandgate_egress::Grants;
use tracing::Instrument;

use super::{Lifecycle, operation_span, registry::Entry};
use crate::{
    error::{Error, chain},
    model::record::Record,
    policy_files::Catalog,
};

impl Lifecycle {
    /// Why some files keep older rules, and why some sandboxes are denied everything.
    pub(crate) fn policy_problems(&self) -> Vec<(Option<Arc<Record>>, String)> {
        let catalog = self.config.catalog();
        let entries = self.sandboxes.entries();
        let stale = entries
            .iter()
            .filter_map(|entry| Some((Some(entry.record()), entry.reload_error.lock().clone()?)));
        catalog.problems_for(self.list()).into_iter().chain(stale).collect()
    }

    pub(super) async fn follow_policy_files(self: Arc<Self>) {
        let changed = async || (self.config.catalog().successor().await, self.enter().await);
        while let Some((next, _pass)) = self.stopping.run_until_cancelled(changed()).await {
            self.audit.add_file_changes(&next).await;
            self.apply_catalog(next);
        }
    }

    fn apply_catalog(self: &Arc<Self>, new: Arc<Catalog>) {
        let old = self.config.replace_catalog(new.clone());
        let mut entries = self.sandboxes.entries();
        entries.retain(|entry| files_differ(&entry.record(), &old, &new));
        tracing::info!(sandboxes = entries.len(), "read the policy files again");
        self.metrics.policy_reloads.inc();
        for entry in entries {
            self.spawn_reload(entry);
        }
    }

    /// Call it after a move to another file, with the catalog from before the move. A reload picks
    /// its sandboxes by their published records, so it may have passed over this one meanwhile.
    pub(super) fn reload_if_files_changed(self: &Arc<Self>, entry: &Arc<Entry>, old: &Catalog) {
        if files_differ(&entry.record(), old, &self.config.catalog()) {
            self.spawn_reload(entry.clone());
        }
    }

    /// Each sandbox has a task, since a pull or a snapshot may hold one's lock for long.
    fn spawn_reload(self: &Arc<Self>, entry: Arc<Entry>) {
        let this = self.clone();
        self.tasks.spawn(async move {
            let Some(_pass) = this.stopping.run_until_cancelled(this.enter()).await else { return };
            let span = operation_span("reload_policy", &entry.record().id);
            if let Err(error) = this.reload_policy(entry.clone()).instrument(span).await {
                let sandbox = &entry.record().id;
                let cause = chain(&error);
                tracing::error!(sandbox, "cannot take the new policy files: {cause}");
                entry.events.add("POLICY_NOT_RELOADED", &cause);
                *entry.reload_error.lock() = Some(format!("sandbox {sandbox}: {cause}"));
            }
            this.tell_predecessors(&entry.record().id).await;
        });
    }

    async fn reload_policy(self: &Arc<Self>, entry: Arc<Entry>) -> Result<(), Error> {
        let Some(locked) = entry.lock().await else { return Ok(()) };
        let Some(attachment) = locked.attachment.as_ref() else { return Ok(()) };
        self.publish(&locked);
        match self.rules(&locked.record()).await {
            Ok(rules) => self.node.egress.apply(attachment, rules).await?,
            // Fail closed. Otherwise a caller could keep an older, looser guardrail by writing
            // rules that do not compile with the new one.
            Err(error) => {
                let closed = Grants::closed("its rules do not fit the new policy files");
                self.node.egress.apply(attachment, self.node.egress.compile(closed).await?).await?;
                return Err(error);
            }
        }
        *locked.entry.reload_error.lock() = None;
        locked.entry.events.add("POLICY_RELOADED", "Its policy files changed, and are in force.");
        Ok(())
    }
}

fn files_differ(record: &Record, old: &Catalog, new: &Catalog) -> bool {
    let identities = |catalog: &Catalog| {
        let files = catalog.files_of(record).into_iter();
        Vec::from_iter(files.map(|(_, loaded)| loaded.as_ref().map(Arc::as_ptr)))
    };
    identities(old) != identities(new)
}
