//! The node's addresses and its MTU.

use std::{io, net::IpAddr};

use rtnetlink::sys::{
    AsyncSocket, AsyncSocketExt, SocketAddr, TokioSocket, protocols::NETLINK_ROUTE,
};

use super::netlink::Netlink;

const ETHERNET_MTU: u32 = 1500;

/// Wakes when the node gains or loses an address.
pub(crate) struct AddressWatch(TokioSocket);

impl AddressWatch {
    pub(crate) fn open() -> io::Result<Self> {
        let groups = nix::libc::RTMGRP_IPV4_IFADDR | nix::libc::RTMGRP_IPV6_IFADDR;
        let mut socket = TokioSocket::new(NETLINK_ROUTE)?;
        socket.socket_mut().bind(&SocketAddr::new(0, groups as u32))?;
        Ok(Self(socket))
    }

    pub(crate) async fn changed(&mut self) {
        // An error means that notifications were lost, so the addresses must be read again in that
        // case too.
        let _ = self.0.recv_from_full().await;
    }
}

/// Sorted, so that two readings compare.
pub(crate) fn addresses() -> io::Result<Vec<IpAddr>> {
    let mut addresses = Netlink::open()?.addresses()?;
    addresses.sort_unstable();
    Ok(addresses)
}

/// The MTU of the link that holds the default route.
pub(crate) fn mtu(node: &Netlink) -> io::Result<u32> {
    let routes = node.routes()?;
    let default = routes
        .iter()
        .find(|route| route.destination.prefix_len() == 0)
        .and_then(|route| route.link);
    let link = node.links()?.into_iter().find(|link| Some(link.index) == default);
    Ok(link.map_or(ETHERNET_MTU, |link| link.mtu.min(u16::MAX.into())))
}
