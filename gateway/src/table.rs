//! The published routes. Readers take no lock; a writer copies one small shard.

use std::hash::BuildHasher;
use std::sync::Arc;

use arc_swap::ArcSwap;
use foldhash::HashMap;
use foldhash::fast::RandomState;

use crate::refusal::Refusal;
use crate::route::{Backend, Route};
use crate::upstream::Upstream;

/// With 1,000 sandboxes, a publication copies about 16 pairs of pointers.
const SHARDS: usize = 64;

type Shard = HashMap<Arc<str>, Arc<Entry>>;

#[derive(Debug)]
pub(crate) struct Table {
    shards: [ArcSwap<Shard>; SHARDS],
    hasher: RandomState,
}

/// One publication of a route.
#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) sandbox: Arc<str>,
    pub(crate) route: Route,
    /// The way in, or why there is none.
    pub(crate) upstream: Result<Upstream, Refusal>,
}

impl Table {
    pub(crate) fn new() -> Self {
        Self { shards: std::array::from_fn(|_| ArcSwap::default()), hasher: RandomState::default() }
    }

    pub(crate) fn get(&self, sandbox: &str) -> Option<Arc<Entry>> {
        self.shard(sandbox).load().get(sandbox).cloned()
    }

    /// Whether `entry` has been neither replaced nor withdrawn.
    pub(crate) fn is_current(&self, entry: &Arc<Entry>) -> bool {
        self.get(&entry.sandbox).is_some_and(|current| Arc::ptr_eq(&current, entry))
    }

    pub(crate) fn insert(&self, sandbox: &str, route: Route) {
        let upstream = match &route.backend {
            Backend::Starting => Err(Refusal::Starting),
            Backend::Ready(dial) => Ok(Upstream::new(dial.clone())),
            Backend::Paused => Err(Refusal::Paused),
            Backend::Stopped => Err(Refusal::Stopped),
        };
        let entry = Arc::new(Entry { sandbox: sandbox.into(), route, upstream });
        self.update(sandbox, |shard| {
            shard.insert(entry.sandbox.clone(), entry.clone());
        });
    }

    pub(crate) fn remove(&self, sandbox: &str) {
        self.update(sandbox, |shard| {
            shard.remove(sandbox);
        });
    }

    /// `change` runs again if another writer got to the shard first.
    fn update(&self, sandbox: &str, change: impl Fn(&mut Shard)) {
        self.shard(sandbox).rcu(|current| {
            let mut next = Shard::clone(current);
            change(&mut next);
            next
        });
    }

    fn shard(&self, sandbox: &str) -> &ArcSwap<Shard> {
        &self.shards[self.hasher.hash_one(sandbox) as usize % SHARDS]
    }
}
