//! Pods, whose veth a CNI has made. Each gets a second veth from the node into the edge, its
//! shadow, so that all beyond the first program works as it does for a link of our own.
//!
//! The node's addresses, routes, firewall and settings are left alone.

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    net::{IpAddr, Ipv4Addr},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::Arc,
};

use ipnet::Ipv4Net;
use parking_lot::Mutex;
use sandgate_ebpf::{Direction, Interface, LANE_PORTS, PodInterfaces, Programs, is_program_loaded};

use super::{
    Attachment, Edge, LINK_PREFIX, NAMESPACE_FILE, PIN_DIR, PodSource, configure_edge, create_edge,
    default_route, ignore_not_found, link_name,
    namespace::{Namespace, sysctl},
    netlink::{LOOPBACK, Link, Netlink, Via},
    subnet::Subnet,
};
use crate::error::{Context, Error};

/// Where the gateway's connections come from, in every pod. bpf/pod.h has it too.
pub const POD_EDGE_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 1);
/// This subnet is routed nowhere. It holds the edge's address, and numbers the shadow veths.
const SUBNET: Subnet = Subnet(Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16));
const SHADOW_PREFIX: &str = "sgshadow";
/// Written last, so that an edge which a crash left half made is made again.
const READY_FILE: &str = "ready";

/// A pin is named after the index of the CNI's veth on the node, and stays for as long as that does.
const VETH_PIN_PREFIX: &str = "veth-";
const FROM_POD_PIN: &str = "from";
const TO_POD_PIN: &str = "inside";
const TOWARD_POD_PIN: &str = "toward";
/// The pin of release 0.1's inbound filter, on the node's end. A pod that survives an upgrade still
/// has it, with maps that nothing updates, so it is removed once the pod has the current filter.
const RETIRED_PIN: &str = "to";

/// Cilium keeps this loaded only with endpoint routes. It undoes a Service's NAT on the node's end of
/// the veth, after our program there has run. The kernel has cut the name to 15 bytes.
const CILIUM_ENDPOINT_PROGRAM: &str = "cil_to_containe";

/// A pod's network interface, as its CNI has configured it.
struct CniInterface {
    /// The node's end.
    veth: Link,
    /// The name of the pod's end.
    name: String,
    hardware: [u8; 6],
    mtu: u32,
    addresses: Vec<IpAddr>,
    /// Whether its own stack reads the link that way, as gVisor does, and not through a tap device.
    has_packet_socket: bool,
}

impl Edge {
    /// The edge of an earlier process is always kept, since its pins are all that filters a pod.
    pub(super) fn open_for_pods(dir: &Path, leaves_as_pod: bool) -> Result<Self, Error> {
        let ipv6 = Path::new("/proc/sys/net/ipv6").exists();
        let whole =
            Namespace::open(&dir.join(NAMESPACE_FILE)).filter(|_| dir.join(READY_FILE).exists());
        let edge = match whole {
            Some(edge) => edge,
            None => {
                super::dismantle(dir)?;
                let edge = create_edge(dir)?;
                let configured = edge.enter(|| configure_edge(SUBNET, ipv6));
                configured
                    .and_then(|()| fs::write(dir.join(READY_FILE), ""))
                    .context("configure the edge namespace")?;
                edge
            }
        };
        let ports = format!("{}\t{}", LANE_PORTS.start(), LANE_PORTS.end());
        let limited = edge.enter(|| sysctl("ipv4/ip_local_port_range", &ports));
        limited.context("configure the edge namespace")?;
        let dir = dir.to_owned();
        let slots = Mutex::default();
        let throttles = Mutex::default();
        Ok(Self {
            dir,
            namespace: Arc::new(edge),
            leaves_as_pod,
            subnet: SUBNET,
            mtu: 0,
            uplink_ifindex: None,
            uplink: None,
            ipv6,
            slots,
            throttles,
        })
    }

