//! Admits a sandbox's connections and queries within its shares, and makes room when it runs short.

use std::{fmt::Display, net::SocketAddr, sync::Arc};

use sandgate_policies::Verdict;
use tokio::{net::TcpStream, sync::Semaphore};

use super::{
    Sandbox,
    connections::{ConnectionGuard, ConnectionHandle, OverLimit},
};
use crate::{
    flowlog::{FlowRecord, Kind},
    shares::{Claim, Cost, Exhausted, Permit},
};

/// More than one, so that a sandbox which is over its limits comes back within them.
const EVICTIONS_AT_ONCE: usize = 2;
const EVICTED: &str = "quota: half-closed connections";

impl Sandbox {
    /// Claims from the sandbox's shares, for a connection or a query that it has asked for.
    pub(crate) fn claim(&self, cost: Cost) -> Result<Claim, Exhausted> {
        let takes_over = self.account.is_running_short() && self.make_room();
        // What was evicted may have cost less, so the overdraft is bounded.
        if takes_over && !self.account.is_overdrawn() {
            Ok(self.account.overdraw(cost))
        } else {
            self.account.claim(cost)
        }
    }

    /// Takes a place in `quota`, which counts a kind of connection, and claims what that costs.
    pub(crate) fn admit(&self, quota: &Arc<Semaphore>, cost: Cost) -> Result<Permit, OverLimit> {
        let place = quota.clone().try_acquire_owned().map_err(|_| OverLimit::Quota)?;
        Ok((place, self.claim(cost)?))
    }

    /// Waits until a new connection may begin its work.
    ///
    /// Only a few of a sandbox's begin in each round of the scheduler. So one that connects faster
    /// than it can be served waits in a queue of its own, and not in front of its neighbours.
    pub(crate) async fn take_turn(&self, client: &TcpStream, handle: &ConnectionHandle) {
        let _turn = tokio::select! {
            biased;
            turn = self.limits.starts.acquire() => turn,
            never = handle.watch_for_fin(client) => match never {},
        };
        tokio::task::yield_now().await;
    }

    /// Logs that a connection was refused or reset, because of a quota or a share.
    pub(crate) fn record_refusal(&self, destination: Option<SocketAddr>, limit: impl Display) {
        self.sink.record(&FlowRecord {
            address: destination.map(|to| to.ip()),
            port: destination.map(|to| to.port()),
            ..FlowRecord::new(&self.id, Kind::Tcp, Verdict::deny(&limit.to_string()))
        });
    }

    pub(super) fn admit_connection(&self) -> Result<ConnectionGuard, OverLimit> {
        self.account.shares.activity.notify_one();
        let is_short = self.connections.is_nearly_full() || self.account.is_running_short();
        self.connections.register(is_short && self.make_room())
    }

    /// Closes what the sandbox is least likely to miss. True if that includes a client's connection.
    fn make_room(&self) -> bool {
        if self.account.is_running_short() {
            self.pool.clear();
        }
        let has_evicted = self.connections.evict_half_closed(EVICTIONS_AT_ONCE) > 0;
        if has_evicted {
            self.record_refusal(None, EVICTED);
        }
        has_evicted
    }
}
