//! Serving HTTP/2, where one connection can ask for much at once.
//!
//! h2 itself ends a connection that floods it with resets, CONTINUATION frames or empty DATA.

use std::{
    io,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http2::Builder, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::OwnedSemaphorePermit,
    time::timeout,
};

use super::{
    MAX_HEAD, WINDOW,
    body::Body,
    exchange::{Exchanges, refusal},
    head_time,
};
use crate::{Sandbox, dial::Refusal};

const MAX_STREAMS: u32 = 100;

/// A request's share of its sandbox's quota, from its head to the end of its reply.
struct Stream {
    _permit: OwnedSemaphorePermit,
    _connection: Arc<AtomicBool>,
}

pub(super) async fn serve(
    sandbox: &Sandbox,
    exchanges: Arc<Exchanges>,
    client: impl AsyncRead + AsyncWrite + Unpin,
) -> io::Result<()> {
    // Set by each request, which also holds it while it is under way.
    let used = Arc::new(AtomicBool::new(false));
    let service = service_fn(|request| {
        used.store(true, Relaxed);
        let permit = sandbox.streams.clone().try_acquire_owned().ok();
        if permit.is_none() {
            sandbox.trouble(format_args!("an HTTP/2 request was over quota: connections"));
        }
        let stream = permit.map(|_permit| Stream { _permit, _connection: used.clone() });
        answer(exchanges.clone(), request, stream)
    });
    let mut connection = pin!(
        Builder::new(TokioExecutor::new())
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD as u32)
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(2 * WINDOW)
            .serve_connection(TokioIo::new(client), service)
    );
    // hyper has no limit on an idle HTTP/2 connection, or on a head that never ends.
    let (patience, mut was_told) = (head_time(sandbox).unwrap_or(Duration::MAX), false);
    loop {
        if let Ok(served) = timeout(patience, connection.as_mut()).await {
            return served.map_err(io::Error::other);
        }
        let is_underway = Arc::strong_count(&used) > 1;
        if used.swap(is_underway, Relaxed) || is_underway {
            continue;
        }
        if was_told {
            return Ok(());
        }
        connection.as_mut().graceful_shutdown();
        was_told = true;
    }
}

async fn answer(
    exchanges: Arc<Exchanges>,
    request: Request<Incoming>,
    stream: Option<Stream>,
) -> Result<Response<Body>, Refusal> {
    let Some(stream) = stream else {
        return Ok(refusal(StatusCode::TOO_MANY_REQUESTS, "quota: connections"));
    };
    // The body owns the closure, and so the stream.
    let holding = move |error| {
        let _held = &stream;
        error
    };
    Ok(exchanges.answer(request).await?.map(|body| body.map_err(holding).boxed()))
}
