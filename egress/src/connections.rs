//! The connections that the daemon holds for one sandbox.
//!
//! A connection records its claim and is judged under one lock, and a policy change takes that
//! lock after it has published the policy. So either the new policy judges the claim, or the
//! change finds the claim and judges it. None slips between the two.

use std::{net::SocketAddr, sync::Arc};

use foldhash::HashMap;
use parking_lot::Mutex;
use sandgate_policies::{Host, Protocol};
use tokio_util::sync::CancellationToken;

/// Where a connection leads, and under what name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Claim {
    pub host: Option<Host>,
    pub destination: SocketAddr,
    pub protocol: Protocol,
    /// We see its requests.
    pub inspected: bool,
}

#[derive(Debug)]
pub(crate) struct Connections {
    limit: usize,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    open: HashMap<u64, Entry>,
    last_id: u64,
    sealed: bool,
}

#[derive(Debug)]
struct Entry {
    claim: Option<Claim>,
    revoked: CancellationToken,
    closed: CancellationToken,
}

/// One connection's place in the list. Drop it after its sockets.
pub(crate) struct Ticket {
    pub pass: Pass,
    revoked: CancellationToken,
}

/// The right to make claims for a connection, which its requests share.
#[derive(Clone)]
pub(crate) struct Pass {
    connections: Arc<Connections>,
    id: u64,
}

/// Connections that have been told to close.
#[must_use]
pub(crate) struct Closing(Vec<CancellationToken>);

impl Connections {
    /// Zero means no limit.
    pub(crate) fn new(limit: u32) -> Arc<Self> {
        let limit = if limit == 0 { usize::MAX } else { limit as usize };
        Arc::new(Self { limit, state: Mutex::default() })
    }

    /// `None` if the sandbox is at its quota, or gone.
    pub(crate) fn admit(self: &Arc<Self>) -> Option<Ticket> {
        let mut state = self.state.lock();
        if state.sealed || state.open.len() >= self.limit {
            return None;
        }
        state.last_id += 1;
        let (id, revoked) = (state.last_id, CancellationToken::new());
        state.open.insert(
            id,
            Entry { claim: None, revoked: revoked.clone(), closed: CancellationToken::new() },
        );
        Some(Ticket { pass: Pass { connections: self.clone(), id }, revoked })
    }

    pub(crate) fn revoke(&self, denied: impl Fn(&Claim) -> bool) -> Closing {
        Closing::of(
            self.state
                .lock()
                .open
                .values()
                .filter(|entry| entry.claim.as_ref().is_some_and(&denied)),
        )
    }

    /// Closes every connection, and admits no more.
    pub(crate) fn seal(&self) -> Closing {
        let mut state = self.state.lock();
        state.sealed = true;
        Closing::of(state.open.values())
    }
}

impl Pass {
    /// Records `claim`, and runs `judge` before any policy change can look at the list again.
    pub(crate) fn claim<T>(&self, claim: Claim, judge: impl FnOnce() -> T) -> T {
        let mut state = self.connections.state.lock();
        if let Some(entry) = state.open.get_mut(&self.id) {
            entry.claim = Some(claim);
        }
        judge()
    }
}

impl Ticket {
    /// Runs `work` unless and until the connection is revoked.
    pub(crate) async fn unless_revoked<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.revoked.run_until_cancelled(work).await
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(entry) = self.pass.connections.state.lock().open.remove(&self.pass.id) {
            entry.closed.cancel();
        }
    }
}

impl Closing {
    pub(crate) async fn wait(self) {
        for closed in self.0 {
            closed.cancelled().await;
        }
    }

    fn of<'a>(entries: impl Iterator<Item = &'a Entry>) -> Self {
        Self(
            entries
                .inspect(|entry| entry.revoked.cancel())
                .map(|entry| entry.closed.clone())
                .collect(),
        )
    }
}
