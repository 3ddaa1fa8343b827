//! The connections that the daemon holds for one sandbox.
//!
//! A claim is recorded under a lock, and only if the policy that allowed it is still in force. A
//! policy change takes that lock after it has published the policy. So either the new policy
//! judges the claim, or the change finds the claim and judges it. None slips between the two.

use std::{
    net::SocketAddr,
    sync::{Arc, Weak},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use sandgate_policies::{Host, Protocol, Request};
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

/// A request that was allowed. It is under way, and can be revoked, for as long as this is held.
#[derive(Debug)]
pub(crate) struct Underway {
    pub claim: Claim,
    method: String,
    path: String,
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
    requests: Vec<Weak<Underway>>,
    revoked: CancellationToken,
    closed: CancellationToken,
}

/// One connection's place in the list. Drop it after its sockets.
pub(crate) struct Ticket {
    pub pass: Pass,
}

/// The right to make claims for a connection, which its requests share.
#[derive(Clone)]
pub(crate) struct Pass {
    connections: Arc<Connections>,
    id: u64,
    revoked: CancellationToken,
}

/// Connections that have been told to close.
#[must_use]
pub(crate) struct Closing(Vec<CancellationToken>);

impl Connections {
    /// Zero means no limit.
    pub(crate) fn new(limit: u32) -> Arc<Self> {
        Arc::new(Self { limit: crate::quota::most(limit), state: Mutex::default() })
    }

    /// `None` if the sandbox is at its quota, or gone.
    pub(crate) fn admit(self: &Arc<Self>) -> Option<Ticket> {
        let mut state = self.state.lock();
        if state.sealed || state.open.len() >= self.limit {
            return None;
        }
        state.last_id += 1;
        let (id, revoked) = (state.last_id, CancellationToken::new());
        let entry = Entry {
            claim: None,
            requests: Vec::new(),
            revoked: revoked.clone(),
            closed: CancellationToken::new(),
        };
        state.open.insert(id, entry);
        Some(Ticket { pass: Pass { connections: self.clone(), id, revoked } })
    }

    /// Closes each connection that is denied, or that has a denied request under way.
    pub(crate) fn revoke(&self, denied: impl Fn(&Claim, Option<Request>) -> bool) -> Closing {
        let is_denied = |entry: &&Entry| {
            entry.claim.as_ref().is_some_and(|claim| denied(claim, None))
                || (entry.requests.iter().filter_map(Weak::upgrade))
                    .any(|request| denied(&request.claim, Some(request.line())))
        };
        Closing::of(self.state.lock().open.values().filter(is_denied))
    }

    /// Closes every connection, and admits no more.
    pub(crate) fn seal(&self) -> Closing {
        let mut state = self.state.lock();
        state.sealed = true;
        Closing::of(state.open.values())
    }
}

impl Underway {
    pub(crate) fn new(claim: Claim, line: Request) -> Arc<Self> {
        Arc::new(Self { claim, method: line.method.to_owned(), path: line.path.to_owned() })
    }

    pub(crate) fn line(&self) -> Request<'_> {
        Request { method: &self.method, path: &self.path }
    }
}

impl Pass {
    /// Records what a policy has allowed, if that policy `is_current`. Otherwise returns false.
    pub(crate) fn claim(
        &self,
        claim: &Claim,
        request: Option<&Arc<Underway>>,
        is_current: impl FnOnce() -> bool,
    ) -> bool {
        let mut state = self.connections.state.lock();
        if !is_current() {
            return false;
        }
        if let Some(entry) = state.open.get_mut(&self.id) {
            if entry.claim.as_ref() != Some(claim) {
                entry.claim = Some(claim.clone());
            }
            entry.requests.retain(|request| request.strong_count() > 0);
            entry.requests.extend(request.map(Arc::downgrade));
        }
        true
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.revoked.is_cancelled()
    }
}

impl Ticket {
    /// Runs `work` unless and until the connection is revoked.
    pub(crate) async fn unless_revoked<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.pass.revoked.run_until_cancelled(work).await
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
