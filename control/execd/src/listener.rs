//! A listener that hears one address only.
//!
//! execd holds no token: the gateway checks it. What keeps everyone else out, the sandbox's own
//! processes included, is the source address.

use std::io;
use std::net::{IpAddr, SocketAddr};

use axum::serve::Listener;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

const BACKLOG: u32 = 1024;

pub(crate) struct PeerListener {
    listener: TcpListener,
    peer: IpAddr,
}

impl PeerListener {
    pub(crate) fn bind(address: SocketAddr, peer: IpAddr) -> io::Result<Self> {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        // Accepted connections inherit this.
        socket.set_nodelay(true)?;
        socket.bind(address)?;
        Ok(Self { listener: socket.listen(BACKLOG)?, peer: peer.to_canonical() })
    }
}

impl Listener for PeerListener {
    type Io = TcpStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (TcpStream, SocketAddr) {
        loop {
            let (stream, from) = Listener::accept(&mut self.listener).await;
            if from.ip().to_canonical() == self.peer {
                return (stream, from);
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}
