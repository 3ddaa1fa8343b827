//! A client's HTTP/1 connection: one pingora session after another.

use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::Version;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use pingora_core::ErrorType;
use pingora_core::protocols::http::v1::server::HttpSession;
use pingora_http::{RequestHeader, ResponseHeader};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use super::connection::{ClientConnection, HEAD_TIMEOUT, Phase, reached};
use crate::protocol::fields::MAX_HEAD_SIZE;
use crate::protocol::socket::{BoxIo, Socket, queued, read_chunk};
use crate::protocol::{Chunk, Rejection, raw_target, trailers};
use crate::proxy::{Downstream, Failure};

/// Room for a browser's usual head.
pub(super) const READ_SIZE: usize = 4096;
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);

// A session can send a response only to a request that it could read.
const BAD_REQUEST: &str =
    "HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
const HEAD_TOO_LARGE: &str = "HTTP/1.1 431 Request Header Fields Too Large\r\n\
    Content-Type: application/json\r\n\
    Connection: close\r\n\r\n\
    {\"code\":\"HEAD_TOO_LARGE\",\"message\":\"The request's head is larger than 64 KiB.\"}";

/// `input` is what has been read already, and the first head is due by `deadline`. If the connection
/// becomes a WebSocket, this returns the future that carries it, which needs much less memory.
pub(super) async fn serve(
    connection: ClientConnection,
    (io, mut input): (BoxIo, BytesMut),
    deadline: Instant,
    phase: watch::Receiver<Phase>,
) -> Option<BoxFuture<'static, ()>> {
    let mut socket = Socket::new(io, Version::HTTP_11);
    // One timer and one wait serve the whole connection, since starting either takes a shared lock.
    let mut head_timer = pin!(sleep_until(deadline));
    let mut stopped = pin!(reached(phase.clone(), Phase::NoIdle));
    let final_response = loop {
        let mut downstream = Http1::new(&socket);
        // Pingora would allow a head of 1 MiB, and time each read rather than the whole.
        socket.limit_reads(MAX_HEAD_SIZE);
        let read = tokio::select! {
            biased;
            read = downstream.read_request(input) => read,
            () = &mut head_timer => return None,
            () = &mut stopped => return None,
        };
        let is_at_limit = socket.limit_reads(usize::MAX) == 0;
        match read {
            Ok(Some(size)) if size <= MAX_HEAD_SIZE => {}
            Ok(Some(_)) => break HEAD_TOO_LARGE,
            Err(error) if *error.etype() == ErrorType::InvalidHTTPHeader => break BAD_REQUEST,
            Err(_) if is_at_limit => break HEAD_TOO_LARGE,
            Ok(None) | Err(_) => return None,
        }
        let is_upgrade = downstream.session.is_upgrade_req();
        downstream.session.set_pipelining_enabled(!is_upgrade);
        let sends_no_more = !downstream.session.will_keepalive() && downstream.is_body_done();
        if *phase.borrow() != Phase::Open {
            downstream.disable_keepalive();
        }

        let upgrade = connection.handle(&mut downstream).await.ok()?;
        let mut session = downstream.session;
        if let Some(upgrade) = upgrade {
            let early = session.read_body_bytes().now_or_never().transpose().ok()?.flatten();
            drop(session);
            let (io, active) = (socket.into_io()?, connection.slot.occupy());
            return Some(Box::pin(async move {
                upgrade.run(io, early.unwrap_or_default()).await;
                drop(active);
            }));
        }
        if sends_no_more {
            // The response is flushed and nothing is left to discard, so there is no need to linger.
            let _already_closed = socket.shutdown().now_or_never();
            return None;
        }
        if !session.will_keepalive() {
            break "";
        }
        input = session.reuse().await.ok()??.into_parts().1.unwrap_or_default();
        head_timer.as_mut().reset(Instant::now() + HEAD_TIMEOUT);
    };
    let _too_slow = timeout(LINGER_TIMEOUT, close(socket, final_response)).await;
    None
}

