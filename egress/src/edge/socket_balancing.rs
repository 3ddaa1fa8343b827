//! Finds out whether the node balances Services in the socket, as Cilium can. A pod's packets then
//! carry a backend's address, and never the Service's.

use std::{io, net::SocketAddr};

use nix::errno::Errno;
use socket2::{Domain, Socket, Type};

use super::{
    namespace::Namespace,
    netlink::{LOOPBACK, Netlink, Via},
};

/// Connects to `service` in an empty namespace that has a route to nothing else. No packet leaves.
pub(crate) fn is_balanced_in_socket(service: SocketAddr) -> io::Result<bool> {
    Namespace::enter_scratch(|| {
        let inside = Netlink::open()?;
        inside.set_up(LOOPBACK, None)?;
        inside.add_route(service.ip().into(), LOOPBACK, Via::Local)?;
        let socket = Socket::new(Domain::for_address(service), Type::STREAM.nonblocking(), None)?;
        let failure = socket.connect(&service.into()).err().and_then(|error| error.raw_os_error());
        Ok(failure == Some(Errno::ENETUNREACH as i32))
    })
}
