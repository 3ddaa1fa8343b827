//! Follows the node's connection tracking table: deletes the entries of ended connections, and
//! tells the kernel lane how many each sandbox really has.

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use sandgate_ebpf::{Datapath, Interface, LANE_PORTS, Route};
use sandgate_policies::Transport;

use super::{RELAXED_PERIOD, heavy_use};
use crate::{
    edge::conntrack::{self, Entry, State},
    error::{Context, Error},
    quota::limit_or_max,
    service::Egress,
    shares::{Claim, Resource, Share, UpstreamSocket},
};

/// The most new flows between two passes. A destination's ports can be overdrawn by this many.
const MAX_UNSEEN: u64 = 8192;
/// The longest that the node keeps the entry of a closed connection.
const CLOSED_TIMEOUT: Duration = Duration::from_secs(120);
/// A sandbox with fewer entries than this is deleted without a walk of the table.
const FEW_ENTRIES: u64 = 64;

pub(super) struct ConntrackReclaimer {
    pub closed: ClosedUpstreams,
    /// The counts at the last look, by ifindex.
    counts: HashMap<u32, Count>,
    /// The kernel lane's total at the last look, and after the last pass.
    total_at_look: u64,
    total_at_pass: u64,
    /// What the kernel lane was last told.
    share: Option<Share>,
    passed: Instant,
    has_heavy: bool,
    has_barred: bool,
}

/// The proxy's connections whose sockets are gone, by their two ends.
#[derive(Default)]
pub(super) struct ClosedUpstreams(HashMap<(SocketAddr, SocketAddr), (Instant, Claim)>);

#[derive(Clone, Copy, Default)]
struct Count {
    tracked: u64,
    flows: u64,
    /// The entries that have no flow, and that the last pass had to leave.
    kept: u64,
}

/// What a pass leaves in the table.
#[derive(Default)]
struct Tally {
    by_sandbox: HashMap<u32, u64>,
    by_route: HashMap<Route, u64>,
}

/// Deletes the entries of a sandbox that has just been retired with `count` of them. The node would
/// keep those of its open connections for days.
pub(in crate::service) fn forget_departed(
    egress: &Egress,
    departed: Interface,
    count: u64,
    has_uncounted: bool,
) {
    let others = egress.registry.load();
    // A CNI may have given the address to another pod already.
    let mut others = others.values().map(|sandbox| sandbox.attachment.interface);
    let is_reused = others.any(|it| it.ifindex != departed.ifindex && it.v4 == departed.v4);
    if (count >= FEW_ENTRIES || has_uncounted)
        && !is_reused
        && let Err(error) = conntrack::flush(|source| addresses(departed).contains(&source))
    {
        tracing::warn!("cannot delete a sandbox's connection tracking entries: {error}");
    }
}

impl ClosedUpstreams {
    pub(super) fn insert(&mut self, socket: UpstreamSocket) {
        let ends = (socket.local, socket.destination());
        self.0.insert(ends, (Instant::now(), socket.into_conntrack()));
    }

    /// A new connection between the same ends takes over the entry.
    pub(super) fn reopen(&mut self, socket: &UpstreamSocket) {
        self.0.remove(&(socket.local, socket.destination()));
    }

    fn has(&self, entry: &Entry) -> bool {
        entry.transport == Transport::Tcp
            && entry.state != State::Open
            && self.0.contains_key(&(entry.source, entry.destination))
    }
}

impl ConntrackReclaimer {
    pub(super) fn new() -> Self {
        Self {
            closed: ClosedUpstreams::default(),
            counts: HashMap::default(),
            total_at_look: 0,
            total_at_pass: 0,
            share: None,
            passed: Instant::now(),
            has_heavy: false,
            has_barred: false,
        }
    }

    /// Whether no sandbox had many entries at the last look.
    pub(super) fn is_idle(&self) -> bool {
        !self.has_heavy
    }

    /// `is_refresh` is true once a second.
    pub(super) fn tick(&mut self, egress: &Egress, is_refresh: bool) -> Result<(), Error> {
        let datapath = &egress.kernel.datapath;
        let share = egress.shares.share(Resource::Conntrack);
        if self.share != Some(share) {
            datapath.tracked.allow(share.into())?;
            self.share = Some(share);
        }
        let total = datapath.tracked.total();
        egress.shares.set_used(Resource::Conntrack, total);
        self.total_at_pass = self.total_at_pass.min(total);

        let quota = limit_or_max(egress.settings.quota.kernel_connections) as u64;
        let heavy = heavy_use(share).min(quota.div_ceil(2));
        let change = total.abs_diff(self.total_at_look);
        if change >= heavy || is_refresh && (change > 0 || self.has_heavy) {
            self.look(egress, total, heavy);
            self.has_heavy = self.counts.values().any(|count| count.tracked >= heavy);
        }
        if is_refresh {
            self.closed.0.retain(|_, (since, _)| since.elapsed() < CLOSED_TIMEOUT);
            if self.counts.values().any(|count| count.flows > 0 && count.tracked >= heavy) {
                datapath.flows.expire(heavy as u32)?;
            }
        }
        if self.is_due(egress, share, total) { self.pass(egress, share) } else { Ok(()) }
    }

