//! Sockets that the cluster takes for a pod's own. bpf/pod.h shows their way.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    num::NonZeroU32,
    sync::Arc,
};

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use super::namespace::Namespace;

#[derive(Clone)]
pub(crate) struct PodSource {
    pub(super) edge: Arc<Namespace>,
    pub ifindex: u32,
    pub(super) v4: Ipv4Addr,
    pub(super) v6: Option<Ipv6Addr>,
}

/// A socket for reaching `to`, from `pod` if there is one. The node's loopback is reached only from
/// the node.
pub(crate) fn socket_towards(
    to: SocketAddr,
    kind: Type,
    pod: Option<&PodSource>,
) -> io::Result<Socket> {
    let open = || Socket::new(Domain::for_address(to), kind.nonblocking(), None);
    let Some(pod) = pod.filter(|_| !to.ip().is_loopback()) else { return open() };
    let own = if to.is_ipv4() { Some(IpAddr::V4(pod.v4)) } else { pod.v6.map(IpAddr::V6) };
    let own = own.ok_or_else(|| io::Error::other("the pod has no IPv6 address"))?;
    let socket = pod.edge.enter(open)?;
    socket.set_freebind_v4(true)?;
    // A port that is chosen at the connect can serve each destination, and the gateway too.
    setsockopt(&socket, sockopt::IpBindAddressNoPort, &true)?;
    socket.bind_device_by_index_v4(NonZeroU32::new(pod.ifindex))?;
    socket.bind(&SocketAddr::new(own, 0).into())?;
    Ok(socket)
}
