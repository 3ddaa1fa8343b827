//! Warm pools: sandboxes in which only a held execd runs, under a policy that denies everything.
//!
//! They have no record and no route, so nobody can reach one, and a crash leaves nothing that the
//! next start does not remove. Taking one off the queue is what claims it.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use sandgate_egress::{Grants, Sandbox};
use sandgate_runtime::{Caller, Source, Spec};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::Lifecycle;
use crate::{
    error::{Error, chain},
    model::settings::{PoolSettings, Tenant},
};

/// Refilling would take CPU from a burst of claims, so it waits for a lull, though not for ever.
const LULL: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);
pub(super) const REMOVALS_AT_ONCE: usize = 8;
pub(super) const UNCLAIMED: &str = "the sandbox is not claimed yet";

pub(crate) struct Pool {
    pub settings: PoolSettings,
    ready: Mutex<VecDeque<Warm>>,
    /// Those that died while they waited.
    dead: Mutex<Vec<Warm>>,
    claimed: Notify,
}

pub(super) struct Warm {
    pub id: String,
    pub link: Arc<Sandbox>,
}

impl Pool {
    pub(super) fn new(settings: PoolSettings) -> Arc<Self> {
        let (ready, dead, claimed) = Default::default();
        Arc::new(Self { settings, ready, dead, claimed })
    }

    pub(crate) fn ready(&self) -> usize {
        self.ready.lock().len()
    }

    pub(super) fn source(&self) -> Source {
        Source::Image {
            reference: self.settings.image.clone(),
            credentials: None,
            caller: Caller::Operator,
        }
    }

    /// `None` if it is empty. The caller then makes a sandbox of the same kind.
    pub(super) fn take(&self, lifecycle: &Lifecycle) -> Option<Warm> {
        let taken = loop {
            let next = self.ready.lock().pop_front();
            match next {
                Some(warm) if lifecycle.runtime.wait(&warm.id).now_or_never().is_some() => {
                    self.dead.lock().push(warm);
                }
                next => break next,
            }
        };
        self.claimed.notify_one();
        taken
    }

    async fn lull_after_claim(&self) {
        self.claimed.notified().await;
        let start = Instant::now();
        while start.elapsed() < LONGEST_WAIT && timeout(LULL, self.claimed.notified()).await.is_ok()
        {
        }
    }
}

impl Lifecycle {
    pub(super) fn pool(
        &self,
        name: &str,
        image: Option<&str>,
        tenant: Option<&Tenant>,
    ) -> Result<Arc<Pool>, Error> {
        let may_use = tenant.is_none_or(|tenant| tenant.pools.iter().any(|pool| pool == name));
        let pool = self.pools.iter().find(|pool| may_use && pool.settings.name == name);
        let pool = pool.ok_or_else(|| Error::UnknownPool(name.to_owned()))?;
        if image.is_some_and(|image| image != pool.settings.image) {
            return Err(Error::OtherImage {
                pool: name.into(),
                image: pool.settings.image.clone(),
            });
        }
        Ok(pool.clone())
    }

    /// Keeps the pool full until the server stops, and then empties it.
    pub(super) async fn tend(self: Arc<Self>, pool: Arc<Pool>) {
        let mut retry = FIRST_RETRY;
        while !self.stopping.is_cancelled() {
            let dead = std::mem::take(&mut *pool.dead.lock());
            self.discard_all(dead).await;
            if pool.ready() >= pool.settings.size {
                self.stopping.run_until_cancelled(pool.lull_after_claim()).await;
                continue;
            }
            match self.warm(&pool).await {
                Ok(warm) => {
                    pool.ready.lock().push_back(warm);
                    retry = FIRST_RETRY;
                }
                Err(error) => {
                    tracing::error!(pool = pool.settings.name, "cannot fill: {}", chain(&error));
                    self.stopping.run_until_cancelled(sleep(retry)).await;
                    retry = LAST_RETRY.min(retry * 2);
                }
            }
        }
        let mut rest = std::mem::take(&mut *pool.dead.lock());
        rest.extend(pool.ready.lock().drain(..));
        self.discard_all(rest).await;
    }

    async fn warm(&self, pool: &Pool) -> Result<Warm, Error> {
        let spec = self.spec(pool.source(), pool.settings.limits, Vec::new());
        self.boot_closed(spec, Grants::closed(UNCLAIMED)).await
    }

    pub(super) async fn boot_closed(&self, spec: Spec, closed: Grants) -> Result<Warm, Error> {
        let rules = self.egress.compile(closed).await?;
        let mut attached = None;
        let booted = async {
            let link = self.boot(&spec, rules, &mut attached).await?;
            self.reach_execd(&spec.id, &link).await.map(|_| link)
        };
        match booted.await {
            Ok(link) => Ok(Warm { id: spec.id, link }),
            Err(error) => {
                self.discard(spec.id, attached).await;
                Err(error)
            }
        }
    }

    async fn discard_all(&self, all: Vec<Warm>) {
        let removals: Vec<_> =
            all.into_iter().map(|warm| self.discard(warm.id, Some(warm.link))).collect();
        stream::iter(removals).buffer_unordered(REMOVALS_AT_ONCE).collect::<()>().await;
    }

    pub(super) async fn discard(&self, id: String, mut link: Option<Arc<Sandbox>>) {
        if let Err(error) = self.free(&id, &mut link).await {
            tracing::error!(
                sandbox = id,
                "cannot clean up until the next start: {}",
                chain(&error)
            );
        }
    }
}
