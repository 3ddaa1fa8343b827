//! DNS over UDP and TCP, answered from whatever address the sandbox asked.

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::SocketAddr,
    os::fd::AsRawFd,
    sync::Arc,
    time::Duration,
};

use nix::{
    cmsg_space,
    libc::{in_pktinfo, in6_pktinfo},
    sys::socket::{
        ControlMessage, ControlMessageOwned, MsgFlags, MultiHeaders, SockaddrStorage, recvmsg,
        sendmmsg, setsockopt, sockopt,
    },
};
use socket2::{Socket, Type};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{TcpListener, TcpStream, UdpSocket},
    time::timeout,
};
use tokio_util::task::TaskTracker;
use tracing::{Instrument, debug_span};

use super::{Step, Transport, handle_query};
use crate::{
    sandbox::{Acceptor, Registry, Sandbox},
    socket,
};

const MAX_QUERY: usize = 4096;
/// Up to this many queries are answered with one `sendmmsg`, which wakes their client less often.
const BATCH_SIZE: usize = 32;
const TCP_IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// Where a datagram came from and went to.
#[derive(Clone, Copy)]
struct Addressing {
    client: SockaddrStorage,
    packet_info: PacketInfo,
}

#[derive(Clone, Copy, PartialEq)]
enum PacketInfo {
    V4(in_pktinfo),
    V6(in6_pktinfo),
}

/// Call it inside the edge.
pub(crate) fn datagram_socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = socket::transparent(address, Type::DGRAM)?;
    match address {
        SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
        SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
    }
    // Room for a whole second's allowance of queries from each of 16 sandboxes.
    setsockopt(&socket, sockopt::RcvBufForce, &(32 << 20))?;
    Ok(socket)
}

/// A query that has to wait is finished by a task of `lookups`.
pub(crate) async fn serve_udp(socket: UdpSocket, registry: Arc<Registry>, lookups: TaskTracker) {
    let socket = Arc::new(socket);
    let mut query = vec![0; MAX_QUERY];
    let mut control = cmsg_space!(in6_pktinfo);
    let mut replies = Vec::with_capacity(BATCH_SIZE);
    while socket.readable().await.is_ok() {
        let sandboxes = registry.load_full();
        for _ in 0..BATCH_SIZE {
            let received =
                socket.try_io(Interest::READABLE, || receive(&socket, &mut query, &mut control));
            let Ok(Some((length, addressing))) = received else { break };
            let Some(sandbox) = sandboxes.get(&addressing.ifindex()) else { continue };
            match handle_query(sandbox, &query[..length], Transport::Udp) {
                Step::Reply(reply) => replies.push((addressing, reply)),
                Step::Wait(pending) => {
                    let socket = socket.clone();
                    lookups.spawn(async move {
                        send(&socket, &[(addressing, pending.finish().await)]);
                    });
                }
                Step::Ignore => {}
            }
        }
        send(&socket, &replies);
        replies.clear();
        // A flood must not keep this thread from its connections.
        tokio::task::yield_now().await;
    }
}

pub(crate) async fn serve_tcp(listener: TcpListener, registry: Arc<Registry>) {
    let mut acceptor = Acceptor::new(listener, registry);
    loop {
        let (stream, sandbox, guard) = acceptor.accept().await;
        tokio::spawn(async move {
            let span = debug_span!("dns_connection", sandbox = sandbox.id);
            guard.unless_revoked(serve_connection(stream, &sandbox)).instrument(span).await
        });
    }
}

async fn serve_connection(mut stream: TcpStream, sandbox: &Arc<Sandbox>) -> io::Result<()> {
    loop {
        // Only the process that has the node can open a name's addresses, so the client must move there.
        let next =
            sandbox.draining.run_until_cancelled(timeout(TCP_IDLE_TIMEOUT, stream.read_u16()));
        let Some(length) = next.await else { return Ok(()) };
        let length = usize::from(length??);
        if length > MAX_QUERY {
            return Ok(());
        }
        let mut query = vec![0; length];
        timeout(TCP_IDLE_TIMEOUT, stream.read_exact(&mut query)).await??;
        let reply = match handle_query(sandbox, &query, Transport::Tcp) {
            Step::Reply(reply) => reply,
            Step::Wait(pending) => pending.finish().await,
            Step::Ignore => return Ok(()),
        };
        let framed = [&(reply.len() as u16).to_be_bytes(), reply.as_slice()].concat();
        timeout(TCP_IDLE_TIMEOUT, stream.write_all(&framed)).await??;
    }
}

fn receive(
    socket: &UdpSocket,
    query: &mut [u8],
    control: &mut [u8],
) -> io::Result<Option<(usize, Addressing)>> {
    let mut buffers = [IoSliceMut::new(query)];
    let message = recvmsg::<SockaddrStorage>(
        socket.as_raw_fd(),
        &mut buffers,
        Some(control),
        MsgFlags::empty(),
    )?;
    let packet_info = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::Ipv4PacketInfo(info) => {
            Some(PacketInfo::V4(in_pktinfo { ipi_spec_dst: info.ipi_addr, ..info }))
        }
        ControlMessageOwned::Ipv6PacketInfo(info) => Some(PacketInfo::V6(info)),
        _ => None,
    });
    Ok(message
        .address
        .zip(packet_info)
        .map(|(client, packet_info)| (message.bytes, Addressing { client, packet_info })))
}

impl Addressing {
    fn ifindex(&self) -> u32 {
        match self.packet_info {
            PacketInfo::V4(info) => info.ipi_ifindex as u32,
            PacketInfo::V6(info) => info.ipi6_ifindex,
        }
    }
}

/// Each reply leaves by the interface that its query came in on, so a late one cannot reach the
/// next owner of the address. If one cannot be sent, the client asks again.
fn send(socket: &UdpSocket, mut replies: &[(Addressing, Vec<u8>)]) {
    while let Some(run) =
        replies.chunk_by(|(one, _), (next, _)| one.packet_info == next.packet_info).next()
    {
        let (source, space) = match &run[0].0.packet_info {
            PacketInfo::V4(info) => (ControlMessage::Ipv4PacketInfo(info), cmsg_space!(in_pktinfo)),
            PacketInfo::V6(info) => {
                (ControlMessage::Ipv6PacketInfo(info), cmsg_space!(in6_pktinfo))
            }
        };
        let (clients, bodies): (Vec<_>, Vec<_>) =
            run.iter().map(|(to, reply)| (Some(to.client), [IoSlice::new(reply)])).unzip();
        let mut headers = MultiHeaders::preallocate(run.len(), Some(space));
        let descriptor = socket.as_raw_fd();
        let sent =
            sendmmsg(descriptor, &mut headers, &bodies, clients, [source], MsgFlags::empty());
        // `sendmmsg` stops at the first reply that it cannot send. The next call fails on that
        // reply, which is then skipped.
        replies = &replies[sent.map_or(0, Iterator::count).max(1)..];
    }
}
