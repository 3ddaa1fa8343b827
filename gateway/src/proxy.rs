//! The phases of a request.
//!
//! ```text
//! request_filter            target ► table ► access ──► refusal, redirect, /status.ok, policy API
//!       ▼                   withhold headers, remove the prefix                      │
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
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use http::{Response, StatusCode};
use pingora_core::modules::http::HttpModules;
use pingora_core::upstreams::peer::HttpPeer;
use pingora_core::{Error, ErrorSource, ErrorType, OkOrErr, Result};
use pingora_http::{RequestHeader, ResponseHeader};
use pingora_proxy::{FailToProxy, ProxyHttp, ProxyWarnLogContext, Session};
use tracing::debug;

use crate::admission::{self, Admitted, Decision};
use crate::client::Client;
use crate::policy::{self, PolicyApi};
use crate::refusal::Refusal;
use crate::{Gateway, POLICY_PORT, headers, reply};

/// How long a client may leave a body half sent, or a reply unread. Waiting for the sandbox, and
/// silence on a WebSocket, are not stalls.
const STALL_TIMEOUT: Duration = Duration::from_secs(20 * 60);

#[derive(Clone)]
pub(crate) struct Proxy {
    gateway: Arc<Gateway>,
    policy: Arc<dyn PolicyApi>,
}

/// One request and its reply.
pub(crate) struct Exchange {
    /// Taken when the request is counted.
    started: Option<Instant>,
    /// Set once the request is bound for a sandbox.
    admitted: Option<Admitted>,
}

impl Proxy {
    pub(crate) fn new(gateway: Arc<Gateway>, policy: Arc<dyn PolicyApi>) -> Self {
        Self { gateway, policy }
    }

    /// Returns the gateway's own answer, or `None` if the sandbox is to give one.
    async fn dispatch(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<Option<Response<Bytes>>, Refusal> {
        let admitted = match admission::decide(&self.gateway, session.req_header_mut())? {
            Decision::Answer(response) => return Ok(Some(response)),
            Decision::Admit(admitted) => admitted,
        };
        if admitted.port == POLICY_PORT {
            let answer = policy::ask(&*self.policy, &admitted.entry.sandbox, session).await?;
            return Ok(Some(answer));
        }
        if let Err(not_ready) = &admitted.entry.upstream {
            return Err(not_ready.clone());
        }
        exchange.admitted = Some(admitted);
        Ok(None)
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
        Exchange { started: Some(Instant::now()), admitted: None }
    }

    /// The default adds a compression module, which costs every request even while disabled.
    fn init_downstream_modules(&self, _: &mut HttpModules) {}

    async fn request_filter(&self, session: &mut Session, exchange: &mut Exchange) -> Result<bool> {
        client(session)?.head_arrived();
        let upgrade = session.is_upgrade_req();
        session.set_read_timeout((!upgrade).then_some(STALL_TIMEOUT));
        session.set_write_timeout(Some(STALL_TIMEOUT));
        session.set_pipelining_enabled(!upgrade);

        let response = match self.dispatch(session, exchange).await {
            Ok(None) => return Ok(false),
            Ok(Some(response)) => response,
            Err(refusal) => refusal.response(reply::accepts_html(session.req_header())),
        };
        self.count(exchange, response.status());
        reply::send(session, response).await?;
        Ok(true)
    }

    async fn upstream_peer(
        &self,
        _: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<Box<HttpPeer>> {
        let Admitted { entry, port, .. } = exchange.admitted()?;
        let upstream = entry.upstream.as_ref().ok();
        let upstream = upstream.or_err(ErrorType::InternalError, "the sandbox is not ready")?;
        Ok(upstream.peer(*port))
    }

    async fn upstream_request_filter(
        &self,
        session: &mut Session,
        request: &mut RequestHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        let prefix = exchange.admitted()?.prefix.clone();
        headers::add_forwarding(request, client(session)?.address().clone(), prefix)
    }

    async fn response_filter(
        &self,
        session: &mut Session,
        response: &mut ResponseHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        if response.status == StatusCode::SWITCHING_PROTOCOLS
            && session.is_upgrade(response) != Some(true)
        {
            let error = Error::explain(ErrorType::InvalidHTTPHeader, "an upgrade nobody asked for");
            return Err(error.into_up());
        }
        headers::clean_reply(response, session.req_header().version);
        if is_final(response.status) {
            self.count(exchange, response.status);
        }
        Ok(())
    }

    /// A service may close a pooled connection just as we use it. We cannot tell that from a
    /// crash halfway through the request, so only an idempotent request is repeated.
    fn error_while_proxy(
        &self,
        _: &HttpPeer,
        session: &mut Session,
        mut error: Box<Error>,
        exchange: &mut Exchange,
        was_pooled: bool,
    ) -> Box<Error> {
        // Deleting a sandbox also breaks its connections, and its address may be another's by now.
        let still_published = (exchange.admitted.as_ref())
            .is_some_and(|admitted| self.gateway.table.is_current(&admitted.entry));
        let repeatable = still_published
            && session.req_header().method.is_idempotent()
            && session.response_written().is_none()
            && !session.retry_buffer_truncated();
        if repeatable {
            error.retry.decide_reuse(was_pooled);
        } else {
            error.set_retry(false);
        }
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
            let response = refusal.response(reply::accepts_html(session.req_header()));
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
        if exchange.started.is_some() {
            self.gateway.metrics.aborted();
        }
        if let Some(client) = Client::of(session) {
            client.await_head();
        }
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
    fn admitted(&self) -> Result<&Admitted> {
        (self.admitted.as_ref()).or_err(ErrorType::InternalError, "the request was not admitted")
    }
}

fn client(session: &Session) -> Result<&Client> {
    Client::of(session).or_err(ErrorType::InternalError, "the connection is not from our listener")
}

fn is_final(status: StatusCode) -> bool {
    !status.is_informational() || status == StatusCode::SWITCHING_PROTOCOLS
}

/// What to tell the client about a failed exchange, or `None` if the client is gone.
fn blame(error: &Error, port: u16) -> Option<Refusal> {
    use ErrorSource::{Downstream, Internal, Unset, Upstream};
    use ErrorType::{
        ConnectError, ConnectRefused, ConnectionClosed, ReadError, ReadTimedout, WriteError,
        WriteTimedout,
    };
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
