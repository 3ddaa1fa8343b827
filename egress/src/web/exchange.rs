//! The requests of one client connection.
//!
//! ```text
//! host ─ pick secrets ─ reuse or dial ─ decide ─ inject ─ send ─ mask
//! ```

use std::{
    error::Error,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use h2::Reason;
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
    origin::{Origin, Purpose},
    request::{host_of, is_websocket, remove_overrides, to_http1, to_http2},
};
use crate::{
    Sandbox,
    dial::{Dialer, Refusal, Steered},
    vault::inject,
};

const BODY_TIME: Duration = Duration::from_secs(120);

pub(super) struct Exchanges {
    steered: Steered,
    /// For TLS: the name that the connection was opened under, which every request must repeat.
    opened_as: Option<Option<Host>>,
    early: Mutex<Option<TcpStream>>,
    /// They go to the sandbox's pool when the client leaves.
    origins: Mutex<Vec<Origin>>,
    /// Keeps the first streams of an HTTP/2 client from each dialling.
    dialling: tokio::sync::Mutex<()>,
    /// Set when a dial has not given a connection to share, so that there is nothing to wait for.
    dials_alone: AtomicBool,
    /// Set once the origin has agreed to a WebSocket.
    pub upgrade: Mutex<Option<(OnUpgrade, Option<Arc<Sandbox>>)>>,
}

