//! Socket options: transparent listeners that accept for any address, keepalive, and resets.

use std::{io, net::SocketAddr, time::Duration};

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::TcpStream;

/// Bytes that a socket queues beyond what its peer's window lets it send. Without this limit the
/// kernel queues megabytes. It does not limit the bytes in flight, and so not the speed.
const MAX_UNSENT: u32 = 128 << 10;

/// A socket that can accept for, and send from, any address. Call it inside the edge namespace.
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

/// A transparent TCP listener. Call it inside the edge namespace.
pub(crate) fn listener(address: SocketAddr) -> io::Result<Socket> {
    let socket = transparent(address, Type::STREAM)?;
    // Accepted sockets inherit these.
    tune(&socket)?;
    socket.listen(4096)?;
    Ok(socket)
}

/// A connection whose SYN has been sent. It becomes writable once it is open, or has failed.
pub(crate) fn begin_connect(socket: Socket, address: SocketAddr) -> io::Result<TcpStream> {
    tune(&socket)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(nix::libc::EINPROGRESS) => Err(error),
        _ => TcpStream::from_std(socket.into()),
    }
}

/// Sets `TCP_NODELAY`, keepalive so that a peer that vanishes is noticed, and a limit on what is
/// queued for a peer that does not read.
pub(crate) fn tune(socket: &Socket) -> io::Result<()> {
    let idle = Duration::from_secs(65);
    let interval = Duration::from_secs(15);
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_notsent_lowat(MAX_UNSENT)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(idle).with_interval(interval))
}

/// Makes a close send RST, which tells the peer that the stream broke. A FIN would look like its
/// end.
pub(crate) fn reset_on_close(stream: &TcpStream) {
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}

/// A second handle on the connection, with a readiness of its own.
pub(crate) fn duplicate(stream: &TcpStream) -> io::Result<TcpStream> {
    TcpStream::from_std(SockRef::from(stream).try_clone()?.into())
}
