//! The server's listening sockets.

use std::net::SocketAddr;

use anyhow::Context;
use sandgate_gateway::{Scheme, Tls};
use tokio::net::{TcpListener, TcpSocket};

pub(crate) fn scheme(tls: Option<&Tls>) -> Scheme {
    if tls.is_some() { Scheme::Https } else { Scheme::Http }
}

pub(crate) fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4096)
    };
    bind().context(address)
}