    /// `None` if the sandbox's connections leave from the node.
    pub(crate) fn source_of(&self, attachment: Attachment) -> Option<PodSource> {
        let Interface { ifindex, v4, v6 } = attachment.interface;
        let v6 = Some(v6).filter(|v6| !SUBNET.v6().contains(v6));
        self.leaves_as_pod.then(|| PodSource { edge: self.namespace.clone(), ifindex, v4, v6 })
    }

    /// The pod drops everything from the first step on, until the maps know its interface.
    pub(super) fn attach_pod(
        &self,
        id: &str,
        pod: OwnedFd,
        own_stack: Option<Vec<IpAddr>>,
        programs: &Mutex<Programs>,
    ) -> Result<Attachment, Error> {
        let node = Netlink::open().context("open a netlink socket")?;
        let pod = Namespace::from(pod);
        let found = CniInterface::of(&pod, own_stack, &node).context("filter the pod")?;
        self.check_way_out(&found.veth, found.has_packet_socket)?;
        self.sweep().context("remove the pins of pods that have gone")?;
        let outbound = self.veth_pin(found.veth.index, FROM_POD_PIN);
        programs.lock().attach(Direction::FromPod, &found.veth.name, &outbound)?;
        self.filter_inbound(found.veth.index, &pod, &found.name, programs)?;
        if found.has_packet_socket {
            let pin = self.veth_pin(found.veth.index, TOWARD_POD_PIN);
            programs.lock().attach(Direction::TowardPod, &found.veth.name, &pin)?;
        }

        let slot = self.slots.lock().take(SUBNET).ok_or(Error::SubnetFull(SUBNET.0))?;
        let attachment =
            self.add_shadow(slot, &found, &node).context("connect the pod to the edge");
        let attachment = attachment.inspect_err(|_| self.slots.lock().release(slot))?;
        let connected = attachment.pod.map(|pod| self.connect_pod(attachment, pod, programs));
        let configured = connected.transpose().and_then(|_| {
            self.configure_shadow(id, attachment, &found, &node)
                .context("connect the pod to the edge")
        });
        configured.inspect_err(|_| drop(self.detach(attachment, programs))).map(|()| attachment)
    }

    /// Fails if replies to the connections that leave in the pod's name would not come back.
    fn check_way_out(&self, veth: &Link, has_packet_socket: bool) -> Result<(), Error> {
        let cause = if !self.leaves_as_pod {
            return Ok(());
        } else if veth.is_switched {
            "its veth is a port of a switch such as Open vSwitch, whose gateway is not known"
        } else if has_packet_socket && is_program_loaded(CILIUM_ENDPOINT_PROGRAM) {
            "under Cilium's endpoint routes, a Service's replies cannot be taken before gVisor's"
        } else {
            return Ok(());
        };
        let error = io::Error::other(format!("{cause}; set [kubernetes] egress_source = \"node\""));
        Err(error).context("connect in the pod's name")
    }

    /// The programs on the CNI's veth come last, so that a restart switches over to a whole path.
    pub(super) fn filter_pod(
        &self,
        attachment: Attachment,
        pod: PodInterfaces,
        programs: &Mutex<Programs>,
    ) -> Result<(), Error> {
        self.connect_pod(attachment, pod, programs)?;
        self.route_outward(attachment).context("connect the pod to the edge")?;
        self.switch_veth(pod.veth, programs)
    }

    /// Attaches the programs to both ends of the pod's shadow.
    fn connect_pod(
        &self,
        attachment: Attachment,
        pod: PodInterfaces,
        programs: &Mutex<Programs>,
    ) -> Result<(), Error> {
        programs.lock().insert_pod(pod)?;
        self.attach_program(
            Direction::IntoEdge,
            &link_name(attachment.slot),
            pod.sandbox,
            programs,
        )?;
        programs.lock().attach(
            Direction::OutOfEdge,
            &shadow_name(attachment.slot),
            &self.shadow_pin(pod.sandbox),
        )?;
        Ok(())
    }

