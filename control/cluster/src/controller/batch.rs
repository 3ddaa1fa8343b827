//! Decides the members of each batch.
//!
//! Only the leader changes membership, so its own list is the truth and the status is a copy. A pod
//! stays allocated while the write that says so is unanswered, lost or not yet in the cache.

use std::{cmp::Reverse, collections::HashMap, time::Duration};

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use super::{
    batch_status::{self, State},
    observed::Observed,
    plan::{MAX_PENDING_PODS, Pass},
    validate::{self, Source},
    write::{Change, Write},
};
use crate::{
    crds::{BatchSandbox, Member},
    error::FieldError,
    pod::{self, DefaultMemory},
};

/// How long a pool may delay its refill while a claim starts, which new pods would slow down.
const MAX_REFILL_DELAY: Duration = Duration::from_secs(2);

/// The membership of each batch, by the batch's uid.
#[derive(Default)]
pub(super) struct Batches(HashMap<String, Membership>);

pub(super) struct Membership {
    /// `source` is derived again when either of these two changes.
    generation: Option<i64>,
    memory: DefaultMemory,
    /// An invalid batch keeps the members that it has, and gets no more.
    pub source: Result<Source, FieldError>,
    pub members: Vec<Member>,
    claimed_at: Option<Timestamp>,
}

impl Batches {
    /// Drops the members that are gone or no longer wanted.
    pub(super) fn review(&mut self, pass: &mut Pass) {
        let observed = pass.observed;
        let mut before = std::mem::take(&mut self.0);
        for batch in observed.batches.values() {
            // An earlier leader's last write may land after this leader has read the membership.
            batch.members().iter().for_each(|member| pass.mark_used(&member.name));
            let uid = batch.uid().unwrap_or_default();
            let generation = batch.metadata.generation;
            let memory = pass.memory;
            let source = || validate::batch(batch, pass.settings, memory);
            let mut membership = match before.remove(&uid) {
                Some(membership)
                    if membership.generation == generation && membership.memory == memory =>
                {
                    membership
                }
                Some(membership) => {
                    Membership { generation, memory, source: source(), ..membership }
                }
                None => {
                    let members = batch.members().to_vec();
                    Membership { generation, memory, source: source(), members, claimed_at: None }
                }
            };
            membership.review(batch, observed);
            for member in &membership.members {
                pass.mark_used(&member.name);
                pass.members.insert(member.name.clone());
            }
            self.0.insert(uid, membership);
        }
    }

    /// Finds the missing members, for the oldest batch first, and writes each batch's status.
    pub(super) fn fill(&mut self, pass: &mut Pass) {
        let observed = pass.observed;
        let mut batches: Vec<&BatchSandbox> = observed.batches.values().map(|it| &**it).collect();
        batches.sort_by_key(|batch| batch.creation_timestamp());
        for batch in batches {
            let uid = batch.uid().unwrap_or_default();
            let Some(membership) = self.0.get_mut(&uid) else { continue };
            let expiry = batch.spec.expire_time.as_ref().and_then(|time| time.parse().ok());
            if expiry.is_some_and(|expiry| observed.is_past(expiry, Duration::ZERO)) {
                pass.writes.push(Write::to(batch, Change::DeleteBatch));
                continue;
            }
            membership.claim(batch, pass);
            membership.create(batch, &uid, pass);
            let patch = batch_status::patch(batch, membership, observed, pass.create_failure(&uid));
            if let Some(patch) = patch {
                pass.writes.push(Write::to(batch, Change::BatchStatus(patch)));
            }
        }
    }
}

impl Membership {
    fn review(&mut self, batch: &BatchSandbox, observed: &Observed) {
        let is_pooled = matches!(self.source, Ok(Source::Pool(_)));
        self.members.retain_mut(|member| match (&member.node, observed.pods.get(&member.name)) {
            (Some(node), Some(_)) => {
                batch.report(node).is_none_or(|report| !report.refused.contains(&member.name))
            }
            (Some(_), None) => false,
            (None, Some(pod)) => {
                member.node = pod::node(pod).filter(|_| pod::is_available(pod)).map(String::from);
                true
            }
            // Its pod is yet to be made. Nothing has ever run under this name.
            (None, None) => !is_pooled,
        });
        let wanted = batch.spec.replicas as usize;
        if self.members.len() > wanted {
            self.members.sort_by_cached_key(|member| {
                Reverse(match State::of(member, batch, observed) {
                    State::Running | State::Paused => 2,
                    State::Starting => 1,
                    State::Exited | State::Failed { .. } => 0,
                })
            });
            self.members.truncate(wanted);
        }
    }

    fn missing(&self, batch: &BatchSandbox) -> usize {
        (batch.spec.replicas as usize).saturating_sub(self.members.len())
    }

    fn claim(&mut self, batch: &BatchSandbox, pass: &mut Pass) {
        let observed = pass.observed;
        let Ok(Source::Pool(pool)) = &self.source else { return };
        let Some((pool, _)) = observed.pools.get_key_value(pool) else { return };
        let inventory = pass.inventory.entry(pool).or_default();
        while self.missing(batch) > 0
            && let Some(pod) = inventory.idle.pop_if(|pod| pod::is_available(pod))
        {
            pass.used.insert(pod.name_any());
            pass.members.insert(pod.name_any());
            self.members
                .push(Member { name: pod.name_any(), node: pod::node(pod).map(Into::into) });
            self.claimed_at = Some(observed.now);
        }
        inventory.demand += self.missing(batch);
        let is_starting = |member| State::of(member, batch, observed) == State::Starting;
        inventory.is_claim_in_flight |=
            self.claimed_at.is_some_and(|at| !observed.is_past(at, MAX_REFILL_DELAY))
                && self.members.iter().any(is_starting);
    }

    fn create(&mut self, batch: &BatchSandbox, uid: &str, pass: &mut Pass) {
        let Ok(Source::Template(model)) = &self.source else { return };
        for _ in 0..self.missing(batch) {
            self.members.push(Member { name: sandgate_server::new_id(), node: None });
        }
        if !pass.may_create(uid) {
            return;
        }
        // Only names that are stored get a pod, so that the next leader knows every one.
        let unmade = batch.members().iter().filter(|member| {
            pass.members.contains(&member.name) && !pass.observed.pods.contains_key(&member.name)
        });
        for member in unmade.take(MAX_PENDING_PODS).collect::<Vec<_>>() {
            pass.create(&member.name, model, uid);
        }
    }
}
