//! A listener's connections. Their number is bounded, and idle ones make room for new ones.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio::time::Instant;
use tracing::warn;

/// The tasks that serve a listener's connections. Dropping it ends them.
#[derive(Debug)]
pub struct ConnectionLimit {
    tasks: JoinSet<()>,
    slots: HashMap<Id, (AbortHandle, ConnectionSlot)>,
    max: usize,
}

/// Says whether a connection carries a request, or else since when it has waited for one.
#[derive(Clone, Debug)]
pub struct ConnectionSlot(Arc<Mutex<Usage>>);

#[derive(Debug)]
struct Usage {
    open: usize,
    idle_since: Instant,
}

/// Keeps its connection's slot until it is dropped.
#[derive(Debug)]
#[must_use]
pub struct Busy(ConnectionSlot);

impl ConnectionLimit {
    /// It holds `max` connections, or one for every `share` descriptors that the process may open
    /// if that is fewer. Clients then cannot take those that the rest of the process needs.
    pub fn new(max: usize, share: u64) -> Self {
        Self { tasks: JoinSet::new(), slots: HashMap::default(), max: max_connections(max, share) }
    }

    /// Runs `serve` on `runtime`. If every slot is busy, it is dropped instead, with its socket.
    pub fn admit<F>(&mut self, runtime: &Handle, serve: impl FnOnce(ConnectionSlot) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        if self.slots.len() >= self.max {
            self.evict_idle();
        }
        if self.slots.len() < self.max {
            let slot =
                ConnectionSlot(Arc::new(Mutex::new(Usage { open: 0, idle_since: Instant::now() })));
            let task = self.tasks.spawn_on(serve(slot.clone()), runtime);
            self.slots.insert(task.id(), (task, slot));
        }
    }

    /// Waits for a connection to end, and frees its slot. `None` if there is none.
    pub async fn next_departure(&mut self) -> Option<()> {
        let ended = self.tasks.join_next_with_id().await?;
        self.slots.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
        Some(())
    }

    /// Ends every connection, and returns once they are closed.
    pub async fn shutdown(mut self) {
        self.tasks.shutdown().await;
    }

    /// Closes those that have been idle longest: many at once, since finding them takes a pass.
    fn evict_idle(&mut self) {
        let idle = self.slots.iter().filter_map(|(id, (_, slot))| {
            let slot = slot.0.lock();
            (slot.open == 0).then_some((slot.idle_since, *id))
        });
        let mut idle: Vec<_> = idle.collect();
        idle.sort_unstable_by_key(|(since, _)| *since);
        for (_, id) in idle.iter().take(self.max.div_ceil(16)) {
            if let Some((task, _)) = self.slots.remove(id) {
                task.abort();
            }
        }
    }
}

impl ConnectionSlot {
    /// Marks the start of a request.
    pub fn occupy(&self) -> Busy {
        self.0.lock().open += 1;
        Busy(self.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut slot = self.0.0.lock();
        slot.open -= 1;
        slot.idle_since = Instant::now();
    }
}

/// A stream may be silent for ever, so only the kernel can tell that its client has vanished.
/// Accepted sockets inherit the setting.
pub fn probe_silent_clients(listener: &TcpListener) {
    let probes = TcpKeepalive::new()
        .with_time(Duration::from_secs(60))
        .with_interval(Duration::from_secs(15))
        .with_retries(8);
    if let Err(error) = SockRef::from(listener).set_tcp_keepalive(&probes) {
        warn!(%error, "TCP keep-alive cannot be enabled, so vanished clients will linger");
    }
}

pub(super) fn max_connections(max: usize, share: u64) -> usize {
    let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / share;
    max.min(allowed.try_into().unwrap_or(usize::MAX))
}
