//! The `pods` map, which tells the programs how a pod is connected. bpf/pod.h has the diagram.

use std::ops::RangeInclusive;

use aya::maps::HashMap;

use crate::{Error, Programs, layout};

/// The ports of a pod's address from which the proxy and the resolver connect. Neither Linux nor
/// gVisor picks one of them for a socket. bpf/pod.h has them too.
pub const LANE_PORTS: RangeInclusive<u16> = 2048..=15999;

/// The interfaces of one pod, by ifindex.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PodInterfaces {
    /// The node's end of the CNI's veth.
    pub veth: u32,
    /// The node's end of the shadow veth, which leads into the edge.
    pub shadow: u32,
    /// The shadow's end in the edge, which is the sandbox's identity.
    pub sandbox: u32,
    /// The id by which the node knows the edge's namespace.
    pub edge: u32,
    /// The pod's MAC address.
    pub hardware: [u8; 6],
    /// That of `veth`.
    pub node_hardware: [u8; 6],
}

impl PodInterfaces {
    /// Its keys in the map. bpf/pod.h has the flag too.
    fn keys(self) -> [u32; 3] {
        [self.veth, self.shadow, self.sandbox | 1 << 31]
    }
}

impl Programs {
    /// Until this is called, and after [`Self::remove_pod`], the pod's programs drop everything.
    pub fn insert_pod(&mut self, pod: PodInterfaces) -> Result<(), Error> {
        let PodInterfaces { veth, shadow, sandbox, edge, hardware, node_hardware } = pod;
        let value = layout::PodEntry { veth, shadow, sandbox, edge, hardware, node_hardware };
        let mut pods = self.pods()?;
        let written = pod.keys().iter().try_for_each(|link| pods.insert(link, value, 0));
        written.map_err(Error::during("write a pod to the kernel"))
    }

    pub fn remove_pod(&mut self, pod: PodInterfaces) -> Result<(), Error> {
        let mut pods = self.pods()?;
        // Removal fails only for a key that is already absent.
        pod.keys().iter().for_each(|link| drop(pods.remove(link)));
        Ok(())
    }

    fn pods(&mut self) -> Result<HashMap<&mut aya::maps::MapData, u32, layout::PodEntry>, Error> {
        let map =
            self.ebpf.map_mut("pods").ok_or("pods").map_err(Error::during("find an eBPF map"))?;
        map.try_into().map_err(Error::during("open an eBPF map"))
    }
}
