//! Carries an admitted request to its service, and the response back.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::future::OptionFuture;
use http::header::CONTENT_TYPE;
use http::{StatusCode, Version};
use pingora_http::{RequestHeader, ResponseHeader};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use super::admitted::Admitted;
use super::downstream::Failure;
use super::responder::Responder;
use super::response_headers::filter_response;
use super::upgrade::{Service, Upgrade};
use super::upload::{Upload, UploadState};
use super::{Proxy, intercept, request_headers};
use crate::protocol::{Chunk, Rejection};
use crate::upstream::{Connection, Pool, PoolKey, Session, UpstreamError};

/// Serves an admitted request, until its response ends or its signed URL is revoked.
pub(super) async fn run(
    proxy: &Proxy,
    pool: &Arc<Pool>,
    responder: &mut Responder<'_>,
    mut admitted: Admitted,
) -> Result<Option<Upgrade>, Failure> {
    debug!(sandbox = %admitted.entry.sandbox, port = admitted.port, by = ?admitted.auth_method, "admitted");
    let in_flight = responder.while_connected(admitted.wait_until_ready(proxy)).await?;
    let revoked = OptionFuture::from(admitted.revocation().map(CancellationToken::cancelled));
    let service = tokio::select! {
        biased;
        Some(()) = revoked => Err(Failure::Revoked),
        service = relay(proxy, pool, responder, &admitted) => service,
    };
    let Some(service) = service? else { return Ok(None) };
    Ok(Some(Upgrade { service, revocation: admitted.revocation().cloned(), in_flight }))
}

/// Returns the service's side of a WebSocket, if the response was a 101.
async fn relay(
    proxy: &Proxy,
    pool: &Arc<Pool>,
    responder: &mut Responder<'_>,
    admitted: &Admitted,
) -> Result<Option<Service>, Failure> {
    if intercept::is_reserved(responder.downstream.request()) {
        return Box::pin(intercept::reserved_path(proxy, responder, admitted)).await;
    }
    let (mut exchange, mut head) = match Exchange::start(pool, responder, admitted, None).await {
        Ok(started) => started,
        Err(failure) => {
            responder.downstream.disable_keepalive();
            return Box::pin(intercept::failure(responder, admitted, failure)).await.map(|()| None);
        }
    };
    filter_response(&mut head, admitted)?;
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        return exchange.upgrade(responder, head).await.map(Some);
    }
    if intercept::may_replace(responder.downstream.request())
        && let Some(own) = Box::pin(intercept::response(&mut exchange, responder, &head)).await?
    {
        responder.reply(own).await?;
    } else {
        responder.begin(head, exchange.is_response_done)?;
        while !exchange.is_response_done {
            let chunk = exchange.read_body(responder).await?;
            responder.downstream.send_body(chunk)?;
        }
    }
    exchange.finish(responder).await.map(|()| None)
}

/// A request that has been sent to a service, at least in part.
pub(super) struct Exchange<'a> {
    pub(super) pool: &'a Arc<Pool>,
    pub(super) admitted: &'a Admitted,
    key: PoolKey,
    upstream: Session,
    upload: Upload,
    pub(super) is_response_done: bool,
    /// Whether the service closed the connection, which is the one failure worth a retry.
    was_closed: bool,
}

impl<'a> Exchange<'a> {
    /// Sends the client's request, or `own` in its stead, and returns with the final head.
    ///
    /// A service may close a pooled connection just as we use it. We cannot tell that from a crash
    /// halfway through the request, so only an idempotent request is retried, once, on a new one.
    pub(super) async fn start(
        pool: &'a Arc<Pool>,
        responder: &mut Responder<'_>,
        admitted: &'a Admitted,
        own: Option<&RequestHeader>,
    ) -> Result<(Self, Box<ResponseHeader>), Failure> {
        let Admitted { entry, port, .. } = admitted;
        let has_body = own.is_none() && !responder.downstream.is_body_done();
        let is_http2 = is_grpc(own.unwrap_or(responder.downstream.request()));
        let key = PoolKey { entry_id: entry.id, port: *port, is_http2 };
        let mut pooled = pool.take(key);
        let mut replay = Bytes::new();
        loop {
            let is_reused = pooled.is_some();
            let connection = match pooled.take() {
                Some(connection) => connection,
                None => {
                    responder
                        .while_connected(Box::pin(Connection::open(entry, *port, is_http2)))
                        .await?
                }
            };
            debug!(is_reused, is_loopback = connection.is_loopback, "connected");
            // Other requests can share an HTTP/2 connection at once.
            if is_http2 {
                pool.put(key, connection.clone());
            }

            let request = own.unwrap_or(responder.downstream.request());
            let upload = Upload::new(has_body, is_reused && request.method.is_idempotent());
            let head =
                request_headers::for_upstream(request, admitted, connection.is_loopback, has_body)
                    .map_err(Rejection::from)?;
            let mut upstream = Session::start(connection, head, has_body)
                .map_err(|_| Rejection::BadReply(*port))?;
            if !replay.is_empty() {
                upstream.send_body(Chunk::Data(replay)).map_err(|_| Rejection::BadReply(*port))?;
            }
            let mut exchange = Self {
                pool,
                admitted,
                key,
                upstream,
                upload,
                is_response_done: false,
                was_closed: false,
            };
            let failure = match exchange.read_final_head(responder).await {
                Ok(head) => return Ok((exchange, head)),
                Err(failure) => failure,
            };
            // Deleting a sandbox also closes its connections, and its address may be another's by now.
            match exchange.upload.replay {
                Some(sent) if exchange.was_closed && entry.is_current() => replay = sent.freeze(),
                _ => return Err(failure),
            }
        }
    }

