//! Serves an HTTP/2 client, and counts each of its streams against the sandbox's quota.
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

use futures_util::FutureExt;
use http::{Request, Response, StatusCode};
use hyper::{body::Incoming, server::conn::http2::Builder, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};

use super::{malformed, response::error_response, session::Session};
use crate::{
    body::{self, Body},
    error::root_cause,
    proxy::recorder::FlowError,
    sandbox::OverLimit,
    shares::{Cost, Permit},
    upstream::{HTTP2_WINDOW, MAX_STREAMS},
    wire::{
        EditedReads, EditedWrites, MAX_HEAD,
        http2::{ProtocolErrors, Requests},
    },
};

/// A request's share of its sandbox's quota, from its head to the end of its reply.
struct StreamSlot {
    _permit: Permit,
    _connection: Arc<AtomicBool>,
}

pub(super) async fn serve(
    session: Arc<Session>,
    client: impl AsyncRead + AsyncWrite + Unpin,
) -> io::Result<()> {
    let sandbox = &session.downstream.sandbox;
    // Each request sets this flag, and holds a clone of it while in flight.
    let used = Arc::new(AtomicBool::new(false));
    let service = service_fn(|request| {
        used.store(true, Relaxed);
        let permit = sandbox.admit(&sandbox.limits.http2_streams, Cost::STREAM);
        if let Err(limit) = &permit {
            sandbox.record_refusal(Some(session.downstream.original), limit);
        }
        let stream = permit.map(|_permit| StreamSlot { _permit, _connection: used.clone() });
        answer(session.clone(), request, stream)
    });
    // h2 refuses a malformed request by itself, and tells no one but the client.
    let flow = session.downstream.flow(session.sni(), session.protocol()).inspected();
    let errors = ProtocolErrors::new(|| {
        flow.failed("an HTTP/2 stream was reset, since its request or its reply was malformed");
    });
    let client = EditedReads::new(EditedWrites::new(client, errors), Requests::escaping());
    let mut connection = pin!(
        Builder::new(sandbox.account.turns.clone())
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD as u32)
            .initial_stream_window_size(HTTP2_WINDOW)
            .initial_connection_window_size(2 * HTTP2_WINDOW)
            .serve_connection(TokioIo::new(client), service)
    );
    // hyper has no limit on an idle HTTP/2 connection, or on a head that never ends.
    let idle_timeout = sandbox.limits.request_head_timeout.unwrap_or(Duration::MAX);
    let mut has_sent_goaway = false;
    let mut draining = pin!(sandbox.draining.cancelled().fuse());
    loop {
        let served = tokio::select! {
            biased;
            served = timeout(idle_timeout, connection.as_mut()) => served,
            () = &mut draining => {
                connection.as_mut().graceful_shutdown();
                continue;
            }
        };
        if let Ok(served) = served {
            let cause = served
                .as_ref()
                .err()
                .and_then(|error| root_cause(error).downcast_ref::<h2::Error>());
            if let Some(cause) = cause.filter(|cause| cause.is_library()) {
                malformed::record(&session, None, None, cause);
            }
            return served.map_err(io::Error::other);
        }
        let is_busy = Arc::strong_count(&used) > 1;
        if used.swap(is_busy, Relaxed) || is_busy {
            continue;
        }
        if has_sent_goaway {
            return Ok(());
        }
        connection.as_mut().graceful_shutdown();
        has_sent_goaway = true;
    }
}

async fn answer(
    session: Arc<Session>,
    request: Request<Incoming>,
    stream: Result<StreamSlot, OverLimit>,
) -> Result<Response<Body>, FlowError> {
    let stream = match stream {
        Ok(stream) => stream,
        Err(limit) => return Ok(error_response(StatusCode::TOO_MANY_REQUESTS, &limit.to_string())),
    };
    Ok(session.serve(request).await?.map(|reply| body::holding(reply, stream)))
}
