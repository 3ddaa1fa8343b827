//! The requests of one client connection.
//!
//! ```text
//! host ─ pick secrets ─ reuse or dial ─ decide ─ inject ─ send ─ mask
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
use sandgate_policies::{Host, Protocol};
use tokio::{net::TcpStream, sync::SemaphorePermit, time::timeout};

use super::{
    LINGER_TIME,
    body::{self, Body},
    masking,
    origin::Purpose,
    request::{host_of, is_websocket, remove_overrides, to_http1},
    upstreams::Upstreams,
};
use crate::{
    Sandbox, Stage,
    connections::Underway,
    dial::{Refusal, Steered},
    vault::inject,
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
        let (method, uri, wants_http2) =
            (request.method().clone(), request.uri().clone(), request.version() == Version::HTTP_2);
        let line = sandgate_policies::Request { method: method.as_str(), path: uri.path() };
        let mut dialer = self.steered.dialer(host, protocol);
        let mut vault = sandbox.vault.load_full();
        let needs_body = vault
            .select(host, protocol, port, line)
            .iter()
            .filter_map(|binding| {
                Some((binding.whole_body_limit(request)?, binding.name().to_owned()))
            })
            .max();
        let mut _room = None;
        if let Some((limit, name)) = needs_body {
            let read = Box::pin(read_whole(sandbox, request, limit)).await;
            _room = Some(read.map_err(|cause| {
                dialer.failed(format_args!("secret {name:?} needs the whole body, but {cause}"))
            })?);
            // The sandbox chose how long that took, and must not get a secret that has gone meanwhile.
            vault = sandbox.vault.load_full();
        }
        let bindings = vault.select(host, protocol, port, line);
        (dialer.inspected, dialer.request, dialer.secret) =
            (true, Some(line), bindings.last().map(|binding| binding.name()));
        let by_name = !bindings.is_empty() || dialer.goes_by_name();
        let purpose = Purpose {
            host: host.cloned(),
            protocol,
            port,
            kept: (!by_name).then_some(*original),
            wants_http2,
        };

        let lease = self.upstreams.lease(&dialer, &purpose).await?;
        to_http1(request).map_err(|error| dialer.failed(error))?;
        // After any other upgrade, such as h2c, the stream would carry requests that we cannot see.
        let upgrading = is_websocket(request.headers());
        if !upgrading {
            request.headers_mut().remove(header::UPGRADE);
        }
        let masked = vault.trusts(host);
        if masked || sandbox.policy.load().inspects(host, lease.origin.address) {
            remove_overrides(request.headers_mut(), upgrading);
        }
        if masked {
            masking::ask_for_readable(request.headers_mut());
            inject(request, &bindings, outside).await.map_err(|error| dialer.failed(error))?;
        }

        let underway = upgrading.then(|| lease.meter.request.clone()).flatten();
        let mut response = self.upstreams.send(&dialer, lease, std::mem::take(request)).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            if !upgrading || !is_websocket(response.headers()) {
                return Err(dialer.failed("the origin switched to a protocol other than WebSocket"));
            }
            *self.upgrade.lock() = Some(Upgrade {
                origin: hyper::upgrade::on(&mut response),
                masked_for: masked.then(|| sandbox.clone()),
                request: underway,
            });
        }
        if self.opened_as.is_some() {
            // HTTP/3 would go round us.
            response.headers_mut().remove(header::ALT_SVC);
        }
        if masked {
            masking::mask(&mut response, sandbox).map_err(|cause| dialer.failed(cause))?;
        }
        Ok(response)
    }
}

/// The permit stands for the memory that the body takes.
async fn read_whole<'a>(
    sandbox: &'a Sandbox,
    request: &mut Request<Body>,
    limit: usize,
) -> Result<SemaphorePermit<'a>, String> {
    let expected =
        request.body().size_hint().exact().map_or(limit, |length| limit.min(length as usize));
    let read = async {
        let room = sandbox
            .buffer_room
            .acquire_many(expected as u32)
            .await
            .map_err(|error| error.to_string())?;
        body::buffer(request, limit).await.map(|_| room).map_err(|error| error.to_string())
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
