//! Sandboxes that a cluster's scheduler has put on this node.
//!
//! Each is first prepared: attached to egress under a policy that denies all. It is then started at
//! most once, however many callers ask, so a pooled pod cannot be handed out twice.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    sync::Arc,
    time::Instant,
};

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use sandgate_policies::{Member, NetworkPolicy};
use sandgate_runtime::{Caller, Limits, Source, Spec};
use tokio::sync::OwnedMutexGuard;

use super::{
    Lifecycle, edit::rules_event, label_flows, operation_span, policy_file::move_event,
    registry::Locked,
};
use crate::{
    audit::{Action, Actor, Event},
    error::{Error, chain},
    model::{
        create_spec::ProcessSpec,
        record::{Record, State},
    },
    node::{Attachment, MAX_CONCURRENT_REMOVALS},
    operator::check_metadata_size,
};

/// By sandbox id.
pub(super) type PreparedSlots =
    parking_lot::Mutex<HashMap<String, Arc<tokio::sync::Mutex<PreparedSlot>>>>;

#[derive(Default)]
pub(super) enum PreparedSlot {
    #[default]
    Empty,
    Prepared(Attachment),
    /// Preparing failed. The error goes to whoever asks to start the sandbox.
    Failed(Error),
    Taken,
}

/// The parts of a sandbox that can be changed by editing its Kubernetes resource.
#[derive(Clone, PartialEq)]
pub struct MutableSpec {
    pub expires_at: Option<Timestamp>,
    pub metadata: BTreeMap<String, String>,
    pub network_policy: Option<NetworkPolicy>,
    pub policy_file: Option<String>,
    pub secure_access: bool,
    pub link_generation: u64,
    pub paused: bool,
}

impl MutableSpec {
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
    /// Returns once the sandbox is filtered and its execd answers. The error is the message for its
    /// status.
    pub async fn prepare(self: &Arc<Self>, id: &str) -> Result<(), String> {
        // A pod's pull must not keep an upgrade waiting.
        if !self.slots.lock().contains_key(id) && self.sandboxes.get(id).is_err() {
            self.stopping.run_until_cancelled(self.node.runtime.await_scheduled(id)).await;
        }
        let _pass = self.try_enter().await.map_err(|error| chain(&error))?;
        match &*self.slot(id).await {
            PreparedSlot::Failed(error) => Err(chain(error)),
            _ => Ok(()),
        }
    }

    /// Sets the members of the cluster's groups. They are in force when this returns.
    pub async fn set_members(&self, members: Vec<Member>) -> Result<(), Error> {
        let _pass = self.try_enter().await?;
        Ok(self.node.egress.set_members(members).await?)
    }

    /// Says that the members are still as they were last set. During an upgrade that is not known.
    pub async fn confirm_members(&self) -> Result<(), Error> {
        let _pass = self.try_enter().await?;
        Ok(self.node.egress.confirm_members()?)
    }

    /// Frees a prepared sandbox that has left the node without having been started.
    pub async fn vacate(&self, id: &str) {
        let _pass = self.enter().await;
        let Some(slot) = self.slots.lock().remove(id) else { return };
        let slot = mem::replace(&mut *slot.lock().await, PreparedSlot::Taken);
        if let PreparedSlot::Prepared(attachment) = slot {
            self.node.discard(id.to_owned(), Some(attachment)).await;
        }
    }

    /// Takes the sandboxes that were never started out of egress. They stay closed, and whichever
    /// process starts one prepares it again.
    pub(super) async fn detach_prepared(&self) {
        let slots = mem::take(&mut *self.slots.lock());
        let detach = |(id, slot): (String, Arc<tokio::sync::Mutex<PreparedSlot>>)| async move {
            let slot_now = slot.lock().await;
            if let PreparedSlot::Prepared(attachment) = &*slot_now {
                if let Err(error) = self.node.egress.detach(attachment).await {
                    tracing::warn!(sandbox = id, "{}", chain(&error));
                }
                return;
            }
            drop(slot_now);
            self.slots.lock().insert(id, slot);
        };
        stream::iter(slots).for_each_concurrent(MAX_CONCURRENT_REMOVALS, detach).await;
    }

    /// Starts a prepared sandbox. `limits` are those that it was scheduled with. `on_claimed` is
    /// called if this caller is the one that gets it.
    pub async fn start_scheduled(
        self: &Arc<Self>,
        record: Record,
        start: ProcessSpec,
        limits: Limits,
        on_claimed: impl FnOnce() + Send + 'static,
    ) -> Result<Arc<Record>, Error> {
        let this = self.clone();
        let started = Instant::now();
        self.config.check_policy_file(&record)?;
        if let Some(platform) = record.platform.as_ref().filter(|it| !it.is_native()) {
            return Err(Error::OtherArchitecture(platform.arch.clone()));
        }
        self.run_to_completion(operation_span("start", &record.id), async move {
            let attachment =
                match mem::replace(&mut *this.slot(&record.id).await, PreparedSlot::Taken) {
                    PreparedSlot::Prepared(attachment) => attachment,
                    PreparedSlot::Failed(error) => return Err(error),
                    PreparedSlot::Empty | PreparedSlot::Taken => return Err(Error::Taken),
                };
            on_claimed();
            let wanted = Limits {
                cpu_millis: record.cpu_millis.or(limits.cpu_millis),
                memory_bytes: record.memory_bytes.or(limits.memory_bytes),
                ..limits
            };
            let spec = Spec { limits: wanted, ..this.scheduled_spec(&record.id) };
            let locked = Locked::new(record, Some(attachment));
            this.launch_or_roll_back(locked, &spec, Some(limits), start, &[], started).await
        })
        .await
    }

