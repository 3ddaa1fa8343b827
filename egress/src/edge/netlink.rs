//! Links, addresses and routes over a blocking netlink socket. The kernel does this work inside
//! `send`, and deleting a link takes tens of milliseconds, so none of it belongs on an async thread.

use std::{io, net::IpAddr};

use ipnet::IpNet;
use nix::errno::Errno;
use rtnetlink::{
    LinkMessageBuilder, LinkUnspec, LinkVeth, RouteMessageBuilder,
    packet_core::{
        NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE, NLM_F_REQUEST,
        NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable,
    },
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope},
        link::{
            InfoData, InfoKind, InfoPortKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo,
            LinkMessage,
        },
        neighbour::{NeighbourAttribute, NeighbourMessage, NeighbourState},
        nsid::{NsidAttribute, NsidMessage},
        route::{RouteAddress, RouteAttribute, RouteMessage, RouteScope, RouteType},
        rule::{RuleAction, RuleAttribute, RuleMessage},
    },
    sys::{Socket, protocols::NETLINK_ROUTE},
};

use super::{namespace::Namespace, raw::RawMessage};

/// Every end of every veth has this address, and ARP off. A frame is then always addressed to its
/// receiver, however it was redirected, and there is no neighbour protocol to filter or to wait for.
const HARDWARE_ADDRESS: [u8; 6] = [0x02, b's', b'g', b'a', b't', b'e'];
const MAIN_TABLE: u8 = 254;
const LOCAL_TABLE: u8 = 255;
pub(crate) const LOOPBACK: u32 = 1;
/// Few enough that the socket's buffer has room for a failure of each.
const DELETE_BATCH: usize = 64;

/// A netlink socket, in the namespace of the thread that opened it.
pub(crate) struct Netlink(Socket);

#[derive(Debug, Default)]
pub(crate) struct Link {
    pub index: u32,
    pub name: String,
    pub alias: Option<String>,
    pub mtu: u32,
    pub is_up: bool,
    pub is_veth: bool,
    pub is_tap: bool,
    /// It is a port of a switch other than a Linux bridge.
    pub is_switched: bool,
    pub hardware: Vec<u8>,
    /// The index of its other end, and the id of the namespace that has it, if that is another.
    pub peer: Option<(u32, u32)>,
}

#[derive(Debug)]
pub(crate) struct Route {
    pub destination: IpNet,
    pub link: Option<u32>,
}

/// How a route reaches its destination.
pub(crate) enum Via {
    /// Straight out of the link.
    Link,
    Gateway(IpAddr),
    /// A gateway that has a route, for the sockets that are bound to the link. Other links may have
    /// routes to the same destination.
    BoundGateway(IpAddr),
    /// The destination is this host.
    Local,
}

impl Netlink {
    pub(crate) fn open() -> io::Result<Self> {
        Self::with_protocol(NETLINK_ROUTE)
    }

    pub(crate) fn with_protocol(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        Ok(Self(socket))
    }

    /// Makes a veth pair with its far end in `far`. Both ends start down.
    pub(crate) fn add_veth(
        &self,
        name: &str,
        peer: &str,
        far: &Namespace,
        mtu: u32,
    ) -> io::Result<()> {
        let peer = LinkUnspec::new_with_name(peer).setns_by_fd(far.fd());
        let near = LinkMessageBuilder::<LinkVeth>::new(name, "")
            .set_info_data(InfoData::Veth(InfoVeth::Peer(veth_end(peer, mtu).build())));
        self.create(Message::NewLink(veth_end(near, mtu).build()))
    }

    pub(crate) fn set_up(&self, index: u32, alias: Option<&str>) -> io::Result<()> {
        let mut link = LinkUnspec::new_with_index(index).up();
        if let Some(alias) = alias {
            link = link.alias(alias);
        }
        self.request(Message::SetLink(link.build()), NLM_F_ACK).map(drop)
    }

    /// Succeeds if the link is already gone.
    pub(crate) fn delete_link(&self, index: u32) -> io::Result<()> {
        let message = Message::DelLink(LinkUnspec::new_with_index(index).build());
        unless_absent(self.request(message, NLM_F_ACK)).map(drop)
    }

    pub(crate) fn link(&self, name: &str) -> io::Result<Link> {
        let message = Message::GetLink(LinkUnspec::new_with_name(name).build());
        let replies = self.request(message, NLM_F_ACK)?;
        replies.into_iter().find_map(Link::read).ok_or_else(|| Errno::ENODEV.into())
    }

    pub(crate) fn find_link(&self, name: &str) -> io::Result<Option<Link>> {
        unless_absent(self.link(name))
    }

    pub(crate) fn link_at(&self, index: u32) -> io::Result<Option<Link>> {
        let message = Message::GetLink(LinkUnspec::new_with_index(index).build());
        let replies = unless_absent(self.request(message, NLM_F_ACK))?;
        Ok(replies.into_iter().flatten().find_map(Link::read))
    }

