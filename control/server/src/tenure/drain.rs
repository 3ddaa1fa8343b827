//! The end of a tenure: the connections that were open at a handover run to their end.

use std::{io, time::Duration};

use rustix::event::{PollFd, PollFlags, poll};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Listeners, Successor, out_of_order};
use crate::{handover::Request, sandbox::Leftovers};

pub struct Drain {
    successor: Successor,
    /// The request that began it, which is still to be answered.
    first: Option<Request>,
    is_successor_ready: bool,
    premises: Premises,
    leftovers: Leftovers,
    listeners: Listeners,
}

/// The configuration that the connections were admitted under, beyond each sandbox's terms.
pub(super) struct Premises {
    pub address_settings: String,
    pub keys: Vec<String>,
}

impl Drain {
    pub(super) fn new(
        successor: Successor,
        first: Request,
        premises: Premises,
        leftovers: Leftovers,
        listeners: Listeners,
    ) -> Self {
        Self {
            successor,
            first: Some(first),
            is_successor_ready: false,
            premises,
            leftovers,
            listeners,
        }
    }

    /// The pid of the process that has the node now.
    pub fn successor(&self) -> i32 {
        self.successor.pid
    }

    /// Resolves when that process has ended.
    pub fn successor_ended(&self) -> io::Result<impl Future<Output = ()> + use<>> {
        let pidfd = self.successor.pidfd.try_clone()?;
        let wait = move || while poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], None).is_err() {};
        Ok(async { drop(tokio::task::spawn_blocking(wait).await) })
    }

    /// Returns when the last connection has ended, or has been closed. That is at `limit`, at `stop`,
    /// or as soon as no process is there to say what is allowed.
    ///
    /// `on_ready` is called with true once the new process serves, and its configuration is in force
    /// here too. It is called with false if that process fails first.
    pub async fn run(
        mut self,
        limit: Duration,
        stop: &CancellationToken,
        on_ready: impl AsyncFnOnce(bool),
    ) {
        let mut on_ready = Some(on_ready);
        tracing::info!(pid = self.successor.pid, "the new process has the node; draining");
        let outcome = stop.run_until_cancelled(timeout(limit, self.follow(&mut on_ready))).await;
        let has_successor_failed = matches!(outcome, Some(Ok(Err(_)))) && !self.is_successor_ready;
        let cause = match outcome {
            Some(Ok(Ok(()))) => None,
            Some(Ok(Err(error))) => Some(error.to_string()),
            Some(Err(_)) => Some("[server] drain_timeout has passed".into()),
            None => Some("this process was told to stop".into()),
        };
        match cause {
            Some(cause) => {
                tracing::warn!("closing the connections from before the upgrade: {cause}")
            }
            None => tracing::info!("the connections from before the upgrade have ended"),
        }
        // The channel goes last. Its end tells the other process that nothing is left to revoke.
        self.leftovers.disconnect().await;
        self.listeners.abort().await;
        drop(self.successor);
        if let Some(on_ready) = on_ready {
            on_ready(!has_successor_failed).await;
        }
        self.leftovers.finish().await;
    }

    async fn follow(&mut self, on_ready: &mut Option<impl AsyncFnOnce(bool)>) -> io::Result<()> {
        let channel = &mut self.successor.channel;
        let mut has_new_addresses = false;
        while !(self.leftovers.is_empty() && self.listeners.are_done() && on_ready.is_none()) {
            let request = match self.first.take() {
                Some(request) => request,
                None => channel.receive().await?.0,
            };
            match request {
                Request::Drain { address_settings } => {
                    has_new_addresses = address_settings != self.premises.address_settings;
                    if has_new_addresses {
                        self.leftovers.disconnect().await;
                    }
                    channel.send(&(), &[]).await?;
                }
                Request::Ready { keys } => {
                    self.is_successor_ready = true;
                    if has_new_addresses {
                        let cause = "[egress] internal or allow_internal has changed";
                        return Err(io::Error::other(cause));
                    }
                    if !self.premises.keys.iter().all(|key| keys.contains(key)) {
                        return Err(io::Error::other(
                            "an API key or a signing key has been removed",
                        ));
                    }
                    channel.send(&(), &[]).await?;
                    if let Some(on_ready) = on_ready.take() {
                        on_ready(true).await;
                    }
                }
                Request::Open => channel.send(&self.leftovers.survey().await, &[]).await?,
                Request::Changed { sandbox, terms } => {
                    self.leftovers.apply(&sandbox, terms).await;
                    channel.send(&(), &[]).await?;
                }
                Request::Begin | Request::ReleaseEdge => return Err(out_of_order()),
            }
        }
        Ok(())
    }
}