    /// Applies the changes that `wanted` makes to the sandbox's current values. `wanted` is called
    /// under the sandbox's lock, so no write of ours is under way.
    pub async fn conform(
        self: &Arc<Self>,
        id: &str,
        wanted: impl FnOnce(MutableSpec) -> Result<MutableSpec, Error> + Send + 'static,
    ) -> Result<(), Error> {
        self.change("conform", id, async move |this, locked| {
            let current = MutableSpec::of(&locked.record());
            let wanted = wanted(current.clone())?;
            if wanted == current {
                return Ok(());
            }
            let catalog = this.config.catalog();
            let applied = this.apply_changes(&locked, current, wanted).await;
            label_flows(&this.flows, &locked.record());
            this.publish(&locked);
            this.reload_if_files_changed(&locked.entry, &catalog);
            applied
        })
        .await
    }

    async fn apply_changes(
        &self,
        locked: &Locked,
        current: MutableSpec,
        wanted: MutableSpec,
    ) -> Result<(), Error> {
        check_metadata_size(&wanted.metadata, current.metadata.len())?;
        let is_paused = current.paused;
        let changes_rules = (&current.network_policy, &current.policy_file)
            != (&wanted.network_policy, &wanted.policy_file);
        let old = locked.record();
        let base = match wanted.policy_file == current.policy_file {
            true => Record::clone(&old),
            false => self.moved(&old, wanted.policy_file),
        };
        let mut new = Record {
            expires_at: wanted.expires_at,
            metadata: wanted.metadata,
            network_policy: wanted.network_policy,
            secure_access: wanted.secure_access,
            ..base
        };
        new.tokens.link_generation = wanted.link_generation;
        if wanted.paused != is_paused && new.status.state.is_alive() {
            new.status = super::pause::status(wanted.paused);
        }
        let rules = match changes_rules && locked.attachment.is_some() {
            true => {
                self.config.check_policy_file(&new)?;
                if new.policy_file != old.policy_file {
                    self.check_placeholders(&new)?;
                }
                Some(self.rules(&new).await?)
            }
            false => None,
        };
        // Freeze the sandbox before its rules change, and thaw it only after.
        let id = new.id.clone();
        let pauses = new.status.state == State::Paused;
        if pauses && !is_paused {
            self.node.runtime.set_paused(&id, true).await?;
        }
        let events = edit_events(&old, &new);
        let store = async {
            match rules {
                Some(rules) => self.enforce(locked, new, rules).await,
                None => self.commit(locked, new).await,
            }
        };
        let stored = self.audit.record_all(events, store).await;
        if pauses != is_paused && locked.record().status.state == State::Running {
            self.node.runtime.set_paused(&id, false).await?;
        }
        stored
    }

    /// Locks the sandbox's slot, and prepares the sandbox unless that has been tried.
    async fn slot(self: &Arc<Self>, id: &str) -> OwnedMutexGuard<PreparedSlot> {
        let slot = self.slots.lock().entry(id.to_owned()).or_default().clone();
        let mut slot = slot.lock_owned().await;
        if let PreparedSlot::Empty = *slot {
            *slot = match self.sandboxes.get(id) {
                Ok(_) => PreparedSlot::Taken,
                Err(_) => {
                    let closed = self.node.boot_warm(self.scheduled_spec(id));
                    closed.await.map_or_else(PreparedSlot::Failed, |warm| {
                        PreparedSlot::Prepared(warm.attachment)
                    })
                }
            };
        }
        slot
    }

    /// The runtime needs only the id, since the pod's own spec settles the rest.
    fn scheduled_spec(&self, id: &str) -> Spec {
        let source =
            Source::Image { reference: String::new(), credentials: None, caller: Caller::Operator };
        let limits = Limits { pids: self.config.settings.pids, ..Limits::default() };
        self.node.spec(id.to_owned(), source, limits, Vec::new())
    }
}

/// The events of an edit of the sandbox's resource. Only Kubernetes's own audit log knows the user.
fn edit_events(old: &Record, new: &Record) -> Vec<Event> {
    let actor = || Actor::named("kubernetes");
    let mut events = Vec::new();
    if old.policy_file != new.policy_file {
        events.push(move_event(actor(), old, new));
    }
    if old.network_policy != new.network_policy {
        events.push(rules_event(actor(), Action::PolicyReplace, old, new));
    }
    if old.tokens.link_generation != new.tokens.link_generation {
        events.push(Event::new(actor(), Action::LinkRevoke, old, serde_json::json!({})));
    }
    events
}
