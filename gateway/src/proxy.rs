//! The phases of a request.
//!
//! ```text
//! request_filter            target ► table ► access ──► refusal, redirect, /status.ok, policy API
//!       │                   withhold headers, remove the prefix, wake the sandbox    │
//!       │                   WebSocket, DevTools, desktop ──► the relay ──────────────┤
//!       ▼                   no body and no upgrade ──► the short way (direct.rs) ────┤
//! upstream_peer ◄───────┐   a pooled connection, or the route's dialler              │
//!       ▼               │                                                            │
//! upstream_request_filter   add X-Forwarded-*                                        │
//!       ▼               │                                                            │
//!  (bodies stream) ──► error_while_proxy: repeat? ──► fail_to_proxy: say whose fault │
//!       ▼                                                   │                        │
//! response_filter           clean the reply's head          │                        │
//!       ▼                                                   │                        │
//! logging ◄─────────────────────────────────────────────────┴────────────────────────┘
//!                           start the clock on the next head
//! ```

use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use http::StatusCode;
use pingora_core::modules::http::HttpModules;
use pingora_core::upstreams::peer::HttpPeer;
use pingora_core::{Error, ErrorSource, ErrorType, Result, RetryType};
use pingora_http::{RequestHeader, ResponseHeader};
use pingora_proxy::{FailToProxy, ProxyHttp, ProxyWarnLogContext, Session};
use tracing::debug;

use crate::activity::Visit;
use crate::admission::{self, Decision};
use crate::admitted::Admitted;
use crate::body::{Body, STALL_TIMEOUT};
use crate::client::Client;
use crate::crowd::Busy;
use crate::policy::{self, PolicyApi};
use crate::refusal::Refusal;
use crate::relay::{self, Outcome};
use crate::spares::Spares;
use crate::{Gateway, POLICY_PORT, browser, detour, direct, headers, reply, rewrite};

/// A request that may be repeated can meet a second stale connection in the pool.
pub(crate) const ATTEMPTS: usize = 3;

#[derive(Clone)]
pub(crate) struct Proxy {
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) policy: Arc<dyn PolicyApi>,
    pub(crate) spares: Arc<Spares>,
}

/// One request and its reply.
pub(crate) struct Exchange {
    /// Taken when the request is counted.
    started: Option<Instant>,
    /// Set once pingora is to carry the request to a sandbox.
    admitted: Option<Admitted>,
    visit: Option<Visit>,
    busy: Option<Busy>,
}