    /// The id by which this namespace knows `other`. It has one once a link into it has been read.
    pub(crate) fn namespace_id(&self, other: &Namespace) -> io::Result<Option<u32>> {
        let mut message = NsidMessage::default();
        message.attributes.push(NsidAttribute::Fd(other.fd().cast_unsigned()));
        let replies = self.request(Message::GetNsId(message), NLM_F_ACK)?;
        Ok(replies.into_iter().find_map(|reply| match reply {
            Message::NewNsId(reply) => {
                reply.attributes.iter().find_map(|attribute| match attribute {
                    NsidAttribute::Id(id) => u32::try_from(*id).ok(),
                    _ => None,
                })
            }
            _ => None,
        }))
    }

    pub(crate) fn links(&self) -> io::Result<Vec<Link>> {
        let replies = self.request(Message::GetLink(LinkMessage::default()), NLM_F_DUMP)?;
        Ok(replies.into_iter().filter_map(Link::read).collect())
    }

    pub(crate) fn add_address(&self, link: u32, address: IpAddr) -> io::Result<()> {
        let mut message = AddressMessage::default();
        message.header.family = family(address);
        message.header.prefix_len = IpNet::from(address).prefix_len();
        message.header.flags = AddressHeaderFlags::Nodad;
        message.header.index = link;
        message.attributes.push(AddressAttribute::Local(address));
        self.create(Message::NewAddress(message))
    }

    /// Says for good that `address` is at the other end of one of our veths.
    pub(crate) fn add_neighbour(&self, link: u32, address: IpAddr) -> io::Result<()> {
        let mut message = NeighbourMessage::default();
        message.header.family = family(address);
        message.header.ifindex = link;
        message.header.state = NeighbourState::Permanent;
        message.attributes.push(NeighbourAttribute::Destination(address.into()));
        message.attributes.push(NeighbourAttribute::LinkLayerAddress(HARDWARE_ADDRESS.to_vec()));
        self.request(Message::NewNeighbour(message), NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE)
            .map(drop)
    }

    /// Every address of the namespace that is not confined to one host or link.
    pub(crate) fn addresses(&self) -> io::Result<Vec<IpAddr>> {
        let replies = self.request(Message::GetAddress(AddressMessage::default()), NLM_F_DUMP)?;
        let own = |reply| {
            let Message::NewAddress(message) = reply else { return None };
            // On a point-to-point link, `Address` is the peer's and `Local` is ours.
            let ranked = message.attributes.iter().filter_map(|attribute| match attribute {
                AddressAttribute::Local(address) => Some((0, *address)),
                AddressAttribute::Address(address) => Some((1, *address)),
                _ => None,
            });
            let (_, address) = ranked.min()?;
            (address.is_ipv4() || message.header.scope == AddressScope::Universe).then_some(address)
        };
        Ok(replies.into_iter().filter_map(own).collect())
    }

    /// Fails with `AlreadyExists` if the same destination is routed, so only one caller can add it.
    pub(crate) fn add_route(&self, destination: IpNet, link: u32, via: Via) -> io::Result<()> {
        let route = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(destination.addr(), destination.prefix_len())
            .map_err(io::Error::other)?
            .output_interface(link);
        let route = match via {
            Via::Link => route.scope(RouteScope::Link),
            Via::BoundGateway(gateway) => {
                route.gateway(gateway).map_err(io::Error::other)?.priority(link)
            }
            Via::Gateway(gateway) => route.gateway(gateway).map_err(io::Error::other)?.onlink(),
            Via::Local => {
                route.kind(RouteType::Local).scope(RouteScope::Host).table_id(LOCAL_TABLE.into())
            }
        };
        self.create(Message::NewRoute(route.build()))
    }

    /// Lets packets that start in this namespace use the main table ahead of the local one. Packets
    /// that arrive still see the local table first.
    pub(crate) fn route_own_packets_first(&self, like: IpAddr) -> io::Result<()> {
        let rule = |priority, table, from: Option<&str>| {
            let mut rule = RuleMessage::default();
            rule.header.family = family(like);
            rule.header.table = table;
            rule.header.action = RuleAction::ToTable;
            rule.attributes.push(RuleAttribute::Priority(priority));
            rule.attributes.extend(from.map(|link| RuleAttribute::Iifname(link.into())));
            rule
        };
        self.create(Message::NewRule(rule(1, MAIN_TABLE, Some("lo"))))?;
        self.create(Message::NewRule(rule(2, LOCAL_TABLE, None)))?;
        self.request(Message::DelRule(rule(0, LOCAL_TABLE, None)), NLM_F_ACK).map(drop)
    }

