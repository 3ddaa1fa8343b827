//! Sockets in the edge that answer for any address, and learn from the kernel whose traffic it is.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use sandgate_policies::Verdict;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};

use crate::{FlowRecord, Kind, Sandbox, connections::Ticket};

/// The sandboxes by ifindex. The edge does not reuse an ifindex, so a packet that waited in a queue
/// cannot pass for a newer sandbox's.
pub(crate) type Registry = ArcSwap<HashMap<u32, Arc<Sandbox>>>;

/// Call it inside the edge.
pub(crate) fn transparent(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
        socket.set_ip_transparent_v6(true)?;
    } else {
        socket.set_ip_transparent_v4(true)?;
    }
    socket.set_reuse_address(kind == Type::STREAM)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Call it inside the edge.
pub(crate) fn listener(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = transparent(address, Type::STREAM)?;
    // Accepted sockets inherit these.
    tune(&socket)?;
    socket.listen(4096)?;
    TcpListener::from_std(socket.into())
}

/// Relayed bytes are sent at once, and a peer that vanishes is noticed.
pub(crate) fn tune(socket: &Socket) -> io::Result<()> {
    let (idle, interval) = (Duration::from_secs(65), Duration::from_secs(15));
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(idle).with_interval(interval))
}

/// The next connection of a known sandbox that is within its quota.
pub(crate) async fn accept(
    listener: &TcpListener,
    registry: &Registry,
) -> (TcpStream, Arc<Sandbox>, Ticket) {
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!("cannot accept a sandbox's connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let ifindex = SockRef::from(&stream).mark().unwrap_or_default();
        if let Some(sandbox) = registry.load().get(&ifindex) {
            if let Some(ticket) = sandbox.connections.admit() {
                return (stream, sandbox.clone(), ticket);
            }
            let destination = stream.local_addr().ok();
            sandbox.sink.record(&FlowRecord {
                address: destination.map(|to| to.ip()),
                port: destination.map(|to| to.port()),
                ..FlowRecord::new(&sandbox.id, Kind::Tcp, Verdict::deny("quota: connections"))
            });
        }
        reset_on_close(&stream);
    }
}

/// A reset tells the peer that the stream broke, where a FIN would pass for its end.
pub(crate) fn reset_on_close(stream: &TcpStream) {
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}
