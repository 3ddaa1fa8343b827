//! What HTTP/1 and HTTP/2 connections have in common.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tracing::Instrument;

use super::conn_limit::ConnectionSlot;
use crate::auth::Peer;
use crate::proxy::{Decision, Downstream, Failure, Upgrade, Worker, admission, request_span};

/// From the accept, or from the end of a response, to the end of the next request's head.
pub(super) const HEAD_TIMEOUT: Duration = Duration::from_secs(60);

/// How far the listener's shutdown has got.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Phase {
    Open,
    NoKeepAlive,
    NoIdle,
}

pub(super) async fn reached(mut phase: watch::Receiver<Phase>, wanted: Phase) {
    let _listener_gone = phase.wait_for(|phase| *phase >= wanted).await;
}

pub(super) struct ClientConnection {
    pub(super) worker: Arc<Worker>,
    pub(super) peer: Peer,
    pub(super) slot: ConnectionSlot,
}

impl ClientConnection {
    pub(super) async fn handle(
        &self,
        downstream: &mut dyn Downstream,
    ) -> Result<Option<Upgrade>, Failure> {
        let span = request_span(downstream.request());
        let decision = admission::decide(&self.worker.proxy, &self.peer, downstream.request_mut());
        // Mark the connection active only after authentication, so that unauthenticated clients
        // stay evictable.
        let _active = matches!(decision, Ok(Decision::Admit(_))).then(|| self.slot.occupy());
        self.worker.respond(downstream, decision).instrument(span).await
    }
}