    /// The CNI's veth keeps its programs, which drop everything, until it has gone.
    pub(super) fn detach_pod(
        &self,
        pod: PodInterfaces,
        programs: &Mutex<Programs>,
    ) -> Result<(), Error> {
        programs.lock().remove_pod(pod)?;
        ignore_not_found(fs::remove_file(self.shadow_pin(pod.sandbox)))
            .context("remove an eBPF pin")
    }

    /// The attachments of the pods that `keep` accepts. Every other pod drops all traffic.
    pub(super) fn reclaim_pods(
        &self,
        keep: impl Fn(&str) -> bool,
        programs: &Mutex<Programs>,
    ) -> Result<HashMap<String, Attachment>, Error> {
        let veths = self.sweep().context("remove the pins of pods that have gone")?;
        let find = || {
            let node = Netlink::open()?;
            let edge = self.enter(Netlink::open)?;
            let mut attachments = HashMap::new();
            for link in edge.links()?.into_iter().filter(|link| link.name.starts_with(LINK_PREFIX))
            {
                let known = read_alias(&link, &node).filter(|(id, attachment)| {
                    keep(id) && attachment.pod.is_some_and(|pod| veths.contains(&pod.veth))
                });
                let Some((id, attachment)) = known else {
                    edge.delete_link(link.index)?;
                    ignore_not_found(fs::remove_file(self.pin(link.index)))?;
                    ignore_not_found(fs::remove_file(self.shadow_pin(link.index)))?;
                    continue;
                };
                self.slots.lock().reserve(attachment.slot);
                attachments.insert(id, attachment);
            }
            Ok::<_, io::Error>(attachments)
        };
        let attachments = find().context("remove stale links")?;
        let is_kept = |veth: &u32| {
            attachments
                .values()
                .any(|attachment| attachment.pod.is_some_and(|pod| pod.veth == *veth))
        };
        veths
            .iter()
            .filter(|veth| !is_kept(veth))
            .try_for_each(|veth| self.switch_veth(*veth, programs))?;
        Ok(attachments)
    }

    /// Removes the pins of veths that have gone, and returns the others.
    pub(crate) fn sweep(&self) -> io::Result<Vec<u32>> {
        let mut pins = Vec::new();
        for pin in fs::read_dir(self.dir.join(PIN_DIR))? {
            let pin = pin?;
            pins.extend(veth_of(&pin.file_name().to_string_lossy()).map(|veth| (veth, pin.path())));
        }
        // Look up each link by itself, since a dump can miss one while others are added or removed.
        let node = Netlink::open()?;
        let mut live = Vec::new();
        for (veth, pin) in pins {
            match live.contains(&veth) || node.link_at(veth)?.is_some() {
                true => live.push(veth),
                false => ignore_not_found(fs::remove_file(pin))?,
            }
        }
        live.sort_unstable();
        live.dedup();
        Ok(live)
    }

    /// `name` is that of the other end of `veth`, in `pod`.
    fn filter_inbound(
        &self,
        veth: u32,
        pod: &Namespace,
        name: &str,
        programs: &Mutex<Programs>,
    ) -> Result<(), Error> {
        let pin = self.veth_pin(veth, TO_POD_PIN);
        let attached = pod.enter(|| Ok(programs.lock().attach(Direction::ToPod, name, &pin)));
        attached.context("enter the pod's network namespace")??;
        ignore_not_found(fs::remove_file(self.veth_pin(veth, RETIRED_PIN)))
            .context("remove an eBPF pin")
    }

