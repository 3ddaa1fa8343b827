//! A process's time in charge of a node. It serves its listeners until it is stopped, or until
//! another process takes over by the steps in `handover`.

mod drain;
mod listeners;

use std::{
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

pub use drain::Drain;
use drain::Premises;
pub use listeners::Listeners;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use tokio::{net::UnixListener, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    error::{Error, chain},
    handover::{Begun, Channel, Request, RootSocket, SOCKET, kill},
    sandbox::{Leftovers, Lifecycle},
};

/// How long a handover waits for pulls, snapshots and the like. The node serves as usual meanwhile.
const QUIET_TIMEOUT: Duration = Duration::from_secs(300);
/// How long new connections first wait for the last changes. Each further try doubles it.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const MAX_PAUSE: Duration = Duration::from_secs(16);
/// How long the new process has for each of its steps.
const STEP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Tenure {
    lifecycle: Arc<Lifecycle>,
    lock: File,
    socket: UnixListener,
    listeners: Listeners,
    /// A digest of each key that admits a client.
    keys: Vec<String>,
    /// Whether a handover has got as far as [`Lifecycle::hold_still`].
    is_still: bool,
}

struct Successor {
    pid: i32,
    pidfd: OwnedFd,
    channel: Channel,
}

impl Tenure {
    /// Starts to serve. `lock` is the lock on `dir`, and `api_keys` are the operator's.
    pub fn begin(
        lifecycle: Arc<Lifecycle>,
        (dir, lock): (PathBuf, File),
        mut listeners: Listeners,
        api_keys: &[&str],
    ) -> io::Result<Self> {
        let socket = SOCKET.listen(&dir)?;
        listeners.open()?;
        let keys = lifecycle.key_digests(api_keys);
        Ok(Self { lifecycle, lock, socket, listeners, keys, is_still: false })
    }

    /// Returns `None` once the lifecycle has stopped, or else the connections that a handover has left.
    /// Before either, `end_work` ends whatever else calls the lifecycle.
    pub async fn run(
        mut self,
        stop: &CancellationToken,
        end_work: impl AsyncFnOnce(),
    ) -> Result<Option<Drain>, Error> {
        self.lifecycle.predecessors.report_ready(self.keys.clone()).await;
        while let Some(successor) = stop.run_until_cancelled(self.accept()).await {
            let mut successor = match successor {
                Ok(successor) => successor,
                Err(error) => {
                    tracing::warn!("cannot hear a process that wants to take over: {error}");
                    tokio::time::sleep(FIRST_PAUSE).await;
                    continue;
                }
            };
            tracing::info!(pid = successor.pid, "handing over to a new process");
            let handed = stop.run_until_cancelled(self.hand_over(&mut successor.channel)).await;
            let cause = match handed {
                Some(Ok(request)) => {
                    self.listeners.close();
                    end_work().await;
                    let leftovers = Leftovers::of(self.lifecycle.clone()).await;
                    let address_settings = self.lifecycle.node.egress.address_settings();
                    let own = Premises { address_settings, keys: self.keys };
                    return Ok(Some(Drain::new(
                        successor,
                        request,
                        own,
                        leftovers,
                        self.listeners,
                    )));
                }
                Some(Err(error)) => chain(&error),
                None => "the server is stopping".into(),
            };
            tracing::error!("the upgrade has failed, and this process keeps the node: {cause}");
            self.take_back(successor).await?;
        }
        self.listeners.stop().await;
        end_work().await;
        self.lifecycle.stop().await.map(|()| None)
    }

    async fn accept(&self) -> io::Result<Successor> {
        let (stream, _) = self.socket.accept().await?;
        let pid = RootSocket::check_peer(&stream)?;
        let process = Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Successor {
            pid,
            pidfd: pidfd_open(process, PidfdFlags::empty())?,
            channel: Channel(stream),
        })
    }

    /// Returns the request to drain, unanswered.
    async fn hand_over(&mut self, channel: &mut Channel) -> io::Result<Request> {
        let Request::Begin = next(channel).await? else { return Err(out_of_order()) };
        let Ok(quiet) = timeout(QUIET_TIMEOUT, self.find_quiet()).await else {
            let cause =
                "a change, such as a pull or a snapshot, is still under way after 5 minutes";
            channel.send(&Err::<Begun, _>(cause), &[]).await?;
            return Err(io::Error::other(cause));
        };
        quiet?;
        self.is_still = true;
        self.lifecycle.hold_still().await;

        let own = pidfd_open(getpid(), PidfdFlags::empty())?;
        let earlier = self.lifecycle.predecessors.descriptors().await?;
        let mut descriptors = vec![self.lock.as_fd(), own.as_fd()];
        descriptors.extend(self.listeners.descriptors());
        let begun = Begun { listeners: descriptors.len() - 2 };
        descriptors.extend(earlier.iter().map(AsFd::as_fd));
        channel.send(&Ok::<_, ()>(begun), &descriptors).await?;

        let Request::ReleaseEdge = next(channel).await? else { return Err(out_of_order()) };
        let sockets = self.lifecycle.node.egress.release_sockets().await?;
        channel.send(&(), &Vec::from_iter(sockets.iter().map(AsFd::as_fd))).await?;

        let request @ Request::Drain { .. } = next(channel).await? else {
            return Err(out_of_order());
        };
        Ok(request)
    }

    /// Shuts the gate, with the listeners paused so that no request is left waiting at it. They are
    /// paused only when the changes under way are likely to be short.
    async fn find_quiet(&mut self) -> io::Result<()> {
        self.lifecycle.wind_down().await;
        let gate = &self.lifecycle.gate;
        let mut pause = FIRST_PAUSE;
        loop {
            gate.catch_up().await;
            self.listeners.pause().await;
            if timeout(pause, gate.shut()).await.is_ok() {
                return Ok(());
            }
            self.listeners.open()?;
            pause = MAX_PAUSE.min(pause * 2);
        }
    }

    async fn take_back(&mut self, successor: Successor) -> Result<(), Error> {
        if std::mem::take(&mut self.is_still) {
            kill(successor.pidfd).await;
            self.lifecycle.take_back().await?;
        }
        self.lifecycle.gate.open();
        self.lifecycle.pools.start_filling();
        self.listeners.open().map_err(Error::Listen)
    }
}

async fn next(channel: &mut Channel) -> io::Result<Request> {
    let late = |_| io::Error::other("the new process has made no progress for a minute");
    Ok(timeout(STEP_TIMEOUT, channel.receive()).await.map_err(late)??.0)
}

fn out_of_order() -> io::Error {
    io::Error::other("the new process has skipped a step")
}
