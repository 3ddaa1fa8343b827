//! Keeps each pool's buffer full and of the present template.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use k8s_openapi::{
    api::core::v1::Pod, apimachinery::pkg::util::intstr::IntOrString, jiff::Timestamp,
};
use kube::ResourceExt;
use sandgate_server::PoolSettings;
use serde_json::json;

use super::{
    condition::ConditionValue,
    plan::{MAX_PENDING_PODS, Pass, PoolInventory},
    sizing,
    validate::{self, REVISION, ValidPool},
    write::{CONFIGURED, Change, Write},
};
use crate::{
    crds::{Capacity, Pool, PoolSpec, PoolStatus, RateLimit},
    labels, pod,
    settings::Settings,
};

/// A pod that has ended is not replaced before it reaches this age, so that a pool whose pods all
/// fail makes new ones slowly.
const MIN_POD_AGE: Duration = Duration::from_secs(10);
/// A pod that was created and is not in the cache by then was deleted before we looked.
const MAX_CACHE_LAG: Duration = Duration::from_secs(30);

pub(super) struct Pools {
    configured: BTreeMap<String, PoolSpec>,
    /// By name, the pods that were asked for and that the cache does not show yet.
    pending: HashMap<String, PendingPod>,
    namespace: String,
}

struct PendingPod {
    pool: String,
    created_at: Option<Timestamp>,
}

impl Pools {
    pub(super) fn new<'p>(
        settings: &Settings,
        namespace: &str,
        configured: impl Iterator<Item = &'p PoolSettings>,
    ) -> Self {
        let configured = configured.map(|pool| (pool.name.clone(), spec(pool, settings))).collect();
        Self { configured, pending: HashMap::new(), namespace: namespace.to_owned() }
    }

    pub(super) fn answered(&mut self, pod: &str, was_created: bool, now: Timestamp) {
        match self.pending.get_mut(pod) {
            Some(pending) if was_created => pending.created_at = Some(now),
            _ => drop(self.pending.remove(pod)),
        }
    }

    pub(super) fn reconcile(&mut self, pass: &mut Pass) {
        let observed = pass.observed;
        self.configure(pass);
        self.pending.retain(|name, pending| {
            !observed.pods.contains_key(name)
                && pending.created_at.is_none_or(|at| !observed.is_past(at, MAX_CACHE_LAG))
        });
        let mut taken: HashMap<&str, Vec<&Pod>> = HashMap::new();
        for (name, pod) in &observed.pods {
            if let Some(pool) = pod.labels().get(labels::POOL).filter(|_| pass.is_taken(name)) {
                taken.entry(pool).or_default().push(pod);
            }
        }
        for (name, pool) in &observed.pools {
            let taken = taken.remove(name.as_str()).unwrap_or_default();
            let mut inventory = pass.inventory.remove(name.as_str()).unwrap_or_default();
            discard(&mut inventory, pass, |pod| {
                pod::has_ended(pod) && observed.is_older(pod, MIN_POD_AGE)
            });
            let old = pool.status.clone().unwrap_or_default();
            // An invalid pool keeps the pods that it has, and gets no more.
            let (revision, ready) = match validate::pool(pool, pass.settings, pass.memory) {
                Ok(valid) => {
                    let ready = self.resize(pool, &valid, taken.len(), &mut inventory, pass);
                    (valid.revision, ready)
                }
                Err(error) => (old.revision.clone(), ConditionValue::no("Invalid", error)),
            };
            let generation = pool.metadata.generation.unwrap_or_default();
            let new = PoolStatus {
                observed_generation: generation,
                total: taken.len() + inventory.idle.len(),
                allocated: taken.len(),
                available: available(&inventory),
                updated: taken
                    .iter()
                    .chain(&inventory.idle)
                    .filter(|pod| is_of(pod, &revision))
                    .count(),
                conditions: vec![ready.into_condition(
                    "Ready",
                    generation,
                    &old.conditions,
                    observed.now,
                )],
                revision,
            };
            if new != old {
                pass.writes.push(Write::to(&**pool, Change::PoolStatus(json!(new))));
            }
        }
    }

    /// Makes the resources match the configuration file. One that somebody else made is left alone.
    fn configure(&mut self, pass: &mut Pass) {
        let put = |spec: &PoolSpec| Change::ConfigurePool(Box::new(spec.clone()));
        for (name, pool) in &pass.observed.pools {
            match (self.configured.get(name), pool.labels().contains_key(CONFIGURED)) {
                (Some(spec), true) if *spec != pool.spec => {
                    pass.writes.push(Write::to(&**pool, put(spec)));
                }
                (None, true) => pass.writes.push(Write::to(&**pool, Change::DeletePool)),
                (Some(_), false) => {
                    let namespace = &self.namespace;
                    tracing::warn!(namespace, "[[pool]] {name} is ignored: a Pool has that name");
                    self.configured.remove(name);
                }
                _ => {}
            }
        }
        let absent =
            self.configured.iter().filter(|(name, _)| !pass.observed.pools.contains_key(*name));
        pass.writes.extend(absent.map(|(name, spec)| Write::new(name, put(spec))));
    }

    /// Returns whether the pool is ready.
    fn resize(
        &mut self,
        pool: &Pool,
        valid: &ValidPool,
        taken: usize,
        inventory: &mut PoolInventory,
        pass: &mut Pass,
    ) -> ConditionValue {
        let name = pool.name_any();
        let uid = pool.uid().unwrap_or_default();
        let capacity = pool.spec.capacity_spec;
        let pending = self.pending.values().filter(|pending| pending.pool == name).count();
        let wanted =
            sizing::buffer(capacity, taken, inventory.idle.len() + pending, inventory.demand);
        let total = wanted.saturating_add(taken);

        let is_outdated = |pod: &Pod| !is_of(pod, &valid.revision);
        discard(inventory, pass, |pod| is_outdated(pod) && !pod::is_available(pod));
        inventory.idle.sort_by_key(|pod| (pod::is_available(pod), !is_outdated(pod)));
        let mut excess = 0..inventory.idle.len().saturating_sub(wanted);
        discard(inventory, pass, |_| excess.next().is_some());
        let must_stay = wanted.saturating_sub(valid.updating.of(total));
        let mut may_go = must_stay..available(inventory);
        discard(inventory, pass, |pod| is_outdated(pod) && may_go.next().is_some());

        let starting = inventory.idle.len() - available(inventory) + pending;
        let missing = wanted.saturating_sub(inventory.idle.len() + pending);
        let room = valid.starting.of(total).saturating_sub(starting);
        if pass.may_create(&uid) && (inventory.demand > 0 || !inventory.is_claim_in_flight) {
            for _ in 0..missing.min(room).min(MAX_PENDING_PODS.saturating_sub(pending)) {
                let id = sandgate_server::new_id();
                pass.create(&id, &valid.model, &uid);
                self.pending.insert(id, PendingPod { pool: name.clone(), created_at: None });
            }
        }

        if available(inventory) < wanted {
            why_not_ready(inventory, pass.create_failure(&uid))
        } else if inventory.idle.iter().any(|pod| is_outdated(pod)) {
            ConditionValue::no("Updating", "Pods of an earlier template are being replaced.")
        } else if wanted < capacity.buffer_min.saturating_add(inventory.demand) {
            ConditionValue::no("AtCapacity", "capacitySpec.poolMax allows no more pods.")
        } else {
            ConditionValue::yes("Filled", "The buffer is full.")
        }
    }
}