    /// Moves both ends of the veth to this process's programs, which drop what they do not know.
    fn switch_veth(&self, veth: u32, programs: &Mutex<Programs>) -> Result<(), Error> {
        let node = Netlink::open().context("open a netlink socket")?;
        let find = || node.link_at(veth).context("find a pod's veth");
        let Some(link) = find()? else { return Ok(()) };
        self.check_way_out(&link, false)?;
        let switch = || {
            let outbound = self.veth_pin(veth, FROM_POD_PIN);
            programs.lock().attach(Direction::FromPod, &link.name, &outbound)?;
            let toward = self.veth_pin(veth, TOWARD_POD_PIN);
            if toward.exists() {
                programs.lock().attach(Direction::TowardPod, &link.name, &toward)?;
            }
            if programs.lock().switch(Direction::ToPod, &self.veth_pin(veth, TO_POD_PIN))? {
                return Ok(());
            }
            match other_end(&link, &node).context("find the pod's network namespace")? {
                Some((pod, name)) => self.filter_inbound(veth, &pod, &name, programs),
                None => Ok(()),
            }
        };
        // The CNI may have removed it meanwhile.
        switch().or_else(|error| find()?.map_or(Ok(()), |_| Err(error)))
    }

    fn add_shadow(
        &self,
        slot: u32,
        found: &CniInterface,
        node: &Netlink,
    ) -> io::Result<Attachment> {
        let name = shadow_name(slot);
        node.add_veth(&name, &link_name(slot), &self.namespace, found.mtu)?;
        let shadow = node.link(&name)?;
        let (mut v4, mut v6) = SUBNET.host(slot);
        for address in &found.addresses {
            match *address {
                IpAddr::V4(own) => v4 = own,
                IpAddr::V6(own) => v6 = own,
            }
        }
        let (sandbox, edge) = shadow.peer.ok_or(io::ErrorKind::InvalidData)?;
        let pod = PodInterfaces {
            veth: found.veth.index,
            shadow: shadow.index,
            sandbox,
            edge,
            hardware: found.hardware,
            node_hardware: found.veth.hardware[..].try_into().map_err(io::Error::other)?,
        };
        Ok(Attachment { slot, interface: Interface { ifindex: sandbox, v4, v6 }, pod: Some(pod) })
    }

    fn configure_shadow(
        &self,
        id: &str,
        attachment: Attachment,
        found: &CniInterface,
        node: &Netlink,
    ) -> io::Result<()> {
        let edge = self.enter(Netlink::open)?;
        let name = shadow_name(attachment.slot);
        if self.ipv6 {
            sysctl(&format!("ipv6/conf/{name}/disable_ipv6"), "1")?;
        }
        let Interface { ifindex, v4, v6 } = attachment.interface;
        let hardware = data_encoding::HEXLOWER.encode(&found.hardware);
        edge.set_up(ifindex, Some(&format!("{id} {} {hardware} {v4} {v6}", found.veth.index)))?;
        node.set_up(node.link(&name)?.index, Some("sandgate"))?;
        found
            .addresses
            .iter()
            .try_for_each(|address| edge.add_route((*address).into(), ifindex, Via::Link))?;
        self.route_outward(attachment)
    }

    /// Gives the sockets of [`Self::source_of`] their routes, unless they have them.
    fn route_outward(&self, attachment: Attachment) -> io::Result<()> {
        let Some(PodSource { ifindex, v4, v6, .. }) = self.source_of(attachment) else {
            return Ok(());
        };
        let edge = self.enter(Netlink::open)?;
        for own in [IpAddr::V4(v4)].into_iter().chain(v6.map(IpAddr::V6)) {
            match edge.add_route(default_route(own), ifindex, Via::BoundGateway(own)) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                added => added?,
            }
        }
        Ok(())
    }

    fn veth_pin(&self, veth: u32, which: &str) -> PathBuf {
        self.dir.join(PIN_DIR).join(format!("{VETH_PIN_PREFIX}{veth}-{which}"))
    }

    fn shadow_pin(&self, sandbox: u32) -> PathBuf {
        self.dir.join(PIN_DIR).join(format!("shadow-{sandbox}"))
    }
}

