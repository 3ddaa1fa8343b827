//! Attaching to a pod. bpf/pod.h has the picture.

use aya::maps::HashMap;

use crate::{Error, Links, layout};

/// The links of one pod, by their indexes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PodLinks {
    /// The CNI's, on the node.
    pub veth: u32,
    /// Ours, on the node.
    pub shadow: u32,
    /// The shadow's end in the edge, which is the sandbox's identity.
    pub sandbox: u32,
    /// The id by which the node knows the edge's namespace.
    pub edge: u32,
    /// The pod's own.
    pub hardware: [u8; 6],
}

impl Links {
    /// Until this is called, and after [`Self::forget_pod`], the pod's programs drop everything.
    pub fn describe_pod(&mut self, pod: PodLinks) -> Result<(), Error> {
        let PodLinks { veth, shadow, sandbox, edge, hardware } = pod;
        let value = layout::PodEntry { veth, shadow, sandbox, edge, hardware, padding: [0; 2] };
        let mut pods = self.pods()?;
        let written = [veth, shadow].iter().try_for_each(|link| pods.insert(link, value, 0));
        written.map_err(Error::during("write a pod to the kernel"))
    }

    pub fn forget_pod(&mut self, pod: PodLinks) -> Result<(), Error> {
        let mut pods = self.pods()?;
        // Removal fails only for a key that is already absent.
        [pod.veth, pod.shadow].iter().for_each(|link| drop(pods.remove(link)));
        Ok(())
    }

    fn pods(&mut self) -> Result<HashMap<&mut aya::maps::MapData, u32, layout::PodEntry>, Error> {
        let map =
            self.ebpf.map_mut("pods").ok_or("pods").map_err(Error::during("find an eBPF map"))?;
        map.try_into().map_err(Error::during("open an eBPF map"))
    }
}
