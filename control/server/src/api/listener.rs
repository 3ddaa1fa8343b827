//! The API's accept loop, with or without TLS.

use std::{net::IpAddr, pin::pin, time::Duration};

use axum::{
    Extension, Router,
    body::{Body, HttpBody},
    response::Response,
    serve::Listener,
};
use futures_util::TryFutureExt;
use http::{HeaderValue, header::CONNECTION};
use http_body_util::BodyExt;
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use sandgate_gateway::{Busy, ConnectionLimit, ConnectionSlot, Shutdown, Tls, set_socket_options};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    runtime::Handle,
    time::timeout,
};
use tower::Layer;
use tracing::Instrument;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// This timeout also closes idle connections, so it is longer than clients keep them.
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(620);
const MAX_HEADER_BYTES: usize = 64 << 10;
const MAX_CONNECTIONS: usize = 16_384;
/// The gateway and the lanes need most of the process's descriptors.
const DESCRIPTORS_PER_CONNECTION: u64 = 8;
/// No response to an unauthenticated request is longer than this.
const MAX_SHORT_RESPONSE_BYTES: u64 = 1 << 20;

/// The other end of a request's connection.
#[derive(Clone, Copy)]
pub(crate) struct Peer {
    pub address: IpAddr,
    pub is_secure: bool,
}

pub(crate) async fn serve(
    mut listener: TcpListener,
    tls: Option<Tls>,
    router: Router,
    shutdown: Shutdown,
) {
    set_socket_options(&listener);
    let acceptor = tls.map(|tls| tls.acceptor(&["http/1.1"]));
    let mut connections = ConnectionLimit::new(MAX_CONNECTIONS, DESCRIPTORS_PER_CONNECTION);
    loop {
        let (stream, from) = tokio::select! {
            biased;
            () = shutdown.begun().cancelled() => break,
            () = connections.reap() => continue,
            accepted = Listener::accept(&mut listener) => accepted,
        };
        let peer = Peer { address: from.ip(), is_secure: acceptor.is_some() };
        let acceptor = acceptor.clone().map(|acceptor| (acceptor, shutdown.handshake()));
        let router = router.clone();
        let shutdown = shutdown.clone();
        connections.admit(&Handle::current(), |slot| {
            let connection = async move {
                let Some((acceptor, under_way)) = acceptor else {
                    return serve_connection(stream, peer, slot, router, shutdown).await;
                };
                if let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await {
                    drop(under_way);
                    serve_connection(stream, peer, slot, router, shutdown).await;
                }
            };
            connection.instrument(tracing::debug_span!("api_connection", peer = %from))
        });
    }
    drop(listener);
    connections.shutdown(&shutdown).await;
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: Peer,
    slot: ConnectionSlot,
    router: Router,
    shutdown: Shutdown,
) {
    let routes = TowerToHyperService::new(Extension(peer).layer(router));
    let service = service_fn(|request| {
        let busy = slot.occupy();
        routes.call(request).map_ok(|mut response: Response| {
            if shutdown.begun().is_cancelled() && !response.status().is_informational() {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            stay_active_while_streaming(response, busy)
        })
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEADER_READ_TIMEOUT);
    // The buffer's limit alone lets through a longer head that arrives in few reads.
    builder.max_header_size(MAX_HEADER_BYTES).max_buf_size(MAX_HEADER_BYTES);
    let mut connection =
        pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = shutdown.idle_deadline() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

/// Keeps the connection marked active until a streamed response ends. A short response does not, so
/// that an unauthenticated client that leaves one unread stays evictable.
fn stay_active_while_streaming(response: Response, busy: Busy) -> Response {
    if response.body().size_hint().upper().is_some_and(|length| length <= MAX_SHORT_RESPONSE_BYTES)
    {
        return response;
    }
    response.map(|body| {
        // The closure lives as long as the body, whose length this adapter passes on.
        Body::new(body.map_err(move |error| {
            let _held = &busy;
            error
        }))
    })
}