    pub(super) async fn read_body(
        &mut self,
        responder: &mut Responder<'_>,
    ) -> Result<Chunk, Failure> {
        let chunk = poll_fn(|cx| self.poll_upstream(responder, cx, Session::poll_body)).await?;
        self.is_response_done = chunk.is_last();
        Ok(chunk)
    }

    /// Sends what is left in both directions, and pools the connection. A service may respond
    /// before it has read the request, but the end of a gRPC response is the end of the call.
    pub(super) async fn finish(mut self, responder: &mut Responder<'_>) -> Result<(), Failure> {
        if self.key.is_http2 || !self.is_response_done {
            return responder.flush().await;
        }
        poll_fn(|cx| {
            let is_flushed = responder.downstream.poll_flush(cx)?.is_ready();
            self.upload.advance(responder, &mut self.upstream, cx)?;
            if is_flushed && matches!(self.upload.state, UploadState::Done | UploadState::Abandoned)
            {
                return Poll::Ready(Ok(()));
            }
            ready!(responder.poll_stalled(cx));
            Poll::Ready(Err(if is_flushed { Rejection::SlowBody.into() } else { Failure::Unread }))
        })
        .await?;
        if self.upload.state == UploadState::Done
            && let Some(connection) = self.upstream.into_reusable()
        {
            self.pool.put(self.key, connection);
        }
        Ok(())
    }

    /// Passes interim responses on.
    async fn read_final_head(
        &mut self,
        responder: &mut Responder<'_>,
    ) -> Result<Box<ResponseHeader>, Failure> {
        loop {
            let (mut head, is_last) =
                poll_fn(|cx| self.poll_upstream(responder, cx, Session::poll_head)).await?;
            self.upload.replay = None;
            if !head.status.is_informational() || head.status == StatusCode::SWITCHING_PROTOCOLS {
                self.is_response_done = is_last;
                return Ok(head);
            }
            filter_response(&mut head, self.admitted)?;
            responder.downstream.send_head(head, false)?;
        }
    }

    /// Polls `read` for the next part of the response, and keeps all else moving meanwhile: the
    /// upload, what is queued for the client, and the watch on a client that leaves or stalls.
    fn poll_upstream<T>(
        &mut self,
        responder: &mut Responder<'_>,
        cx: &mut Context<'_>,
        read: impl FnOnce(&mut Session, &mut Context<'_>) -> Poll<Result<T, UpstreamError>>,
    ) -> Poll<Result<T, Failure>> {
        self.upload.advance(responder, &mut self.upstream, cx)?;
        let has_room = responder.downstream.poll_ready(cx)?.is_ready();
        if has_room && let Poll::Ready(part) = read(&mut self.upstream, cx) {
            responder.reset_stall_timer();
            return Poll::Ready(part.map_err(|error| {
                debug!(%error, "the response could not be read");
                self.was_closed = error == UpstreamError::Closed;
                Rejection::BadReply(self.admitted.port).into()
            }));
        }

        // The service has nothing more for now, so nothing is gained by holding back what is queued.
        let is_unread = !has_room || responder.downstream.poll_flush(cx)?.is_pending();
        if responder.downstream.poll_closed(cx).is_ready() {
            return Poll::Ready(Err(Failure::Disconnected));
        }
        let is_unsent = self.upload.state == UploadState::AwaitingClient && !self.key.is_http2;
        if !is_unread && !is_unsent {
            responder.reset_stall_timer();
            return Poll::Pending;
        }
        ready!(responder.poll_stalled(cx));
        Poll::Ready(Err(if is_unread { Failure::Unread } else { Rejection::SlowBody.into() }))
    }

    async fn upgrade(
        self,
        responder: &mut Responder<'_>,
        head: Box<ResponseHeader>,
    ) -> Result<Service, Failure> {
        let (io, early) =
            self.upstream.into_upgraded().ok_or(Rejection::BadReply(self.admitted.port))?;
        responder.begin(head, false)?;
        responder.flush().await?;
        Ok(Service::WebSocket { io, early })
    }
}

/// Only gRPC is sent on as HTTP/2: few other services speak it without TLS.
fn is_grpc(request: &RequestHeader) -> bool {
    let kind = || request.headers.get(CONTENT_TYPE)?.as_bytes().strip_prefix(b"application/grpc");
    request.version == Version::HTTP_2 && kind().is_some_and(|rest| !rest.starts_with(b"-"))
}
