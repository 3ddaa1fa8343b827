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
use socket2::Type;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{TcpListener, TcpStream, UdpSocket},
    time::timeout,
};

use super::{Carrier, Resolver, Step, begin};
use crate::{
    Sandbox,
    listen::{self, Registry},
    outside::Outside,
};

const MAX_QUERY: usize = 4096;
/// So many waiting queries are answered together, which wakes their client less often.
const BATCH: usize = 32;
const TCP_IDLE: Duration = Duration::from_secs(30);

/// Where a datagram came from and went to.
#[derive(Clone, Copy)]
struct Envelope {
    client: SockaddrStorage,
    arrival: Arrival,
}

#[derive(Clone, Copy, PartialEq)]
enum Arrival {
    V4(in_pktinfo),
    V6(in6_pktinfo),
}

/// Call it inside the edge.
pub(crate) fn datagram_socket(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = listen::transparent(address, Type::DGRAM)?;
    match address {
        SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
        SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
    }
    setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20))?;
    UdpSocket::from_std(socket.into())
}

pub(crate) async fn serve_udp(socket: UdpSocket, registry: Arc<Registry>, outside: Arc<Outside>) {
    let socket = Arc::new(socket);
    let mut query = vec![0; MAX_QUERY];
    let mut control = cmsg_space!(in6_pktinfo);
    let mut replies = Vec::with_capacity(BATCH);
    while socket.readable().await.is_ok() {
        let sandboxes = registry.load_full();
        for _ in 0..BATCH {
            let received =
                socket.try_io(Interest::READABLE, || receive(&socket, &mut query, &mut control));
            let Ok(Some((length, envelope))) = received else { break };
            let Some(sandbox) = sandboxes.get(&envelope.ifindex()) else { continue };
            match begin(&outside.resolver, sandbox, &query[..length], Carrier::Udp) {
                Step::Reply(reply) => replies.push((envelope, reply)),
                Step::Wait(pending) => {
                    let (socket, outside) = (socket.clone(), outside.clone());
                    tokio::spawn(async move {
                        send(&socket, &[(envelope, pending.finish(&outside.resolver).await)]);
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

pub(crate) async fn serve_tcp(
    listener: TcpListener,
    registry: Arc<Registry>,
    outside: Arc<Outside>,
) {
    loop {
        let (stream, sandbox, ticket) = listen::accept(&listener, &registry).await;
        let outside = outside.clone();
        tokio::spawn(async move {
            ticket.unless_revoked(converse(stream, &sandbox, &outside.resolver)).await
        });
    }
}

async fn converse(
    mut stream: TcpStream,
    sandbox: &Arc<Sandbox>,
    resolver: &Resolver,
) -> io::Result<()> {
    loop {
        let length = usize::from(timeout(TCP_IDLE, stream.read_u16()).await??);
        if length > MAX_QUERY {
            return Ok(());
        }
        let mut query = vec![0; length];
        timeout(TCP_IDLE, stream.read_exact(&mut query)).await??;
        let reply = match begin(resolver, sandbox, &query, Carrier::Tcp) {
            Step::Reply(reply) => reply,
            Step::Wait(pending) => pending.finish(resolver).await,
            Step::Ignore => return Ok(()),
        };
        let framed = [&(reply.len() as u16).to_be_bytes(), reply.as_slice()].concat();
        timeout(TCP_IDLE, stream.write_all(&framed)).await??;
    }
}

fn receive(
    socket: &UdpSocket,
    query: &mut [u8],
    control: &mut [u8],
) -> io::Result<Option<(usize, Envelope)>> {
    let mut buffers = [IoSliceMut::new(query)];
    let message = recvmsg::<SockaddrStorage>(
        socket.as_raw_fd(),
        &mut buffers,
        Some(control),
        MsgFlags::empty(),
    )?;
    let arrival = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::Ipv4PacketInfo(info) => {
            Some(Arrival::V4(in_pktinfo { ipi_spec_dst: info.ipi_addr, ..info }))
        }
        ControlMessageOwned::Ipv6PacketInfo(info) => Some(Arrival::V6(info)),
        _ => None,
    });
    Ok(message
        .address
        .zip(arrival)
        .map(|(client, arrival)| (message.bytes, Envelope { client, arrival })))
}

impl Envelope {
    fn ifindex(&self) -> u32 {
        match self.arrival {
            Arrival::V4(info) => info.ipi_ifindex as u32,
            Arrival::V6(info) => info.ipi6_ifindex,
        }
    }
}

/// Each leaves by the link that its query came in on, so a late reply cannot reach the next owner
/// of the address. If one cannot be sent, the client asks again.
fn send(socket: &UdpSocket, mut replies: &[(Envelope, Vec<u8>)]) {
    while let Some(run) = replies.chunk_by(|(one, _), (next, _)| one.arrival == next.arrival).next()
    {
        let (source, space) = match &run[0].0.arrival {
            Arrival::V4(info) => (ControlMessage::Ipv4PacketInfo(info), cmsg_space!(in_pktinfo)),
            Arrival::V6(info) => (ControlMessage::Ipv6PacketInfo(info), cmsg_space!(in6_pktinfo)),
        };
        let (clients, bodies): (Vec<_>, Vec<_>) =
            run.iter().map(|(to, reply)| (Some(to.client), [IoSlice::new(reply)])).unzip();
        let mut headers = MultiHeaders::preallocate(run.len(), Some(space));
        let descriptor = socket.as_raw_fd();
        let sent =
            sendmmsg(descriptor, &mut headers, &bodies, clients, [source], MsgFlags::empty());
        // It stops at the first that it cannot send, which then fails by itself and is passed over.
        replies = &replies[sent.map_or(0, Iterator::count).max(1)..];
    }
}
