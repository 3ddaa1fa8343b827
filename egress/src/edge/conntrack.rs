//! Flushes a former sandbox's conntrack entries, so that the next owner of its address cannot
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
const V4_SOURCE: u16 = 1;
const V6_SOURCE: u16 = 3;
/// The header of a request about both families.
const ANY_FAMILY: [u8; 4] = [0; 4];
/// An entry starts with its header, then those of the original tuple and of that tuple's addresses.
const SOURCE_OFFSET: usize = 12;

/// An entry from a dump is a valid request to delete it, so only its source is decoded.
struct RawEntry {
    kind: u16,
    payload: Vec<u8>,
}

/// The kernel walks its whole table for this, however few entries it has. That takes 10 ms or
/// more, and holds up all that waits for an RCU grace period, as the start of a container does.
pub(crate) fn flush(is_gone: impl Fn(IpAddr) -> bool) -> io::Result<()> {
    let netlink = Netlink::with_protocol(NETLINK_NETFILTER)?;
    let all = RawEntry { kind: GET, payload: ANY_FAMILY.into() };
    let is_stale = |entry: &RawEntry| entry.source().is_some_and(&is_gone);
    for entry in netlink.request_some(all, NLM_F_DUMP, is_stale)? {
        match netlink.request(RawEntry { kind: DELETE, ..entry }, NLM_F_ACK) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

impl RawEntry {
    fn source(&self) -> Option<IpAddr> {
        let (&[_, _, kind @ ..], value) =
            self.payload.get(SOURCE_OFFSET..)?.split_first_chunk::<4>()?;
        match u16::from_ne_bytes(kind) {
            V4_SOURCE => value.first_chunk::<4>().copied().map(IpAddr::from),
            V6_SOURCE => value.first_chunk::<16>().copied().map(IpAddr::from),
            _ => None,
        }
    }
}

impl NetlinkSerializable for RawEntry {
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

impl NetlinkDeserializable for RawEntry {
    type Error = Infallible;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self { kind: header.message_type, payload: payload.to_vec() })
    }
}
