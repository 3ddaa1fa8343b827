//! The server's listening sockets.

use std::net::{self, SocketAddr};

use anyhow::Context;
use sandgate_gateway::{Scheme, Tls};
use tokio::net::{TcpListener, TcpSocket};

pub(crate) fn scheme(tls: Option<&Tls>) -> Scheme {
    if tls.is_some() { Scheme::Https } else { Scheme::Http }
}

/// Takes the listener at `address` out of those of an earlier process, or makes one.
pub(crate) fn inherit_or_listen(
    inherited: &mut Vec<net::TcpListener>,
    address: SocketAddr,
) -> anyhow::Result<net::TcpListener> {
    let fits =
        |own: SocketAddr| own.ip() == address.ip() && [0, own.port()].contains(&address.port());
    match inherited.iter().position(|listener| listener.local_addr().is_ok_and(fits)) {
        Some(found) => Ok(inherited.remove(found)),
        None => Ok(listen(address)?.into_std()?),
    }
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
