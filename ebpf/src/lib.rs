//! The kernel side of enforcement: two tcx programs, their maps, and the links that keep them
//! attached when the daemon is gone.
//!
//! The programs hold no rules of their own. A [`Table`] is compiled from a policy's decision
//! function, and [`Datapath::install`] swaps it in whole.

mod classes;
mod datapath;
mod events;
mod layout;
mod links;
mod table;
#[cfg(test)]
mod tests;

pub use datapath::{Datapath, Interface};
pub use events::{Event, Events, LostEvents, Outcome};
pub use links::{Direction, Links};
pub use table::{Table, TooComplex};

/// The port on the edge's loopback that checked connections are steered to.
pub const PROXY_PORT: u16 = 15001;

/// A step that the kernel refused.
#[derive(Debug, thiserror::Error)]
#[error("cannot {doing}")]
pub struct Error {
    doing: &'static str,
    source: Box<dyn std::error::Error + Send + Sync>,
}

impl Error {
    fn during<E>(doing: &'static str) -> impl FnOnce(E) -> Self
    where
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        move |source| Self { doing, source: source.into() }
    }
}

/// Loads fresh programs with empty maps. Links that are already pinned keep their old program, and
/// its maps, until [`Links::attach`] swaps it: so a restart has no unfiltered moment, and no map
/// layout ever has to be compatible with an older one.
pub fn load(uplink_ifindex: u32) -> Result<(Datapath, Links, Events), Error> {
    let object = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/filter.o"));
    let mut ebpf = aya::EbpfLoader::new()
        // The programs read no kernel structures, so there is nothing to relocate.
        .btf(None)
        .override_global("uplink_ifindex", &uplink_ifindex, true)
        .override_global("proxy_port", &PROXY_PORT, true)
        .load(object)
        .map_err(Error::during(
            "create the eBPF maps (this needs CONFIG_BPF_SYSCALL and CAP_BPF)",
        ))?;
    // A program refers to its maps by descriptor, so it must be loaded while they are all open.
    Links::verify(&mut ebpf)?;
    let (datapath, events) = (Datapath::new(&mut ebpf)?, Events::new(&mut ebpf)?);
    Ok((datapath, Links::new(ebpf), events))
}

fn take_map<M>(ebpf: &mut aya::Ebpf, name: &str) -> Result<M, Error>
where
    M: TryFrom<aya::maps::Map, Error = aya::maps::MapError>,
{
    let map = ebpf.take_map(name).ok_or(name).map_err(Error::during("find an eBPF map"))?;
    M::try_from(map).map_err(Error::during("open an eBPF map"))
}
