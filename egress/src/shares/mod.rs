//! The sandboxes' shares of the node's finite resources. docs/limits.md lists them.
//!
//! [`Share`] is the one rule that divides a resource, and `capacity` derives each share from the
//! node's own limits. An [`Account`] holds one sandbox's part. What the daemon hands out itself is
//! claimed from the account before it is used. What the kernel hands out is measured by
//! `service::reclaim`, which judges it by the same rule.

mod account;
mod capacity;
mod ports;
mod share;
mod turns;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

pub(crate) use account::{Account, Claim, Cost, Permit};
pub use capacity::Machine;
use ports::Ports;
pub(crate) use ports::{PortClaim, UpstreamSocket};
pub use share::Share;
pub(crate) use turns::Turns;

/// How the name of a share begins, where it stands for a rule in the flow log.
pub(crate) const RULE_PREFIX: &str = "share: ";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    /// Connection tracking entries of the kernel lane, and the table of flows.
    Conntrack,
    /// The ports that the kernel lane is masqueraded from, for one destination.
    NatPorts,
    /// Connection tracking entries of the proxy's connections to origins.
    ProxyConntrack,
    /// The ports that the proxy connects from, for one destination.
    Ports,
    Descriptors,
    /// Bytes in the proxy's socket buffers.
    SocketMemory,
    /// Bytes of the daemon's own buffers.
    ServerMemory,
    /// Entries of the kernel's map of address prefixes.
    PolicyEntries,
    /// The sandboxes' processes and threads.
    Pids,
    /// Bytes of the sandboxes' own memory.
    Memory,
}

/// A sandbox has all that it may of this resource. It displays as the flow log names it.
#[derive(Debug, Clone, Copy, thiserror::Error)]
#[error("{RULE_PREFIX}{0}")]
pub struct Exhausted(pub Resource);

/// A share as it stands, for the metrics.
#[derive(Debug, Clone, Copy)]
pub struct Level {
    pub capacity: u64,
    /// For ports, at the busiest destination.
    pub used: u64,
    pub refusals: u64,
}

pub struct Shares {
    gauges: [Gauge; Resource::ALL.len()],
    sandboxes: AtomicU64,
    machine_percent: u64,
    pub(crate) ports: Ports,
    /// Told when a sandbox begins a flow, so that nothing need watch an idle node.
    pub(crate) activity: tokio::sync::Notify,
}

#[derive(Default)]
struct Gauge {
    capacity: AtomicU64,
    used: AtomicU64,
    refusals: AtomicU64,
}

impl Resource {
    /// In the order of `resource as usize`.
    pub const ALL: [Self; 10] = [
        Self::Conntrack,
        Self::NatPorts,
        Self::ProxyConntrack,
        Self::Ports,
        Self::Descriptors,
        Self::SocketMemory,
        Self::ServerMemory,
        Self::PolicyEntries,
        Self::Pids,
        Self::Memory,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Conntrack => "conntrack",
            Self::NatPorts => "nat_ports",
            Self::ProxyConntrack => "proxy_conntrack",
            Self::Ports => "ports",
            Self::Descriptors => "descriptors",
            Self::SocketMemory => "socket_memory",
            Self::ServerMemory => "server_memory",
            Self::PolicyEntries => "policy_entries",
            Self::Pids => "pids",
            Self::Memory => "memory",
        }
    }

    /// The resource that a rule of the flow log names, if it is the name of a share.
    pub(crate) fn from_rule(rule: &str) -> Option<Self> {
        let name = rule.strip_prefix(RULE_PREFIX)?;
        Self::ALL.into_iter().find(|resource| resource.as_str() == name)
    }

    /// The smallest floor that is of any use: enough for a lookup and a few requests.
    fn least_floor(self) -> u64 {
        match self {
            Self::NatPorts | Self::ProxyConntrack | Self::Ports => 8,
            Self::Descriptors => 12,
            Self::Conntrack | Self::PolicyEntries | Self::Pids => 64,
            Self::SocketMemory | Self::ServerMemory => 2 << 20,
            Self::Memory => 64 << 20,
        }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl Shares {
    pub fn share(&self, resource: Resource) -> Share {
        let capacity = self.gauge(resource).capacity.load(Relaxed);
        Share::new(capacity, self.sandboxes.load(Relaxed), resource.least_floor())
    }

    pub fn level(&self, resource: Resource) -> Level {
        let Gauge { capacity, used, refusals } = self.gauge(resource);
        Level {
            capacity: capacity.load(Relaxed),
            used: used.load(Relaxed),
            refusals: refusals.load(Relaxed),
        }
    }

    /// Sets the use of a resource that is measured, and not claimed.
    pub fn set_used(&self, resource: Resource, used: u64) {
        self.gauge(resource).used.store(used, Relaxed);
    }

    /// Call it in the node's network namespace, as [`Self::refresh`].
    pub(crate) fn new(machine_percent: u8) -> Arc<Self> {
        let shares = Self {
            gauges: Default::default(),
            sandboxes: AtomicU64::new(0),
            machine_percent: machine_percent.into(),
            ports: Ports::default(),
            activity: tokio::sync::Notify::new(),
        };
        shares.refresh();
        Arc::new(shares)
    }

    /// Derives each capacity anew from the node's limits, which may change at any time.
    pub fn refresh(&self) {
        let machine = Machine::read();
        for resource in Resource::ALL {
            let Gauge { capacity, used, .. } = self.gauge(resource);
            let derived = machine.capacity(resource, used.load(Relaxed), self.machine_percent);
            capacity.store(derived, Relaxed);
        }
    }

    pub(crate) fn set_sandboxes(&self, count: usize) {
        self.sandboxes.store(count as u64, Relaxed);
    }

    /// Counts one refusal.
    pub fn refuse(&self, resource: Resource) -> Exhausted {
        self.gauge(resource).refusals.fetch_add(1, Relaxed);
        Exhausted(resource)
    }

    #[cfg(test)]
    pub(crate) fn with_capacity(resource: Resource, capacity: u64) -> Arc<Self> {
        let shares = Self::new(100);
        shares.gauge(resource).capacity.store(capacity, Relaxed);
        shares
    }

    fn gauge(&self, resource: Resource) -> &Gauge {
        &self.gauges[resource as usize]
    }
}
