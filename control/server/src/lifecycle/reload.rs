//! Bringing changed policy files into running sandboxes.
//!
//! The files are polled, with one `stat` each. Unlike inotify that sees through any chain of links,
//! and works on network and shared file systems.

use std::{sync::Arc, time::Duration};

use sandgate_egress::Grants;
use tokio::{task::spawn_blocking, time::sleep};

use super::{Entry, Error, Lifecycle, grants::files};
use crate::{Catalog, chain, record::Record};

/// A change is taken once it has stood for this long, so that no half-written file is.
const SETTLED: Duration = Duration::from_millis(200);

impl Lifecycle {
    /// Why some files keep older rules, and why some sandboxes are denied everything.
    pub(crate) fn policy_problems(&self) -> Vec<(Option<Arc<Record>>, String)> {
        let catalog = self.catalog();
        let entries: Vec<_> = self.sandboxes.read().values().cloned().collect();
        let stale = entries
            .iter()
            .filter_map(|entry| Some((Some(entry.record()), entry.stale.lock().clone()?)));
        catalog.problems.iter().map(|problem| (None, problem.to_string())).chain(stale).collect()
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

impl Catalog {
    /// Waits until the files have changed, and have settled.
    pub(crate) async fn successor(self: Arc<Self>) -> Arc<Self> {
        if self.stamps.is_empty() {
            return std::future::pending().await;
        }
        let mut seen = self.stamps.clone();
        loop {
            sleep(SETTLED).await;
            let (current, before) = (self.clone(), seen.clone());
            let look = move || {
                let now = current.stamps.again();
                let has_settled = now != current.stamps && now == before;
                // One that changed while it was read must settle again.
                let reloaded = has_settled.then(|| current.reloaded());
                (now, reloaded.filter(|next| next.stamps.again() == next.stamps))
            };
            let Ok((now, reloaded)) = spawn_blocking(look).await else { continue };
            seen = now;
            if let Some(next) = reloaded {
                for problem in &next.problems {
                    tracing::error!("keeping the old rules: {problem}");
                }
                return Arc::new(next);
            }
        }
    }
}
