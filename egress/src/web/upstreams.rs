//! The origin connections that one client connection is using: reuse, dialling and retries.

use std::{
    error::Error,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use h2::Reason;
use http::{Method, Request, Response, header};
use hyper::body::Body as _;
use parking_lot::Mutex;
use sandgate_policies::{Host, Protocol};
use tokio::net::TcpStream;

use super::{
    body::{self, Body, BodyError, Direction, root_cause},
    origin::{MAX_IDLE, Origin, Purpose},
    request::{to_http1, to_http2},
};
use crate::{
    abortable::AbortableStream,
    dial::{Dialer, Refusal, Steered, noting_abandonment},
    meter::Meter,
};

pub(super) struct Upstreams {
    steered: Steered,
    early: Mutex<Option<TcpStream>>,
    /// They go to the sandbox's pool when the client leaves.
    origins: Mutex<Vec<Origin>>,
    /// Keeps the first streams of an HTTP/2 client from each dialling.
    dialling: tokio::sync::Mutex<()>,
    /// Set when a dial has not given a connection to share, so that there is nothing to wait for.
    dials_alone: AtomicBool,
}

/// A connection that a request is allowed to use.
pub(super) struct Lease {
    pub origin: Origin,
    reused: bool,
    pub meter: Arc<Meter>,
}

impl Upstreams {
    /// `early` is a connection to the original address, if one is open.
    pub(super) fn new(steered: Steered, early: Option<TcpStream>) -> Self {
        let (origins, dialling, dials_alone) = Default::default();
        Self { steered, early: Mutex::new(early), origins, dialling, dials_alone }
    }

    /// An origin may close an idle connection just as we use it. Only a request that was not
    /// written, or that changes nothing, is sent again.
    pub(super) async fn send(
        &self,
        dialer: &Dialer<'_>,
        lease: Lease,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, Refusal> {
        let Lease { mut origin, mut reused, meter } = lease;
        request = request.map(|body| body::counted(body, &meter, Direction::Request));
        let response = loop {
            let is_safe = matches!(*request.method(), Method::GET | Method::HEAD)
                && request.body().is_end_stream();
            let spare = (reused && is_safe).then(|| copy_head(&request));
            let shaped =
                if origin.is_http2() { to_http2(&mut request) } else { to_http1(&mut request) };
            shaped.map_err(|error| meter.failed(error))?;
            if meter.request.as_ref().is_some_and(|request| !request.send_on(&origin.socket)) {
                return Err(Refusal::Denied("a change of the policy or the vault".into()));
            }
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
                    None => return Err(unanswered(&meter, failure.into_error())),
                },
            };
            (origin, reused) = (Box::pin(self.dial(dialer, &origin.purpose)).await?.0, false);
        };
        if !origin.is_http2() {
            self.origins.lock().push(origin);
        }
        Ok(response.map(|body| body::counted(body, &meter, Direction::Reply)))
    }

    pub(super) async fn lease(
        &self,
        dialer: &Dialer<'_>,
        purpose: &Purpose,
    ) -> Result<Lease, Refusal> {
        let turn = if purpose.wants_http2 { Some(self.dialling.lock().await) } else { None };
        let _turn = turn.filter(|_| !self.dials_alone.load(Relaxed));
        // An HTTP/1.1 client has had its last reply, so that connection is free or about to be.
        if let Some(mut origin) = self.reusable(purpose, !purpose.wants_http2)
            && origin.become_free().await
        {
            return dialer.authorise(origin.address).map(|meter| Lease {
                origin,
                reused: true,
                meter: Arc::new(meter),
            });
        }
        let dialled = Box::pin(self.dial(dialer, purpose)).await;
        self.dials_alone
            .store(!dialled.as_ref().is_ok_and(|(origin, _)| origin.is_http2()), Relaxed);
        dialled.map(|(origin, meter)| Lease { origin, reused: false, meter: Arc::new(meter) })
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

    async fn dial(
        &self,
        dialer: &Dialer<'_>,
        purpose: &Purpose,
    ) -> Result<(Origin, Meter), Refusal> {
        let Steered { sandbox, outside, .. } = &self.steered;
        let permit = sandbox
            .pool
            .permits
            .clone()
            .try_acquire_owned()
            .map_err(|_| dialer.failed("quota: connections"))?;
        let early = self.early.lock().take();
        let (stream, meter) = dialer.open(purpose.kept.is_none(), early).await?;
        let (address, stream) = (meter.destination, AbortableStream::new(stream));
        let socket = stream.handle();
        let started = if purpose.protocol == Protocol::Tls {
            let name =
                purpose.host.as_ref().map_or_else(|| address.ip().to_string(), Host::to_string);
            let handshake = outside.secure(stream, &name, purpose.wants_http2);
            let stream = noting_abandonment(handshake, |cause| meter.failed(cause))
                .await
                .map_err(|error| meter.failed(format_args!("TLS to the origin: {error}")))?;
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            Origin::start(stream, is_http2, purpose.clone(), address, socket, permit).await
        } else {
            Origin::start(stream, false, purpose.clone(), address, socket, permit).await
        };
        let origin = started.map_err(|error| meter.failed(error))?;
        self.origins.lock().extend(origin.share());
        Ok((origin, meter))
    }
}

impl Drop for Upstreams {
    fn drop(&mut self) {
        let origins = self.origins.get_mut().drain(..).filter(|origin| !origin.is_closed());
        // A policy change clears the pool once its clients are reset. Closing their idle origins
        // any sooner would only make it wait.
        let room = if self.steered.pass.is_revoked() { usize::MAX } else { MAX_IDLE };
        self.steered.sandbox.pool.keep(origins.collect(), room);
    }
}

fn unanswered(meter: &Meter, error: hyper::Error) -> Refusal {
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
    match cause.and_then(|cause| cause.downcast_ref::<BodyError>()) {
        Some(BodyError::Denied(rule)) => Refusal::Denied(rule.clone()),
        Some(cause) => meter.failed(format_args!("the upload broke off: {}", root_cause(cause))),
        None => meter.failed(format_args!("the origin did not answer: {}", root_cause(&error))),
    }
}

fn copy_head(request: &Request<Body>) -> Request<Body> {
    let mut copy = Request::new(Body::default());
    (*copy.method_mut(), *copy.uri_mut()) = (request.method().clone(), request.uri().clone());
    (*copy.version_mut(), *copy.headers_mut()) = (request.version(), request.headers().clone());
    copy
}
