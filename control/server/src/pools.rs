//! Warm pools: sandboxes in which only execd runs, under a policy that denies everything.
//!
//! A warm sandbox has no record and no route, so nobody can reach it, and after a crash the next
//! start removes it. Taking one off the queue is what claims it.

use std::{
    collections::VecDeque,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, stream};
use sandgate_runtime::{Caller, Source};
use serde::Serialize;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use utoipa::ToSchema;

use crate::{
    error::{Error, chain},
    model::{
        random::new_id,
        settings::{PoolSettings, Tenant},
    },
    node::{MAX_CONCURRENT_REMOVALS, Node, WarmSandbox},
};

/// Refilling would take CPU from a burst of claims. So it waits until no claim has come for
/// `REFILL_DEBOUNCE`, but no longer than `MAX_REFILL_DELAY`.
const REFILL_DEBOUNCE: Duration = Duration::from_millis(100);
const MAX_REFILL_DELAY: Duration = Duration::from_secs(1);
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

pub(crate) struct Pools {
    all: Vec<Arc<Pool>>,
    /// Ends the tasks that keep them full.
    filling: parking_lot::Mutex<Option<CancellationToken>>,
    tasks: TaskTracker,
}

pub(crate) struct Pool {
    pub settings: PoolSettings,
    node: Arc<Node>,
    ready: parking_lot::Mutex<VecDeque<WarmSandbox>>,
    /// Warm sandboxes that exited while they waited, and are still to be freed.
    dead: parking_lot::Mutex<Vec<WarmSandbox>>,
    claimed: Notify,
}

#[derive(Serialize, ToSchema)]
pub struct PoolLevel {
    pub name: String,
    pub image: String,
    pub size: usize,
    pub ready: usize,
}

impl Pools {
    pub(crate) fn new(settings: &[PoolSettings], node: &Arc<Node>) -> Self {
        let pool = |settings: &PoolSettings| Pool {
            settings: settings.clone(),
            node: node.clone(),
            ready: Default::default(),
            dead: Default::default(),
            claimed: Notify::new(),
        };
        let all = settings.iter().map(pool).map(Arc::new).collect();
        Self { all, filling: <_>::default(), tasks: TaskTracker::new() }
    }

    /// Keeps each pool full until [`Self::empty`].
    pub(crate) fn start_filling(&self) {
        self.filling.lock().get_or_insert_with(|| {
            let stopping = CancellationToken::new();
            for pool in &self.all {
                self.tasks.spawn(pool.clone().keep_full(stopping.clone()));
            }
            stopping
        });
    }

    pub(crate) async fn empty(&self) {
        if let Some(stopping) = self.filling.lock().take() {
            stopping.cancel();
        }
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// A pool that is not listed for `tenant` is reported as unknown. `image`, if given, must be
    /// the pool's.
    pub(crate) fn get(
        &self,
        name: &str,
        image: Option<&str>,
        tenant: Option<&Tenant>,
    ) -> Result<Arc<Pool>, Error> {
        let may_use = tenant.is_none_or(|tenant| tenant.pools.iter().any(|pool| pool == name));
        let pool = self.all.iter().find(|pool| may_use && pool.settings.name == name);
        let pool = pool.ok_or_else(|| Error::UnknownPool(name.to_owned()))?;
        if image.is_some_and(|image| image != pool.settings.image) {
            return Err(Error::OtherImage {
                pool: name.into(),
                image: pool.settings.image.clone(),
            });
        }
        Ok(pool.clone())
    }

    pub(crate) fn levels(&self) -> Vec<PoolLevel> {
        let level = |pool: &Arc<Pool>| PoolLevel {
            name: pool.settings.name.clone(),
            image: pool.settings.image.clone(),
            size: pool.settings.size,
            ready: pool.ready.lock().len(),
        };
        self.all.iter().map(level).collect()
    }
}

impl Pool {
    pub(crate) fn source(&self) -> Source {
        Source::Image {
            reference: self.settings.image.clone(),
            credentials: None,
            caller: Caller::Operator,
        }
    }

    /// `None` if the pool is empty. The caller then boots a sandbox from [`Self::source`].
    pub(crate) fn claim(&self) -> Option<WarmSandbox> {
        let taken = loop {
            let next = self.ready.lock().pop_front();
            match next {
                Some(warm) if self.node.runtime.wait(&warm.id).now_or_never().is_some() => {
                    self.dead.lock().push(warm);
                }
                next => break next,
            }
        };
        self.claimed.notify_one();
        taken
    }

    async fn keep_full(self: Arc<Self>, stopping: CancellationToken) {
        let mut backoff = MIN_BACKOFF;
        while !stopping.is_cancelled() {
            let dead = mem::take(&mut *self.dead.lock());
            self.discard_all(dead).await;
            if self.ready.lock().len() >= self.settings.size {
                stopping.run_until_cancelled(self.debounced_claim()).await;
                continue;
            }
            let spec = self.node.spec(new_id(), self.source(), self.settings.limits, Vec::new());
            match self.node.boot_warm(spec).await {
                Ok(warm) => {
                    self.ready.lock().push_back(warm);
                    backoff = MIN_BACKOFF;
                }
                Err(error) => {
                    tracing::error!(pool = self.settings.name, "cannot fill: {}", chain(&error));
                    stopping.run_until_cancelled(sleep(backoff)).await;
                    backoff = MAX_BACKOFF.min(backoff * 2);
                }
            }
        }
        let mut rest = mem::take(&mut *self.dead.lock());
        rest.extend(self.ready.lock().drain(..));
        self.discard_all(rest).await;
    }

    /// Waits for a claim, and then for the burst that it belongs to to end.
    async fn debounced_claim(&self) {
        self.claimed.notified().await;
        let start = Instant::now();
        while start.elapsed() < MAX_REFILL_DELAY {
            if timeout(REFILL_DEBOUNCE, self.claimed.notified()).await.is_err() {
                break;
            }
        }
    }

    async fn discard_all(&self, all: Vec<WarmSandbox>) {
        let removals: Vec<_> =
            all.into_iter().map(|warm| self.node.discard(warm.id, Some(warm.attachment))).collect();
        stream::iter(removals).buffer_unordered(MAX_CONCURRENT_REMOVALS).collect::<()>().await;
    }
}
