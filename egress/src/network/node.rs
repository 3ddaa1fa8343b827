//! What we need of the node: its addresses, its MTU, and that it forwards.

use std::{fs, io, net::IpAddr};

use rtnetlink::sys::{
    AsyncSocket, AsyncSocketExt, SocketAddr, TokioSocket, protocols::NETLINK_ROUTE,
};

use super::{
    namespace::{read_sysctl, sysctl},
    netlink::Netlink,
};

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
        // An error means that notices were lost, which calls for a fresh look all the same.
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

pub(crate) fn enable_forwarding(ipv6: bool) -> io::Result<()> {
    if read_sysctl("ipv4/ip_forward")? == "0" {
        tracing::info!(
            "turning on IP forwarding, so this node routes between all of its links unless its firewall says otherwise"
        );
        sysctl("ipv4/ip_forward", "1")?;
    }
    if !ipv6 || read_sysctl("ipv6/conf/all/forwarding")? == "1" {
        return Ok(());
    }
    // A forwarding host ignores router advertisements unless this is 2, and would lose its route.
    for link in fs::read_dir("/proc/sys/net/ipv6/conf")? {
        let key = format!("ipv6/conf/{}/accept_ra", link?.file_name().to_string_lossy());
        if read_sysctl(&key).is_ok_and(|value| value == "1") {
            sysctl(&key, "2")?;
        }
    }
    sysctl("ipv6/conf/all/forwarding", "1")
}
