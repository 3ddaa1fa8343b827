//! The requests of one client connection.
//!
//! ```text
//! host ─ read overrides ─ pick secrets ─ reuse or dial ─ decide ─ inject ─ send ─ mask
//! ```

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;

use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header};
use http_body_util::BodyExt;
use hyper::{
    body::{Body as _, Incoming},
    upgrade::OnUpgrade,
};
use parking_lot::Mutex;
use sandgate_policies::{Host, Protocol, RequestHead};
use tokio::{net::TcpStream, sync::SemaphorePermit, time::timeout};

use super::{
    LINGER_TIME,
    body::{self, Body},
    form::{Form, with_usual_overrides},
    masking,
    origin::Purpose,
    request::{head_of, host_of, is_websocket, strip_proxy_headers, to_http1},
    upstreams::Upstreams,
};
use crate::{
    Sandbox, Stage,
    connections::{Claim, Underway},
    dial::{Dialer, Refusal, Steered},
    vault::{Recipient, buffered_length, inject},
};

const BODY_TIME: Duration = Duration::from_secs(120);

pub(super) struct Exchanges {
    steered: Steered,
    /// For TLS: the name that the connection was opened under, which every request must repeat.
    opened_as: Option<Option<Host>>,
    upstreams: Upstreams,
    /// Set once the origin has agreed to a WebSocket.
    pub upgrade: Mutex<Option<Upgrade>>,
}

pub(super) struct Upgrade {
    pub origin: OnUpgrade,
    /// Whose secrets to mask, if any.
    pub masked_for: Option<Arc<Sandbox>>,
    /// Hold it for as long as the WebSocket is open.
    pub request: Option<Arc<Underway>>,
}

impl Exchanges {
    pub(super) fn new(
        steered: Steered,
        opened_as: Option<Option<Host>>,
        early: Option<TcpStream>,
    ) -> Arc<Self> {
        let upstreams = Upstreams::new(steered.clone(), early);
        Arc::new(Self { steered, opened_as, upstreams, upgrade: Mutex::default() })
    }

    /// An error resets the connection, or for HTTP/2 the stream.
    pub(super) async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Refusal> {
        let (is_http2, mut request) =
            (request.version() == Version::HTTP_2, request.map(body::streamed));
        let response = self.respond(&mut request).await?;
        if is_http2 && !request.body().is_end_stream() {
            // Dropping a refused upload resets its stream, and curl then ignores the refusal.
            let mut unread = request.into_body();
            tokio::spawn(timeout(LINGER_TIME, async move {
                while let Some(Ok(_)) = unread.frame().await {}
            }));
        }
        Ok(response)
    }

    async fn respond(&self, request: &mut Request<Body>) -> Result<Response<Body>, Refusal> {
        let host = match host_of(request) {
            Ok(host) => host,
            Err(cause) => return Ok(refusal(StatusCode::BAD_REQUEST, cause)),
        };
        if self.opened_as.as_ref().is_some_and(|name| *name != host) {
            return Ok(refusal(
                StatusCode::MISDIRECTED_REQUEST,
                "the Host header and SNI name different hosts",
            ));
        }
        if request.method() == Method::CONNECT {
            return Ok(refusal(StatusCode::FORBIDDEN, "CONNECT would hide its destination"));
        }
        let start = Instant::now();
        let outcome = self.exchange(host.as_ref(), request).await.inspect(|_| {
            let stage = if self.opened_as.is_some() {
                Stage::InspectedRequest
            } else {
                Stage::CheckedRequest
            };
            self.steered.sandbox.sink.timed(stage, start.elapsed());
        });
        outcome.or_else(|refused| {
            let explains =
                self.opened_as.is_some() || self.steered.sandbox.vault.load().trusts(host.as_ref());
            match refused {
                Refusal::Denied(_) if explains || host.is_some() => {
                    Ok(refusal(StatusCode::FORBIDDEN, &refused.to_string()))
                }
                Refusal::Failed(cause) if explains || self.steered.outside.has_proxy() => {
                    Ok(refusal(StatusCode::BAD_GATEWAY, &cause))
                }
                // A bare address, or an origin that is down, fails as it would with no proxy in the way.
                _ => Err(refused),
            }
        })
    }

