//! A listener's connections. Their number is bounded, and idle ones make room for new ones.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::task::{AbortHandle, Id, JoinError, JoinSet};
use tokio::time::Instant;
use tracing::warn;

use super::Shutdown;

const MAX_UNWATCHED: usize = 256;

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
        while let Some(ended) = self.tasks.try_join_next_with_id() {
            self.free(ended);
        }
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

    /// Frees the slots of connections as they end, and never returns. While there are only a few,
    /// [`admit`](Self::admit) does that, which saves a wake-up from another thread for each.
    pub async fn reap(&mut self) {
        while self.tasks.len() > MAX_UNWATCHED
            && let Some(ended) = self.tasks.join_next_with_id().await
        {
            self.free(ended);
        }
        std::future::pending().await
    }

    /// Waits for the connections to end, and closes those that are left at the deadline.
    pub async fn shutdown(mut self, shutdown: &Shutdown) {
        tokio::select! {
            () = async { while self.tasks.join_next().await.is_some() {} } => {}
            () = shutdown.deadline() => {}
        }
        self.tasks.shutdown().await;
    }

    fn free(&mut self, ended: Result<(Id, ()), JoinError>) {
        self.slots.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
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

/// Sets the options that accepted sockets inherit: no delay for small writes, and keep-alive. A
/// stream may be silent for ever, so only the kernel can tell that its client has vanished.
pub fn set_socket_options(listener: &TcpListener) {
    let probes = TcpKeepalive::new()
        .with_time(Duration::from_secs(60))
        .with_interval(Duration::from_secs(15))
        .with_retries(8);
    let socket = SockRef::from(listener);
    if let Err(error) = socket.set_tcp_nodelay(true).and(socket.set_tcp_keepalive(&probes)) {
        warn!(%error, "TCP options cannot be set, so replies may lag and vanished clients linger");
    }
}

pub(super) fn max_connections(max: usize, share: u64) -> usize {
    let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / share;
    max.min(allowed.try_into().unwrap_or(usize::MAX))
}
