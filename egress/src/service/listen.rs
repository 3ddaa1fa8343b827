//! The edge's sockets, and the servers that read them: DNS and the proxy.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::OwnedFd,
};

use sandgate_ebpf::PROXY_PORT;
use socket2::Socket;
use tokio::{
    net::{TcpListener, UdpSocket},
    runtime::Handle,
};

use super::Egress;
use crate::{dns, edge::Edge, proxy, socket};

/// For each address family: DNS over UDP, DNS over TCP, and the proxy. An upgrade passes them on in
/// that order.
pub(super) struct EdgeSockets(Vec<Socket>);

impl EdgeSockets {
    pub(super) fn open(edge: &Edge) -> io::Result<Self> {
        let v4 = (IpAddr::from(Ipv4Addr::UNSPECIFIED), IpAddr::from(Ipv4Addr::LOCALHOST));
        let v6 = (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into());
        edge.enter(|| {
            let mut sockets = Vec::new();
            for (any, loopback) in [v4].into_iter().chain(edge.ipv6.then_some(v6)) {
                let dns = SocketAddr::new(any, 53);
                sockets.push(dns::datagram_socket(dns)?);
                sockets.push(socket::listener(dns)?);
                sockets.push(socket::listener((loopback, PROXY_PORT).into())?);
            }
            Ok(Self(sockets))
        })
    }

    pub(super) fn inherit(sockets: Vec<OwnedFd>) -> Self {
        Self(sockets.into_iter().map(Socket::from).collect())
    }

    pub(super) fn duplicate(&self) -> io::Result<Vec<OwnedFd>> {
        self.0.iter().map(|socket| socket.try_clone().map(OwnedFd::from)).collect()
    }
}

impl Egress {
    pub(super) fn listen(&self) -> io::Result<()> {
        let registry = &self.registry;
        let mut workers = self.settings.workers.clone();
        if workers.is_empty() {
            workers.push(Handle::current());
        }
        // A socket is polled by the runtime that opened it.
        let _first = workers[0].enter();
        for [udp, tcp, steered] in self.sockets.0.as_chunks().0 {
            let udp = UdpSocket::from_std(udp.try_clone()?.into())?;
            let tcp = TcpListener::from_std(tcp.try_clone()?.into())?;
            let steered = TcpListener::from_std(steered.try_clone()?.into())?;
            let lookups = self.lookups.clone();
            self.listening.spawn(dns::serve_udp(udp, registry.clone(), lookups));
            self.listening.spawn(dns::serve_tcp(tcp, registry.clone()));
            self.listening.spawn(proxy::serve(
                steered,
                registry.clone(),
                self.issuers.clone(),
                self.authority.clone(),
                workers.clone(),
            ));
        }
        Ok(())
    }
}
