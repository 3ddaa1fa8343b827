//! A client's HTTP/2 connection: a pingora session for each stream, and bounds on what they cost.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use h2::Reason;
use http::Version;
use pingora_core::protocols::Digest;
use pingora_core::protocols::http::v2::server::{H2Accept, H2Options, HttpSession, handshake};
use pingora_http::{RequestHeader, ResponseHeader};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::Instrument;

use super::connection::{ClientConnection, HEAD_TIMEOUT, Phase, reached};
use crate::protocol::fields::MAX_HEAD_SIZE;
use crate::protocol::socket::{BoxIo, Socket};
use crate::protocol::{Chunk, H2Sender};
use crate::proxy::{Downstream, Failure};

const MAX_STREAMS: u32 = 128;
/// What a client may send ahead of the sandboxes' reading. It takes eight stalled uploads to hold
/// up the rest.
const STREAM_WINDOW: u32 = 256 * 1024;
const CONNECTION_WINDOW: u32 = 8 * STREAM_WINDOW;
const SEND_BUFFER: usize = 64 * 1024;
/// Requests that a client may cancel before their response begins, in each [`PERIOD`]. The limit
/// on streams does not slow a client that resets each at once.
const MAX_CANCELLED: usize = 512;
const PERIOD: Duration = Duration::from_secs(HEAD_TIMEOUT.as_secs() / 2);

/// How a stream ended.
#[derive(PartialEq, Eq)]
enum StreamEnd {
    Answered,
    Cancelled,
    Unread,
}

/// The preface is due by `deadline`.
pub(super) async fn serve(
    connection: ClientConnection,
    io: BoxIo,
    deadline: Instant,
    phase: watch::Receiver<Phase>,
) {
    let mut options = H2Options::new();
    options
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEAD_SIZE as u32)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buffer_size(SEND_BUFFER);
    let handshake = handshake(Box::new(Socket::new(io, Version::HTTP_2)), Some(options));
    let Ok(Ok(mut h2)) = timeout_at(deadline, handshake).await else { return };

    let (connection, digest) = (Arc::new(connection), Arc::new(Digest::default()));
    let mut streams = JoinSet::new();
    let mut stopped = pin!(reached(phase, Phase::NoKeepAlive).fuse());
    let mut period = pin!(sleep(PERIOD));
    let (mut cancelled, mut was_used, mut is_draining) = (0, false, false);
    while cancelled <= MAX_CANCELLED {
        tokio::select! {
            biased;
            () = &mut stopped => h2.graceful_shutdown(),
            // An idle connection is sent GOAWAY, and is closed if it is still idle a period later.
            () = &mut period => {
                if !was_used && streams.is_empty() {
                    if std::mem::replace(&mut is_draining, true) {
                        return;
                    }
                    h2.graceful_shutdown();
                }
                (cancelled, was_used) = (0, false);
                period.as_mut().reset(Instant::now() + PERIOD);
            }
            Some(end) = streams.join_next() => {
                was_used = true;
                match end {
                    Ok(StreamEnd::Cancelled) => cancelled += 1,
                    Ok(StreamEnd::Unread) if streams.is_empty() => return,
                    _ => {}
                }
            }
            // This also drives the connection.
            accepted = HttpSession::from_h2_conn(&mut h2, digest.clone()) => match accepted {
                Ok(Some(H2Accept::Session(session))) => {
                    streams.spawn(serve_stream(connection.clone(), session).in_current_span());
                }
                Ok(Some(H2Accept::Rejected)) => cancelled += 1,
                Ok(None) | Err(_) => return,
            },
        }
    }
}

async fn serve_stream(connection: Arc<ClientConnection>, session: HttpSession) -> StreamEnd {
    let mut downstream = Http2 { session, body: None, is_response_done: false };
    let Err(failure) = connection.handle(&mut downstream).await else { return StreamEnd::Answered };
    if !downstream.is_response_done {
        downstream.session.shutdown_with_reason(match failure {
            Failure::Reset(reason) => reason,
            _ => Reason::INTERNAL_ERROR,
        });
    }
    match failure {
        Failure::Unread => StreamEnd::Unread,
        Failure::Disconnected if downstream.body.is_none() => StreamEnd::Cancelled,
        _ => StreamEnd::Answered,
    }
}

struct Http2 {
    session: HttpSession,
    /// Taken from the session once the head is sent, because the session's own writes would keep
    /// it from reading.
    body: Option<H2Sender>,
    is_response_done: bool,
}

impl Downstream for Http2 {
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
        self.session
            .poll_read_body_bytes(cx)
            .map(Option::transpose)
            .map_err(|_| Failure::Disconnected)
    }

    fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match &mut self.body {
            Some(body) => body.stream.poll_reset(cx).map(drop),
            None => self.session.idle().poll_unpin(cx).map(drop),
        }
    }

    /// Pingora drops interim heads.
    fn send_head(&mut self, head: Box<ResponseHeader>, is_last: bool) -> Result<(), Failure> {
        self.session.write_response_header(head, is_last).map_err(|_| Failure::Disconnected)?;
        self.body = self.session.take_response_body_writer().map(H2Sender::new);
        self.is_response_done = is_last;
        Ok(())
    }

    fn send_body(&mut self, chunk: Chunk) -> Result<(), Failure> {
        self.is_response_done = chunk.is_last();
        self.body.as_mut().and_then(|body| body.send(chunk).ok()).ok_or(Failure::Disconnected)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        let Some(body) = &mut self.body else { return Poll::Ready(Ok(())) };
        body.poll_ready(cx).map_err(|_| Failure::Disconnected)
    }
}