/// Closing a socket with unread data resets it, which can destroy the response in flight. So this
/// ends our side first, and discards what comes until the client ends its own.
async fn close(mut socket: Socket, final_response: &str) -> std::io::Result<()> {
    socket.write_all(final_response.as_bytes()).await?;
    socket.shutdown().await?;
    while !read_chunk(&mut socket).await?.is_empty() {}
    Ok(())
}

/// Pingora's reads are cancel-safe, so each poll can start one afresh.
struct Http1<'a> {
    session: HttpSession,
    socket: &'a Socket,
}

impl<'a> Http1<'a> {
    fn new(socket: &'a Socket) -> Self {
        let mut session = HttpSession::new(Box::new(socket.clone()));
        session.set_read_timeout(None);
        // `send_head` does this instead, because pingora would also close after a `100 Continue`.
        session.set_close_on_response_before_downstream_finish(false);
        Self { session, socket }
    }

    /// Reads the head that begins with `input`, and returns its size.
    async fn read_request(&mut self, mut input: BytesMut) -> pingora_core::Result<Option<usize>> {
        while raw_target::request_line(&input).is_none() {
            input.reserve(READ_SIZE);
            // The session finds the same end or error, and reports it.
            let Ok(1..) = self.socket.clone().read_buf(&mut input).await else { break };
        }
        let original = raw_target::escape(&mut input);
        self.session.set_pipelined_prefix(input);
        let size = self.session.read_request().await?;
        if let Some(original) = original.filter(|_| size.is_some()) {
            self.request_mut().extensions_mut().insert(original);
        }
        Ok(size)
    }
}

impl Downstream for Http1<'_> {
    fn request(&self) -> &RequestHeader {
        self.session.req_header()
    }

    fn request_mut(&mut self) -> &mut RequestHeader {
        self.session.req_header_mut()
    }

    fn is_body_done(&mut self) -> bool {
        self.session.is_body_done()
    }

    fn poll_body(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Failure>> {
        let read = ready!(pin!(self.session.read_body_bytes()).poll(cx));
        Poll::Ready(read.map_err(|error| {
            // Pingora counts a body that failed as done, though what follows is not a new request.
            self.disable_keepalive();
            match error.etype() {
                ErrorType::ConnectionClosed | ErrorType::ReadError => Failure::Disconnected,
                _ => Rejection::InvalidRequest.into(),
            }
        }))
    }

    fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        // Until then, a hang-up shows as an error in the body.
        if !self.session.is_body_done() {
            return Poll::Pending;
        }
        pin!(self.session.read_body_or_idle(true)).poll(cx).map(drop)
    }

    fn send_head(&mut self, mut head: Box<ResponseHeader>, is_last: bool) -> Result<(), Failure> {
        if !head.status.is_informational() {
            let has_no_length = !is_last && !head.headers.contains_key(CONTENT_LENGTH);
            // For HTTP/1.0, the end of the connection ends such a body.
            let is_http10 = self.request().version == Version::HTTP_10;
            if has_no_length && !is_http10 && !head.headers.contains_key(TRANSFER_ENCODING) {
                head.insert_header(TRANSFER_ENCODING, "chunked")?;
            }
            if (has_no_length && is_http10) || !self.session.is_body_done() {
                self.disable_keepalive();
            }
        }
        queued(self.session.write_response_header(head))?;
        if is_last { self.send_body(Chunk::Last(Bytes::new())) } else { Ok(()) }
    }

    fn send_body(&mut self, chunk: Chunk) -> Result<(), Failure> {
        // An empty chunk would end a chunked body.
        if !chunk.data().is_empty() {
            queued(self.session.write_body(chunk.data()))?;
        }
        match chunk {
            Chunk::Data(_) => {}
            // Only a chunked body has trailers, and it is chunked again unless the client is too old.
            Chunk::Trailers(trailers) if self.request().version != Version::HTTP_10 => {
                self.socket.enqueue(&trailers::encode(&trailers), 0);
            }
            _ => _ = queued(self.session.finish_body())?,
        }
        Ok(())
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        self.socket.poll_ready(cx).map_err(Failure::from)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        self.socket.poll_drain(cx).map_err(Failure::from)
    }

    fn disable_keepalive(&mut self) {
        self.session.set_server_keepalive(None);
    }
}
