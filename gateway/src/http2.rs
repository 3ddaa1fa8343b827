//! A client's HTTP/2 connection, and the bounds on what it can cost.

use std::convert::Infallible;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use hyper::body::{Frame, Incoming, SizeHint};
use hyper::server::conn::http2::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

use crate::admission::Decision;
use crate::body::{Body, STALL_TIMEOUT};
use crate::caller::Caller;
use crate::client::{HEAD_TIMEOUT, Transport};
use crate::crowd::{Busy, Seat};
use crate::headers::HEAD_LIMIT;
use crate::proxy::Proxy;
use crate::{admission, body, forward};

const MOST_STREAMS: u32 = 128;
/// What a client may send ahead of the sandboxes' reading. It takes eight stalled uploads to hold
/// up the rest.
const STREAM_WINDOW: u32 = 256 * 1024;
const CONNECTION_WINDOW: u32 = 8 * STREAM_WINDOW;
const SEND_BUFFER: usize = 64 * 1024;
/// Requests that a client may cancel before their reply begins, in each [`PERIOD`]. The limit on
/// streams does not slow a client that resets each at once.
const MOST_CANCELLED: usize = 512;
const PERIOD: Duration = Duration::from_secs(HEAD_TIMEOUT.as_secs() / 2);

pub(crate) async fn serve(
    proxy: Proxy,
    transport: Transport,
    caller: Caller,
    seat: Seat,
    mut stopping: watch::Receiver<bool>,
) {
    let tally = Arc::new(Tally::default());
    let shared = Arc::new((proxy, caller, seat));
    let service = service_fn(|request: Request<Incoming>| {
        let (shared, mut stream) = (shared.clone(), OpenStream::new(&tally));
        async move {
            let (Proxy { gateway, policy, .. }, caller, seat) = &*shared;
            let request = request.map(body::boxed);
            let response = forward::respond(gateway, &**policy, request, |request| {
                let decision = admission::decide(gateway, caller, request)?;
                stream.busy = matches!(decision, Decision::Admit(_)).then(|| seat.occupy());
                Ok(decision)
            });
            let response = response.await;
            Ok::<_, Infallible>(response.map(|body| stream.answer(body)))
        }
    });
    let mut connection = pin!(
        Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .max_concurrent_streams(MOST_STREAMS)
            .max_header_list_size(HEAD_LIMIT as u32)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_send_buf_size(SEND_BUFFER)
            .serve_connection(TokioIo::new(transport), service)
    );

    // A client that is asked to leave gets one more period, which an exchange may still use.
    let mut is_leaving = false;
    let mut last_read = Instant::now();
    loop {
        tokio::select! {
            _ = &mut connection => return,
            () = tally.flooded.notified() => return,
            Ok(()) = stopping.changed() => connection.as_mut().graceful_shutdown(),
            () = sleep(PERIOD) => {
                tally.cancelled.store(0, Relaxed);
                if tally.read.swap(0, Relaxed) > 0 || tally.unread.load(Relaxed) == 0 {
                    last_read = Instant::now();
                } else if last_read.elapsed() >= STALL_TIMEOUT {
                    return;
                }
                let is_idle = tally.ended.swap(0, Relaxed) == 0 && tally.open.load(Relaxed) == 0;
                if is_idle && std::mem::replace(&mut is_leaving, true) {
                    return;
                }
                if is_idle {
                    connection.as_mut().graceful_shutdown();
                }
            }
        }
    }
}

/// A connection's streams.
#[derive(Default)]
struct Tally {
    open: AtomicUsize,
    /// Replies that wait for the client rather than for the sandbox.
    unread: AtomicUsize,
    /// In this period: pieces of replies taken, streams ended, and streams ended with no reply.
    read: AtomicUsize,
    ended: AtomicUsize,
    cancelled: AtomicUsize,
    flooded: Notify,
}

/// A stream that is counted and, once it has one, its reply's body.
struct OpenStream {
    tally: Arc<Tally>,
    body: Option<Body>,
    is_unread: bool,
    busy: Option<Busy>,
}

impl OpenStream {
    fn new(tally: &Arc<Tally>) -> Self {
        tally.open.fetch_add(1, Relaxed);
        Self { tally: tally.clone(), body: None, is_unread: false, busy: None }
    }

    fn answer(mut self, body: Body) -> Self {
        self.body = Some(body);
        self.set_unread(true);
        self
    }

    fn set_unread(&mut self, is_unread: bool) {
        match (std::mem::replace(&mut self.is_unread, is_unread), is_unread) {
            (false, true) => self.tally.unread.fetch_add(1, Relaxed),
            (true, false) => self.tally.unread.fetch_sub(1, Relaxed),
            _ => 0,
        };
    }
}

impl hyper::body::Body for OpenStream {
    type Data = Bytes;
    type Error = io::Error;

    /// Hyper asks for the next piece only when the client has room for it.
    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let frame = Pin::new(body).poll_frame(cx);
        self.tally.read.fetch_add(1, Relaxed);
        self.set_unread(frame.is_ready());
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.set_unread(false);
        self.tally.ended.fetch_add(1, Relaxed);
        self.tally.open.fetch_sub(1, Relaxed);
        if self.body.is_none() && self.tally.cancelled.fetch_add(1, Relaxed) >= MOST_CANCELLED {
            self.tally.flooded.notify_one();
        }
    }
}
