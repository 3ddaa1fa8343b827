//! Network namespaces, held by descriptor.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    path::Path,
};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, setns, unshare},
    sys::statfs::{NSFS_MAGIC, fstatfs},
};

pub(super) const CURRENT: &str = "/proc/thread-self/ns/net";

#[derive(Debug)]
pub(crate) struct Namespace(OwnedFd);

/// On drop, returns the thread to the namespace that it came from.
struct RestoreNamespace(File);

impl Namespace {
    /// A new namespace that outlives this process, by being mounted at `path`.
    pub(crate) fn create(path: &Path) -> io::Result<Self> {
        File::create(path)?;
        let _restore = RestoreNamespace(File::open(CURRENT)?);
        unshare(CloneFlags::CLONE_NEWNET)?;
        mount(Some(CURRENT), path, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
        Ok(Self(File::open(CURRENT)?.into()))
    }

    /// Runs `work` in a new namespace, which ends with it.
    pub(super) fn enter_scratch<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _restore = RestoreNamespace(File::open(CURRENT)?);
        unshare(CloneFlags::CLONE_NEWNET)?;
        work()
    }

    /// The namespace mounted at `path`, unless a reboot has left only the mount point.
    pub(crate) fn open(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        (fstatfs(&file).ok()?.filesystem_type() == NSFS_MAGIC).then(|| Self(file.into()))
    }

    /// Runs `work` inside. Sockets that it opens stay there; it must not spawn a thread.
    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _restore = RestoreNamespace(File::open(CURRENT)?);
        setns(&self.0, CloneFlags::CLONE_NEWNET)?;
        work()
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl From<OwnedFd> for Namespace {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl Drop for RestoreNamespace {
    fn drop(&mut self) {
        if let Err(error) = setns(&self.0, CloneFlags::CLONE_NEWNET) {
            // A pool thread left behind would open later sockets in the wrong network.
            tracing::error!("cannot return to the node's network namespace: {error}");
            std::process::abort();
        }
    }
}

/// Sets a key under `net/` in the calling thread's namespace, unless it has that value already.
pub(crate) fn sysctl(key: &str, value: &str) -> io::Result<()> {
    if read_sysctl(key).is_ok_and(|current| current == value) {
        return Ok(());
    }
    fs::write(format!("/proc/sys/net/{key}"), value)
        .map_err(|error| io::Error::new(error.kind(), format!("set net/{key} to {value}: {error}")))
}

pub(crate) fn read_sysctl(key: &str) -> io::Result<String> {
    Ok(fs::read_to_string(format!("/proc/sys/net/{key}"))?.trim().to_owned())
}