    /// The IPv4 routes of every table.
    pub(crate) fn routes(&self) -> io::Result<Vec<Route>> {
        let mut filter = RouteMessage::default();
        filter.header.address_family = AddressFamily::Inet;
        let replies = self.request(Message::GetRoute(filter), NLM_F_DUMP)?;
        Ok(replies.into_iter().filter_map(Route::read).collect())
    }

    /// Sends one message, and collects replies up to the acknowledgement or the end of the dump.
    pub(crate) fn request<M>(&self, message: M, flags: u16) -> io::Result<Vec<M>>
    where
        M: NetlinkSerializable + NetlinkDeserializable,
    {
        self.request_some(message, flags, |_| true)
    }

    /// Replies that `keep` refuses are dropped as they come, so a long dump takes no memory.
    pub(crate) fn request_some<M>(
        &self,
        message: M,
        flags: u16,
        mut keep: impl FnMut(&M) -> bool,
    ) -> io::Result<Vec<M>>
    where
        M: NetlinkSerializable + NetlinkDeserializable,
    {
        self.0.send(&encode(message, flags), 0)?;

        let mut replies = Vec::new();
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            let mut rest = datagram.as_slice();
            while !rest.is_empty() {
                let reply = NetlinkMessage::<M>::deserialize(rest).map_err(io::Error::other)?;
                rest = rest
                    .get((reply.header.length as usize).next_multiple_of(4)..)
                    .unwrap_or_default();
                match reply.payload {
                    NetlinkPayload::InnerMessage(inner) if keep(&inner) => replies.push(inner),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(replies),
                    _ => {}
                }
            }
        }
    }

    /// Sends requests to delete, many in each call. What is already gone is no failure.
    pub(super) fn delete_each(&self, requests: impl Iterator<Item = RawMessage>) -> io::Result<()> {
        let mut requests = requests.map(|request| encode(request, 0)).peekable();
        let mut reply = Vec::with_capacity(4096);
        while requests.peek().is_some() {
            self.0.send(&requests.by_ref().take(DELETE_BATCH).collect::<Vec<_>>().concat(), 0)?;
            // Only a failure is answered, and the answer is queued by the time that `send` returns.
            loop {
                reply.clear();
                match self.0.recv(&mut reply, nix::libc::MSG_DONTWAIT) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                    received => received?,
                };
                let answer = NetlinkMessage::<RawMessage>::deserialize(&reply);
                if let NetlinkPayload::Error(error) = answer.map_err(io::Error::other)?.payload
                    && ![Errno::ENOENT, Errno::ESTALE].contains(&Errno::from_raw(-error.raw_code()))
                {
                    return Err(error.to_io());
                }
            }
        }
        Ok(())
    }

    fn create(&self, message: Message) -> io::Result<()> {
        self.request(message, NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL).map(drop)
    }
}

impl Link {
    fn read(reply: Message) -> Option<Self> {
        let Message::NewLink(message) = reply else { return None };
        let is_up = message.header.flags.contains(LinkFlags::Up);
        let mut link = Self { index: message.header.index, is_up, ..Self::default() };
        let mut peer = None;
        let mut namespace = None;
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::IfAlias(alias) => link.alias = Some(alias),
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::Address(hardware) => link.hardware = hardware,
                LinkAttribute::Link(index) => peer = Some(index),
                LinkAttribute::LinkNetNsId(id) => namespace = u32::try_from(id).ok(),
                LinkAttribute::LinkInfo(info) => {
                    link.is_veth = info.contains(&LinkInfo::Kind(InfoKind::Veth));
                    link.is_tap = info.contains(&LinkInfo::Kind(InfoKind::Tun));
                    link.is_switched = info.iter().any(|it| matches!(it, LinkInfo::PortKind(kind) if *kind != InfoPortKind::Bridge));
                }
                _ => {}
            }
        }
        Some(Self { peer: peer.zip(namespace), ..link })
    }
}

impl Route {
    fn read(reply: Message) -> Option<Self> {
        let Message::NewRoute(message) = reply else { return None };
        let (mut address, mut link) = (IpAddr::from([0; 4]), None);
        for attribute in message.attributes {
            match attribute {
                RouteAttribute::Destination(RouteAddress::Inet(to)) => address = to.into(),
                RouteAttribute::Oif(index) => link = Some(index),
                _ => {}
            }
        }
        let destination = IpNet::new(address, message.header.destination_prefix_length).ok()?;
        Some(Self { destination, link })
    }
}

fn encode(message: impl NetlinkSerializable, flags: u16) -> Vec<u8> {
    let mut request =
        NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(message));
    request.header.flags = NLM_F_REQUEST | flags;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    bytes
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn veth_end<T>(link: LinkMessageBuilder<T>, mtu: u32) -> LinkMessageBuilder<T> {
    link.address(HARDWARE_ADDRESS.to_vec()).arp(false).mtu(mtu)
}

fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.raw_os_error() == Some(Errno::ENODEV as i32) => Ok(None),
        other => other.map(Some),
    }
}
