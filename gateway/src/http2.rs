//! A client's HTTP/2 connection, and the bounds on what it can cost.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use http::Request;
use hyper::body::Incoming;
use hyper::server::conn::http2::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use crate::caller::Caller;
use crate::client::{HEAD_TIMEOUT, Transport};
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
    mut stopping: watch::Receiver<bool>,
) {
    let tally = Arc::new(Tally::default());
    let shared = Arc::new((proxy, caller));
    let service = service_fn(|request: Request<Incoming>| {
        let (shared, mut stream) = (shared.clone(), OpenStream::new(&tally));
        async move {
            let (Proxy { gateway, policy }, caller) = &*shared;
            let request = request.map(body::boxed);
            let response = forward::respond(gateway, &**policy, request, |request| {
                admission::decide(gateway, caller, request)
            });
            let response = response.await;
            stream.mark_answered();
            Ok::<_, Infallible>(response.map(|body| body::holding(body, stream)))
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
    loop {
        tokio::select! {
            _ = &mut connection => return,
            () = tally.flooded.notified() => return,
            Ok(()) = stopping.changed() => connection.as_mut().graceful_shutdown(),
            () = sleep(PERIOD) => {
                tally.cancelled.store(0, Relaxed);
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

/// A connection's streams: those open now, and those that ended or were cancelled in this period.
#[derive(Default)]
struct Tally {
    open: AtomicUsize,
    ended: AtomicUsize,
    cancelled: AtomicUsize,
    flooded: Notify,
}

struct OpenStream {
    tally: Arc<Tally>,
    is_answered: bool,
}

impl OpenStream {
    fn new(tally: &Arc<Tally>) -> Self {
        tally.open.fetch_add(1, Relaxed);
        Self { tally: tally.clone(), is_answered: false }
    }

    fn mark_answered(&mut self) {
        self.is_answered = true;
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.tally.ended.fetch_add(1, Relaxed);
        self.tally.open.fetch_sub(1, Relaxed);
        if !self.is_answered && self.tally.cancelled.fetch_add(1, Relaxed) >= MOST_CANCELLED {
            self.tally.flooded.notify_one();
        }
    }
}
