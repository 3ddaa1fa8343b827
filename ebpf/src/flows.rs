//! The table of kernel-lane flows, and finding those that a new policy denies.
//!
//! The search runs in the kernel, as a program that is never attached. Reading the table from here
//! would take two system calls for every flow of every sandbox.

use std::{iter, net::SocketAddr};

use aya::{
    maps::{HashMap, MapData, MapError, Queue},
    programs::{SchedClassifier, TestRun, TestRunOptions},
};

use crate::{
    Error, layout,
    programs::{self, SWEEP},
    take_map,
};

/// The maps that outlive the daemon, and their pins. A new layout needs new pins.
pub(crate) const PINNED: [(&str, &str); 2] = [("flows", "flows-1"), ("usage", "usage-1")];

/// A TCP connection that the policy no longer allows, and that its ends still think is open.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Revoked {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// The sequence number that the remote end expects next.
    pub sent: u32,
    /// The sequence number that the sandbox last acknowledged.
    pub received: u32,
}

pub(crate) struct Flows {
    pub usage: HashMap<MapData, u32, layout::Usage>,
    revoked: Queue<MapData, layout::Revoked>,
    sweep: SchedClassifier,
}

impl Flows {
    pub(crate) fn new(ebpf: &mut aya::Ebpf) -> Result<Self, Error> {
        let info = programs::program_named(ebpf, SWEEP)?.info();
        let sweep = info.and_then(|info| SchedClassifier::from_program_info(info, SWEEP.into()));
        Ok(Self {
            usage: take_map(ebpf, "usage")?,
            revoked: take_map(ebpf, "revoked")?,
            sweep: sweep.map_err(Error::during("open an eBPF program"))?,
        })
    }

    /// Starts to count the link's flows, unless an earlier process has.
    pub(crate) fn count(&mut self, ifindex: u32) -> Result<(), MapError> {
        match self.usage.get(&ifindex, 0) {
            Err(MapError::KeyNotFound) => self.usage.insert(ifindex, layout::Usage::default(), 0),
            found => found.map(drop),
        }
    }

    /// Forgets the flows that the link's table denies, or all if it has none.
    pub(crate) fn sweep(&mut self, ifindex: u32) -> Result<Vec<Revoked>, Error> {
        let mut revoked = Vec::new();
        if self.usage.get(&ifindex, 0).is_ok_and(|usage| usage.flows == 0) {
            return Ok(revoked);
        }
        let mut frame = [0; 64];
        frame[..4].copy_from_slice(&ifindex.to_ne_bytes());
        loop {
            let run = TestRunOptions { data_in: Some(&frame), ..Default::default() };
            let ran = self.sweep.test_run(run).map_err(Error::during("find the denied flows"))?;
            revoked.extend(iter::from_fn(|| self.revoked.pop(0).ok()).map(Revoked::from));
            if ran.return_value == 0 {
                return Ok(revoked);
            }
        }
    }

    /// Call it once the link has no table.
    pub(crate) fn remove(&mut self, ifindex: u32) {
        // A failure is harmless: leftover flows expire, and the ifindex is never reused.
        let _ = self.sweep(ifindex);
        let _ = self.usage.remove(&ifindex);
    }
}

impl From<layout::Revoked> for Revoked {
    fn from(raw: layout::Revoked) -> Self {
        let end = |address, port| (layout::read_address(address), u16::from_be_bytes(port)).into();
        Self {
            local: end(raw.source, raw.source_port),
            remote: end(raw.destination, raw.destination_port),
            sent: raw.sent,
            received: raw.received,
        }
    }
}
