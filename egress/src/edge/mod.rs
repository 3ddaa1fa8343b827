//! The edge: a network namespace of our own that holds the host end of every sandbox's veth.
//!
//! ```text
//! sandbox eth0 ── sb2 ┐                       ┌ node
//! sandbox eth0 ── sb3 ┼─ edge ─ uplink ── sg… ┤ masquerade
//!      resolver, proxy┘                       └ the world
//! ```
//!
//! The edge forwards nothing: only the eBPF program's redirect crosses it, so a link without its
//! program is closed. The node's firewall and network manager see one link, however many
//! sandboxes there are. Everything here blocks.

mod cni;
pub(crate) mod conntrack;
mod firewall;
mod forwarding;
mod namespace;
mod netlink;
mod node;
mod pod_source;
mod raw;
mod resets;
mod socket_balancing;
pub(crate) mod sockets;
mod subnet;
mod uplink;

use std::{
    collections::HashMap,
    fs, io,
    net::{IpAddr, Ipv4Addr},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use cni::POD_EDGE_ADDRESS;
pub use firewall::obstacles as firewall_obstacles;
use ipnet::IpNet;
use namespace::{Namespace, sysctl};
use netlink::{LOOPBACK, Netlink, Via};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
pub(crate) use node::{AddressWatch, addresses as node_addresses};
use parking_lot::Mutex;
pub(crate) use pod_source::{PodSource, socket_towards};
pub(crate) use resets::ResetSender;
use sandgate_ebpf::{Direction, Interface, PodInterfaces, Programs, Throttle};
use sandgate_policies::Cidr;
pub(crate) use socket_balancing::is_balanced_in_socket;
pub use subnet::SubnetChoice;
use subnet::{Slots, Subnet};
pub(crate) use uplink::NodeWatch;
use uplink::Uplink;

use crate::error::{Context, Error, ignore_not_found};

const NAMESPACE_FILE: &str = "namespace";
const PIN_DIR: &str = "pins";
/// Holds the name of the uplink's node end, which also names our nftables table.
const NAME_FILE: &str = "uplink";
const UPLINK: &str = "uplink";
const LINK_PREFIX: &str = "sb";
const CHANGE_CURE: &str = "delete them first, and then stop the server";

const EDGE_SYSCTLS: [(&str, &str); 9] = [
    // A new namespace copies the node's settings.
    ("ipv4/ip_forward", "0"),
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    ("ipv4/conf/all/src_valid_mark", "0"),
    // An accepted socket takes the mark of its SYN: the ifindex of the sandbox.
    ("ipv4/tcp_fwmark_accept", "1"),
    // Only a SYN is steered. A cookie's ACK, or a SYN that meets TIME_WAIT, would find no listener.
    ("ipv4/tcp_syncookies", "0"),
    ("ipv4/tcp_max_tw_buckets", "0"),
    // An unfinished handshake holds a slot of the shared SYN queue for 7 s, and not 63.
    ("ipv4/tcp_synack_retries", "2"),
    // No rate limit on ICMP errors, so that every denied UDP packet gets one.
    ("ipv4/icmp_ratemask", "0"),
];
const EDGE_SYSCTLS_V6: [(&str, &str); 5] = [
    ("ipv6/conf/all/disable_ipv6", "0"),
    ("ipv6/conf/all/forwarding", "0"),
    ("ipv6/conf/default/addr_gen_mode", "1"),
    ("ipv6/icmp/ratelimit", "0"),
    ("ipv6/icmp/ratemask", "\n"),
];

pub(crate) struct EdgeSettings<'a> {
    pub dir: &'a Path,
    /// A CNI makes the sandboxes' veths. Only the next field then applies.
    pub is_cni: bool,
    pub leaves_as_pod: bool,
    pub subnet: SubnetChoice,
    pub mtu: Option<u32>,
    pub allow_internal: &'a [Cidr],
}

