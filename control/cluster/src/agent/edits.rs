//! Follows what is done to a sandbox's resource by other means than the API, such as kubectl.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use kube::{Api, ResourceExt};
use sandgate_server::{Error, Terms, chain};
use tokio::{task::JoinSet, time::sleep};

use super::{Agent, store::Stored};
use crate::{
    apiserver::from_kubernetes,
    crds::{Sandbox, SandboxSpec},
    error::{Answer, refusal, unavailable},
    records::{self, Reading},
    rpc::protocol::{Finding, Name, hub},
};

/// How long a resource may stay out of the watch before Kubernetes is asked for it.
const LONGEST_LAG: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(5);

/// What is known of one sandbox, between rounds.
struct Progress {
    since: Instant,
    /// The version that was last looked at. Zero until the watch has shown one.
    checked: u64,
    not_before: Instant,
}

enum Work {
    /// Its resource has changed.
    Apply,
    /// Its batch has let go of it.
    Retire,
    /// Its resource is not in the watch, which may only be behind.
    RetireIfGone,
}

impl Agent {
    pub(super) async fn follow_edits(self: Arc<Self>) {
        let (mut own, mut batches) = (self.view.sandboxes.changes(), self.view.batches.changes());
        let (mut all, mut busy, mut tasks) = (HashMap::new(), HashSet::new(), JoinSet::new());
        loop {
            let (entries, now) = (self.ledger.entries.lock().clone(), Instant::now());
            all.retain(|id, _| entries.contains_key(id));
            for (id, stored) in
                entries.into_iter().filter(|(id, _)| !busy.contains(id)).collect::<Vec<_>>()
            {
                let progress = all.entry(id.clone()).or_insert(Progress {
                    since: now,
                    checked: 0,
                    not_before: now,
                });
                let Some(work) =
                    self.due(&id, &stored, progress).filter(|_| progress.not_before <= now)
                else {
                    continue;
                };
                busy.insert(id.clone());
                let this = self.clone();
                tasks.spawn(async move {
                    let done = match work {
                        Work::Apply => this.apply(&id, stored).await,
                        Work::Retire => this.retire(&id).await,
                        Work::RetireIfGone => this.retire_if_gone(&id, &stored.namespace).await,
                    };
                    (id, done)
                });
            }
            tokio::select! {
                _ = own.changed() => {}
                _ = batches.changed() => {}
                () = sleep(RETRY) => {}
                Some(Ok((id, done))) = tasks.join_next() => {
                    busy.remove(&id);
                    if let (Err(error), Some(progress)) = (done, all.get_mut(&id)) {
                        tracing::warn!(sandbox = id, "will try again: {}", chain(&error));
                        (progress.checked, progress.not_before) = (1, Instant::now() + RETRY);
                    }
                }
            }
        }
    }

    fn due(&self, id: &str, stored: &Stored, progress: &mut Progress) -> Option<Work> {
        if let Some(name) = &stored.batch {
            let batch = self.view.batches.get(&stored.namespace, name);
            if batch.is_none_or(|batch| self.view.members(&batch).all(|member| member.name != id)) {
                return Some(Work::Retire);
            }
        }
        match self.view.sandboxes.get(&stored.namespace, id).map(|own| records::version(&*own)) {
            Some(version)
                if progress.not_before > Instant::now() || version == progress.checked =>
            {
                None
            }
            Some(version) => {
                progress.checked = version;
                Some(Work::Apply)
            }
            None if stored.batch.is_some() && stored.version.is_none() => None,
            None => (progress.checked > 0 || progress.since.elapsed() > LONGEST_LAG)
                .then_some(Work::RetireIfGone),
        }
    }

    async fn retire_if_gone(&self, id: &str, namespace: &str) -> Answer<()> {
        let api = Api::<Sandbox>::namespaced(self.client.clone(), namespace);
        let found = api.get_opt(id).await.map_err(from_kubernetes)?;
        // One that names another node was made anew, for a pod that is not ours.
        match found.is_some_and(|own| own.spec.node.is_none_or(|node| node == self.view.node)) {
            true => Err(unavailable("the watch does not show its resource yet")),
            false => self.retire(id).await,
        }
    }

    async fn retire(&self, id: &str) -> Answer<()> {
        match self.lifecycle.delete(id).await {
            // Its start failed.
            Err(Error::NotFound(_)) => drop(self.ledger.entries.lock().remove(id)),
            deleted => deleted?,
        }
        Ok(())
    }

    async fn apply(self: &Arc<Self>, id: &str, Stored { namespace, .. }: Stored) -> Answer<()> {
        let of = Name { namespace, name: id.to_owned() };
        let (this, name) = (self.clone(), of.clone());
        let problem =
            match self.lifecycle.conform(id, move |present| this.wanted(&name, present)).await {
                Ok(()) | Err(Error::NotFound(_)) => None,
                Err(Error::Refused { message, .. }) => Some(message),
                Err(
                    error @ (Error::TooMuchMetadata(_)
                    | Error::UnknownPolicy(_)
                    | Error::Policy(_)
                    | Error::Unenforceable(_)),
                ) => Some(chain(&error)),
                Err(error) => return Err(error),
            };
        let own = self.view.sandboxes.get(&of.namespace, id);
        let conditions =
            own.iter().filter_map(|own| own.status.as_ref()).flat_map(|status| &status.conditions);
        let said = conditions
            .filter(|condition| condition.status == "False")
            .map(|condition| &condition.message)
            .next();
        if said != problem.as_ref() {
            self.uplink.call::<()>(hub::APPLIED, &Finding { of, problem }).await?;
        }
        Ok(())
    }

    /// A resource that is older than the agent's last write says nothing new. Its successor will.
    fn wanted(&self, Name { namespace, name }: &Name, present: Terms) -> Answer<Terms> {
        let written = self.ledger.get(name).and_then(|stored| stored.version).unwrap_or(u64::MAX);
        let own = self
            .view
            .sandboxes
            .get(namespace, name)
            .filter(|own| records::version(&**own) >= written);
        let Some(own) = own else { return Ok(present) };
        self.ledger.edit(&own.name_any(), |stored| {
            stored.spec = SandboxSpec { node: None, ..own.spec.clone() }
        });
        match records::read(&own, &self.view.settings) {
            Reading { problem: Some(problem), .. } => {
                Err(refusal(http::StatusCode::BAD_REQUEST, "INVALID_PARAMETER", problem))
            }
            Reading { record, .. } => Ok(Terms {
                paused: own.spec.paused && record.status.state.is_alive(),
                ..Terms::of(&record)
            }),
        }
    }
}
