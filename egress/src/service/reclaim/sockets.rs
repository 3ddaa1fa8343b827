//! Follows the proxy's sockets: gives back the ports of those that are gone, ends `TIME_WAIT` early
//! for a sandbox that has many, and holds each sandbox to its share of socket memory.

use std::{
    cmp::Reverse,
    io,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{RELAXED_PERIOD, conntrack::ClosedUpstreams, heavy_use};
use crate::{
    edge::sockets::{SocketTable, TcpSocket},
    error::{Context, Error},
    sandbox::Sandbox,
    service::Egress,
    shares::{Machine, Resource, UpstreamSocket},
};

/// How often buffers are measured, while the machine's hold so much that a share could be exceeded.
const MEMORY_PERIOD: Duration = Duration::from_millis(250);

pub(super) struct SocketReclaimer {
    /// By cookie.
    upstreams: HashMap<u64, UpstreamSocket>,
    surveyed: Instant,
}

/// One sandbox's sockets.
#[derive(Default)]
struct Holding {
    /// On the node, or for a pod in the edge.
    upstreams: Vec<TcpSocket>,
    /// In the edge.
    clients: Vec<TcpSocket>,
}

impl SocketReclaimer {
    pub(super) fn new() -> Self {
        Self { upstreams: HashMap::default(), surveyed: Instant::now() }
    }

    /// `is_wanted` says that a connection waits for a port.
    pub(super) fn tick(
        &mut self,
        egress: &Egress,
        is_wanted: bool,
        closed: &mut ClosedUpstreams,
    ) -> Result<(), Error> {
        if !is_wanted && !self.is_due(egress) {
            return Ok(());
        }
        self.surveyed = Instant::now();
        // Taken before the listing begins, so that a socket which is not listed is gone.
        for socket in egress.shares.ports.take_opened() {
            closed.reopen(&socket);
            self.upstreams.insert(socket.cookie, socket);
        }
        let mut known = std::mem::take(&mut self.upstreams);
        let surveyed = self.survey(egress, &mut known);
        // If the kernel cannot list sockets, all count as gone, and none keeps its claim for ever.
        known.into_values().for_each(|socket| closed.insert(socket));
        egress.shares.set_used(Resource::Ports, egress.shares.ports.busiest());
        surveyed
    }

    fn is_due(&self, egress: &Egress) -> bool {
        let shares = &egress.shares;
        let opened = shares.ports.opened() as u64;
        let is_idle = opened == 0
            && self.upstreams.is_empty()
            && shares.level(Resource::Descriptors).used == 0
            && shares.level(Resource::SocketMemory).used == 0;
        let elapsed = self.surveyed.elapsed();
        let buffers_are_large = || {
            let low_water = shares.share(Resource::SocketMemory).low_water();
            shares.level(Resource::SocketMemory).used > low_water
                || Machine::socket_memory_in_use().is_some_and(|bytes| bytes > low_water)
        };
        !is_idle
            && (opened > shares.share(Resource::Ports).capacity / 8
                || elapsed >= RELAXED_PERIOD
                || elapsed >= MEMORY_PERIOD && buffers_are_large())
    }

    /// Moves the sockets that the kernel still has from `known` to `self.upstreams`.
    fn survey(
        &mut self,
        egress: &Egress,
        known: &mut HashMap<u64, UpstreamSocket>,
    ) -> Result<(), Error> {
        let mut holdings = HashMap::<u32, Holding>::default();
        let mut list = || {
            let mut note = |socket: TcpSocket, is_in_edge| {
                if let Some(upstream) = known.remove(&socket.cookie) {
                    holdings.entry(upstream.ifindex()).or_default().upstreams.push(socket);
                    self.upstreams.insert(socket.cookie, upstream);
                } else if is_in_edge && socket.mark != 0 {
                    // A client's socket has its sandbox's ifindex for a mark. The gateway's have none.
                    holdings.entry(socket.mark).or_default().clients.push(socket);
                }
            };
            let node = SocketTable::open()?;
            node.for_each(|socket| note(socket, false))?;
            let edge = egress.edge.enter(SocketTable::open)?;
            edge.for_each(|socket| note(socket, true))?;
            io::Result::Ok((node, edge))
        };
        let (node, edge) = list().context("list sockets (this needs CONFIG_INET_DIAG)")?;
        limit_memory(egress, &mut holdings, &node, &edge);

        let heavy = heavy_use(egress.shares.share(Resource::Ports));
        let finished: Vec<_> = (holdings.values().map(|holding| &holding.upstreams))
            .filter(|upstreams| upstreams.len() as u64 >= heavy)
            .flatten()
            .copied()
            .filter(TcpSocket::is_finished)
            .collect();
        let ended = node.destroy(&finished).and(edge.destroy(&finished));
        ended.context("end TIME_WAIT (this needs CONFIG_INET_DIAG_DESTROY)")?;
        known.extend(finished.iter().filter_map(|it| self.upstreams.remove_entry(&it.cookie)));
        Ok(())
    }
}

impl Holding {
    fn memory(&self) -> u64 {
        self.upstreams.iter().chain(&self.clients).map(|socket| socket.memory).sum()
    }

    /// Frees about `excess` bytes. The proxy closes an upstream socket once its client's is reset,
    /// so only one that it has closed already is destroyed directly.
    fn shed(&mut self, excess: u64, node: &SocketTable, edge: &SocketTable) -> io::Result<()> {
        let is_stuck = |socket: &TcpSocket| socket.is_orphan && socket.memory > 0;
        let stuck: Vec<_> = self.upstreams.iter().copied().filter(is_stuck).collect();
        node.destroy(&stuck).and(edge.destroy(&stuck))?;
        let excess = excess.saturating_sub(stuck.iter().map(|socket| socket.memory).sum());

        self.clients.sort_unstable_by_key(|socket| Reverse(socket.memory));
        // A client that leaves an HTTP/2 window shut has an empty socket, and a full upstream one.
        let suspects = match self.clients.partition_point(|socket| socket.memory > 0) {
            0 => self.clients.len(),
            full => full,
        };
        let count = (suspects as u64 * excess).div_ceil(self.memory().max(1));
        edge.destroy(&self.clients[..suspects.min(count as usize)])
    }
}

/// Buffers grow after a connection is admitted, and the kernel cannot take back what they hold. So
/// a sandbox that is over its allowance loses the connections that it has left most unread.
fn limit_memory(
    egress: &Egress,
    holdings: &mut HashMap<u32, Holding>,
    node: &SocketTable,
    edge: &SocketTable,
) {
    let share = egress.shares.share(Resource::SocketMemory);
    let mut used = holdings.values().map(Holding::memory).sum();
    let sandboxes = egress.registry.load_full();
    let mut largest_first: Vec<_> = holdings.iter_mut().collect();
    largest_first.sort_by_cached_key(|(_, holding)| Reverse(holding.memory()));
    let mut kept = HashMap::default();
    for (ifindex, holding) in largest_first {
        let held = holding.memory();
        let sandbox = sandboxes.get(ifindex);
        // A sandbox that is gone has no allowance.
        let excess = held - sandbox.map_or(0, |_| held.min(share.most(used - held)));
        if excess > 0 {
            let is_shed = holding.shed(excess, node, edge).is_ok();
            if let Some(sandbox) = sandbox {
                report_excess(sandbox, is_shed);
            }
            used -= excess;
        }
        kept.insert(*ifindex, held - excess);
    }
    egress.shares.set_used(Resource::SocketMemory, used);
    for (ifindex, sandbox) in sandboxes.iter() {
        sandbox.account.set_held(Resource::SocketMemory, kept.get(ifindex).copied().unwrap_or(0));
    }
}

fn report_excess(sandbox: &Sandbox, is_shed: bool) {
    sandbox.record_refusal(None, sandbox.account.shares.refuse(Resource::SocketMemory));
    if !is_shed {
        // This kernel cannot destroy a socket, and nothing else tells the full ones from the rest.
        drop(sandbox.connections.revoke(|_| true, |_| true));
    }
}