impl CniInterface {
    fn of(pod: &Namespace, own_stack: Option<Vec<IpAddr>>, node: &Netlink) -> io::Result<Self> {
        let refuse = |cause: &str| Err(io::Error::other(cause.to_owned()));
        let inside = pod.enter(Netlink::open)?;
        let links = inside.links()?;
        let has_packet_socket = own_stack.is_some() && !links.iter().any(|link| link.is_tap);
        // Tunnel modules put a link of theirs, which is down, in every namespace.
        let links = links
            .into_iter()
            .filter(|link| link.index != LOOPBACK && (link.is_up || link.peer.is_some()))
            // A virtual machine's tap device leads nowhere but to the veth.
            .filter(|link| !(link.is_tap && own_stack.is_some()));
        let own = match <[Link; 1]>::try_from(Vec::from_iter(links)) {
            Ok([own]) if own.is_veth => own,
            Err(links) if !links.is_empty() => {
                return refuse("it has several links, and only one veth can be filtered");
            }
            _ => return refuse("its link is not a veth, so the node has no end of it"),
        };
        let peer = own.peer.map_or(Ok(None), |(index, _)| node.link_at(index))?;
        let namespace = node.namespace_id(pod)?;
        let is_its_end = |veth: &Link| {
            veth.is_veth && namespace.is_some_and(|id| veth.peer == Some((own.index, id)))
        };
        let Some(veth) = peer.filter(is_its_end) else {
            return refuse("the other end of its veth is not on the node");
        };

        let mut addresses = own_stack.map_or_else(|| inside.addresses(), Ok)?;
        addresses.retain(|address| !address.is_loopback());
        let count = |is_v4| addresses.iter().filter(|address| address.is_ipv4() == is_v4).count();
        if count(true) != 1 || count(false) > 1 {
            return refuse("it needs one IPv4 address, and may have one IPv6 address");
        }
        let hardware = own.hardware.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
        Ok(Self { veth, name: own.name, hardware, mtu: own.mtu, addresses, has_packet_socket })
    }
}

/// The namespace and the name of the other end of the node's `veth`, unless no process is left there.
fn other_end(veth: &Link, node: &Netlink) -> io::Result<Option<(Namespace, String)>> {
    let Some((index, id)) = veth.peer else { return Ok(None) };
    let mut seen = HashSet::new();
    for process in fs::read_dir("/proc")? {
        let path = process?.path().join("ns/net");
        if let Ok(identity) = fs::read_link(&path)
            && !seen.contains(&identity)
            && let Some(namespace) = Namespace::open(&path)
            && seen.insert(identity)
            && node.namespace_id(&namespace)? == Some(id)
        {
            let end = namespace.enter(Netlink::open)?.link_at(index)?;
            return Ok(end.map(|end| (namespace, end.name)));
        }
    }
    Ok(None)
}

/// The id and the attachment that [`Edge::configure_shadow`] stored in the alias of a link of the
/// edge.
fn read_alias(link: &Link, node: &Netlink) -> Option<(String, Attachment)> {
    let slot = link.name.strip_prefix(LINK_PREFIX)?.parse().ok()?;
    let [id, veth, hardware, v4, v6] = Vec::from_iter(link.alias.as_ref()?.split(' '))[..] else {
        return None;
    };
    let shadow = node.link(&shadow_name(slot)).ok()?;
    let veth = veth.parse().ok()?;
    let pod = PodInterfaces {
        veth,
        node_hardware: node.link_at(veth).ok()??.hardware.try_into().ok()?,
        shadow: shadow.index,
        sandbox: link.index,
        edge: shadow.peer?.1,
        hardware: data_encoding::HEXLOWER.decode(hardware.as_bytes()).ok()?.try_into().ok()?,
    };
    let interface = Interface { ifindex: link.index, v4: v4.parse().ok()?, v6: v6.parse().ok()? };
    Some((id.to_owned(), Attachment { slot, interface, pod: Some(pod) }))
}

fn veth_of(pin: &str) -> Option<u32> {
    pin.strip_prefix(VETH_PIN_PREFIX)?.split('-').next()?.parse().ok()
}

fn shadow_name(slot: u32) -> String {
    format!("{SHADOW_PREFIX}{slot}")
}
