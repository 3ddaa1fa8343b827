//! Who the members of each batch are.
//!
//! Only the leader changes that, so its own roll is the truth and the status is a copy. A pod stays
//! given away while the write that says so is unanswered, lost or not yet in the cache.

use std::{cmp::Reverse, collections::HashMap, time::Duration};

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use super::{
    batch_status::{self, State},
    plan::{BURST, Pass},
    snapshot::World,
    validate::{self, Source},
    write::{Change, Write},
};
use crate::{
    crds::{BatchSandbox, Member},
    error::FieldError,
    pod::{self, DefaultMemory},
};

/// The longest that a pool puts off its refill for a claim, which new pods would slow down.
const CLAIM: Duration = Duration::from_secs(2);

/// By uid.
#[derive(Default)]
pub(super) struct Batches(HashMap<String, Roll>);

pub(super) struct Roll {
    /// `source` is derived again when either of these two changes.
    generation: Option<i64>,
    memory: DefaultMemory,
    /// An invalid batch keeps the members that it has, and gets no more.
    pub source: Result<Source, FieldError>,
    pub members: Vec<Member>,
    claimed_at: Option<Timestamp>,
}

impl Batches {
    /// Lets go of the members that are gone or no longer wanted.
    pub(super) fn review(&mut self, pass: &mut Pass) {
        let (world, mut before) = (pass.world, std::mem::take(&mut self.0));
        for batch in world.batches.values() {
            // An earlier leader's last write may land after we have drawn up the roll.
            batch.members().iter().for_each(|member| pass.spend(&member.name));
            let (uid, generation) = (batch.uid().unwrap_or_default(), batch.metadata.generation);
            let memory = pass.memory;
            let source = || validate::batch(batch, pass.settings, memory);
            let mut roll = match before.remove(&uid) {
                Some(roll) if roll.generation == generation && roll.memory == memory => roll,
                Some(roll) => Roll { generation, memory, source: source(), ..roll },
                None => {
                    let members = batch.members().to_vec();
                    Roll { generation, memory, source: source(), members, claimed_at: None }
                }
            };
            roll.review(batch, world);
            for member in &roll.members {
                pass.spend(&member.name);
                pass.members.insert(member.name.clone());
            }
            self.0.insert(uid, roll);
        }
    }

    /// Finds the missing members, for the oldest batch first, and reports.
    pub(super) fn fill(&mut self, pass: &mut Pass) {
        let world = pass.world;
        let mut batches: Vec<&BatchSandbox> = world.batches.values().map(|it| &**it).collect();
        batches.sort_by_key(|batch| batch.creation_timestamp());
        for batch in batches {
            let uid = batch.uid().unwrap_or_default();
            let Some(roll) = self.0.get_mut(&uid) else { continue };
            let expiry = batch.spec.expire_time.as_ref().and_then(|time| time.parse().ok());
            if expiry.is_some_and(|expiry| world.is_past(expiry, Duration::ZERO)) {
                pass.writes.push(Write::to(batch, Change::DeleteBatch));
                continue;
            }
            roll.claim(batch, pass);
            roll.create(batch, &uid, pass);
            let patch = batch_status::patch(batch, roll, world, pass.setback(&uid));
            pass.writes.extend(patch.map(|patch| Write::to(batch, Change::BatchStatus(patch))));
        }
    }
}

impl Roll {
    fn review(&mut self, batch: &BatchSandbox, world: &World) {
        let is_pooled = matches!(self.source, Ok(Source::Pool(_)));
        self.members.retain_mut(|member| match (&member.node, world.pods.get(&member.name)) {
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
                Reverse(match State::of(member, batch, world) {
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
        let world = pass.world;
        let Ok(Source::Pool(pool)) = &self.source else { return };
        let Some((pool, _)) = world.pools.get_key_value(pool) else { return };
        let stock = pass.stock.entry(pool).or_default();
        while self.missing(batch) > 0
            && let Some(pod) = stock.idle.pop_if(|pod| pod::is_available(pod))
        {
            pass.spent.insert(pod.name_any());
            pass.members.insert(pod.name_any());
            self.members
                .push(Member { name: pod.name_any(), node: pod::node(pod).map(Into::into) });
            self.claimed_at = Some(world.now);
        }
        stock.demand += self.missing(batch);
        let is_starting = |member| State::of(member, batch, world) == State::Starting;
        stock.is_claim_underway |= self.claimed_at.is_some_and(|at| !world.is_past(at, CLAIM))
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
            pass.members.contains(&member.name) && !pass.world.pods.contains_key(&member.name)
        });
        for member in unmade.take(BURST).collect::<Vec<_>>() {
            pass.create(&member.name, model, uid);
        }
    }
}
