//! Gives hickory its sockets, which are the node's or a pod's.

use std::{io, net::SocketAddr, time::Duration};

use futures_util::future::BoxFuture;
use hickory_resolver::net::runtime::{
    RuntimeProvider, TokioHandle, TokioTime, iocompat::AsyncIoTokioAsStd,
};
use socket2::Type;
use tokio::{
    net::{TcpSocket, TcpStream, UdpSocket},
    time::timeout,
};

use super::LOOKUP_TIMEOUT;
use crate::edge::{PodSource, socket_towards};

#[derive(Clone)]
pub(super) struct Sockets {
    pub tasks: TokioHandle,
    pub pod: Option<PodSource>,
}

impl RuntimeProvider for Sockets {
    type Handle = TokioHandle;
    type Tcp = AsyncIoTokioAsStd<TcpStream>;
    type Timer = TokioTime;
    type Udp = UdpSocket;

    fn create_handle(&self) -> TokioHandle {
        self.tasks.clone()
    }

    fn connect_tcp(
        &self,
        server: SocketAddr,
        _local: Option<SocketAddr>,
        wait: Option<Duration>,
    ) -> BoxFuture<'static, io::Result<Self::Tcp>> {
        let socket = socket_towards(server, Type::STREAM, self.pod.as_ref());
        Box::pin(async move {
            let socket = TcpSocket::from_std_stream(socket?.into());
            socket.set_nodelay(true)?;
            let stream = timeout(wait.unwrap_or(LOOKUP_TIMEOUT), socket.connect(server)).await?;
            stream.map(AsyncIoTokioAsStd)
        })
    }

    /// `local` has a random port. A pod's socket gets a random one of those that lead to the edge.
    fn bind_udp(
        &self,
        local: SocketAddr,
        server: SocketAddr,
    ) -> BoxFuture<'static, io::Result<UdpSocket>> {
        let socket = socket_towards(server, Type::DGRAM, self.pod.as_ref());
        Box::pin(async move {
            let socket = socket?;
            if socket.local_addr()?.as_socket().is_some_and(|own| own.ip().is_unspecified()) {
                socket.bind(&local.into())?;
            }
            UdpSocket::from_std(socket.into())
        })
    }
}
