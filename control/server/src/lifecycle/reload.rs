//! Bringing changed policy files into running sandboxes.
//!
//! The files are polled, with one `stat` each. Unlike inotify that sees through any chain of links,
//! and works on network and shared file systems.

use std::{sync::Arc, time::Duration};

use tokio::{task::spawn_blocking, time::sleep};

use super::{Entry, Error, Lifecycle, grants::files};
use crate::{Catalog, chain, record::Record};

/// A change is taken once it has stood for this long, so that no half-written file is.
const SETTLED: Duration = Duration::from_millis(200);

impl Lifecycle {
    /// Why some files, or some sandboxes, still have older rules.
    pub(crate) fn policy_problems(&self) -> Vec<(Option<Arc<Record>>, String)> {
        let catalog = self.catalog();
        let entries: Vec<_> = self.sandboxes.read().values().cloned().collect();
        let stale = entries
            .iter()
            .filter_map(|entry| Some((Some(entry.record()), entry.stale.lock().clone()?)));
        catalog.problems.iter().map(|problem| (None, problem.to_string())).chain(stale).collect()
    }

    pub(super) async fn follow_policy_files(self: Arc<Self>) {
        let mut seen = self.catalog().stamps.clone();
        while !seen.is_empty() && self.stopping.run_until_cancelled(sleep(SETTLED)).await.is_some()
        {
            let (current, before) = (self.catalog(), seen.clone());
            let look = move || {
                let now = current.stamps.again();
                let has_settled = now != current.stamps && now == before;
                (now, has_settled.then(|| current.reloaded()))
            };
            let Ok((now, reloaded)) = spawn_blocking(look).await else { continue };
            seen = now;
            if let Some(catalog) = reloaded {
                self.switch_to(Arc::new(catalog));
            }
        }
    }

    fn switch_to(self: &Arc<Self>, new: Arc<Catalog>) {
        for problem in &new.problems {
            tracing::error!("keeping the old rules: {problem}");
        }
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
                    tracing::error!(sandbox, "keeping the old rules: {cause}");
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
        self.egress.apply(link, self.rules(&held.entry.record()).await?).await?;
        *held.entry.stale.lock() = None;
        held.entry.events.add("POLICY_RELOADED", "Its policy files changed, and are in force.");
        Ok(())
    }
}
