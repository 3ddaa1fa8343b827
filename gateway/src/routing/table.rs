//! The published routes. Readers take no lock; a writer copies one small shard.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use foldhash::fast::RandomState;
use parking_lot::Mutex;
use ring::hmac;
use tokio_util::sync::CancellationToken;

use super::activity::Activity;
use super::route::{Backend, Dial, Route};
use crate::protocol::Rejection;

/// With 1,000 sandboxes, a publication copies about 16 pairs of pointers.
const SHARDS: usize = 64;

type Shard = HashMap<Arc<str>, Arc<Entry>>;

#[derive(Debug)]
pub(crate) struct Table {
    shards: [ArcSwap<Shard>; SHARDS],
    hasher: RandomState,
    /// The id of the latest entry. Writers hold the lock throughout, because an entry inherits from
    /// the one that it replaces.
    last_id: Mutex<u64>,
}

/// One publication of a route.
#[derive(Debug)]
pub(crate) struct Entry {
    /// Never used twice, so a pooled connection cannot pass to another sandbox, whichever id or
    /// address that one has.
    pub(crate) id: u64,
    pub(crate) sandbox: Arc<str>,
    pub(crate) route: Route,
    /// The keys of its signed URLs. The first signs.
    pub(crate) keys: Vec<hmac::Key>,
    /// Cancelled when its signed URLs are revoked. Successive entries share it for as long as the
    /// tokens stay the same.
    pub(crate) revocation: CancellationToken,
    /// Shared by all of the sandbox's publications.
    pub(crate) activity: Arc<Activity>,
    /// Cancelled when the latest call to wake the sandbox ends.
    pub(crate) waking: Mutex<Option<CancellationToken>>,
    is_current: AtomicBool,
}

impl Entry {
    /// Whether it has been neither replaced nor withdrawn.
    pub(crate) fn is_current(&self) -> bool {
        self.is_current.load(SeqCst)
    }

    /// The way into the sandbox, or why there is none.
    pub(crate) fn dialer(&self) -> Result<&dyn Dial, Rejection> {
        match &self.route.backend {
            Backend::Ready(dial) => Ok(&**dial),
            Backend::Starting => Err(Rejection::Starting),
            Backend::Asleep(_) | Backend::Paused => Err(Rejection::Paused),
            Backend::Stopped => Err(Rejection::Stopped),
        }
    }
}

impl Table {
    pub(crate) fn new() -> Self {
        Self {
            shards: std::array::from_fn(|_| ArcSwap::default()),
            hasher: RandomState::default(),
            last_id: Mutex::new(0),
        }
    }

    pub(crate) fn get(&self, sandbox: &str) -> Option<Arc<Entry>> {
        self.shard(sandbox).load().get(sandbox).cloned()
    }

    pub(crate) fn insert(&self, sandbox: &str, route: Route, keys: Vec<hmac::Key>) {
        self.replace(sandbox, |id, old| {
            let same_tokens = old.filter(|old| old.route.tokens == route.tokens);
            Some(Entry {
                id,
                sandbox: sandbox.into(),
                revocation: same_tokens.map(|old| old.revocation.clone()).unwrap_or_default(),
                activity: old.map_or_else(|| Arc::new(Activity::new()), |old| old.activity.clone()),
                waking: Mutex::default(),
                is_current: AtomicBool::new(true),
                route,
                keys,
            })
        });
    }

    pub(crate) fn remove(&self, sandbox: &str) {
        self.replace(sandbox, |_, _| None);
    }

    fn replace(&self, sandbox: &str, successor: impl FnOnce(u64, Option<&Entry>) -> Option<Entry>) {
        let mut last_id = self.last_id.lock();
        *last_id += 1;
        let mut shard = Shard::clone(&self.shard(sandbox).load());
        let old = shard.remove(sandbox);
        let new = successor(*last_id, old.as_deref()).map(Arc::new);
        shard.extend(new.clone().map(|new| (new.sandbox.clone(), new)));
        self.shard(sandbox).store(Arc::new(shard));

        let Some(old) = old else { return };
        old.is_current.store(false, SeqCst);
        if new.is_none_or(|new| new.route.tokens != old.route.tokens) {
            old.revocation.cancel();
        }
    }

    fn shard(&self, sandbox: &str) -> &ArcSwap<Shard> {
        &self.shards[self.hasher.hash_one(sandbox) as usize % SHARDS]
    }
}
