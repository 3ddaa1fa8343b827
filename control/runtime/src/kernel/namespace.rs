//! Creates and enters namespaces on short-lived threads.

use std::{fs::File, io, os::fd::OwnedFd};

use nix::sched::{CloneFlags, unshare};

pub(crate) fn new_network() -> io::Result<OwnedFd> {
    on_own_thread(|| {
        unshare(CloneFlags::CLONE_NEWNET)?;
        Ok(File::open("/proc/thread-self/ns/net")?.into())
    })
}

/// Runs `work`, which enters a namespace, on a new thread. The thread ends with it, so no other
/// code ever runs in that namespace.
pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