    /// Reads each sandbox's counts, unless the total shows that none can be `heavy`.
    fn look(&mut self, egress: &Egress, total: u64, heavy: u64) {
        self.total_at_look = total;
        let before = std::mem::take(&mut self.counts);
        if total < heavy {
            return;
        }
        let Datapath { flows, tracked, .. } = &egress.kernel.datapath;
        for &ifindex in egress.registry.load().keys() {
            let kept = before.get(&ifindex).map_or(0, |count| count.kept);
            let count =
                Count { tracked: tracked.count(ifindex), flows: flows.count(ifindex), kept };
            self.counts.insert(ifindex, count);
        }
    }

    fn is_due(&self, egress: &Egress, share: Share, total: u64) -> bool {
        let is_relaxed_turn = self.passed.elapsed() >= RELAXED_PERIOD;
        let has_leftovers = |count: &Count| {
            // What was kept may have timed out since.
            let kept = if is_relaxed_turn { 0 } else { count.kept };
            count.tracked.saturating_sub(count.flows + kept) >= heavy_use(share)
        };
        let for_kernel_lane = total - self.total_at_pass >= MAX_UNSEEN.min(share.capacity / 8)
            || is_relaxed_turn && self.has_barred
            || (is_relaxed_turn || total > share.low_water())
                && self.counts.values().any(has_leftovers);

        let share = egress.shares.share(Resource::ProxyConntrack);
        let closed = self.closed.0.len() as u64;
        let is_short = egress.shares.level(Resource::ProxyConntrack).used > share.low_water();
        for_kernel_lane
            || closed >= MAX_UNSEEN
            || closed >= heavy_use(share) && (is_relaxed_turn || is_short)
    }

    fn pass(&mut self, egress: &Egress, share: Share) -> Result<(), Error> {
        let Datapath { flows, tracked, .. } = &egress.kernel.datapath;
        self.look(egress, tracked.total(), 0);
        let sandboxes = egress.registry.load_full();
        let mut interfaces: Vec<_> = sandboxes.values().map(|it| it.attachment.interface).collect();
        // Where a CNI has reused an address, the newer sandbox owns it.
        interfaces.sort_unstable_by_key(|interface| interface.ifindex);
        let owners: HashMap<IpAddr, u32> = (interfaces.into_iter())
            .flat_map(|interface| addresses(interface).map(|address| (address, interface.ifindex)))
            .collect();

        let is_cni = egress.settings.wiring.is_cni();
        let mut tally = Tally::default();
        let deleted = conntrack::delete_where(|entry| {
            let is_of_lanes = is_cni && LANE_PORTS.contains(&entry.source.port());
            let is_of_proxy = is_of_lanes && entry.transport == Transport::Tcp;
            let Some(&ifindex) = owners.get(&entry.source.ip()).filter(|_| !is_of_proxy) else {
                return self.closed.has(entry);
            };
            let route =
                Route { ifindex, transport: entry.transport, destination: entry.destination };
            let is_heavy =
                self.counts.get(&ifindex).is_some_and(|it| it.tracked >= heavy_use(share));
            let is_of_resolver = is_of_lanes && entry.destination.port() == 53;
            let is_left_over = is_heavy
                && !is_of_resolver
                && !matches!(entry.state, State::Stream | State::Closing)
                && !flows.has(route, entry.source.port());
            if !is_left_over {
                *tally.by_sandbox.entry(ifindex).or_default() += 1;
                *tally.by_route.entry(route).or_default() += 1;
            }
            is_left_over
        });
        self.passed = Instant::now();
        self.closed.0.clear();

        // A node that tracks nothing, as with some CNIs, leaves each sandbox the count of its flows.
        // Flows that began during the walk are counted twice, until the next.
        for (&ifindex, count) in &mut self.counts {
            let found = tally.by_sandbox.get(&ifindex).map_or(0, |found| *found).max(count.flows);
            tracked.adjust(ifindex, found as i32 - count.tracked as i32)?;
            *count = Count { tracked: found, flows: count.flows, kept: found - count.flows };
        }
        self.total_at_pass = self.counts.values().map(|count| count.tracked).sum();
        let barred = tally.over_their_ports(egress);
        self.has_barred = !barred.is_empty();
        tracked.bar(&barred)?;
        deleted.context("reclaim connection tracking entries")
    }
}

impl Tally {
    /// The routes that have their allowance of the ports for masquerading to their destination.
    fn over_their_ports(&self, egress: &Egress) -> Vec<Route> {
        let shared = |route: &Route| Route { ifindex: 0, ..*route };
        let mut used = HashMap::<Route, u64>::default();
        for (route, held) in &self.by_route {
            *used.entry(shared(route)).or_default() += held;
        }
        egress.shares.set_used(Resource::NatPorts, used.values().copied().max().unwrap_or(0));
        let share = egress.shares.share(Resource::NatPorts);
        // The floor holds even where the others have overdrawn since the last pass.
        let allowance = |route| share.allowance(used[&shared(route)]).max(share.floor);
        let over = self.by_route.iter().filter(|(route, held)| **held >= allowance(route));
        over.map(|(route, _)| *route).collect()
    }
}

fn addresses(interface: Interface) -> [IpAddr; 2] {
    [interface.v4.into(), interface.v6.into()]
}
