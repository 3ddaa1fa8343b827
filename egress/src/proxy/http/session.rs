//! One client connection's requests. [`Session::forward`] takes each through its steps.

use std::{
    sync::{Arc, OnceLock, Weak},
    time::Instant,
};

use http::{Method, Request, Response, StatusCode, Version, header};
use http_body_util::BodyExt;
use hyper::{
    body::{Body as _, Incoming},
    upgrade::OnUpgrade,
};
use parking_lot::Mutex;
use sandgate_policies::{Host, OwnName, Protocol};
use tokio::{net::TcpStream, time::timeout};
use tracing::{Instrument, Span, debug, debug_span};

use super::{
    LINGER_TIMEOUT,
    authorise::{self, RequestFacts},
    denials, head, inject, malformed,
    mcp::ReplyFilter,
    record, refusal,
    response::error_response,
    scrub::{self, Scrubber},
    send,
    upstreams::Upstreams,
    via_proxy::{self, Proxied},
};
use crate::{
    body::{self, Body},
    proxy::flow::{Downstream, ProxyFlow},
    proxy::recorder::{FlowError, FlowRecorder},
    sandbox::InFlightRequest,
};

pub(super) struct Session {
    pub downstream: Downstream,
    scheme: Scheme,
    upstreams: Upstreams,
    /// Set once the upstream has agreed to a WebSocket.
    pub upgrade: Mutex<Option<Upgrade>>,
    /// An HTTP/1 client's socket, on which a held request sees that the client has given up.
    pub socket: OnceLock<Weak<TcpStream>>,
    /// Of the latest request to a proxy of the sandbox's choice, whose response may still stream.
    proxy_recorder: Mutex<Option<FlowRecorder>>,
    /// The connection's span. HTTP/2 requests run in tasks of their own, which do not inherit it.
    span: Span,
}

pub(super) enum Scheme {
    Http,
    /// Every request's Host must repeat `sni`.
    Https {
        sni: Option<Host>,
    },
}

pub(super) struct Upgrade {
    pub upstream: OnUpgrade,
    pub must_scrub: bool,
    /// Hold it for as long as the WebSocket is open, so that a policy change can revoke it.
    pub request: Option<Arc<InFlightRequest>>,
}

impl Session {
    pub(super) fn new(
        downstream: Downstream,
        scheme: Scheme,
        early_upstream: Option<TcpStream>,
    ) -> Arc<Self> {
        let upstreams = Upstreams::new(downstream.clone(), early_upstream);
        let span = Span::current();
        Arc::new(Self {
            downstream,
            scheme,
            upstreams,
            upgrade: Mutex::default(),
            socket: OnceLock::new(),
            proxy_recorder: Mutex::default(),
            span,
        })
    }

    pub(super) fn is_tls(&self) -> bool {
        matches!(self.scheme, Scheme::Https { .. })
    }

    pub(super) fn protocol(&self) -> Protocol {
        if self.is_tls() { Protocol::Tls } else { Protocol::Http }
    }

    pub(super) fn sni(&self) -> Option<&Host> {
        match &self.scheme {
            Scheme::Http => None,
            Scheme::Https { sni } => sni.as_ref(),
        }
    }

