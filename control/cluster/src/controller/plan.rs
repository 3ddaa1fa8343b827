//! Decides what to write, with no I/O. The planner remembers only what the caches cannot tell it:
//! its decisions that they do not show yet, and what they showed once and no longer do.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::ResourceExt;
use sandgate_server::PoolSettings;

use super::{
    batch::Batches,
    housekeeping::Housekeeper,
    observed::Observed,
    pool::Pools,
    queue::Outcome,
    write::{Change, Write},
};
use crate::{
    labels,
    pod::{self, DefaultMemory},
    settings::Settings,
};

/// The most pods that one pool or batch has asked for and not yet seen.
pub(super) const MAX_PENDING_PODS: usize = 32;
/// After the API server refuses a pod, its owner asks for no other for this long.
const BACKOFF: Duration = Duration::from_secs(3);
/// The cache may show a new pod before the resource that owns it.
const ORPHAN_AGE: Duration = Duration::from_secs(10);

pub(super) struct Planner<'a> {
    settings: &'a Settings,
    batches: Batches,
    pools: Pools,
    housekeeper: Housekeeper,
    /// Pods that have had an owner or were given up. None of them is ever handed out.
    used: HashSet<String>,
    create_failures: HashMap<String, CreateFailure>,
    now: Timestamp,
}

/// Why the last pod of a pool or batch was not created.
struct CreateFailure {
    message: String,
    at: Timestamp,
}

/// What the steps of one pass share.
pub(super) struct Pass<'a> {
    pub observed: &'a Observed,
    pub settings: &'a Settings,
    pub memory: DefaultMemory,
    pub used: &'a mut HashSet<String>,
    /// The members of all batches.
    pub members: HashSet<String>,
    /// By the name of the pool.
    pub inventory: HashMap<&'a str, PoolInventory<'a>>,
    pub writes: Vec<Write>,
    create_failures: &'a HashMap<String, CreateFailure>,
}

#[derive(Default)]
pub(super) struct PoolInventory<'a> {
    /// Pods that have never had an owner. The best to claim is last.
    pub idle: Vec<&'a Pod>,
    /// How many more the batches want.
    pub demand: usize,
    /// Whether agents are starting the members of a claim.
    pub is_claim_in_flight: bool,
}

impl<'a> Planner<'a> {
    pub(super) fn new<'p>(
        settings: &'a Settings,
        namespace: &str,
        configured: impl Iterator<Item = &'p PoolSettings>,
    ) -> Self {
        Self {
            settings,
            batches: Batches::default(),
            pools: Pools::new(settings, namespace, configured),
            housekeeper: Housekeeper::default(),
            used: HashSet::new(),
            create_failures: HashMap::new(),
            now: Timestamp::default(),
        }
    }

    pub(super) fn plan(&mut self, observed: &Observed) -> Vec<Write> {
        self.now = observed.now;
        self.used.retain(|name| observed.pods.contains_key(name));
        self.create_failures
            .retain(|_, create_failure| !observed.is_past(create_failure.at, BACKOFF * 10));
        let mut pass = Pass {
            observed,
            settings: self.settings,
            memory: DefaultMemory::new(self.settings, &observed.limit_ranges),
            used: &mut self.used,
            members: HashSet::new(),
            inventory: HashMap::new(),
            writes: Vec::new(),
            create_failures: &self.create_failures,
        };
        observed.sandboxes.keys().for_each(|name| pass.mark_used(name));
        self.batches.review(&mut pass);
        pass.take_inventory();
        self.batches.fill(&mut pass);
        self.pools.reconcile(&mut pass);
        self.housekeeper.sweep(&mut pass);
        pass.delete_unowned();
        pass.writes
    }

    pub(super) fn learn(&mut self, Outcome { write, error }: Outcome) {
        let Change::CreatePod { owner, .. } = write.change else { return };
        self.pools.answered(&write.name, error.is_none(), self.now);
        match error {
            Some(error) => {
                // Remove the pod's name, which differs on each try and would rewrite the status
                // each time.
                let message = error.to_string().replace(&format!(" \"{}\"", write.name), "");
                self.create_failures.insert(owner, CreateFailure { message, at: self.now })
            }
            None => self.create_failures.remove(&owner),
        };
    }
}

impl Pass<'_> {
    pub(super) fn mark_used(&mut self, name: &str) {
        if !self.used.contains(name) {
            self.used.insert(name.to_owned());
        }
    }

    /// A member's `Sandbox` does not count: it lasts only as long as the membership.
    pub(super) fn is_taken(&self, name: &str) -> bool {
        let sandbox = self.observed.sandboxes.get(name);
        self.members.contains(name)
            || sandbox.is_some_and(|sandbox| !sandbox.labels().contains_key(labels::BATCH))
    }

    pub(super) fn create_failure(&self, owner: &str) -> Option<&str> {
        self.create_failures.get(owner).map(|create_failure| create_failure.message.as_str())
    }

    pub(super) fn may_create(&self, owner: &str) -> bool {
        self.create_failures
            .get(owner)
            .is_none_or(|create_failure| self.observed.is_past(create_failure.at, BACKOFF))
    }

    pub(super) fn create(&mut self, name: &str, model: &Arc<Pod>, owner: &str) {
        let change = Change::CreatePod { model: model.clone(), owner: owner.to_owned() };
        self.writes.push(Write::new(name, change));
    }

    fn take_inventory(&mut self) {
        for (name, pod) in &self.observed.pods {
            let Some(pool) = pod.labels().get(labels::POOL) else { continue };
            if self.observed.pools.contains_key(pool) && !self.used.contains(name) {
                self.inventory.entry(pool).or_default().idle.push(pod);
            }
        }
        for inventory in self.inventory.values_mut() {
            // The newest are of the newest revision.
            inventory.idle.sort_by_key(|pod| (pod::is_available(pod), pod.creation_timestamp()));
        }
    }

    fn delete_unowned(&mut self) {
        let observed = self.observed;
        for (name, pod) in &observed.pods {
            let pool = pod.labels().get(labels::POOL);
            let is_orphan = || match pool {
                Some(pool) => !observed.pools.contains_key(pool),
                None => observed.is_older(&**pod, ORPHAN_AGE),
            };
            if !self.is_taken(name) && (self.used.contains(name) || is_orphan()) {
                self.mark_used(name);
                self.writes.push(Write::to(&**pod, Change::DeletePod));
            }
        }
    }
}
