//! The connections that the daemon holds for one sandbox.
//!
//! A claim is recorded under a lock, and only if the policy that allowed it is still in force. A
//! policy change takes that lock after it has published the policy. So either the new policy
//! judges the claim, or the change finds the claim and judges it. None slips between the two.
//! The vault is published just before the policy, so the same holds for a request's secrets.

use std::{
    net::SocketAddr,
    sync::{Arc, Weak},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use sandgate_policies::{Host, Protocol, RequestHead};
use tokio_util::sync::CancellationToken;

use crate::{
    Credential,
    abortable::{AbortHandle, AbortableStream},
};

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
pub(crate) struct Underway {
    pub claim: Claim,
    pub head: Arc<RequestHead>,
    /// Those that it may be given. It is revoked when one of them is no longer bound to it.
    pub credentials: Vec<Arc<Credential>>,
    progress: Mutex<Progress>,
}

enum Progress {
    Unsent,
    /// On this connection to its origin.
    Sent(AbortHandle),
    Revoked,
}

pub(crate) struct Connections {
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: HashMap<u64, Entry>,
    last_id: u64,
    sealed: bool,
}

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
pub(crate) struct Closing {
    clients: Vec<CancellationToken>,
    /// Those that carry their requests. Other tasks drive them, and may have more queued to send.
    origins: Vec<AbortableStream>,
}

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
    pub(crate) fn revoke(
        &self,
        denies_claim: impl Fn(&Claim) -> bool,
        denies_request: impl Fn(&Underway) -> bool,
    ) -> Closing {
        let is_denied = |entry: &&Entry| {
            entry.claim.as_ref().is_some_and(&denies_claim)
                || entry.requests().any(|request| denies_request(&request))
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

impl Entry {
    fn requests(&self) -> impl Iterator<Item = Arc<Underway>> {
        self.requests.iter().filter_map(Weak::upgrade)
    }
}

impl Underway {
    pub(crate) fn new(
        claim: Claim,
        head: Arc<RequestHead>,
        credentials: Vec<Arc<Credential>>,
    ) -> Arc<Self> {
        Arc::new(Self { claim, head, credentials, progress: Mutex::new(Progress::Unsent) })
    }

    pub(crate) fn carries(&self, credential: &Credential) -> bool {
        self.credentials.iter().any(|carried| carried.is_version_of(credential))
    }

    /// Call it before a byte is written to `origin`. False if the request has been revoked.
    pub(crate) fn send_on(&self, origin: &AbortHandle) -> bool {
        let mut progress = self.progress.lock();
        if matches!(*progress, Progress::Revoked) {
            return false;
        }
        *progress = Progress::Sent(origin.clone());
        true
    }

    pub(crate) fn is_unsent(&self) -> bool {
        matches!(*self.progress.lock(), Progress::Unsent)
    }

    pub(crate) fn is_revoked(&self) -> bool {
        matches!(*self.progress.lock(), Progress::Revoked)
    }

    /// Returns the connection that it was sent on.
    fn revoke(&self) -> Option<AbortableStream> {
        match std::mem::replace(&mut *self.progress.lock(), Progress::Revoked) {
            Progress::Sent(origin) => origin.upgrade(),
            Progress::Unsent | Progress::Revoked => None,
        }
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
        if let Some(entry) = state.open.get_mut(&self.id).filter(|_| !self.is_revoked()) {
            if entry.claim.as_ref() != Some(claim) {
                entry.claim = Some(claim.clone());
            }
            entry.requests.retain(|request| request.strong_count() > 0);
            entry.requests.extend(request.map(Arc::downgrade));
        } else if let Some(request) = request {
            // An HTTP/2 request's task can outlive its connection, where no change would find it.
            request.revoke();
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
        for closed in &self.clients {
            closed.cancelled().await;
        }
    }

    fn of<'a>(entries: impl Iterator<Item = &'a Entry>) -> Self {
        let mut closing = Self { clients: Vec::new(), origins: Vec::new() };
        for entry in entries {
            closing.origins.extend(entry.requests().filter_map(|request| request.revoke()));
            closing.clients.push(entry.closed.clone());
            entry.revoked.cancel();
        }
        closing
    }
}

/// Origins go last, so that a client gets a reset and not a 502 that blames its origin.
impl Drop for Closing {
    fn drop(&mut self) {
        self.origins.iter().for_each(AbortableStream::abort);
    }
}
