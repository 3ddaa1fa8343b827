//! Forgets the node's record of a sandbox's flows, so that the next owner of its address cannot
//! receive their replies.

use std::{convert::Infallible, io, net::IpAddr};

use rtnetlink::{
    packet_core::{
        NLM_F_ACK, NLM_F_DUMP, NetlinkDeserializable, NetlinkHeader, NetlinkSerializable,
    },
    sys::protocols::NETLINK_NETFILTER,
};

use super::netlink::Netlink;

// From linux/netfilter/nfnetlink_conntrack.h.
const GET: u16 = 0x0101;
const DELETE: u16 = 0x0102;
const NESTED: u16 = 0x8000;
const TUPLE_ORIGINAL: u16 = 1 | NESTED;
const TUPLE_IP: u16 = 1 | NESTED;
const V4_SOURCE: u16 = 1;
const V6_SOURCE: u16 = 3;
const FILTER: u16 = 25 | NESTED;
const FILTER_ORIGINAL_FLAGS: u16 = 1;
const FILTER_BY_SOURCE: u32 = 1;

/// An entry from a dump is a valid request to delete it, so its attributes are never decoded.
struct Opaque {
    kind: u16,
    payload: Vec<u8>,
}

pub(crate) fn forget(source: IpAddr) -> io::Result<()> {
    let (family, address) = match source {
        IpAddr::V4(address) => (nix::libc::AF_INET, attribute(V4_SOURCE, &address.octets())),
        IpAddr::V6(address) => (nix::libc::AF_INET6, attribute(V6_SOURCE, &address.octets())),
    };
    let tuple = attribute(TUPLE_ORIGINAL, &attribute(TUPLE_IP, &address));
    let filter =
        attribute(FILTER, &attribute(FILTER_ORIGINAL_FLAGS, &FILTER_BY_SOURCE.to_ne_bytes()));
    let payload = [&[family as u8, 0, 0, 0], &tuple[..], &filter].concat();

    let netlink = Netlink::with_protocol(NETLINK_NETFILTER)?;
    let entries = netlink.request(Opaque { kind: GET, payload }, NLM_F_DUMP)?;
    // The filter only saves work. Whose flow is deleted is checked here.
    let is_ours =
        |entry: &Opaque| entry.payload.get(12..).is_some_and(|tuple| tuple.starts_with(&address));
    for entry in entries.into_iter().filter(is_ours) {
        match netlink.request(Opaque { kind: DELETE, ..entry }, NLM_F_ACK) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// Every value here is a multiple of four bytes long, so none needs padding.
fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    [&(value.len() as u16 + 4).to_ne_bytes(), &kind.to_ne_bytes(), value].concat()
}

impl NetlinkSerializable for Opaque {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        self.payload.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.payload);
    }
}

impl NetlinkDeserializable for Opaque {
    type Error = Infallible;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self { kind: header.message_type, payload: payload.to_vec() })
    }
}