impl Proxy {
    /// The first phase. It returns whether the request has been answered.
    pub(crate) async fn handle(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<bool> {
        Client::of(session)?.head_arrived();
        let upgrade = session.is_upgrade_req();
        session.set_read_timeout((!upgrade).then_some(STALL_TIMEOUT));
        session.set_write_timeout(Some(STALL_TIMEOUT));
        session.set_pipelining_enabled(!upgrade);

        let outcome = match self.dispatch(session, exchange).await {
            Ok(None) if direct::suits(session) => {
                return self.carry(session, exchange).await.map(|()| true);
            }
            Ok(None) => return Ok(false),
            Ok(Some(outcome)) => outcome,
            Err(refusal) => {
                Outcome::Whole(refusal.response(browser::accepts_html(session.req_header())))
            }
        };
        let status = match &outcome {
            Outcome::Whole(response) => response.status(),
            Outcome::Streaming(head, _) | Outcome::Upgraded(head, _) => head.status,
        };
        self.count(exchange, status);
        Box::pin(detour::deliver(session, outcome)).await?;
        Ok(true)
    }

    /// The last phase.
    pub(crate) fn conclude(&self, session: &Session, exchange: &mut Exchange) {
        if exchange.started.is_some() {
            self.gateway.metrics.aborted();
        }
        exchange.visit = None;
        if let Ok(client) = Client::of(session) {
            client.await_head();
        }
    }

    /// Returns what to send the client, or `None` if pingora is to get that from the sandbox.
    async fn dispatch(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<Option<Outcome>, Refusal> {
        let gateway = &*self.gateway;
        let caller = Client::of(session)?.caller().clone();
        let mut admitted = match admission::decide(gateway, &caller, session.req_header_mut())? {
            Decision::Answer(response) => return Ok(Some(Outcome::Whole(response))),
            Decision::Admit(admitted) => admitted,
        };
        // Only now, or a stranger could hold a seat by leaving refusals unread.
        exchange.busy = Some(Client::of(session)?.occupy());
        if admitted.port == POLICY_PORT {
            let answer = policy::ask(&*self.policy, &admitted.entry.sandbox, session);
            return Ok(Some(Outcome::Whole(Box::pin(answer).await?)));
        }
        let visit = admitted.arrive(gateway).await?;

        let request = session.req_header();
        if relay::is_reserved(request) || (relay::is_needed(request) && session.is_body_empty()) {
            // Boxed, so that plain requests do not pay for the size of this future.
            let relayed = Box::pin(async move {
                let request = session.req_header().clone();
                let outcome = relay::relay(gateway, &admitted, visit, &request, Body::default());
                detour::while_connected(session, outcome).await
            });
            let Ok(outcome) = relayed.await else {
                // The client hung up, or spoke out of turn.
                exchange.started = None;
                gateway.metrics.aborted();
                return Err(Refusal::InvalidRequest);
            };
            return outcome.map(Some);
        }
        if admitted.is_by_link() {
            Client::of(session)?.cut_with_links(&admitted.entry);
        }
        (exchange.admitted, exchange.visit) = (Some(admitted), Some(visit));
        Ok(None)
    }

    /// Makes a head from the sandbox fit to pass on.
    pub(crate) fn review(
        &self,
        session: &Session,
        response: &mut ResponseHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        if response.status == StatusCode::SWITCHING_PROTOCOLS
            && session.is_upgrade(response) != Some(true)
        {
            let error = Error::explain(ErrorType::InvalidHTTPHeader, "an upgrade nobody asked for");
            return Err(error.into_up());
        }
        rewrite::clean_reply(response, exchange.admitted()?, session.req_header().version)
            .map_err(|why| {
                Error::because(ErrorType::InvalidHTTPHeader, "a reply", why).into_up()
            })?;
        if is_final(response.status) {
            self.count(exchange, response.status);
        }
        Ok(())
    }

    /// Counts a request when its reply begins, since a stream may take hours to end.
    fn count(&self, exchange: &mut Exchange, status: StatusCode) {
        if let Some(started) = exchange.started.take() {
            self.gateway.metrics.answered(status, started.elapsed());
        }
    }
}

#[async_trait]
impl ProxyHttp for Proxy {
    type CTX = Exchange;

    fn new_ctx(&self) -> Exchange {
        Exchange { started: Some(Instant::now()), admitted: None, visit: None, busy: None }
    }

    /// The default adds a compression module, which costs every request even while disabled.
    fn init_downstream_modules(&self, _: &mut HttpModules) {}

    async fn request_filter(&self, session: &mut Session, exchange: &mut Exchange) -> Result<bool> {
        self.handle(session, exchange).await
    }

    async fn upstream_peer(
        &self,
        _: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<Box<HttpPeer>> {
        let admitted = exchange.admitted()?;
        Ok(admitted.ready()?.peer(admitted.port))
    }

    async fn upstream_request_filter(
        &self,
        _: &mut Session,
        request: &mut RequestHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        headers::introduce(request, exchange.admitted()?)
    }

    async fn response_filter(
        &self,
        session: &mut Session,
        response: &mut ResponseHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        self.review(session, response, exchange)
    }

    fn error_while_proxy(
        &self,
        _: &HttpPeer,
        session: &mut Session,
        mut error: Box<Error>,
        exchange: &mut Exchange,
        was_pooled: bool,
    ) -> Box<Error> {
        let admitted = exchange.admitted.as_ref().filter(|_| was_pooled);
        error.set_retry(admitted.is_some_and(|admitted| may_repeat(session, admitted, &error)));
        error
    }

    async fn fail_to_proxy(
        &self,
        session: &mut Session,
        error: &Error,
        exchange: &mut Exchange,
    ) -> FailToProxy {
        // The error's text can quote a request or a reply, so only its kind is logged.
        debug!(
            side = error.esource().as_str(),
            kind = error.etype().as_str(),
            "an exchange failed"
        );

        // Once a reply has begun, cutting the connection is the only way to say that it is broken.
        let begun = session.response_written().is_some_and(|head| is_final(head.status));
        let port = exchange.admitted.as_ref().map(|admitted| admitted.port);
        let mut error_code = 0;
        if !begun && let Some(refusal) = port.and_then(|port| blame(error, port)) {
            let response = refusal.response(browser::accepts_html(session.req_header()));
            error_code = response.status().as_u16();
            self.count(exchange, response.status());
            // Pingora never reuses the client's connection after a failure, so tell the client.
            session.set_keepalive(None);
            if reply::send(session, response).await.is_ok() {
                session.shutdown().await;
            }
        }
        FailToProxy { error_code, can_reuse_downstream: false }
    }

    async fn logging(&self, session: &mut Session, _: Option<&Error>, exchange: &mut Exchange) {
        self.conclude(session, exchange);
    }

    // Pingora's messages carry the query string, and any client or sandbox can provoke them.

    fn suppress_error_log(&self, _: &Session, _: &Exchange, _: &Error) -> bool {
        true
    }

    fn suppress_proxy_warn_log(
        &self,
        _: &Session,
        _: &Exchange,
        _: &Error,
        _: ProxyWarnLogContext,
    ) -> bool {
        true
    }
}

impl Exchange {
    pub(crate) fn admitted(&self) -> Result<&Admitted> {
        self.admitted.as_ref().ok_or_else(|| bug("the request was not admitted"))
    }
}

/// A service may close a pooled connection just as we use it. We cannot tell that from a crash
/// halfway through the request, so only an idempotent request is repeated.
pub(crate) fn may_repeat(session: &Session, admitted: &Admitted, error: &Error) -> bool {
    // Pingora marks a failed read as worth repeating, but not a failed write.
    let was_closed = matches!(error.retry, RetryType::ReusedOnly)
        || (error.esource(), error.etype()) == (&ErrorSource::Upstream, &ErrorType::WriteError);
    // Deleting a sandbox also breaks its connections, and its address may be another's by now.
    was_closed
        && admitted.entry.is_current()
        && session.req_header().method.is_idempotent()
        && session.response_written().is_none()
        && !session.retry_buffer_truncated()
}

/// For use with `ok_or_else`: pingora's `or_err` allocates its error even when all is well.
pub(crate) fn bug(what: &'static str) -> Box<Error> {
    Error::explain(ErrorType::InternalError, what)
}

pub(crate) fn is_final(status: StatusCode) -> bool {
    !status.is_informational() || status == StatusCode::SWITCHING_PROTOCOLS
}

/// What to tell the client about a failed exchange, or `None` if the client is gone.
fn blame(error: &Error, port: u16) -> Option<Refusal> {
    use ErrorSource::{Downstream, Internal, Unset, Upstream};
    use ErrorType::{
        ConnectError, ConnectRefused, ConnectionClosed, ReadError, ReadTimedout, WriteError,
        WriteTimedout,
    };
    if let Some(refusal) = error.root_cause().downcast_ref::<Refusal>() {
        return Some(refusal.clone());
    }
    Some(match (error.esource(), error.etype()) {
        (Upstream, ConnectRefused) => Refusal::NotListening(port),
        (Upstream, ConnectError) => Refusal::Unreachable(port),
        (Upstream, _) => Refusal::BadReply(port),
        (Downstream, ConnectionClosed | ReadError | WriteError | WriteTimedout) => return None,
        (Downstream, ReadTimedout) => Refusal::SlowBody,
        (Downstream, _) => Refusal::InvalidRequest,
        (Internal | Unset, _) => Refusal::Internal,
    })
}
