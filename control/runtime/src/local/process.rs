//! A sandbox's PID 1, held by a pidfd so that a reused pid can never be mistaken for it.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::OnceLock,
};

use parking_lot::Mutex;
use rustix::{
    io::Errno,
    process::{
        Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
    },
};
use tokio::io::{Interest, unix::AsyncFd};

use super::cgroup::Cgroup;
use crate::{Cause, Exit};

const KILLED: u8 = 128 + 9;

pub(super) struct Process {
    pub pid: i32,
    pidfd: AsyncFd<OwnedFd>,
    cgroup: Cgroup,
    /// The count at the last two calls of [`Self::note_survival`], the older first.
    oom_kills: Mutex<[u64; 2]>,
    exit: OnceLock<Exit>,
}

impl Process {
    pub(super) fn open(pid: i32, cgroup: Cgroup) -> io::Result<Self> {
        let pidfd = watch(pid)?;
        let oom_kills = Mutex::new([0; 2]);
        Ok(Self { pid, pidfd, cgroup, oom_kills, exit: OnceLock::new() })
    }

    /// An OCI runtime may start helpers, as gVisor does. They become our children too, and it
    /// cannot delete the sandbox while they are zombies.
    pub(super) fn reap_helpers(&self) {
        for helper in self.cgroup.pids().into_iter().filter(|&pid| pid != self.pid).flat_map(watch)
        {
            tokio::spawn(async move {
                if helper.readable().await.is_ok() {
                    let how = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
                    let _ = waitid(WaitId::PidFd(helper.as_fd()), how);
                }
            });
        }
    }

    /// The kernel counts its victims and does not name them. One that the entrypoint has outlived
    /// for a while was some command, and must not be taken for the cause of a later end.
    pub(super) fn note_survival(&self) {
        let now = self.cgroup.oom_kills();
        let mut counts = self.oom_kills.lock();
        *counts = [counts[1], now];
    }

    /// For one that is found running: it has outlived every kill so far.
    pub(super) fn note_survival_until_now(&self) {
        *self.oom_kills.lock() = [self.cgroup.oom_kills(); 2];
    }

    /// Succeeds if the process has ended.
    pub(super) fn signal(&self, signal: Signal) -> io::Result<()> {
        match pidfd_send_signal(&self.pidfd, signal) {
            Err(Errno::SRCH) => Ok(()),
            sent => Ok(sent?),
        }
    }

    /// PID 1 is the last of its namespace to end, so nothing of the sandbox runs after this.
    pub(super) async fn wait(&self) -> Exit {
        if self.pidfd.readable().await.is_err() {
            // The runtime is shutting down, which says nothing about the process.
            return std::future::pending().await;
        }
        *self.exit.get_or_init(|| {
            let status =
                waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED).ok().flatten();
            let code = status.and_then(|status| {
                status.exit_status().or(status.terminating_signal().map(|n| 128 + n))
            });
            let code = code.map(|code| code as u8);
            // execd outlives a killed entrypoint, and passes its status on.
            let killed = code.is_none_or(|code| code == KILLED);
            let starved = killed && self.cgroup.oom_kills() > self.oom_kills.lock()[0];
            Exit { code, cause: if starved { Cause::OutOfMemory } else { Cause::Ended } }
        })
    }
}

pub(crate) fn watch(pid: i32) -> io::Result<AsyncFd<OwnedFd>> {
    let pidfd = pidfd_open(Pid::from_raw(pid).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
    #[allow(unsafe_code)]
    // SAFETY: the `AsyncFd` owns the descriptor, and nothing replaces it.
    let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?;
    Ok(pidfd)
}
