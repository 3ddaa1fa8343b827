//! The API's accept loop, with or without TLS.

use std::{net::IpAddr, pin::pin, time::Duration};

use axum::{Extension, Router, serve::Listener};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use sandgate_gateway::Tls;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    time::timeout,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tower::Layer;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// It also ends idle connections, so it is longer than clients keep them.
const HEAD_TIME: Duration = Duration::from_secs(620);
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

/// The other end of a request's connection.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    pub address: IpAddr,
    pub is_secure: bool,
}

pub(super) async fn serve(
    mut listener: TcpListener,
    tls: Option<Tls>,
    router: Router,
    shutdown: CancellationToken,
) {
    let (acceptor, connections) = (tls.map(|tls| tls.acceptor(&["http/1.1"])), TaskTracker::new());
    while let Some((stream, from)) =
        shutdown.run_until_cancelled(Listener::accept(&mut listener)).await
    {
        // A connection that cannot take the option still works.
        let _ = stream.set_nodelay(true);
        let peer = Peer { address: from.ip(), is_secure: acceptor.is_some() };
        let (acceptor, router, shutdown) = (acceptor.clone(), router.clone(), shutdown.clone());
        connections.spawn(async move {
            let Some(acceptor) = acceptor else {
                return converse(stream, peer, router, shutdown).await;
            };
            if let Ok(Ok(stream)) = timeout(HANDSHAKE_TIME, acceptor.accept(stream)).await {
                converse(stream, peer, router, shutdown).await;
            }
        });
    }
    drop(listener);
    connections.close();
    let _ = timeout(SHUTDOWN_GRACE, connections.wait()).await;
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: Peer,
    router: Router,
    shutdown: CancellationToken,
) {
    let service = TowerToHyperService::new(Extension(peer).layer(router));
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIME);
    let mut connection =
        pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
    if shutdown.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}
