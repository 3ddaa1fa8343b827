//! The kernel side of enforcement: the tc programs and their maps, which stay attached when the
//! daemon is gone.
//!
//! The programs, in bpf/, hold no rules of their own. A [`Table`] is compiled from a policy's
//! decision function, and [`Datapath::install`] swaps it in whole.
//!
//! | Module | Job |
//! |---|---|
//! | `datapath` | Writes each sandbox's identity and table to the maps |
//! | `table`, `classes` | Compile a policy into address prefixes and shared port classes |
//! | `flows`, `events` | Read back the kernel lane's flows, and the programs' verdicts |
//! | `tracked` | Counts each sandbox's entries in the node's connection tracking table |
//! | `programs`, `hook`, `pods` | Load and attach the programs |
//! | `layout` | The keys and values that are shared with the C code |

mod classes;
mod datapath;
mod events;
mod flows;
mod hook;
mod layout;
mod pods;
mod programs;
mod table;
#[cfg(test)]
mod tests;
mod tracked;

use std::{panic::resume_unwind, path::Path, thread};

pub use datapath::{Datapath, Interface};
pub use events::{Event, Events, LostEvents, Outcome};
pub use flows::{Flows, MAX_FLOWS, Revoked};
pub use layout::Route;
use nix::{
    sched::{CloneFlags, unshare},
    unistd::chroot,
};
pub use pods::{LANE_PORTS, PodInterfaces};
pub use programs::{Direction, Programs, Throttle, is_kernel_too_old, is_program_loaded};
pub use table::{MAX_PREFIXES, Table, TooComplex};
pub use tracked::{Allowance, Tracked};

/// The port on the edge's loopback that checked connections are steered to.
pub const PROXY_PORT: u16 = 15001;

/// The quotas of each sandbox that the kernel enforces. Zero means no limit.
#[derive(Debug, Clone, Copy, Default)]
pub struct Limits {
    pub dns_per_second: u32,
    pub connections_per_second: u32,
    pub kernel_connections: u32,
    pub bytes_per_second: u64,
}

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

/// Loads fresh programs with empty maps. An interface keeps its old program, and its maps,
/// until [`Programs::attach`] swaps it. So a restart has no unfiltered moment, and the layout of
/// the policy maps never has to be compatible with an older one.
///
/// Only the table of flows carries over, through `pins`, a directory on a BPF file system. With no
/// uplink, the programs are those for pods.
pub fn load(
    uplink_ifindex: Option<u32>,
    limits: Limits,
    pins: Option<&Path>,
) -> Result<(Datapath, Programs, Events), Error> {
    let object = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/filter.o"));
    let cookie = getrandom::u64().map_err(Error::during("draw a random number"))?;
    let mut loader = loader();
    if let Some(dir) = pins {
        for (map, pin) in flows::PINNED {
            loader.map_pin_path(map, dir.join(pin));
        }
    }
    let mut ebpf = loader
        // The programs read no kernel structures, so there is nothing to relocate.
        .btf(None)
        .override_global("uplink_ifindex", &uplink_ifindex.unwrap_or_default(), true)
        .override_global("turned_back", &cookie, true)
        .override_global("proxy_port", &PROXY_PORT, true)
        .override_global("dns_per_second", &limits.dns_per_second, true)
        .override_global("connections_per_second", &limits.connections_per_second, true)
        .override_global("kernel_connections", &limits.kernel_connections, true)
        .override_global("bytes_per_second", &limits.bytes_per_second, true)
        .load(object)
        .map_err(Error::during(
            "create the eBPF maps (this needs CONFIG_BPF_SYSCALL and CAP_BPF)",
        ))?;
    // A program refers to its maps by descriptor, so it must be loaded while they are all open.
    Programs::verify(&mut ebpf, uplink_ifindex.is_none())?;
    let datapath = Datapath::new(&mut ebpf)?;
    let events = Events::new(&mut ebpf)?;
    Ok((datapath, Programs::new(ebpf, limits.bytes_per_second > 0), events))
}

/// A new loader parses the kernel's whole BTF, even if it is then told to use none. That takes as
/// long as the verifier, so the loader is made on a thread that cannot see the file.
fn loader<'a>() -> aya::EbpfLoader<'a> {
    let make = || {
        // If this fails, the loader is only slower to make.
        let _ = unshare(CloneFlags::CLONE_FS).and_then(|()| chroot("/proc/self/fdinfo"));
        aya::EbpfLoader::new()
    };
    thread::scope(|scope| scope.spawn(make).join()).unwrap_or_else(|panic| resume_unwind(panic))
}

fn take_map<M>(ebpf: &mut aya::Ebpf, name: &str) -> Result<M, Error>
where
    M: TryFrom<aya::maps::Map, Error = aya::maps::MapError>,
{
    let map = ebpf.take_map(name).ok_or(name).map_err(Error::during("find an eBPF map"))?;
    M::try_from(map).map_err(Error::during("open an eBPF map"))
}
