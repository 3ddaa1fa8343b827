//! The accept loop. It deals connections out to the workers in turn.

use std::sync::Arc;
use std::time::Duration;
use std::{io, net};

use bytes::BytesMut;
use futures_util::future::OptionFuture;
use rustix::net::{SocketFlags, acceptfrom_with};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{Instrument, debug_span, info, warn};

use super::conn_limit::{ConnectionLimit, max_connections, set_socket_options};
use super::connection::{ClientConnection, HEAD_TIMEOUT, Phase, reached};
use super::tls::Tls;
use super::{Shutdown, http1, http2};
use crate::auth::Peer;
use crate::protocol::socket::BoxIo;
use crate::proxy::Worker;

const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const MAX_CONNECTIONS: usize = 65_536;
/// A client's connection and its upstream one take a descriptor each. The third is left for the
/// rest of the process.
const DESCRIPTORS_EACH: u64 = 3;
const MAX_IN_FLIGHT: usize = 8192;

/// Below the connection limit, so that one sandbox's clients cannot shut out the others'.
pub(crate) fn max_in_flight_per_sandbox() -> usize {
    MAX_IN_FLIGHT.min(max_connections(MAX_CONNECTIONS, DESCRIPTORS_EACH) * 4 / 5)
}

/// `is_https` says whether clients use HTTPS, here or to a load balancer.
pub(crate) async fn serve(
    listener: TcpListener,
    (tls, is_https): (Option<Tls>, bool),
    workers: Vec<(Handle, Arc<Worker>)>,
    shutdown: Shutdown,
) -> io::Result<()> {
    set_socket_options(&listener);
    // `new` is unsound only for a type that can lose its descriptor, which a listener cannot.
    #[allow(deprecated)]
    let listener = AsyncFd::new(listener.into_std()?)?;
    let tls = tls.map(|tls| tls.acceptor(&["h2", "http/1.1"]));
    let mut turns = workers.iter().cycle();
    let (advance, phase) = watch::channel(Phase::Open);
    let mut connections = ConnectionLimit::new(MAX_CONNECTIONS, DESCRIPTORS_EACH);
    let mut failing = false;

    loop {
        let accepted = tokio::select! {
            biased;
            () = shutdown.begun().cancelled() => break,
            () = connections.reap() => continue,
            accepted = listener.async_io(Interest::READABLE, accept) => accepted,
        };
        match accepted {
            Ok((socket, address)) => {
                if std::mem::take(&mut failing) {
                    info!("the gateway accepts connections again");
                }
                let Some((runtime, worker)) = turns.next() else { break };
                let peer = Peer::new(&worker.proxy.trusted_proxies, address.ip(), is_https);
                let tls = tls.clone().map(|acceptor| (acceptor, shutdown.handshake()));
                connections.admit(runtime, |slot| {
                    let connection = ClientConnection { worker: worker.clone(), peer, slot };
                    serve_connection(connection, socket, tls, phase.clone())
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
    advance.send_replace(Phase::NoKeepAlive);
    shutdown.idle_deadline().await;
    advance.send_replace(Phase::NoIdle);
    connections.shutdown(&shutdown).await;
    Ok(())
}

/// Tokio's own accept would register the socket with this runtime, though a worker will serve it.
fn accept(listener: &net::TcpListener) -> io::Result<(net::TcpStream, net::SocketAddr)> {
    let (socket, address) =
        acceptfrom_with(listener, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC)?;
    Ok((socket.into(), address.ok_or(io::ErrorKind::ConnectionAborted)?.try_into()?))
}

/// Each stage is boxed, so that an idle WebSocket holds no memory for the others.
async fn serve_connection(
    connection: ClientConnection,
    socket: net::TcpStream,
    tls: Option<(TlsAcceptor, TaskTrackerToken)>,
    phase: watch::Receiver<Phase>,
) {
    let deadline = Instant::now() + HEAD_TIMEOUT;
    let negotiated = tokio::select! {
        biased;
        negotiated = Box::pin(timeout_at(deadline, negotiate(socket, tls))) => negotiated,
        () = Box::pin(reached(phase.clone(), Phase::NoIdle)) => return,
    };
    let websocket = match negotiated {
        Ok(Ok((io, Some(input)))) => {
            Box::pin(http1::serve(connection, (io, input), deadline, phase)).await
        }
        Ok(Ok((io, None))) => {
            return Box::pin(http2::serve(connection, io, deadline, phase)).await;
        }
        _ => return,
    };
    OptionFuture::from(websocket).await;
}

/// Ends TLS, if there is any. Also returns what it has read of HTTP/1, or `None` for HTTP/2.
async fn negotiate(
    socket: net::TcpStream,
    tls: Option<(TlsAcceptor, TaskTrackerToken)>,
) -> io::Result<(BoxIo, Option<BytesMut>)> {
    let mut socket = TcpStream::from_std(socket)?;
    if let Some((tls, _under_way)) = tls {
        let stream = tls.accept(socket).await?;
        let is_http1 = stream.get_ref().1.alpn_protocol() != Some(b"h2");
        return Ok((Box::new(stream), is_http1.then(BytesMut::new)));
    }
    let mut input = BytesMut::with_capacity(http1::READ_SIZE);
    socket.read_buf(&mut input).await?;
    if !input.starts_with(b"PRI ") {
        return Ok((Box::new(socket), Some(input)));
    }
    let (reader, writer) = socket.into_split();
    Ok((Box::new(tokio::io::join(io::Cursor::new(input).chain(reader), writer)), None))
}
