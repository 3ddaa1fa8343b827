//! Sandboxes that something else has placed on this node, as a cluster's scheduler does.
//!
//! Each is first prepared: filtered, under a policy that denies all. It is then started at most
//! once, however many ask for it, which is what keeps a pooled one from being handed out twice.

use std::{collections::BTreeMap, mem, sync::Arc, time::Instant};

use jiff::Timestamp;
use sandgate_egress::{Grants, Sandbox};
use sandgate_policies::NetworkPolicy;
use sandgate_runtime::{Caller, Limits, Source, Spec};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::{Entry, Held, Lifecycle, Start, check_metadata_size, pool::UNCLAIMED};
use crate::{
    error::{Error, chain},
    model::record::{Record, State},
};

#[derive(Default)]
pub(super) enum Berth {
    #[default]
    Empty,
    Prepared(Arc<Sandbox>),
    /// The cause is kept for whoever asks to start it.
    Failed(Error),
    Taken,
}

/// What can be changed about a sandbox from outside the API.
#[derive(Clone, PartialEq)]
pub struct Terms {
    pub expires_at: Option<Timestamp>,
    pub metadata: BTreeMap<String, String>,
    pub network_policy: Option<NetworkPolicy>,
    pub policy_file: Option<String>,
    pub secure_access: bool,
    pub link_generation: u64,
    pub paused: bool,
}

impl Terms {
    pub fn of(record: &Record) -> Self {
        Self {
            expires_at: record.expires_at,
            metadata: record.metadata.clone(),
            network_policy: record.network_policy.clone(),
            policy_file: record.policy_file.clone(),
            secure_access: record.secure_access,
            link_generation: record.tokens.link_generation,
            paused: record.status.state == State::Paused,
        }
    }
}

impl Lifecycle {
    /// Returns once it is closed and its execd answers, or else says why that can never be.
    pub async fn prepare(self: &Arc<Self>, id: &str) -> Result<(), String> {
        match &*self.berth(id).await {
            Berth::Failed(error) => Err(chain(error)),
            _ => Ok(()),
        }
    }

    /// Forgets one that has left the node without having been started.
    pub async fn vacate(&self, id: &str) {
        let Some(berth) = self.berths.lock().remove(id) else { return };
        let berth = mem::replace(&mut *berth.lock().await, Berth::Taken);
        if let Berth::Prepared(link) = berth {
            self.discard(id.to_owned(), Some(link)).await;
        }
    }

    /// `limits` are those that it was placed with. `won` is called if it is this caller's.
    pub async fn start_placed(
        self: &Arc<Self>,
        record: Record,
        start: Start,
        limits: Limits,
        won: impl FnOnce() + Send + 'static,
    ) -> Result<Arc<Record>, Error> {
        let (this, started) = (self.clone(), Instant::now());
        self.catalog().permit(&self.settings, &record)?;
        if let Some(platform) = record.extras.platform.as_ref().filter(|it| !it.is_native()) {
            return Err(Error::OtherArchitecture(platform.arch.clone()));
        }
        let task = self.tasks.spawn(async move {
            let link = match mem::replace(&mut *this.berth(&record.id).await, Berth::Taken) {
                Berth::Prepared(link) => link,
                Berth::Failed(error) => return Err(error),
                Berth::Empty | Berth::Taken => return Err(Error::Taken),
            };
            won();
            let wanted = Limits {
                cpu_millis: record.extras.cpu_millis.or(limits.cpu_millis),
                memory_bytes: record.extras.memory_bytes.or(limits.memory_bytes),
                ..limits
            };
            let spec = Spec { limits: wanted, ..this.placed_spec(&record.id) };
            let held = Entry::held(record, Some(link));
            this.bring_up(held, &spec, Some(limits), start, &[], started).await
        });
        task.await.unwrap_or(Err(Error::Interrupted))
    }

    /// Puts in force what `wanted` makes of the present terms. It is asked under the sandbox's
    /// lock, when no write of ours is under way.
    pub async fn conform(
        self: &Arc<Self>,
        id: &str,
        wanted: impl FnOnce(Terms) -> Result<Terms, Error> + Send + 'static,
    ) -> Result<(), Error> {
        self.change(id, async move |this, held| {
            let present = Terms::of(&held.entry.record());
            let wanted = wanted(present.clone())?;
            if wanted == present {
                return Ok(());
            }
            let met = this.meet(&held, present, wanted).await;
            this.publish(&held);
            met
        })
        .await
    }

    async fn meet(&self, held: &Held, present: Terms, wanted: Terms) -> Result<(), Error> {
        check_metadata_size(&wanted.metadata, present.metadata.len())?;
        let is_paused = present.paused;
        let changes_rules = (&present.network_policy, &present.policy_file)
            != (&wanted.network_policy, &wanted.policy_file);
        let mut new = Record {
            expires_at: wanted.expires_at,
            metadata: wanted.metadata,
            network_policy: wanted.network_policy,
            policy_file: wanted.policy_file,
            secure_access: wanted.secure_access,
            ..Record::clone(&held.entry.record())
        };
        new.tokens.link_generation = wanted.link_generation;
        if wanted.paused != is_paused && new.status.state.is_alive() {
            new.status = super::pause::status(wanted.paused);
        }
        let rules = match changes_rules && held.link.is_some() {
            true => {
                self.catalog().permit(&self.settings, &new)?;
                Some(self.rules(&new).await?)
            }
            false => None,
        };
        // It is frozen before its rules change, and thawed after.
        let (id, pauses) = (new.id.clone(), new.status.state == State::Paused);
        if pauses && !is_paused {
            self.runtime.set_paused(&id, true).await?;
        }
        let stored = match rules {
            Some(rules) => self.enforce(held, new, rules).await,
            None => self.commit(held, new).await,
        };
        if pauses != is_paused && held.entry.record().status.state == State::Running {
            self.runtime.set_paused(&id, false).await?;
        }
        stored
    }

    /// Prepares it, unless that has been tried.
    async fn berth(self: &Arc<Self>, id: &str) -> OwnedMutexGuard<Berth> {
        let berth: Arc<Mutex<_>> = self.berths.lock().entry(id.to_owned()).or_default().clone();
        let mut berth = berth.lock_owned().await;
        if let Berth::Empty = *berth {
            *berth = match self.entry(id) {
                Ok(_) => Berth::Taken,
                Err(_) => {
                    let closed = self.boot_closed(self.placed_spec(id), Grants::closed(UNCLAIMED));
                    closed.await.map_or_else(Berth::Failed, |warm| Berth::Prepared(warm.link))
                }
            };
        }
        berth
    }

    /// The runtime needs only the id, since the rest was settled by whoever placed it.
    fn placed_spec(&self, id: &str) -> Spec {
        let source =
            Source::Image { reference: String::new(), credentials: None, caller: Caller::Operator };
        let limits = Limits { pids: self.settings.pids, ..Limits::default() };
        Spec { id: id.to_owned(), ..self.spec(source, limits, Vec::new()) }
    }
}
