//! The accept loop. It deals connections out to the workers in turn.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, debug_span, info, warn};

use super::conn_limit::{ConnectionLimit, ConnectionSlot, max_connections, probe_silent_clients};
use super::connection::{Connection, HEAD_TIMEOUT, Worker};
use super::tls::Tls;
use super::{http1, http2};
use crate::auth::Peer;
use crate::protocol::socket::BoxIo;
use crate::proxy::{PolicyApi, Proxy};
use crate::upstream::{MAX_IDLE_CONNECTIONS, Pool};

const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS: usize = 65_536;
/// A client's connection and its upstream one take a descriptor each. The third is left for the
/// rest of the process.
const DESCRIPTORS_EACH: u64 = 3;
const MAX_IN_FLIGHT: usize = 8192;

/// Below the connection limit, so that one sandbox's clients cannot shut out the others'.
pub(crate) fn max_in_flight_per_sandbox() -> usize {
    MAX_IN_FLIGHT.min(max_connections(MAX_CONNECTIONS, DESCRIPTORS_EACH) * 4 / 5)
}

pub(crate) struct Listener {
    pub(crate) socket: TcpListener,
    pub(crate) tls: Option<Tls>,
    /// Whether clients use HTTPS, here or to a load balancer.
    pub(crate) is_https: bool,
}

impl Listener {
    pub(crate) async fn serve(
        self,
        proxy: Arc<Proxy>,
        policy: Arc<dyn PolicyApi>,
        runtimes: Vec<Handle>,
        shutdown: CancellationToken,
    ) {
        let Self { socket: listener, tls, is_https } = self;
        probe_silent_clients(&listener);
        let tls = tls.map(|tls| tls.acceptor(&["h2", "http/1.1"]));
        let new_worker = || {
            let pool = Pool::new(MAX_IDLE_CONNECTIONS.div_ceil(runtimes.len()));
            Arc::new(Worker {
                proxy: proxy.clone(),
                policy: policy.clone(),
                pool,
                tls: tls.clone(),
                is_https,
            })
        };
        let workers: Vec<_> = runtimes.iter().map(|runtime| (runtime, new_worker())).collect();
        let mut turns = workers.iter().cycle();
        let (stop, stopping) = watch::channel(false);
        let mut connections = ConnectionLimit::new(MAX_CONNECTIONS, DESCRIPTORS_EACH);
        let mut failing = false;

        loop {
            let accepted = tokio::select! {
                biased;
                () = shutdown.cancelled() => break,
                Some(()) = connections.next_departure() => continue,
                accepted = listener.accept() => accepted,
            };
            match accepted {
                Ok((socket, address)) => {
                    if std::mem::take(&mut failing) {
                        info!("the gateway accepts connections again");
                    }
                    let Some((runtime, worker)) = turns.next() else { break };
                    let Ok(socket) = socket.into_std() else { continue };
                    connections.admit(runtime, |slot| {
                        serve_connection(
                            worker.clone(),
                            socket,
                            address.ip(),
                            slot,
                            stopping.clone(),
                        )
                        .instrument(debug_span!("connection", peer = %address))
                    });
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // Out of descriptors or memory. The listener stays readable, so an immediate retry
                // would spin; clients wait in the backlog meanwhile.
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        warn!(%error, "the gateway cannot accept connections, and keeps trying");
                    }
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }

        drop(listener);
        stop.send_replace(true);
        let finished = async { while connections.next_departure().await.is_some() {} };
        if timeout(SHUTDOWN_GRACE, finished).await.is_err() {
            connections.shutdown().await;
        }
    }
}

/// Each stage is boxed, so that an idle WebSocket holds no memory for the others.
async fn serve_connection(
    worker: Arc<Worker>,
    socket: std::net::TcpStream,
    address: IpAddr,
    slot: ConnectionSlot,
    mut stopping: watch::Receiver<bool>,
) {
    let deadline = Instant::now() + HEAD_TIMEOUT;
    let negotiated = tokio::select! {
        biased;
        negotiated = Box::pin(timeout_at(deadline, negotiate(socket, worker.tls.as_ref()))) => negotiated,
        _ = stopping.changed() => return,
    };
    let Ok(Ok((io, is_http2))) = negotiated else { return };
    let peer = Peer::new(&worker.proxy.trusted_proxies, address, worker.is_https);
    let connection = Connection { worker, peer, slot };
    if is_http2 {
        Box::pin(http2::serve(connection, io, deadline, stopping)).await;
        return;
    }
    let websocket = Box::pin(http1::serve(connection, io, deadline, stopping)).await;
    if let Some(websocket) = websocket {
        websocket.await;
    }
}

/// Ends TLS, if there is any, and says whether the client speaks HTTP/2.
async fn negotiate(
    socket: std::net::TcpStream,
    tls: Option<&TlsAcceptor>,
) -> io::Result<(BoxIo, bool)> {
    let socket = TcpStream::from_std(socket)?;
    socket.set_nodelay(true)?;
    let Some(tls) = tls else {
        let mut start = [0; 4];
        socket.peek(&mut start).await?;
        return Ok((Box::new(socket), &start == b"PRI "));
    };
    let stream = tls.accept(socket).await?;
    let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    Ok((Box::new(stream), is_http2))
}
