//! The duties of PID 1: start the entrypoint, pass signals on to it, and end when it does.

use std::io::{self, IsTerminal};
use std::process::Command;

use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, getpgrp, tcsetpgrp};
use tokio::signal::unix::{SignalKind, signal};

use crate::process::{Child, Exit, Placement, Reaper};

const FORWARDED: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGWINCH,
];

pub(crate) struct Init {
    reaper: Reaper,
    signals: SelectAll<BoxStream<'static, Signal>>,
    on_terminal: bool,
}

impl Init {
    /// Signals are caught from here on, so one that comes while the entrypoint starts reaches it.
    pub(crate) fn new() -> io::Result<Self> {
        // Keeps processes of the same user from tracing execd or taking its connections.
        prctl::set_dumpable(false)?;
        let reaper = Reaper::start()?;
        let signals = FORWARDED.into_iter().chain([Signal::SIGCHLD]).map(catch);
        let signals = signals.collect::<io::Result<_>>()?;
        // This replaces whatever mask was inherited. SIGTTOU would stop execd for touching the
        // terminal once the entrypoint has it, and SIGXFSZ would kill it for a large upload.
        (Signal::SIGTTOU | Signal::SIGXFSZ).thread_set_mask()?;
        Ok(Self { reaper, signals, on_terminal: io::stdin().is_terminal() })
    }

    pub(crate) fn reaper(&self) -> Reaper {
        self.reaper.clone()
    }

    /// Waits for `start` while there is no entrypoint to pass signals to. If a terminating signal
    /// comes first, returns the code for execd to exit with.
    pub(crate) async fn hold<T>(&mut self, start: impl Future<Output = T>) -> Result<T, u8> {
        use Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
        tokio::pin!(start);
        loop {
            tokio::select! {
                biased;
                started = &mut start => return Ok(started),
                Some(signal) = self.signals.next() => {
                    if matches!(signal, SIGHUP | SIGINT | SIGQUIT | SIGTERM) {
                        return Err(Exit::Signal(signal as u8).code());
                    }
                }
            }
        }
    }

    /// Returns the code for execd to exit with.
    pub(crate) async fn wait(mut self, mut entrypoint: Child) -> u8 {
        let pid = entrypoint.pid();
        loop {
            tokio::select! {
                // The exit comes first: once reaped, the pid may be someone else's.
                biased;
                exit = entrypoint.wait() => return exit.code(),
                Some(signal) = self.signals.next() => match signal {
                    Signal::SIGCHLD if self.on_terminal => undo_suspend(pid),
                    Signal::SIGCHLD => {}
                    signal => _ = kill(pid, signal),
                },
            }
        }
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        if self.on_terminal {
            // This fails when execd's group lies outside its pid namespace. Whoever started it
            // must then take the terminal back.
            let _ = tcsetpgrp(io::stdin(), getpgrp());
        }
    }
}

pub(crate) fn spawn(reaper: &Reaper, entrypoint: Command) -> io::Result<Child> {
    let on_terminal = io::stdin().is_terminal();
    let placement = if on_terminal { Placement::ForegroundGroup } else { Placement::Group };
    reaper.spawn(entrypoint, placement, None)
}

fn catch(which: Signal) -> io::Result<BoxStream<'static, Signal>> {
    let mut caught = signal(SignalKind::from_raw(which as i32))?;
    Ok(stream::poll_fn(move |cx| caught.poll_recv(cx)).map(move |()| which).boxed())
}

/// No shell stands above the entrypoint to resume it, so Ctrl-Z would leave the terminal dead.
fn undo_suspend(entrypoint: Pid) {
    // Without WEXITED this cannot take an exit status from the reaper.
    let status = waitid(Id::Pid(entrypoint), WaitPidFlag::WSTOPPED | WaitPidFlag::WNOHANG);
    if let Ok(WaitStatus::Stopped(_, Signal::SIGTSTP)) = status {
        let _ = killpg(entrypoint, Signal::SIGCONT);
    }
}
