//! Tracks one sandbox's connections to the daemon, so that a policy change can revoke them.
//!
//! An allowed target is recorded under a lock, and only if the policy that allowed it is still in
//! force. A policy change takes that lock after it has published the new policy. So either the flow
//! is decided under the new policy, or the change finds the flow and decides it again. The vault is
//! published just before the policy, so the same holds for a request's secrets.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    sync::{Arc, OnceLock, Weak},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use sandgate_policies::RequestHead;
use tokio::{io::Interest, net::TcpStream};
use tokio_util::sync::CancellationToken;

use crate::{
    quota::limit_or_max,
    secrets::{Carried, Credential, ResolvedHeaders},
    shares::{Account, Claim, Cost, Exhausted},
    target::FlowTarget,
    upstream::{AbortHandle, AbortableStream},
};

/// An allowed request. It can be revoked for as long as this is held.
pub(crate) struct InFlightRequest {
    pub target: FlowTarget,
    pub head: Arc<RequestHead>,
    /// The credentials that may be injected. The request is revoked when one is no longer bound to
    /// it.
    pub credentials: Vec<Carried>,
    pub resolved: OnceLock<ResolvedHeaders>,
    progress: Mutex<Progress>,
}

enum Progress {
    Unsent,
    /// Written to this upstream connection.
    Sent(AbortHandle),
    Revoked,
}

pub(crate) struct Connections {
    limit: usize,
    account: Arc<Account>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: HashMap<u64, Entry>,
    /// The ids of the connections whose client has sent its FIN.
    half_closed: BTreeSet<u64>,
    last_id: u64,
    is_closed: bool,
}

struct Entry {
    target: Option<FlowTarget>,
    requests: Vec<Weak<InFlightRequest>>,
    revoked: CancellationToken,
    closed: CancellationToken,
}

/// Keeps a connection registered. Drop it after the connection's sockets.
pub(crate) struct ConnectionGuard {
    pub handle: ConnectionHandle,
    _claim: Claim,
}

/// Why a connection is not admitted. It displays as the flow log names it.
#[derive(Debug, thiserror::Error)]
pub(crate) enum OverLimit {
    #[error("quota: connections")]
    Quota,
    #[error(transparent)]
    Share(#[from] Exhausted),
}

/// Lets a connection's requests record what was allowed for them.
#[derive(Clone)]
pub(crate) struct ConnectionHandle {
    connections: Arc<Connections>,
    id: u64,
    revoked: CancellationToken,
}

/// Connections that have been told to close.
#[must_use]
pub(crate) struct ClosingConnections {
    clients: Vec<CancellationToken>,
    /// The upstream connections of their requests. Other tasks drive these, and may have more to
    /// send.
    upstreams: Vec<AbortableStream>,
}

impl Connections {
    /// Zero means no limit.
    pub(crate) fn new(limit: u32, account: Arc<Account>) -> Arc<Self> {
        Arc::new(Self { limit: limit_or_max(limit), account, state: Mutex::default() })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.state.lock().open.is_empty()
    }

    /// Whether the sandbox has used most of its quota.
    pub(super) fn is_nearly_full(&self) -> bool {
        self.state.lock().open.len() >= self.limit - self.limit / 8
    }

    /// Resets the oldest connections whose client has sent its FIN, and returns how many.
    ///
    /// A client that has given up looks the same as one that has half-closed and awaits its reply,
    /// for as long as nothing is sent to it. So such a connection stays until its room is needed.
    pub(super) fn evict_half_closed(&self, most: usize) -> usize {
        let State { open, half_closed, .. } = &mut *self.state.lock();
        let oldest = std::iter::from_fn(|| half_closed.pop_first()).take(most);
        oldest.filter_map(|id| open.get(&id)).map(|entry| entry.revoked.cancel()).count()
    }

    /// A connection that `takes_over` from an evicted one is admitted before that one has closed.
    /// A sandbox that is gone counts as being at its quota.
    pub(super) fn register(
        self: &Arc<Self>,
        takes_over: bool,
    ) -> Result<ConnectionGuard, OverLimit> {
        let mut state = self.state.lock();
        if state.is_closed || state.open.len() >= self.limit && !takes_over {
            return Err(OverLimit::Quota);
        }
        let _claim = match takes_over {
            true => self.account.overdraw(Cost::CONNECTION),
            false => self.account.claim(Cost::CONNECTION)?,
        };
        state.last_id += 1;
        let id = state.last_id;
        let revoked = CancellationToken::new();
        let entry = Entry {
            target: None,
            requests: Vec::new(),
            revoked: revoked.clone(),
            closed: CancellationToken::new(),
        };
        state.open.insert(id, entry);
        let handle = ConnectionHandle { connections: self.clone(), id, revoked };
        Ok(ConnectionGuard { handle, _claim })
    }

