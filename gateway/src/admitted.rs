//! A request that may go on, and its wait for a sandbox that is asleep.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::access::{self, Authority};
use crate::activity::Visit;
use crate::outside::Outside;
use crate::proxy::bug;
use crate::refusal::Refusal;
use crate::route::{Backend, Wake};
use crate::table::{Entry, Table};
use crate::upstream::Upstream;
use crate::{EXECD_PORT, Gateway};

const WAKE_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Admitted {
    pub(crate) entry: Arc<Entry>,
    pub(crate) port: u16,
    pub(crate) authority: Authority,
    pub(crate) outside: Outside,
    /// Whether it came with an API key, as some SDKs' requests all do.
    pub(crate) has_api_key: bool,
}

impl Admitted {
    /// Counts the request as activity, and returns once `entry` is a route that can take it.
    pub(crate) async fn arrive(&mut self, gateway: &Gateway) -> Result<Visit, Refusal> {
        let Gateway { table, most_open, .. } = gateway;
        // Visitors must not keep the owner from running a command.
        let kept = if self.port == EXECD_PORT { most_open / 8 } else { 0 };
        if self.entry.activity.open() >= most_open + kept {
            return Err(Refusal::Busy(*most_open));
        }
        // Counted before the route is checked again. So whoever publishes a sleeping route and
        // then finds nothing open knows that no request is on its way in by the old one.
        let visit = self.entry.activity.enter();
        self.catch_up(table)?;
        if let Backend::Asleep(wake) = &self.entry.route.backend {
            let woken = start_waking(&self.entry, wake).cancelled_owned();
            Box::pin(timeout(WAKE_TIMEOUT, woken)).await.map_err(|_| Refusal::Starting)?;
            self.catch_up(table)?;
        }
        self.upstream()?;
        Ok(visit)
    }

    pub(crate) fn upstream(&self) -> Result<&Upstream, Refusal> {
        self.entry.upstream.as_ref().map_err(Refusal::clone)
    }

    /// [`upstream`](Self::upstream) for a request that has arrived, with pingora's kind of error.
    pub(crate) fn ready(&self) -> pingora_core::Result<&Upstream> {
        self.entry.upstream.as_ref().map_err(|_| bug("the sandbox is not ready"))
    }

    pub(crate) fn is_by_link(&self) -> bool {
        matches!(self.authority, Authority::Link | Authority::Cookie)
    }

    /// Cancelled when the link that admitted the request is revoked, if a link did.
    pub(crate) fn revocation(&self) -> Option<CancellationToken> {
        self.is_by_link().then(|| self.entry.links_revoked.clone())
    }

    /// Moves to the sandbox's latest route, if that would have admitted the request too.
    fn catch_up(&mut self, table: &Table) -> Result<(), Refusal> {
        if self.entry.is_current() {
            return Ok(());
        }
        let latest = table.get(&self.entry.sandbox).ok_or(Refusal::UnknownSandbox)?;
        access::check_again(&self.entry.route, &latest.route, self.port, self.authority)?;
        self.entry = latest;
        Ok(())
    }
}

/// Requests share one call, in a task of its own so that a client who leaves does not cut it short.
/// The result is cancelled when that call ends.
fn start_waking(entry: &Entry, wake: &Arc<dyn Wake>) -> CancellationToken {
    let mut waking = entry.waking.lock();
    // A call that succeeded has replaced the route, and is not made again.
    let is_shared = |done: &&CancellationToken| !done.is_cancelled() || !entry.is_current();
    if let Some(done) = waking.as_ref().filter(is_shared) {
        return done.clone();
    }
    let done = waking.insert(CancellationToken::new()).clone();
    let (wake, guard) = (wake.clone(), done.clone().drop_guard());
    tokio::spawn(async move {
        wake.wake().await;
        drop(guard);
    });
    done
}