    /// Answers one request. An error resets the connection, or for HTTP/2 the stream.
    pub(super) async fn serve(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, FlowError> {
        // The path is left out, since it may hold a token.
        let span = debug_span!(parent: &self.span, "request", method = %request.method());
        let is_http2 = request.version() == Version::HTTP_2;
        let turns = &self.downstream.sandbox.account.turns;
        let mut request = request.map(body::streamed);
        let response = self.respond(&mut request).instrument(span.clone()).await?;
        debug!(parent: &span, status = response.status().as_u16(), "responding");
        if is_http2 && !request.body().is_end_stream() {
            // Dropping a denied upload resets its stream, and curl then ignores the response.
            let mut unread = request.into_body();
            turns.spawn(timeout(LINGER_TIMEOUT, async move {
                while let Some(Ok(_)) = unread.frame().await {}
            }));
        }
        Ok(response)
    }

    /// Rejects a request whose destination is ambiguous, and forwards any other.
    async fn respond(&self, request: &mut Request<Body>) -> Result<Response<Body>, FlowError> {
        let host = match malformed::check(self, request) {
            Ok(host) => host,
            Err(refusal) => return Ok(*refusal),
        };
        if request.method() == Method::CONNECT {
            return Ok(error_response(StatusCode::FORBIDDEN, "CONNECT would hide its destination"));
        }
        if host.as_ref().and_then(OwnName::of) == Some(OwnName::Denials) {
            return Ok(denials::respond(&self.downstream.sandbox, request));
        }
        if !self.is_tls() && via_proxy::may_be_for_proxy(&self.downstream, request) {
            match Box::pin(self.forward_via_proxy(host.as_ref(), request)).await {
                Ok(None) => {}
                Ok(Some(response)) => return Ok(response),
                Err(error) => return Ok(via_proxy::explain(&error)),
            }
        }
        self.read_and_forward(host.as_ref(), request)
            .await
            .or_else(|error| self.explain(host.as_ref(), error))
    }

    /// Serves a request in a session with its target. `None` if it is not meant for a proxy.
    async fn forward_via_proxy(
        &self,
        host: Option<&Host>,
        request: &mut Request<Body>,
    ) -> Result<Option<Response<Body>>, FlowError> {
        let socket = self.socket.get().and_then(Weak::upgrade);
        let route = via_proxy::route_request(&self.downstream, socket.as_deref(), host, request);
        let Some(Proxied { downstream, recorder }) = route.await? else { return Ok(None) };
        *self.proxy_recorder.lock() = Some(recorder);
        let session = Self::new(downstream, Scheme::Http, None);
        session.socket.get_or_init(|| socket.as_ref().map(Arc::downgrade).unwrap_or_default());
        let response = session.read_and_forward(host, request).await?;
        *self.upgrade.lock() = session.upgrade.lock().take();
        Ok(Some(response))
    }

    /// Forwards the request, or words its denial in the protocol that it was found to speak.
    async fn read_and_forward(
        &self,
        host: Option<&Host>,
        request: &mut Request<Body>,
    ) -> Result<Response<Body>, FlowError> {
        let start = Instant::now();
        let sandbox = &self.downstream.sandbox;
        let protocol = self.protocol();
        let flow = self.downstream.flow(host, protocol).inspected();

        let mut facts = authorise::read_facts(flow, request).await?;
        match self.forward(host, flow, &mut facts, request).await {
            Ok(response) => {
                record::latency(sandbox, protocol, start);
                Ok(response)
            }
            Err(FlowError::Denied(rule)) => {
                Box::pin(refusal::word(rule, sandbox, &facts, request)).await
            }
            Err(error) => Err(error),
        }
    }

    async fn forward(
        &self,
        host: Option<&Host>,
        flow: ProxyFlow<'_>,
        facts: &mut RequestFacts,
        request: &mut Request<Body>,
    ) -> Result<Response<Body>, FlowError> {
        let sandbox = &self.downstream.sandbox;
        let unread_form = facts.unread_form.take();
        let RequestFacts { target, head, .. } = &*facts;

        // 1. Authorise.
        let socket = self.socket.get().and_then(Weak::upgrade);
        let approval = flow.for_request(head, &[]).hold(socket.as_deref()).await?;
        let flow = flow.approved(approval.as_ref());
        let first_vault = sandbox.vault.load_full();
        let bindings = first_vault.select(target, head);
        let flow = flow.for_request(head, &bindings);
        if self.downstream.connector.via().is_some()
            && !self.is_tls()
            && first_vault.may_hold_secret(host)
        {
            return Err(via_proxy::deny_in_the_clear(&flow));
        }
        let authorised = authorise::authorise(&flow, &self.upstreams, request.version()).await?;
        let recorder = authorised.recorder.clone();
        if let Some(charge) = &facts.head_charge {
            recorder.head_charge.get_or_init(|| charge.clone());
        }
        // The vault may have changed while connecting. From here on, a removal revokes the request.
        let vault = sandbox.vault.load_full();
        let must_scrub = vault.may_hold_secret(host);
        let wants_websocket = head::normalise(request).map_err(|error| recorder.failed(error))?;
        if must_scrub || sandbox.policy.load().inspects(host, recorder.destination) {
            authorise::keep_to_verdict(request, wants_websocket, unread_form, sandbox, &recorder);
        }

        let reply_filter = ReplyFilter::for_request(sandbox, &recorder, request);

        // 2. Inject.
        if must_scrub {
            scrub::request_readable_encoding(request.headers_mut());
            inject::inject(request, &flow, &first_vault, &vault, &recorder).await?;
        }

        // 3. Send.
        let scrubber = must_scrub.then(|| Scrubber::new(request));
        let request = record::count_request(std::mem::take(request), &recorder);
        let response = send::send(request, &flow, &self.upstreams, authorised).await?;
        let mut response = record::count_response(response, &recorder);
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            if !wants_websocket || !head::is_websocket(response.headers()) {
                return Err(
                    recorder.failed("the origin switched to a protocol other than WebSocket")
                );
            }
            let upstream = hyper::upgrade::on(&mut response);
            let request = recorder.request.clone();
            *self.upgrade.lock() = Some(Upgrade { upstream, must_scrub, request });
        }

        // 4. Scrub.
        if let Some(scrubber) = scrubber {
            scrubber.scrub(&mut response, &flow, &self.upstreams, &recorder).await?;
        }
        if self.is_tls() {
            // HTTP/3 would bypass the proxy.
            head::remove_headers(response.headers_mut(), |name| name == header::ALT_SVC);
        }

        if let Some(filter) = reply_filter {
            filter.apply(&mut response);
        }

        // 5. Record. The ending is logged when the bodies end, and drop the recorder.
        Ok(response)
    }

    /// Turns an error into a 403 or a 502, where the client expects a proxy to answer.
    fn explain(&self, host: Option<&Host>, error: FlowError) -> Result<Response<Body>, FlowError> {
        let Downstream { sandbox, connector, .. } = &self.downstream;
        let is_inspected = self.is_tls() || sandbox.vault.load().may_hold_secret(host);
        match error {
            FlowError::Denied(_) if is_inspected || host.is_some() => {
                Ok(error_response(StatusCode::FORBIDDEN, &error.to_string()))
            }
            FlowError::NotRead(status, cause) => Ok(error_response(status, &cause)),
            // OpenSandbox specifies this status.
            FlowError::Unresolved(cause) => {
                Ok(error_response(StatusCode::PROXY_AUTHENTICATION_REQUIRED, &cause))
            }
            FlowError::BadReply(cause) => Ok(error_response(StatusCode::BAD_GATEWAY, &cause)),
            FlowError::Failed(cause) if is_inspected || connector.has_proxy() => {
                Ok(error_response(StatusCode::BAD_GATEWAY, &cause))
            }
            // A bare address, or an upstream that is down, fails as it would with no proxy.
            _ => Err(error),
        }
    }
}
