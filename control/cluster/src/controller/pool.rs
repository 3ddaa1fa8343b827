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
    condition::Finding,
    plan::{BURST, Pass, Stock},
    sizing,
    validate::{self, PoolOrder, REVISION},
    write::{CONFIGURED, Change, Write},
};
use crate::{
    crds::{Capacity, Pace, Pool, PoolSpec, PoolStatus},
    labels, pod,
    settings::Settings,
};

/// A pod that ended younger than this keeps its place until then, so that a pool whose pods all
/// fail makes new ones slowly.
const LEAST_LIFE: Duration = Duration::from_secs(10);
/// A pod that was created and is not in the cache by then was deleted before we looked.
const CACHE_LAG: Duration = Duration::from_secs(30);

pub(super) struct Pools {
    configured: BTreeMap<String, PoolSpec>,
    /// By name, the pods that were asked for and that the cache does not show yet.
    awaited: HashMap<String, Awaited>,
    namespace: String,
}

struct Awaited {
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
        Self { configured, awaited: HashMap::new(), namespace: namespace.to_owned() }
    }

    pub(super) fn answered(&mut self, pod: &str, was_created: bool, now: Timestamp) {
        match self.awaited.get_mut(pod) {
            Some(awaited) if was_created => awaited.created_at = Some(now),
            _ => drop(self.awaited.remove(pod)),
        }
    }

    pub(super) fn tend(&mut self, pass: &mut Pass) {
        let world = pass.world;
        self.configure(pass);
        self.awaited.retain(|name, awaited| {
            !world.pods.contains_key(name)
                && awaited.created_at.is_none_or(|at| !world.is_past(at, CACHE_LAG))
        });
        let mut taken: HashMap<&str, Vec<&Pod>> = HashMap::new();
        for (name, pod) in &world.pods {
            if let Some(pool) = pod.labels().get(labels::POOL).filter(|_| pass.is_taken(name)) {
                taken.entry(pool).or_default().push(pod);
            }
        }
        for (name, pool) in &world.pools {
            let taken = taken.remove(name.as_str()).unwrap_or_default();
            let mut stock = pass.stock.remove(name.as_str()).unwrap_or_default();
            discard(&mut stock, pass, |pod| pod::has_ended(pod) && world.is_older(pod, LEAST_LIFE));
            let old = pool.status.clone().unwrap_or_default();
            // An invalid pool keeps the pods that it has, and gets no more.
            let (revision, ready) = match validate::pool(pool, pass.settings, pass.memory) {
                Ok(order) => {
                    let ready = self.resize(pool, &order, taken.len(), &mut stock, pass);
                    (order.revision, ready)
                }
                Err(refusal) => (old.revision.clone(), Finding::no("Invalid", refusal)),
            };
            let generation = pool.metadata.generation.unwrap_or_default();
            let new = PoolStatus {
                observed_generation: generation,
                total: taken.len() + stock.idle.len(),
                allocated: taken.len(),
                available: available(&stock),
                updated: taken
                    .iter()
                    .chain(&stock.idle)
                    .filter(|pod| is_of(pod, &revision))
                    .count(),
                conditions: vec![ready.into_condition(
                    "Ready",
                    generation,
                    &old.conditions,
                    world.now,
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
        for (name, pool) in &pass.world.pools {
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
            self.configured.iter().filter(|(name, _)| !pass.world.pools.contains_key(*name));
        pass.writes.extend(absent.map(|(name, spec)| Write::new(name, put(spec))));
    }

    /// Returns whether the pool is ready.
    fn resize(
        &mut self,
        pool: &Pool,
        order: &PoolOrder,
        taken: usize,
        stock: &mut Stock,
        pass: &mut Pass,
    ) -> Finding {
        let (name, uid) = (pool.name_any(), pool.uid().unwrap_or_default());
        let capacity = pool.spec.capacity_spec;
        let awaited = self.awaited.values().filter(|awaited| awaited.pool == name).count();
        let wanted = sizing::buffer(capacity, taken, stock.idle.len() + awaited, stock.demand);
        let total = wanted.saturating_add(taken);

        let is_outdated = |pod: &Pod| !is_of(pod, &order.revision);
        discard(stock, pass, |pod| is_outdated(pod) && !pod::is_available(pod));
        stock.idle.sort_by_key(|pod| (pod::is_available(pod), !is_outdated(pod)));
        let mut excess = 0..stock.idle.len().saturating_sub(wanted);
        discard(stock, pass, |_| excess.next().is_some());
        let must_stay = wanted.saturating_sub(order.updating.of(total));
        let mut may_go = must_stay..available(stock);
        discard(stock, pass, |pod| is_outdated(pod) && may_go.next().is_some());

        let starting = stock.idle.len() - available(stock) + awaited;
        let missing = wanted.saturating_sub(stock.idle.len() + awaited);
        let room = order.starting.of(total).saturating_sub(starting);
        if pass.may_create(&uid) && (stock.demand > 0 || !stock.is_claim_underway) {
            for _ in 0..missing.min(room).min(BURST.saturating_sub(awaited)) {
                let id = sandgate_server::new_id();
                pass.create(&id, &order.model, &uid);
                self.awaited.insert(id, Awaited { pool: name.clone(), created_at: None });
            }
        }

        if available(stock) < wanted {
            obstacle(stock, pass.setback(&uid))
        } else if stock.idle.iter().any(|pod| is_outdated(pod)) {
            Finding::no("Updating", "Pods of an earlier template are being replaced.")
        } else if wanted < capacity.buffer_min.saturating_add(stock.demand) {
            Finding::no("AtCapacity", "capacitySpec.poolMax allows no more pods.")
        } else {
            Finding::yes("Filled", "The buffer is full.")
        }
    }
}

/// A `[[pool]]` keeps `size` pods waiting, however many are claimed.
fn spec(pool: &PoolSettings, settings: &Settings) -> PoolSpec {
    let (size, pool_max) = (pool.size, i32::MAX as usize);
    PoolSpec {
        template: Some(json!(pod::template(settings, &pool.image, pool.limits))),
        capacity_spec: Capacity { buffer_min: size, buffer_max: size, pool_min: 0, pool_max },
        scale_strategy: Some(Pace { max_unavailable: Some(IntOrString::String("100%".into())) }),
        ..PoolSpec::default()
    }
}

/// A pod that is spent and has no owner is deleted at the end of the pass.
fn discard(stock: &mut Stock, pass: &mut Pass, mut unwanted: impl FnMut(&Pod) -> bool) {
    pass.spent.extend(stock.idle.extract_if(.., |pod| unwanted(pod)).map(ResourceExt::name_any));
}

fn obstacle(stock: &Stock, setback: Option<&str>) -> Finding {
    if let Some(message) = setback {
        Finding::no("PodNotCreated", message)
    } else if let Some(failure) = stock.idle.iter().find_map(|pod| pod::failure(pod)) {
        Finding::no(&failure.reason, failure.message)
    } else if let Some(message) = stock.idle.iter().find_map(|pod| pod::unschedulable(pod)) {
        Finding::no("Unschedulable", message)
    } else {
        Finding::no("Filling", "Pods are starting.")
    }
}

fn available(stock: &Stock) -> usize {
    stock.idle.iter().filter(|pod| pod::is_available(pod)).count()
}

fn is_of(pod: &Pod, revision: &str) -> bool {
    pod.labels().get(REVISION).is_some_and(|own| own == revision)
}
