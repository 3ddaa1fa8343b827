//! The published routes. Readers take no lock; a writer copies one small shard.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use foldhash::fast::RandomState;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::activity::Activity;
use crate::link::{Keys, SigningKey};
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
    /// An entry inherits from the one that it replaces, so writers take turns.
    writing: Mutex<()>,
}

/// One publication of a route.
#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) sandbox: Arc<str>,
    pub(crate) route: Route,
    /// The way in, or why there is none.
    pub(crate) upstream: Result<Upstream, Refusal>,
    pub(crate) keys: Keys,
    /// Shared by the sandbox's publications for as long as its tokens stay the same.
    pub(crate) links_revoked: CancellationToken,
    /// Shared by all of the sandbox's publications.
    pub(crate) activity: Arc<Activity>,
    /// Cancelled when the latest call to wake the sandbox ends.
    pub(crate) waking: Mutex<Option<CancellationToken>>,
    pub(crate) is_current: Arc<AtomicBool>,
}

impl Entry {
    /// Whether it has been neither replaced nor withdrawn.
    pub(crate) fn is_current(&self) -> bool {
        self.is_current.load(SeqCst)
    }
}

impl Table {
    pub(crate) fn new() -> Self {
        Self {
            shards: std::array::from_fn(|_| ArcSwap::default()),
            hasher: RandomState::default(),
            writing: Mutex::new(()),
        }
    }

    pub(crate) fn get(&self, sandbox: &str) -> Option<Arc<Entry>> {
        self.shard(sandbox).load().get(sandbox).cloned()
    }

    pub(crate) fn insert(&self, sandbox: &str, route: Route, signing_keys: &[SigningKey]) {
        let upstream = match &route.backend {
            Backend::Starting => Err(Refusal::Starting),
            Backend::Ready(dial) => Ok(Upstream::new(dial.clone())),
            Backend::Asleep(_) | Backend::Paused => Err(Refusal::Paused),
            Backend::Stopped => Err(Refusal::Stopped),
        };
        let keys = Keys::derive(signing_keys, sandbox, &route.tokens);
        self.replace(sandbox, |old| {
            let same_links = old.filter(|old| old.route.tokens == route.tokens);
            Some(Entry {
                sandbox: sandbox.into(),
                links_revoked: same_links.map(|old| old.links_revoked.clone()).unwrap_or_default(),
                activity: old.map_or_else(|| Arc::new(Activity::new()), |old| old.activity.clone()),
                waking: Mutex::default(),
                is_current: Arc::new(AtomicBool::new(true)),
                route,
                upstream,
                keys,
            })
        });
    }

    pub(crate) fn remove(&self, sandbox: &str) {
        self.replace(sandbox, |_| None);
    }

    fn replace(&self, sandbox: &str, successor: impl FnOnce(Option<&Entry>) -> Option<Entry>) {
        let _turn = self.writing.lock();
        let mut shard = Shard::clone(&self.shard(sandbox).load());
        let old = shard.remove(sandbox);
        let new = successor(old.as_deref()).map(Arc::new);
        shard.extend(new.clone().map(|new| (new.sandbox.clone(), new)));
        self.shard(sandbox).store(Arc::new(shard));

        let Some(old) = old else { return };
        old.is_current.store(false, SeqCst);
        if new.is_none_or(|new| new.route.tokens != old.route.tokens) {
            old.links_revoked.cancel();
        }
    }

    fn shard(&self, sandbox: &str) -> &ArcSwap<Shard> {
        &self.shards[self.hasher.hash_one(sandbox) as usize % SHARDS]
    }
}