pub(crate) struct Edge {
    dir: PathBuf,
    namespace: Arc<Namespace>,
    /// Whether the proxy and the resolver connect from each pod's own address.
    leaves_as_pod: bool,
    subnet: Subnet,
    mtu: u32,
    /// The edge's end of the uplink. With pods there is none.
    pub uplink_ifindex: Option<u32>,
    /// The node's end of the uplink.
    pub uplink: Option<Arc<Uplink>>,
    pub ipv6: bool,
    slots: Mutex<Slots>,
    /// By ifindex.
    throttles: Mutex<HashMap<u32, Throttle>>,
}

/// One sandbox's veth and addresses in the edge.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Attachment {
    slot: u32,
    pub interface: Interface,
    pod: Option<PodInterfaces>,
}

impl Edge {
    /// Takes over the edge that an earlier process left, if `adopt` and there is one. Otherwise
    /// builds a new one, which the node does not forward until [`Self::connect_node`].
    pub(crate) fn open(settings: &EdgeSettings, adopt: bool) -> Result<Self, Error> {
        let dir = settings.dir;
        if settings.is_cni {
            return Self::open_for_pods(dir, settings.leaves_as_pod);
        }
        let adopted =
            if adopt { Self::adopt(dir).context("inspect the sandbox network")? } else { None };
        let Some((edge, name)) = adopted else {
            dismantle(dir)?;
            return Self::build(settings).inspect_err(|_| drop(dismantle(dir)));
        };
        if let SubnetChoice::Fixed(wanted) = settings.subnet
            && wanted != edge.subnet.0
        {
            let cause = format!("running sandboxes use {}; {CHANGE_CURE}", edge.subnet.0);
            return Err(io::Error::other(cause)).context("change [network] subnet");
        }
        if settings.mtu.is_some_and(|wanted| wanted != edge.mtu) {
            let cause = format!("running sandboxes use {}; {CHANGE_CURE}", edge.mtu);
            return Err(io::Error::other(cause)).context("change [network] mtu");
        }
        Ok(edge.with_uplink(name, settings))
    }

    /// Writes the node's firewall rules, and turns on forwarding.
    pub(crate) fn connect_node(&self) -> Result<(), Error> {
        self.uplink.as_ref().map_or(Ok(()), |uplink| uplink.connect())
    }

    /// Does now what the first attach would: removes the connection tracking entries that an
    /// earlier owner of the subnet left. Call it only if there is no sandbox to adopt.
    pub(crate) fn forget_earlier_flows(&self) -> Result<(), Error> {
        let swept = self.slots.lock().sweep_unused(self.subnet, None, |it| conntrack::flush(it));
        swept.context("forget the subnet's earlier flows")
    }

    /// The sandboxes' gateway and name server, and the source of the gateway's connections.
    pub(crate) fn edge_address(&self) -> Ipv4Addr {
        self.subnet.host(Subnet::EDGE).0
    }