    /// Closes each connection that is denied, or that has a denied request in flight.
    pub(crate) fn revoke(
        &self,
        denies_target: impl Fn(&FlowTarget) -> bool,
        denies_request: impl Fn(&InFlightRequest) -> bool,
    ) -> ClosingConnections {
        let is_denied = |entry: &&Entry| {
            entry.target.as_ref().is_some_and(&denies_target)
                || entry.requests().any(|request| denies_request(&request))
        };
        ClosingConnections::of(self.state.lock().open.values().filter(is_denied))
    }

    /// Closes every connection, and registers no more.
    pub(crate) fn close_all(&self) -> ClosingConnections {
        let mut state = self.state.lock();
        state.is_closed = true;
        ClosingConnections::of(state.open.values())
    }
}

impl Entry {
    fn requests(&self) -> impl Iterator<Item = Arc<InFlightRequest>> {
        self.requests.iter().filter_map(Weak::upgrade)
    }
}

impl InFlightRequest {
    pub(crate) fn new(
        target: FlowTarget,
        head: Arc<RequestHead>,
        credentials: Vec<Carried>,
    ) -> Arc<Self> {
        let progress = Mutex::new(Progress::Unsent);
        Arc::new(Self { target, head, credentials, resolved: OnceLock::new(), progress })
    }

    pub(crate) fn carries(&self, credential: &Credential) -> bool {
        self.credentials.iter().any(|carried| carried.credential.is_version_of(credential))
    }

    /// Call it before a byte is written to `upstream`. False if the request has been revoked.
    pub(crate) fn mark_sent(&self, upstream: &AbortHandle) -> bool {
        let mut progress = self.progress.lock();
        if matches!(*progress, Progress::Revoked) {
            return false;
        }
        *progress = Progress::Sent(upstream.clone());
        true
    }

    pub(crate) fn is_unsent(&self) -> bool {
        matches!(*self.progress.lock(), Progress::Unsent)
    }

    pub(crate) fn is_revoked(&self) -> bool {
        matches!(*self.progress.lock(), Progress::Revoked)
    }

    /// Returns the upstream connection that the request was sent on.
    fn revoke(&self) -> Option<AbortableStream> {
        match std::mem::replace(&mut *self.progress.lock(), Progress::Revoked) {
            Progress::Sent(upstream) => upstream.upgrade(),
            Progress::Unsent | Progress::Revoked => None,
        }
    }
}

impl ConnectionHandle {
    /// Records what a policy has allowed, if that policy `is_current`. Otherwise returns false.
    pub(crate) fn record_allowed(
        &self,
        target: &FlowTarget,
        request: Option<&Arc<InFlightRequest>>,
        is_current: impl FnOnce() -> bool,
    ) -> bool {
        let mut state = self.connections.state.lock();
        if !is_current() {
            return false;
        }
        if let Some(entry) = state.open.get_mut(&self.id).filter(|_| !self.is_revoked()) {
            if entry.target.as_ref() != Some(target) {
                entry.target = Some(target.clone());
            }
            entry.requests.retain(|request| request.strong_count() > 0);
            if let Some(request) = request {
                entry.requests.push(Arc::downgrade(request));
            }
        } else if let Some(request) = request {
            // An HTTP/2 request's task can outlive its connection, where no change would find it.
            request.revoke();
        }
        true
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.revoked.is_cancelled()
    }

    /// Calls [`Self::mark_half_closed`] when that is so, and reads nothing. It never returns.
    pub(crate) async fn watch_for_fin(&self, client: &TcpStream) -> Infallible {
        // `PRIORITY` is woken by a FIN, and unlike `READABLE` not by data.
        let _ = client.ready(Interest::PRIORITY).await;
        self.mark_half_closed();
        std::future::pending().await
    }

    /// Notes that the client has sent its FIN, so that the connection may be evicted.
    pub(crate) fn mark_half_closed(&self) {
        let mut state = self.connections.state.lock();
        if state.open.contains_key(&self.id) {
            state.half_closed.insert(self.id);
        }
    }
}

impl ConnectionGuard {
    /// Runs `work` unless and until the connection is revoked.
    pub(crate) async fn unless_revoked<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.handle.revoked.run_until_cancelled(work).await
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        let mut state = self.handle.connections.state.lock();
        state.half_closed.remove(&self.handle.id);
        if let Some(entry) = state.open.remove(&self.handle.id) {
            entry.closed.cancel();
        }
    }
}

impl ClosingConnections {
    pub(crate) async fn wait(self) {
        for closed in &self.clients {
            closed.cancelled().await;
        }
    }

    fn of<'a>(entries: impl Iterator<Item = &'a Entry>) -> Self {
        let mut closing = Self { clients: Vec::new(), upstreams: Vec::new() };
        for entry in entries {
            closing.upstreams.extend(entry.requests().filter_map(|request| request.revoke()));
            closing.clients.push(entry.closed.clone());
            entry.revoked.cancel();
        }
        closing
    }
}

/// Upstreams are aborted last, so that a client gets a reset and not a 502 that blames its server.
impl Drop for ClosingConnections {
    fn drop(&mut self) {
        self.upstreams.iter().for_each(AbortableStream::abort);
    }
}