/// A `[[pool]]` keeps `size` pods waiting, however many are claimed.
fn spec(pool: &PoolSettings, settings: &Settings) -> PoolSpec {
    let size = pool.size;
    let pool_max = i32::MAX as usize;
    PoolSpec {
        template: Some(json!(pod::template(settings, &pool.image, pool.limits))),
        capacity_spec: Capacity { buffer_min: size, buffer_max: size, pool_min: 0, pool_max },
        scale_strategy: Some(RateLimit {
            max_unavailable: Some(IntOrString::String("100%".into())),
        }),
        ..PoolSpec::default()
    }
}

/// A pod that is spent and has no owner is deleted at the end of the pass.
fn discard(inventory: &mut PoolInventory, pass: &mut Pass, mut unwanted: impl FnMut(&Pod) -> bool) {
    pass.used.extend(inventory.idle.extract_if(.., |pod| unwanted(pod)).map(ResourceExt::name_any));
}

fn why_not_ready(inventory: &PoolInventory, create_failure: Option<&str>) -> ConditionValue {
    if let Some(message) = create_failure {
        ConditionValue::no("PodNotCreated", message)
    } else if let Some(failure) = inventory.idle.iter().find_map(|pod| pod::failure(pod)) {
        ConditionValue::no(&failure.reason, failure.message)
    } else if let Some(message) = inventory.idle.iter().find_map(|pod| pod::unschedulable(pod)) {
        ConditionValue::no("Unschedulable", message)
    } else {
        ConditionValue::no("Filling", "Pods are starting.")
    }
}

fn available(inventory: &PoolInventory) -> usize {
    inventory.idle.iter().filter(|pod| pod::is_available(pod)).count()
}

fn is_of(pod: &Pod, revision: &str) -> bool {
    pod.labels().get(REVISION).is_some_and(|own| own == revision)
}
