//! The keys and values of the maps. This file mirrors bpf/layout.h.

#![allow(unsafe_code)]

use std::{
    hash::{Hash, Hasher},
    net::{IpAddr, Ipv6Addr, SocketAddr},
};

use aya::{Pod, maps::lpm_trie::Key};
use ipnet::IpNet;
use sandgate_policies::{Lane, Transport};

pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;

pub(crate) type Address = [u8; 16];

/// What a sandbox's flows to one destination have in common.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Route {
    pub ifindex: u32,
    pub transport: Transport,
    pub destination: SocketAddr,
}

impl Hash for Route {
    fn hash<H: Hasher>(&self, state: &mut H) {
        flow_key(*self, 0).hash(state);
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Sandbox {
    pub v4: Address,
    pub v6: Address,
    pub table: u32,
    /// The kernel's own counts of what the sandbox has spent. They start at zero.
    pub budgets: [u32; 13],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub flows: i32,
    padding: u32,
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct FlowKey {
    ifindex: u32,
    protocol: u32,
    source_port: [u8; 2],
    destination_port: [u8; 2],
    destination: Address,
}

/// The bytes of `struct flow`, which only the programs read.
pub(crate) type Flow = [u8; 16];

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Revoked {
    ifindex: u32,
    protocol: u32,
    pub source_port: [u8; 2],
    pub destination_port: [u8; 2],
    pub destination: Address,
    pub source: Address,
    pub sent: u32,
    pub received: u32,
    pub is_direct: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct PodEntry {
    pub veth: u32,
    pub shadow: u32,
    pub sandbox: u32,
    pub edge: u32,
    pub hardware: [u8; 6],
    pub node_hardware: [u8; 6],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct PrefixKey {
    table: u32,
    address: Address,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct PortKey {
    class: u32,
    protocol: u16,
    port: [u8; 2],
}

// SAFETY: each is `repr(C)`, has no padding, and is made of integers alone.
unsafe impl Pod for Sandbox {}
// SAFETY: as above.
unsafe impl Pod for PodEntry {}
// SAFETY: as above.
unsafe impl Pod for PrefixKey {}
// SAFETY: as above.
unsafe impl Pod for PortKey {}
// SAFETY: as above.
unsafe impl Pod for Usage {}
// SAFETY: as above.
unsafe impl Pod for Revoked {}
// SAFETY: as above.
unsafe impl Pod for FlowKey {}

pub(crate) fn flow_key(route: Route, source_port: u16) -> FlowKey {
    let protocol = match route.transport {
        Transport::Tcp => TCP,
        Transport::Udp => UDP,
    };
    FlowKey {
        ifindex: route.ifindex,
        protocol: protocol.into(),
        source_port: source_port.to_be_bytes(),
        destination_port: route.destination.port().to_be_bytes(),
        destination: address(route.destination.ip()),
    }
}

pub(crate) fn address(address: IpAddr) -> Address {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

pub(crate) fn read_address(address: Address) -> IpAddr {
    Ipv6Addr::from(address).to_canonical()
}

pub(crate) fn prefix_key(table: u32, net: IpNet) -> Key<PrefixKey> {
    let open_bits = u32::from(net.max_prefix_len() - net.prefix_len());
    Key::new(32 + 128 - open_bits, PrefixKey { table, address: address(net.addr()) })
}

/// The key for the `2^open_bits` ports that start at `first`.
pub(crate) fn port_key(class: u32, protocol: u8, first: u16, open_bits: u32) -> Key<PortKey> {
    let key = PortKey { class, protocol: protocol.into(), port: first.to_be_bytes() };
    Key::new(32 + 16 + 16 - open_bits, key)
}

/// The key that every protocol and port of a class falls back to.
pub(crate) fn class_key(class: u32) -> Key<PortKey> {
    Key::new(32, PortKey { class, protocol: 0, port: [0; 2] })
}

pub(crate) fn lane(lane: Lane) -> u32 {
    let Lane { forward, checked, member, accept } = lane;
    u32::from(forward) | u32::from(checked) << 1 | u32::from(member) << 2 | u32::from(accept) << 3
}
