//! A request to the API's proxy route. The API's server has parsed it, and sends the response.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream;
use http::header::{CONTENT_SECURITY_POLICY, UPGRADE};
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body as _, Frame};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use pingora_http::{RequestHeader, ResponseHeader};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::PollSender;
use tracing::Instrument;

use crate::auth::Peer;
use crate::browser::page;
use crate::protocol::{Chunk, Rejection};
use crate::proxy::{Downstream, Failure, PolicyApi, Proxy, admission, policy_port, request_span};
use crate::upstream::Pool;

/// Enough for the API's server to gather a large body into few writes.
const MAX_QUEUED_CHUNKS: usize = 6;

/// A body that streams.
pub type Body = UnsyncBoxBody<Bytes, io::Error>;

/// Where a request that its receiver has authorised is to go, and who sent it.
#[derive(Clone, Copy, Debug)]
pub struct Forward<'a> {
    /// The sandbox's id.
    pub sandbox: &'a str,
    /// The sandbox's port.
    pub port: u16,
    /// How the request's path begins, as sent and with no trailing slash. The gateway removes it.
    pub prefix: &'a str,
    /// The other end of the connection. If that is a trusted proxy, its headers are believed.
    pub client: IpAddr,
    /// Whether the connection has TLS.
    pub secure: bool,
}

/// Returns with the response's head. The exchange goes on in a task of its own.
pub(crate) fn forward<'a>(
    proxy: Arc<Proxy>,
    pool: Arc<Pool>,
    policy: &'a dyn PolicyApi,
    to: Forward<'a>,
    request: Request<Body>,
) -> BoxFuture<'a, Response<Body>> {
    let started = Instant::now();
    let (mut head, body) = request.into_parts();
    let on_upgrade = head.extensions.remove::<OnUpgrade>();
    head.extensions.clear();
    if on_upgrade.is_none() {
        head.headers.remove(UPGRADE);
    }
    let (sender, response) = oneshot::channel();
    let mut downstream =
        Forwarded { request: head.into(), body, response: ResponseState::Awaited(sender) };
    let span = request_span(&downstream.request);

    let responding = async move {
        let peer = Peer::new(&proxy.trusted_proxies, to.client, to.secure);
        let decision = admission::decide_forwarded(
            &proxy,
            &peer,
            &mut downstream.request,
            (to.sandbox, to.port),
            to.prefix,
        );
        let decision = policy_port::intercept(policy, &mut downstream, decision).await;
        let exchange = async move {
            let outcome = proxy.respond(&pool, &mut downstream, decision, started).await;
            drop(downstream);
            if let (Ok(Some(upgrade)), Some(on_upgrade)) = (outcome, on_upgrade)
                && let Ok(client) = on_upgrade.await
            {
                upgrade.run(Box::new(TokioIo::new(client)), Bytes::new()).await;
            }
        };
        tokio::spawn(exchange.in_current_span());
        let mut response = response.await.unwrap_or_else(|_| {
            let response = page::error(&Rejection::Internal, false);
            response.map(|body| Full::new(body).map_err(io::Error::other).boxed_unsync())
        });
        response.headers_mut().append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
        response
    };
    Box::pin(responding.instrument(span))
}

struct Forwarded {
    request: RequestHeader,
    body: Body,
    response: ResponseState,
}

enum ResponseState {
    Awaited(oneshot::Sender<Response<Body>>),
    Streaming {
        chunks: PollSender<Chunk>,
        queued: Option<Chunk>,
        /// Closed when the API's server drops the body. `chunks` cannot be polled for that.
        reader: oneshot::Sender<()>,
    },
    Done,
}

impl Downstream for Forwarded {
    fn request(&self) -> &RequestHeader {
        &self.request
    }

    fn request_mut(&mut self) -> &mut RequestHeader {
        &mut self.request
    }

    fn is_body_done(&mut self) -> bool {
        self.body.is_end_stream()
    }

    fn poll_body(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Failure>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose();
        let data = frame.map_err(|_| Rejection::InvalidRequest)?.and_then(|it| it.into_data().ok());
        if data.is_none() {
            self.body = Body::default();
        }
        Poll::Ready(Ok(data))
    }

    fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match &mut self.response {
            ResponseState::Awaited(sender) => sender.poll_closed(cx),
            ResponseState::Streaming { reader, .. } => reader.poll_closed(cx),
            ResponseState::Done => Poll::Pending,
        }
    }

    fn send_head(&mut self, head: Box<ResponseHeader>, is_last: bool) -> Result<(), Failure> {
        let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS;
        // The API's server sends `100 Continue` by itself, and can send no other interim head.
        if head.status.is_informational() && !is_upgrade {
            return Ok(());
        }
        let (next, body) = if is_last || is_upgrade {
            (ResponseState::Done, Body::default())
        } else {
            body_channel()
        };
        let ResponseState::Awaited(sender) = std::mem::replace(&mut self.response, next) else {
            return Err(Failure::Disconnected);
        };
        sender.send(Response::from_parts((*head).into(), body)).map_err(|_| Failure::Disconnected)
    }

    fn send_body(&mut self, chunk: Chunk) -> Result<(), Failure> {
        let ResponseState::Streaming { queued, .. } = &mut self.response else {
            return Err(Failure::Disconnected);
        };
        *queued = Some(chunk);
        Ok(())
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        if let ResponseState::Streaming { chunks, queued, .. } = &mut self.response
            && queued.is_some()
        {
            ready!(chunks.poll_reserve(cx)).map_err(|_| Failure::Disconnected)?;
            queued
                .take()
                .map(|chunk| chunks.send_item(chunk))
                .transpose()
                .map_err(|_| Failure::Disconnected)?;
        }
        Poll::Ready(Ok(()))
    }
}

/// The body fails if its sender is dropped before the last chunk.
fn body_channel() -> (ResponseState, Body) {
    let (sender, mut receiver) = mpsc::channel::<Chunk>(MAX_QUEUED_CHUNKS);
    let (reader, is_read) = oneshot::channel();
    let mut is_done = false;
    let frames = stream::poll_fn(move |cx| {
        let _owned_by_the_body = &is_read;
        if is_done {
            return Poll::Ready(None);
        }
        let chunk = ready!(receiver.poll_recv(cx));
        is_done = chunk.as_ref().is_none_or(Chunk::is_last);
        Poll::Ready(Some(match chunk {
            Some(Chunk::Data(data) | Chunk::Last(data)) => Ok(Frame::data(data)),
            Some(Chunk::Trailers(trailers)) => Ok(Frame::trailers(*trailers)),
            None => Err(io::ErrorKind::UnexpectedEof.into()),
        }))
    });
    let state = ResponseState::Streaming { chunks: PollSender::new(sender), queued: None, reader };
    (state, StreamBody::new(frames).boxed_unsync())
}