impl Exchanges {
    pub(super) fn new(
        steered: Steered,
        opened_as: Option<Option<Host>>,
        early: Option<TcpStream>,
    ) -> Arc<Self> {
        let (origins, dialling, dials_alone, upgrade) = Default::default();
        Arc::new(Self {
            steered,
            opened_as,
            early: Mutex::new(early),
            origins,
            dialling,
            dials_alone,
            upgrade,
        })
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
        let outcome = self.exchange(host.as_ref(), request).await;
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

        let (mut origin, mut reused) = self.origin_for(&dialer, &purpose).await?;
        to_http1(request).map_err(|error| dialer.failed(error))?;
        // After any other upgrade, such as h2c, the stream would carry requests that we cannot see.
        let upgrading = is_websocket(request.headers());
        if !upgrading {
            request.headers_mut().remove(header::UPGRADE);
        }
        let masked = vault.trusts(host);
        if masked || sandbox.policy.load().inspects(host, origin.address) {
            remove_overrides(request.headers_mut(), upgrading);
        }
        if masked {
            masking::ask_for_readable(request.headers_mut());
            inject(request, &bindings, outside).await.map_err(|error| dialer.failed(error))?;
        }

        let mut request = std::mem::take(request);
        // An origin may close an idle connection just as we use it. Only a request that was not
        // written, or that changes nothing, is sent again.
        let mut response = loop {
            let is_safe =
                matches!(method, Method::GET | Method::HEAD) && request.body().is_end_stream();
            let spare = (reused && is_safe).then(|| copy_head(&request));
            let shaped =
                if origin.is_http2() { to_http2(&mut request) } else { to_http1(&mut request) };
            shaped.map_err(|error| dialer.failed(error))?;
            request = match origin.send(request).await {
                Ok(response) => {
                    let is_framed = origin.is_http2()
                        || response.body().size_hint().exact().is_some()
                        || response.headers().contains_key(header::TRANSFER_ENCODING);
                    break response.map(if is_framed {
                        body::streamed
                    } else {
                        body::until_closed
                    });
                }
                Err(mut failure) => match failure.take_message().filter(|_| reused).or(spare) {
                    Some(again) => again,
                    None => return Err(unanswered(&dialer, failure.into_error())),
                },
            };
            (origin, reused) = (Box::pin(self.dial(&dialer, &purpose)).await?, false);
        };
        if !origin.is_http2() {
            self.origins.lock().push(origin);
        }

        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            if !upgrading || !is_websocket(response.headers()) {
                return Err(dialer.failed("the origin switched to a protocol other than WebSocket"));
            }
            *self.upgrade.lock() =
                Some((hyper::upgrade::on(&mut response), masked.then(|| sandbox.clone())));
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

    /// A connection that this request is allowed to use, and whether it has been used before.
    async fn origin_for(
        &self,
        dialer: &Dialer<'_>,
        purpose: &Purpose,
    ) -> Result<(Origin, bool), Refusal> {
        let turn = if purpose.wants_http2 { Some(self.dialling.lock().await) } else { None };
        let _turn = turn.filter(|_| !self.dials_alone.load(Relaxed));
        // An HTTP/1.1 client has had its last reply, so that connection is free or about to be.
        if let Some(mut origin) = self.reusable(purpose, !purpose.wants_http2)
            && origin.become_free().await
        {
            return dialer.authorise(origin.address).map(|()| (origin, true));
        }
        let dialled = Box::pin(self.dial(dialer, purpose)).await;
        self.dials_alone.store(!dialled.as_ref().is_ok_and(Origin::is_http2), Relaxed);
        Ok((dialled?, false))
    }

    fn reusable(&self, purpose: &Purpose, even_if_busy: bool) -> Option<Origin> {
        let mut origins = self.origins.lock();
        // A client that moves on to another host has done with the last one.
        origins.retain(|origin| origin.purpose == *purpose && !origin.is_closed());
        let origin = match origins.iter().position(|origin| even_if_busy || origin.is_free()) {
            Some(at) => origins.swap_remove(at),
            None => self.steered.sandbox.pool.take(purpose)?,
        };
        origins.extend(origin.share());
        Some(origin)
    }

    async fn dial(&self, dialer: &Dialer<'_>, purpose: &Purpose) -> Result<Origin, Refusal> {
        let Steered { sandbox, outside, .. } = &self.steered;
        let permit = sandbox
            .pool
            .permits
            .clone()
            .try_acquire_owned()
            .map_err(|_| dialer.failed("quota: connections"))?;
        let early = self.early.lock().take();
        let (stream, address) = dialer.open(purpose.kept.is_none(), early).await?;
        let started = if purpose.protocol == Protocol::Tls {
            let name =
                purpose.host.as_ref().map_or_else(|| address.ip().to_string(), Host::to_string);
            let stream = outside.secure(stream, &name, purpose.wants_http2).await;
            let stream = stream
                .map_err(|error| dialer.failed(format_args!("TLS to the origin: {error}")))?;
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            Origin::start(stream, is_http2, purpose.clone(), address, permit).await
        } else {
            Origin::start(stream, false, purpose.clone(), address, permit).await
        };
        let origin = started.map_err(|error| dialer.failed(error))?;
        self.origins.lock().extend(origin.share());
        Ok(origin)
    }
}

impl Drop for Exchanges {
    fn drop(&mut self) {
        let origins = self.origins.get_mut().drain(..).filter(|origin| !origin.is_closed());
        self.steered.sandbox.pool.keep(origins.collect());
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

fn unanswered(dialer: &Dialer, error: hyper::Error) -> Refusal {
    let cause = error.source();
    // An origin that retires an HTTP/2 connection says which requests it never began. The client
    // is told the same, and can safely send them again.
    let unprocessed =
        cause.and_then(|cause| cause.downcast_ref::<h2::Error>()).is_some_and(|error| {
            error.is_remote()
                && (error.reason() == Some(Reason::REFUSED_STREAM)
                    || error.is_go_away() && error.reason() == Some(Reason::NO_ERROR))
        });
    if unprocessed {
        return Refusal::Unprocessed(Reason::REFUSED_STREAM.into());
    }
    dialer.failed(format_args!("the origin did not answer: {error}"))
}

fn copy_head(request: &Request<Body>) -> Request<Body> {
    let mut copy = Request::new(Body::default());
    (*copy.method_mut(), *copy.uri_mut()) = (request.method().clone(), request.uri().clone());
    (*copy.version_mut(), *copy.headers_mut()) = (request.version(), request.headers().clone());
    copy
}

fn refusal(status: StatusCode, reason: &str) -> Response<Body> {
    let mut response = Response::new(body::whole(Bytes::from(format!("sandgate: {reason}\n"))));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}