    pub(crate) fn subnets(&self) -> [IpNet; 2] {
        [self.subnet.0.into(), self.subnet.v6().into()]
    }

    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.namespace.enter(work)
    }

    pub(crate) fn pins(&self) -> PathBuf {
        self.dir.join(PIN_DIR)
    }

    pub(crate) fn resets(&self) -> io::Result<ResetSender> {
        ResetSender::open(&self.namespace)
    }

    /// Gives `sandbox` a filtered link. It drops everything until the maps know its interface.
    pub(crate) fn attach(
        &self,
        id: &str,
        sandbox: OwnedFd,
        own_stack: Option<Vec<IpAddr>>,
        programs: &Mutex<Programs>,
    ) -> Result<Attachment, Error> {
        if self.uplink_ifindex.is_none() {
            return self.attach_pod(id, sandbox, own_stack, programs);
        }
        let slot = self.take_slot()?;
        let sandbox = Namespace::from(sandbox);
        let name = link_name(slot);
        let created = self.enter(Netlink::open).and_then(|edge| {
            edge.add_veth(&name, "eth0", &sandbox, self.mtu)?;
            Ok((self.attachment(slot, edge.link(&name)?.index), edge))
        });
        let (attachment, edge) = created
            .inspect_err(|_| self.slots.lock().release(slot))
            .context("create a veth pair")?;
        let configured = self.filter(Some(attachment), programs).and_then(|()| {
            self.configure_link(id, attachment, &edge, &sandbox)
                .context("configure the sandbox's link")
        });
        configured.inspect_err(|_| drop(self.detach(attachment, programs))).map(|()| attachment)
    }

    /// Attaches the current program to a sandbox's link, or with `None` to the uplink.
    pub(crate) fn filter(
        &self,
        attachment: Option<Attachment>,
        programs: &Mutex<Programs>,
    ) -> Result<(), Error> {
        match (attachment, self.uplink_ifindex) {
            (Some(attachment @ Attachment { pod: Some(pod), .. }), _) => {
                self.filter_pod(attachment, pod, programs)
            }
            (Some(Attachment { slot, interface, .. }), _) => self.attach_program(
                Direction::FromSandbox,
                &link_name(slot),
                interface.ifindex,
                programs,
            ),
            (None, Some(uplink)) => {
                self.attach_program(Direction::FromNode, UPLINK, uplink, programs)
            }
            (None, None) => Ok(()),
        }
    }

    /// Whether the sandbox's link has certainly gone.
    pub(crate) fn has_lost(&self, attachment: Attachment) -> bool {
        let link = self.enter(|| Netlink::open()?.link_at(attachment.interface.ifindex));
        matches!(link, Ok(None))
    }

    /// Attaches a program, and the bandwidth limit if there is one, to a link of the edge.
    fn attach_program(
        &self,
        direction: Direction,
        name: &str,
        ifindex: u32,
        programs: &Mutex<Programs>,
    ) -> Result<(), Error> {
        let attach = || {
            let mut programs = programs.lock();
            programs
                .attach(direction, name, &self.pin(ifindex))
                .and_then(|()| programs.throttle(name))
        };
        let throttle = self.enter(|| Ok(attach())).context("enter the edge namespace")??;
        if let Some(throttle) = throttle {
            self.throttles.lock().insert(ifindex, throttle);
        }
        Ok(())
    }

    /// For when another process limits the bandwidth.
    pub(crate) fn drop_throttles(&self) {
        self.throttles.lock().clear();
    }

    pub(crate) fn detach(
        &self,
        attachment: Attachment,
        programs: &Mutex<Programs>,
    ) -> Result<(), Error> {
        let ifindex = attachment.interface.ifindex;
        // The link goes before its pin, so that it never exists without its program.
        self.enter(Netlink::open)
            .and_then(|edge| edge.delete_link(ifindex))
            .context("delete a veth pair")?;
        ignore_not_found(fs::remove_file(self.pin(ifindex))).context("remove an eBPF pin")?;
        if let Some(pod) = attachment.pod {
            self.detach_pod(pod, programs)?;
        }
        self.throttles.lock().remove(&ifindex);
        self.slots.lock().release(attachment.slot);
        Ok(())
    }

    /// The attachments of the sandboxes that `keep` accepts. All other links and pins are removed.
    pub(crate) fn reclaim(
        &self,
        keep: impl Fn(&str) -> bool,
        programs: &Mutex<Programs>,
    ) -> Result<HashMap<String, Attachment>, Error> {
        match self.uplink_ifindex {
            Some(_) => self.reclaim_own(keep).context("remove stale links"),
            None => self.reclaim_pods(keep, programs),
        }
    }

    fn reclaim_own(&self, keep: impl Fn(&str) -> bool) -> io::Result<HashMap<String, Attachment>> {
        let edge = self.enter(Netlink::open)?;
        let mut attachments = HashMap::new();
        for link in edge.links()? {
            let Some(slot) = link.name.strip_prefix(LINK_PREFIX).and_then(|slot| slot.parse().ok())
            else {
                continue;
            };
            match link.alias.filter(|id| keep(id)) {
                Some(id) => {
                    self.slots.lock().reserve(slot);
                    attachments.insert(id, self.attachment(slot, link.index));
                }
                None => edge.delete_link(link.index)?,
            }
        }
        let live: Vec<u32> = attachments
            .values()
            .map(|attachment| attachment.interface.ifindex)
            .chain(self.uplink_ifindex)
            .collect();
        for pin in fs::read_dir(self.pins())? {
            let pin = pin?;
            if pin
                .file_name()
                .to_string_lossy()
                .parse()
                .is_ok_and(|ifindex| !live.contains(&ifindex))
            {
                fs::remove_file(pin.path())?;
            }
        }
        Ok(attachments)
    }

    fn adopt(dir: &Path) -> io::Result<Option<(Self, String)>> {
        let (Some(edge), Some(name)) =
            (Namespace::open(&dir.join(NAMESPACE_FILE)), uplink_name(dir))
        else {
            return Ok(None);
        };
        let node = Netlink::open()?;
        let Some(link) = node.find_link(&name)? else { return Ok(None) };
        let route = node.routes()?.into_iter().find(|route| route.link == Some(link.index));
        let Some(IpNet::V4(subnet)) = route.map(|route| route.destination) else { return Ok(None) };
        Ok(Some((Self::new(dir, edge, Subnet(subnet))?, name)))
    }

    fn build(settings: &EdgeSettings) -> Result<Self, Error> {
        let dir = settings.dir;
        let name = Uplink::random_name().context("name the uplink")?;
        // Write the name to disk before anything is created under it, so that a crash leaves
        // nothing untracked.
        (fs::create_dir_all(dir).and_then(|()| fs::write(dir.join(NAME_FILE), &name)))
            .context("write to the state directory")?;
        let edge = create_edge(dir)?;

        let node = Netlink::open().context("open a netlink socket")?;
        let uplink = || {
            node.add_veth(
                &name,
                UPLINK,
                &edge,
                settings.mtu.map_or_else(|| node::mtu(&node), Ok)?,
            )?;
            let uplink = node.link(&name)?;
            node.set_up(uplink.index, Some("sandgate"))?;
            Ok::<_, io::Error>(uplink)
        };
        let uplink = uplink().context("create the uplink (this needs CONFIG_VETH)")?;
        let subnet = settings.subnet.claim(&node, uplink.index).context("claim a subnet")?;
        let configure = || {
            // IPv6 does not run on a link whose MTU is under 1280.
            let ipv6 = uplink.mtu >= 1280 && node.addresses()?.iter().any(IpAddr::is_ipv6);
            if ipv6 {
                sysctl(&format!("ipv6/conf/{name}/disable_ipv6"), "0")?;
                node.add_route(subnet.v6().into(), uplink.index, Via::Link)?;
            }
            edge.enter(|| {
                configure_edge(subnet, ipv6)?;
                let inside = Netlink::open()?;
                inside.set_up(inside.link(UPLINK)?.index, None)
            })?;
            Self::new(dir, edge, subnet)
        };
        let edge = configure().context("configure the edge namespace")?;
        Ok(edge.with_uplink(name, settings))
    }

    fn new(dir: &Path, edge: Namespace, subnet: Subnet) -> io::Result<Self> {
        let inside = edge.enter(Netlink::open)?;
        let uplink = inside.link(UPLINK)?;
        let ipv6 = inside.addresses()?.iter().any(IpAddr::is_ipv6);
        let dir = dir.to_owned();
        let slots = Mutex::default();
        Ok(Self {
            dir,
            namespace: Arc::new(edge),
            leaves_as_pod: false,
            subnet,
            mtu: uplink.mtu,
            uplink_ifindex: Some(uplink.index),
            uplink: None,
            ipv6,
            slots,
            throttles: Mutex::default(),
        })
    }

    fn with_uplink(self, name: String, settings: &EdgeSettings) -> Self {
        let uplink = Uplink::new(name, settings.allow_internal.to_vec(), self.ipv6);
        Self { uplink: Some(uplink), ..self }
    }

    /// The lock is held throughout, so no address gains an owner during a sweep.
    fn take_slot(&self) -> Result<u32, Error> {
        let mut slots = self.slots.lock();
        let slot = slots.take(self.subnet).ok_or(Error::SubnetFull(self.subnet.0))?;
        let swept = slots.sweep_for(slot, self.subnet, |is_gone| conntrack::flush(is_gone));
        swept.inspect_err(|_| slots.release(slot)).context("forget the address's earlier flows")?;
        Ok(slot)
    }

    fn configure_link(
        &self,
        id: &str,
        attachment: Attachment,
        edge: &Netlink,
        sandbox: &Namespace,
    ) -> io::Result<()> {
        let inside = sandbox.enter(Netlink::open)?;
        let eth0 = inside.link("eth0")?.index;
        edge.set_up(attachment.interface.ifindex, Some(id))?;
        inside.set_up(LOOPBACK, None)?;
        inside.set_up(eth0, None)?;
        let [own, gateways] =
            [attachment.slot, Subnet::EDGE].map(|slot| hosts(self.subnet, slot, self.ipv6));
        for (address, gateway) in own.into_iter().zip(gateways) {
            inside.add_address(eth0, address)?;
            inside.add_route(default_route(address), eth0, Via::Gateway(gateway))?;
            // gVisor and Kata copy it. They would otherwise ask, and nothing answers.
            inside.add_neighbour(eth0, gateway)?;
            edge.add_route(address.into(), attachment.interface.ifindex, Via::Link)?;
        }
        Ok(())
    }

    fn attachment(&self, slot: u32, ifindex: u32) -> Attachment {
        let (v4, v6) = self.subnet.host(slot);
        Attachment { slot, interface: Interface { ifindex, v4, v6 }, pod: None }
    }

    fn pin(&self, ifindex: u32) -> PathBuf {
        self.pins().join(ifindex.to_string())
    }
}

