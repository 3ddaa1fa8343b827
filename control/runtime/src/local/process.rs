//! A sandbox's PID 1, held by a pidfd so that a reused pid can never be mistaken for it.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::OnceLock,
};

use rustix::{
    io::Errno,
    process::{
        Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
    },
};
use tokio::io::{Interest, unix::AsyncFd};

use crate::Exit;

pub(super) struct Process {
    pidfd: AsyncFd<OwnedFd>,
    exit: OnceLock<Exit>,
}

impl Process {
    pub(super) fn open(pid: i32) -> io::Result<Self> {
        let pidfd = pidfd_open(Pid::from_raw(pid).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        #[allow(unsafe_code)]
        // SAFETY: the `AsyncFd` owns the descriptor, and nothing replaces it.
        let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?;
        Ok(Self { pidfd, exit: OnceLock::new() })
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
            Exit { code: code.map(|code| code as u8), ..Exit::default() }
        })
    }
}
