//! Makes the node forward the kernel lane, and nothing else that it did not forward already.
//!
//! A sysctl that Sandgate enables is set to [`ON_BY_SANDGATE`], which the kernel treats as 1. So
//! the kernel itself records what to undo, for every instance and through any crash. If Docker or
//! an operator then writes 1 over it, Sandgate leaves it on.
//!
//! IPv4 has a sysctl for each link, so `ip_forward` stays off. Before Linux 6.17, IPv6 has only one
//! for the whole node.

use std::{fs, io};

use super::{
    ignore_not_found,
    namespace::{read_sysctl, sysctl},
    netlink::{LOOPBACK, Link},
};

const OFF: &str = "0";
const ON: &str = "1";
const ON_BY_SANDGATE: &str = "2";
const IPV4: &str = "ipv4/ip_forward";
const IPV6: &str = "ipv6/conf/all/forwarding";

/// Where forwarding is enabled only for Sandgate. The firewall drops any other traffic that it lets
/// through.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct ForwardingScope {
    /// Every link but the loopback and the uplinks, by index.
    pub links: Vec<u32>,
    /// The links that would otherwise forward no IPv4.
    pub ipv4: Vec<u32>,
    /// `Some` if the node would forward IPv6 only from the links in it.
    pub ipv6_except: Option<Vec<u32>>,
}

impl ForwardingScope {
    pub(super) fn read(links: &[Link], needs_ipv6: bool) -> Self {
        let others = || links.iter().filter(|link| link.index != LOOPBACK && !link.is_uplink());
        let ipv4 = others().filter(|link| is(IPV4, OFF) && !is(&ipv4_key(link), ON));
        let forced = others().filter(|link| is(&ipv6_key(&link.name, "force_forwarding"), ON));
        let enables_ipv6 = is(IPV6, ON_BY_SANDGATE) || needs_ipv6 && is(IPV6, OFF);
        let ipv6_except = enables_ipv6.then(|| forced.map(|link| link.index).collect());
        let ipv4: Vec<_> = ipv4.map(|link| link.index).collect();
        if ipv4.is_empty() && ipv6_except.is_none() {
            return Self::default();
        }
        Self { links: others().map(|link| link.index).collect(), ipv4, ipv6_except }
    }

    /// Call it once the firewall has its rules for `self`.
    pub(super) fn turn_on(&self, links: &[Link]) -> io::Result<()> {
        for link in links {
            let key = ipv4_key(link);
            let is_in_scope = self.ipv4.contains(&link.index);
            // If `ip_forward` was enabled just before the marker value was written, replace the
            // marker with 1.
            if is(&key, ON_BY_SANDGATE) && !is(IPV4, OFF) || link.is_uplink() {
                ignore_not_found(sysctl(&key, ON))?;
            } else if is_in_scope && is(&key, OFF) {
                ignore_not_found(sysctl(&key, ON_BY_SANDGATE))?;
            }
        }
        if self.ipv6_except.is_some() && is(IPV6, OFF) { set_ipv6(ON_BY_SANDGATE) } else { Ok(()) }
    }
}

/// Turns off all that any instance turned on.
pub(super) fn turn_off(links: &[Link]) -> io::Result<()> {
    for key in links.iter().map(ipv4_key).filter(|key| is(key, ON_BY_SANDGATE)) {
        ignore_not_found(sysctl(&key, OFF))?;
    }
    if is(IPV6, ON_BY_SANDGATE) { set_ipv6(OFF) } else { Ok(()) }
}

/// The kernel copies this switch to every link, where it means "act as a router", and drops the
/// routes that routers advertised. So each link's settings are put back, and the node stays a host.
fn set_ipv6(value: &str) -> io::Result<()> {
    let mut saved = Vec::new();
    for entry in fs::read_dir("/proc/sys/net/ipv6/conf")? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name == "all" {
            continue;
        }
        for setting in ["forwarding", "force_forwarding", "accept_ra"] {
            let key = ipv6_key(&name, setting);
            saved.extend(read_sysctl(&key).ok().map(|value| (key, value)));
        }
    }
    // At 2, a link keeps its advertised routes.
    let (accept_ra, others): (Vec<_>, Vec<_>) =
        saved.into_iter().partition(|(key, _)| key.ends_with("accept_ra"));
    for (key, _) in accept_ra.iter().filter(|(_, value)| value == ON) {
        ignore_not_found(sysctl(key, "2"))?;
    }
    let written = sysctl(IPV6, value);
    let mut saved = others.iter().chain(&accept_ra);
    saved.try_for_each(|(key, value)| ignore_not_found(sysctl(key, value))).and(written)
}

fn ipv4_key(link: &Link) -> String {
    format!("ipv4/conf/{}/forwarding", link.name)
}

fn ipv6_key(link: &str, setting: &str) -> String {
    format!("ipv6/conf/{link}/{setting}")
}

/// False if there is no such key, as for a link that has just gone.
fn is(key: &str, value: &str) -> bool {
    read_sysctl(key).is_ok_and(|current| current == value)
}