/// Removes all that an edge with its state in `dir` put on the node, and then `dir`. Sandboxes
/// that are still attached lose their network.
pub fn dismantle(dir: &Path) -> Result<(), Error> {
    if let Some(name) = uplink_name(dir) {
        uplink::remove(&name)?;
    }
    for mounted in [NAMESPACE_FILE, PIN_DIR] {
        // This fails if nothing is mounted. Any other failure shows when the directory is removed.
        let _ = umount2(&dir.join(mounted), MntFlags::MNT_DETACH);
    }
    ignore_not_found(fs::remove_dir_all(dir)).context("remove the network's state")
}

/// Creates the namespace, and mounts the BPF file system for its pins.
fn create_edge(dir: &Path) -> Result<Namespace, Error> {
    let pins = dir.join(PIN_DIR);
    fs::create_dir_all(&pins).context("write to the state directory")?;
    mount(Some("bpf"), &pins, Some("bpf"), MsFlags::empty(), Some("mode=700"))
        .context("mount a BPF file system (this needs CONFIG_BPF_SYSCALL and CAP_SYS_ADMIN)")?;
    Namespace::create(&dir.join(NAMESPACE_FILE)).context("create a network namespace")
}

fn configure_edge(subnet: Subnet, ipv6: bool) -> io::Result<()> {
    let v6_sysctls = EDGE_SYSCTLS_V6.iter().filter(|_| ipv6);
    EDGE_SYSCTLS.iter().chain(v6_sysctls).try_for_each(|(key, value)| sysctl(key, value))?;
    let edge = Netlink::open()?;
    edge.set_up(LOOPBACK, None)?;

    for address in hosts(subnet, Subnet::EDGE, ipv6) {
        edge.add_address(LOOPBACK, address)?;
        // Every packet from a sandbox is delivered locally, even one for a neighbour. Only the
        // edge's own sockets are routed to a sandbox.
        edge.add_route(default_route(address), LOOPBACK, Via::Local)?;
        edge.route_own_packets_first(address)?;
    }
    Ok(())
}

fn hosts(subnet: Subnet, slot: u32, ipv6: bool) -> Vec<IpAddr> {
    let (v4, v6) = subnet.host(slot);
    [v4.into()].into_iter().chain(ipv6.then_some(v6.into())).collect()
}

/// The default route of `address`'s family.
fn default_route(address: IpAddr) -> IpNet {
    IpNet::new_assert(address, 0).trunc()
}

fn link_name(slot: u32) -> String {
    format!("{LINK_PREFIX}{slot}")
}

fn uplink_name(dir: &Path) -> Option<String> {
    fs::read_to_string(dir.join(NAME_FILE)).ok().filter(|name| !name.is_empty())
}
