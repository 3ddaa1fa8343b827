//! What HTTP/1 and HTTP/2 connections have in common.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_rustls::TlsAcceptor;

use super::conn_limit::ConnectionSlot;
use crate::auth::Peer;
use crate::proxy::{
    Decision, Downstream, Failure, PolicyApi, Proxy, Upgrade, admission, policy_port,
};
use crate::upstream::Pool;

/// From the accept, or from the end of a response, to the end of the next request's head.
pub(super) const HEAD_TIMEOUT: Duration = Duration::from_secs(60);

/// What the connections on one runtime share.
pub(super) struct Worker {
    pub(super) proxy: Arc<Proxy>,
    pub(super) policy: Arc<dyn PolicyApi>,
    pub(super) pool: Arc<Pool>,
    pub(super) tls: Option<TlsAcceptor>,
    pub(super) is_https: bool,
}

pub(super) struct Connection {
    pub(super) worker: Arc<Worker>,
    pub(super) peer: Peer,
    pub(super) slot: ConnectionSlot,
}

impl Connection {
    pub(super) async fn handle(
        &self,
        downstream: &mut dyn Downstream,
    ) -> Result<Option<Upgrade>, Failure> {
        let Worker { proxy, policy, pool, .. } = &*self.worker;
        let started = Instant::now();
        let decision = admission::decide(proxy, &self.peer, downstream.request_mut());
        // Mark the connection active only after authentication, so that unauthenticated clients
        // stay evictable.
        let _active = matches!(decision, Ok(Decision::Admit(_))).then(|| self.slot.occupy());
        let decision = policy_port::intercept(&**policy, downstream, decision).await;
        proxy.respond(pool, downstream, decision, started).await
    }
}
