//! The capabilities that the server keeps. It needs no others even to start. A reload cannot regain
//! one, so a release that adds to these has a restart as its upgrade step.

use anyhow::Context;
use rustix::{
    io::Errno,
    thread::{
        CapabilitySet as Set, CapabilitySets, capabilities, remove_capability_from_bounding_set,
        set_capabilities,
    },
};

use crate::config::Config;

/// Links, eBPF programs, resets, mounts, the namespaces and files of sandboxes, and the lease that
/// shows whether a policy file is still being written.
const OWN: Set = Set::NET_ADMIN
    .union(Set::LEASE)
    .union(Set::NET_RAW)
    .union(Set::SYS_ADMIN)
    .union(Set::SYS_CHROOT)
    .union(Set::SYS_PTRACE)
    .union(Set::CHOWN)
    .union(Set::DAC_OVERRIDE)
    .union(Set::FOWNER)
    .union(Set::FSETID)
    .union(Set::NET_BIND_SERVICE);

/// What runc needs or hands on to a sandbox, and what unpacking an image takes. Without
/// `DAC_READ_SEARCH`, overlayfs changes a file's inode number at its first write.
const LOCAL_RUNTIME: Set = Set::KILL
    .union(Set::SETUID)
    .union(Set::SETGID)
    .union(Set::SETPCAP)
    .union(Set::SETFCAP)
    .union(Set::MKNOD)
    .union(Set::DAC_READ_SEARCH);

/// Each thread has its own capabilities, so call this before there is a second.
pub(crate) fn shed(config: &Config) -> anyhow::Result<()> {
    let is_local = config.docker.is_none();
    let kept = if is_local { OWN | LOCAL_RUNTIME } else { OWN };
    // A program that root runs gets the whole bounding set, and only runc's needs are known.
    let is_known = !is_local || config.local.program.ends_with("runc");
    keep_only(kept, is_known).context("cannot drop capabilities")
}

fn keep_only(kept: Set, bound_too: bool) -> rustix::io::Result<()> {
    let held = capabilities(None)?;
    if bound_too && held.effective.contains(Set::SETPCAP) {
        // By number, so that those of a newer kernel go too.
        for capability in (0..u64::BITS).map(|bit| Set::from_bits_retain(1 << bit)) {
            if !kept.contains(capability) {
                match remove_capability_from_bounding_set(capability) {
                    Err(Errno::INVAL) => break,
                    removed => removed?,
                }
            }
        }
    }
    let sets = CapabilitySets {
        effective: held.effective & kept,
        permitted: held.permitted & kept,
        inheritable: held.inheritable & kept,
    };
    set_capabilities(None, sets)
}