    async fn exchange(
        &self,
        host: Option<&Host>,
        request: &mut Request<Body>,
    ) -> Result<Response<Body>, Refusal> {
        let Steered { sandbox, outside, original, .. } = &self.steered;
        let (protocol, port) = (
            if self.opened_as.is_some() { Protocol::Tls } else { Protocol::Http },
            original.port(),
        );
        let wants_http2 = request.version() == Version::HTTP_2;
        let mut dialer = self.steered.dialer(host, protocol);
        dialer.inspected = true;
        let (claim, mut head) = (dialer.claim(*original), Arc::new(head_of(request)));
        let mut form = Form::of(request);
        let mut _room = None;
        if let Some((limit, reader)) = self.whole_body_limit(&claim, &head, request, form.is_some())
        {
            let read = Box::pin(read_whole(sandbox, request, limit)).await;
            let (room, body) = read.map_err(|cause| {
                let mut dialer: Dialer = dialer;
                dialer.request = Some(&head);
                dialer.failed(format_args!("{reader} needs the whole body, but {cause}"))
            })?;
            _room = Some(room);
            if let Some(mut form) = form.take() {
                form.scan(&body, true, Arc::make_mut(&mut head));
            }
        }
        let picked_from = sandbox.vault.load_full();
        let bindings = picked_from.select(&claim, &head);
        (dialer.request, dialer.bindings) = (Some(&head), &bindings);
        let by_name = !bindings.is_empty() || dialer.goes_by_name();
        let purpose = Purpose {
            host: host.cloned(),
            protocol,
            port,
            kept: (!by_name).then_some(*original),
            wants_http2,
        };

        let lease = self.upstreams.lease(&dialer, &purpose).await?;
        let meter = lease.meter.clone();
        to_http1(request).map_err(|error| meter.failed(error))?;
        // After any other upgrade, such as h2c, the stream would carry requests that we cannot see.
        let upgrading = is_websocket(request.headers());
        if !upgrading {
            request.headers_mut().remove(header::UPGRADE);
        }
        // The vault may have changed during the dial. From here on, a removal revokes the request.
        let vault = sandbox.vault.load_full();
        let masked = vault.trusts(host);
        let is_governed = masked || sandbox.policy.load().inspects(host, lease.origin.address);
        if let Some(underway) = meter.request.as_ref().filter(|_| is_governed) {
            strip_proxy_headers(request.headers_mut(), upgrading);
            if let Some(form) = form {
                let body = std::mem::take(request.body_mut());
                *request.body_mut() =
                    form.watch(body, sandbox.clone(), underway.clone(), meter.clone());
            }
            if masked {
                masking::ask_for_readable(request.headers_mut());
                let mut bindings = if Arc::ptr_eq(&vault, &picked_from) {
                    bindings.clone()
                } else {
                    vault.select(&claim, &head)
                };
                bindings.retain(|binding| binding.credentials().all(|it| underway.carries(it)));
                let (sandbox, outside) = (sandbox.clone(), outside.clone());
                let recipient = Recipient { sandbox, outside, request: underway.clone() };
                inject(request, &bindings, &recipient)
                    .await
                    .map_err(|error| meter.failed(error))?;
            }
        }

        let mut response = self.upstreams.send(&dialer, lease, std::mem::take(request)).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            if !upgrading || !is_websocket(response.headers()) {
                return Err(meter.failed("the origin switched to a protocol other than WebSocket"));
            }
            *self.upgrade.lock() = Some(Upgrade {
                origin: hyper::upgrade::on(&mut response),
                masked_for: masked.then(|| sandbox.clone()),
                request: meter.request.clone(),
            });
        }
        if self.opened_as.is_some() {
            // HTTP/3 would go round us.
            response.headers_mut().remove(header::ALT_SVC);
        }
        if masked {
            masking::mask(&mut response, sandbox, &meter).map_err(|cause| meter.failed(cause))?;
        }
        Ok(response)
    }

    /// How much of the body must be read before the request is judged, if any, and who needs it.
    fn whole_body_limit(
        &self,
        claim: &Claim,
        head: &RequestHead,
        request: &Request<Body>,
        is_form: bool,
    ) -> Option<(usize, String)> {
        if request.body().is_end_stream() {
            return None;
        }
        let sandbox = &self.steered.sandbox;
        let (policy, vault) = (sandbox.policy.load(), sandbox.vault.load());
        let bindings = vault.select(claim, head);
        let for_secrets = bindings.iter().filter_map(|binding| {
            Some((binding.whole_body_limit(request)?, format!("secret {:?}", binding.name())))
        });
        let override_matters = |_: &usize| {
            let allows = |head: &RequestHead| {
                head.decide(|line| sandbox.judge(&policy, claim, Some(line))).1.allowed
            };
            if bindings.is_empty() && !policy.inspects(claim.host.as_ref(), claim.destination) {
                return false;
            }
            let overridden = with_usual_overrides(head);
            allows(head)
                && (!allows(&overridden) || vault.select(claim, &overridden).len() < bindings.len())
        };
        let form_length = buffered_length(request).filter(|_| is_form).filter(override_matters);
        for_secrets.chain(form_length.map(|length| (length, "a rule on methods".to_owned()))).max()
    }
}

/// The permit stands for the memory that the body takes.
async fn read_whole<'a>(
    sandbox: &'a Sandbox,
    request: &mut Request<Body>,
    limit: usize,
) -> Result<(SemaphorePermit<'a>, Bytes), String> {
    let expected =
        request.body().size_hint().exact().map_or(limit, |length| limit.min(length as usize));
    let read = async {
        let room = sandbox
            .buffer_room
            .acquire_many(expected as u32)
            .await
            .map_err(|error| error.to_string())?;
        body::buffer(request, limit)
            .await
            .map(|body| (room, body))
            .map_err(|error| error.to_string())
    };
    timeout(BODY_TIME, read).await.unwrap_or(Err("it took too long".into()))
}

pub(super) fn refusal(status: StatusCode, reason: &str) -> Response<Body> {
    let mut response = Response::new(body::whole(Bytes::from(format!("sandgate: {reason}\n"))));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}
