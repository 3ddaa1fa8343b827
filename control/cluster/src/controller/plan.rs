//! Decides what to write, with no I/O. What it remembers is what the caches cannot say: what it has
//! decided and they do not show yet, and what they showed once and no longer do.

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
    pool::Pools,
    queue::Outcome,
    snapshot::World,
    write::{Change, Write},
};
use crate::{
    labels,
    pod::{self, DefaultMemory},
    settings::Settings,
};

/// The most pods that one pool or batch has asked for and not yet seen.
pub(super) const BURST: usize = 32;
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
    spent: HashSet<String>,
    setbacks: HashMap<String, Setback>,
    now: Timestamp,
}

/// Why the last pod of a pool or batch was not created.
struct Setback {
    message: String,
    at: Timestamp,
}

/// What the steps of one pass share.
pub(super) struct Pass<'a> {
    pub world: &'a World,
    pub settings: &'a Settings,
    pub memory: DefaultMemory,
    pub spent: &'a mut HashSet<String>,
    /// The members of all batches.
    pub members: HashSet<String>,
    /// By the name of the pool.
    pub stock: HashMap<&'a str, Stock<'a>>,
    pub writes: Vec<Write>,
    setbacks: &'a HashMap<String, Setback>,
}

#[derive(Default)]
pub(super) struct Stock<'a> {
    /// Pods that have never had an owner. The best to claim is last.
    pub idle: Vec<&'a Pod>,
    /// How many more the batches want.
    pub demand: usize,
    /// Whether agents are starting the members of a claim.
    pub is_claim_underway: bool,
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
            spent: HashSet::new(),
            setbacks: HashMap::new(),
            now: Timestamp::default(),
        }
    }

    pub(super) fn plan(&mut self, world: &World) -> Vec<Write> {
        self.now = world.now;
        self.spent.retain(|name| world.pods.contains_key(name));
        self.setbacks.retain(|_, setback| !world.is_past(setback.at, BACKOFF * 10));
        let mut pass = Pass {
            world,
            settings: self.settings,
            memory: DefaultMemory::new(self.settings, &world.limit_ranges),
            spent: &mut self.spent,
            members: HashSet::new(),
            stock: HashMap::new(),
            writes: Vec::new(),
            setbacks: &self.setbacks,
        };
        world.sandboxes.keys().for_each(|name| pass.spend(name));
        self.batches.review(&mut pass);
        pass.take_stock();
        self.batches.fill(&mut pass);
        self.pools.tend(&mut pass);
        self.housekeeper.sweep(&mut pass);
        pass.delete_unowned();
        pass.writes
    }

    pub(super) fn learn(&mut self, Outcome { write, error }: Outcome) {
        let Change::CreatePod { owner, .. } = write.change else { return };
        self.pools.answered(&write.name, error.is_none(), self.now);
        match error {
            Some(message) => {
                // Each try has another name, which would make each status another.
                let message = message.replace(&format!(" \"{}\"", write.name), "");
                self.setbacks.insert(owner, Setback { message, at: self.now })
            }
            None => self.setbacks.remove(&owner),
        };
    }
}

impl Pass<'_> {
    pub(super) fn spend(&mut self, name: &str) {
        if !self.spent.contains(name) {
            self.spent.insert(name.to_owned());
        }
    }

    /// A member's `Sandbox` does not count: it lasts only as long as the membership.
    pub(super) fn is_taken(&self, name: &str) -> bool {
        let sandbox = self.world.sandboxes.get(name);
        self.members.contains(name)
            || sandbox.is_some_and(|sandbox| !sandbox.labels().contains_key(labels::BATCH))
    }

    pub(super) fn setback(&self, owner: &str) -> Option<&str> {
        self.setbacks.get(owner).map(|setback| setback.message.as_str())
    }

    pub(super) fn may_create(&self, owner: &str) -> bool {
        self.setbacks.get(owner).is_none_or(|setback| self.world.is_past(setback.at, BACKOFF))
    }

    pub(super) fn create(&mut self, name: &str, model: &Arc<Pod>, owner: &str) {
        let change = Change::CreatePod { model: model.clone(), owner: owner.to_owned() };
        self.writes.push(Write::new(name, change));
    }

    fn take_stock(&mut self) {
        for (name, pod) in &self.world.pods {
            let Some(pool) = pod.labels().get(labels::POOL) else { continue };
            if self.world.pools.contains_key(pool) && !self.spent.contains(name) {
                self.stock.entry(pool).or_default().idle.push(pod);
            }
        }
        for stock in self.stock.values_mut() {
            // The newest are of the newest revision.
            stock.idle.sort_by_key(|pod| (pod::is_available(pod), pod.creation_timestamp()));
        }
    }

    fn delete_unowned(&mut self) {
        let world = self.world;
        for (name, pod) in &world.pods {
            let pool = pod.labels().get(labels::POOL);
            let is_orphan = || match pool {
                Some(pool) => !world.pools.contains_key(pool),
                None => world.is_older(&**pod, ORPHAN_AGE),
            };
            if !self.is_taken(name) && (self.spent.contains(name) || is_orphan()) {
                self.spend(name);
                self.writes.push(Write::to(&**pod, Change::DeletePod));
            }
        }
    }
}
