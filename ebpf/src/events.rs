//! What the kernel reports: the first packet of each flow, each flow that fails to begin, and each
//! packet that it cannot accept.

use std::{io, net::IpAddr, sync::Arc};

use aya::maps::{Array, MapData, RingBuf};
use sandgate_policies::Transport;
use tokio::io::{Interest, unix::AsyncFd};

use crate::{Error, layout, take_map};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Event {
    pub ifindex: u32,
    pub outcome: Outcome,
    pub transport: Option<Transport>,
    /// Unspecified if the frame is not IP.
    pub address: IpAddr,
    /// Zero if the packet has none.
    pub port: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Forwarded,
    /// The policy denies the flow.
    Refused,
    /// The packet is dropped whatever the policy, for this reason.
    Dropped(&'static str),
    /// A flow that was forwarded did not reach its peer, for this reason.
    Failed(&'static str),
    /// A flow that was forwarded to another sandbox was dropped by that one's policy.
    DeniedByNeighbour,
}

pub struct Events {
    ring: RingBuf<MapData>,
    lost: LostEvents,
}

/// Counts events that were over a sandbox's budget, or found the ring full.
#[derive(Clone)]
pub struct LostEvents(Arc<Array<MapData, u64>>);

/// In the order of `enum outcome` in bpf/layout.h.
const OUTCOMES: [Outcome; 20] = [
    Outcome::Forwarded,
    Outcome::Refused,
    Outcome::Dropped("wrong source address"),
    Outcome::Dropped("VLAN tag"),
    Outcome::Dropped("neither TCP nor UDP"),
    Outcome::Dropped("stray fragment"),
    Outcome::Dropped("malformed packet"),
    Outcome::Dropped("quota: kernel_connections"),
    Outcome::Dropped("quota: connections_per_second"),
    Outcome::Dropped("quota: unfinished handshakes"),
    Outcome::Dropped("quota: dns_per_second"),
    Outcome::Dropped("share: conntrack"),
    Outcome::Dropped("share: nat_ports"),
    Outcome::Dropped("group: the node's agent could not confirm the members' addresses"),
    Outcome::Failed("cannot connect: connection refused"),
    Outcome::Failed("cannot connect: the destination is unreachable"),
    Outcome::Failed("the handshake timed out, and the client is trying again"),
    Outcome::Failed("cannot connect: the member has reached its limit of connections"),
    Outcome::DeniedByNeighbour,
    Outcome::Failed("cannot connect: a pod may not use the source ports 2048 to 15999"),
];

impl Outcome {
    /// Whether `text` is the reason of some [`Self::Dropped`].
    pub fn is_drop_reason(text: &str) -> bool {
        OUTCOMES.iter().any(|outcome| matches!(outcome, Self::Dropped(reason) if *reason == text))
    }
}

impl Events {
    pub(crate) fn new(ebpf: &mut aya::Ebpf) -> Result<Self, Error> {
        let lost = LostEvents(Arc::new(take_map(ebpf, "lost_events")?));
        Ok(Self { ring: take_map(ebpf, "events")?, lost })
    }

    pub fn lost(&self) -> LostEvents {
        self.lost.clone()
    }

    /// Hands each event to `handle`, until `stop` resolves and the ring is empty.
    pub async fn follow(
        self,
        stop: impl Future<Output = ()>,
        mut handle: impl FnMut(Event),
    ) -> io::Result<()> {
        #[allow(unsafe_code)]
        // SAFETY: the ring owns its descriptor, and is only read from until the `AsyncFd` drops it.
        let mut ring = unsafe { AsyncFd::register_with_interest(self.ring, Interest::READABLE) }?;
        let mut stop = std::pin::pin!(stop);
        loop {
            tokio::select! {
                ready = ring.readable_mut() => {
                    let mut ready = ready?;
                    drain(ready.get_inner_mut(), &mut handle);
                    ready.clear_ready();
                }
                () = &mut stop => break,
            }
        }
        drain(ring.get_mut(), &mut handle);
        Ok(())
    }

    #[cfg(test)]
    pub(crate) fn take(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        drain(&mut self.ring, &mut |event| events.push(event));
        events
    }
}

impl LostEvents {
    pub fn count(&self) -> u64 {
        self.0.get(&0, 0).unwrap_or_default()
    }
}

fn drain(ring: &mut RingBuf<MapData>, handle: &mut impl FnMut(Event)) {
    while let Some(record) = ring.next() {
        if let Some(event) = decode(&record) {
            handle(event);
        }
    }
}

fn decode(record: &[u8]) -> Option<Event> {
    let (ifindex, rest) = record.split_first_chunk()?;
    let ([outcome, protocol], rest) = rest.split_first_chunk()?;
    let (port, address) = rest.split_first_chunk()?;
    Some(Event {
        ifindex: u32::from_ne_bytes(*ifindex),
        outcome: *OUTCOMES.get(usize::from(*outcome))?,
        transport: match *protocol {
            layout::TCP => Some(Transport::Tcp),
            layout::UDP => Some(Transport::Udp),
            _ => None,
        },
        address: layout::read_address(address.try_into().ok()?),
        port: u16::from_ne_bytes(*port),
    })
}
