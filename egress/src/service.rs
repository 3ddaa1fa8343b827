//! Starts the resolver and the lanes, and attaches sandboxes to them.

use std::{
    collections::HashMap,
    fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    num::NonZeroU32,
    os::fd::OwnedFd,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use arc_swap::ArcSwap;
use ipnet::IpNet;
use parking_lot::Mutex;
use sandgate_ebpf::{Datapath, Events, Links, LostEvents, PROXY_PORT, Table};
use sandgate_policies::{Cidr, Host, Node, Policy};
use socket2::SockRef;
use tokio::{
    net::{TcpSocket, TcpStream},
    runtime::Handle,
    sync::watch,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Authority, Context, Error, FlowSink, Grants, Lookup, Quota, Rules, Sandbox, SubnetChoice,
    Unenforceable, UpstreamProxy, checked,
    connections::Closing,
    dns,
    listen::{self, Registry},
    network::{self, Network, NodeWatch, Port, Resets, node::AddressWatch},
    outside::Outside,
    unblock,
};

const NAMES_DIR: &str = "names";
/// A pod's veth outlives its sandbox, and its pins must then be found and removed.
const SWEEP_PERIOD: Duration = Duration::from_secs(30);
const UNENFORCEABLE: &str = "the policy cannot be enforced";

/// Who makes the sandboxes' links.
#[derive(Debug, Clone, Default)]
pub enum Wiring {
    #[default]
    Own,
    /// Each namespace has one veth already, whose other end is on the node.
    Cni {
        /// The cluster's Services, pods and nodes. They are closed as private addresses are.
        cluster: watch::Receiver<Vec<IpNet>>,
    },
}

/// The addresses that a [`Node`] is made from, and that can change.
#[derive(Clone, PartialEq, Eq)]
struct Addresses {
    own: Vec<IpAddr>,
    cluster: Vec<IpNet>,
}

pub struct Settings {
    pub wiring: Wiring,
    /// A directory of its own, for pins and other state that lasts until a reboot.
    pub dir: PathBuf,
    pub subnet: SubnetChoice,
    /// Absent: that of the node's default route.
    pub mtu: Option<u32>,
    /// Empty: the node's resolvers.
    pub dns_upstreams: Vec<SocketAddr>,
    /// PEM certificates that origins may chain to, besides the node's roots.
    pub extra_roots: String,
    pub upstream_proxy: Option<UpstreamProxy>,
    /// Closed as the node's own addresses are.
    pub internal: Vec<Cidr>,
    pub allow_internal: Vec<Cidr>,
    pub quota: Quota,
    /// The runtimes that carry traffic, in turn. Empty: the caller's own.
    pub workers: Vec<Handle>,
}

/// The sandboxes that were taken over from an earlier process, by id.
pub type Adopted = HashMap<String, Arc<Sandbox>>;

pub struct Egress {
    settings: Settings,
    network: Network,
    datapath: Arc<Mutex<Datapath>>,
    links: Mutex<Links>,
    resets: Arc<Resets>,
    lost_events: LostEvents,
    node: ArcSwap<Node>,
    outside: Arc<Outside>,
    registry: Arc<Registry>,
    sink: Arc<dyn FlowSink>,
    stop: CancellationToken,
    tasks: TaskTracker,
}

impl Egress {
    /// `survivors` are the sandboxes that an earlier process left running, with their policies.
    /// Those whose link still exists are taken over and returned. Any other link is removed.
    pub async fn start(
        settings: Settings,
        authority: Arc<Authority>,
        survivors: HashMap<String, Grants>,
        sink: Arc<dyn FlowSink>,
    ) -> Result<(Arc<Self>, Adopted), Error> {
        // Opened before the addresses are read, so that no change falls between the two.
        let watch = AddressWatch::open().context("watch the node's addresses")?;
        unblock(move || {
            let (dir, fresh) =
                (settings.dir.clone(), survivors.is_empty() && !settings.wiring.is_cni());
            let started = Self::assemble(settings, authority, survivors, sink, watch);
            if started.is_err() && fresh {
                let _ = network::dismantle(&dir);
            }
            started
        })
        .await
    }

    /// The sandboxes' name server, and the address that [`Self::dial`] connects from.
    pub fn edge_address(&self) -> Ipv4Addr {
        self.network.edge_address()
    }

    /// Which addresses are closed on this node at present.
    pub fn node(&self) -> Arc<Node> {
        self.node.load_full()
    }

    /// How many of the kernel's verdicts went unrecorded.
    pub fn lost_events(&self) -> LostEvents {
        self.lost_events.clone()
    }

    pub async fn compile(self: &Arc<Self>, grants: Grants) -> Result<Rules, Unenforceable> {
        let egress = self.clone();
        unblock(move || egress.compile_now(grants)).await
    }

    /// Connects the network namespace `namespace`, under `rules` from its first packet on.
    pub async fn attach(
        self: &Arc<Self>,
        id: &str,
        namespace: OwnedFd,
        rules: Rules,
    ) -> Result<Arc<Sandbox>, Error> {
        let (egress, id) = (self.clone(), id.to_owned());
        unblock(move || {
            let port = egress.network.plug(&id, namespace, &egress.links)?;
            let sandbox = egress.register(&id, port);
            match egress.enforce(&sandbox, rules) {
                Ok(_) => Ok(sandbox),
                Err(error) => egress.unregister(&sandbox).and(Err(error)),
            }
        })
        .await
    }

    /// Replaces the sandbox's rules, and resets the connections that they no longer allow.
    pub async fn apply(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        rules: Rules,
    ) -> Result<(), Error> {
        let (egress, changed) = (self.clone(), sandbox.clone());
        unblock(move || egress.enforce(&changed, rules)).await?.wait().await;
        sandbox.pool.clear();
        Ok(())
    }

    /// Removes the sandbox's link, map entries and connections. It may be called again if it fails.
    pub async fn detach(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<(), Error> {
        let (egress, sandbox) = (self.clone(), sandbox.clone());
        unblock(move || egress.unregister(&sandbox)).await?.wait().await;
        Ok(())
    }

    /// Where the web lanes would take `sandbox` for `host`. No policy applies. Empty if not known.
    pub async fn addresses_of(
        &self,
        sandbox: &Sandbox,
        host: &Host,
        lookup: Lookup,
    ) -> Vec<IpAddr> {
        dns::addresses_of(sandbox, &self.outside.resolver, host, lookup).await
    }

    /// Connects to a port of the sandbox. This is the only way in.
    pub async fn dial(&self, sandbox: &Sandbox, port: u16) -> io::Result<TcpStream> {
        let socket = self.network.in_edge(TcpSocket::new_v4)?;
        // Tied to the link, so that it cannot reach the next owner of the address.
        SockRef::from(&socket)
            .bind_device_by_index_v4(NonZeroU32::new(sandbox.port.interface.ifindex))?;
        socket.set_nodelay(true)?;
        socket.connect((sandbox.address(), port).into()).await
    }

    /// Stops serving, after recording the kernel's last verdicts. Sandboxes that remain stay
    /// filtered by the pinned programs. If none remains, the whole network is removed.
    pub async fn stop(&self) -> Result<(), Error> {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        // A pod can outlive its sandbox, and only its pins keep it closed.
        let has_pods = || self.network.sweep().map_or(true, |veths| !veths.is_empty());
        if !self.registry.load().is_empty() || self.settings.wiring.is_cni() && has_pods() {
            return Ok(());
        }
        let dir = self.settings.dir.clone();
        unblock(move || network::dismantle(&dir)).await
    }

    fn assemble(
        settings: Settings,
        authority: Arc<Authority>,
        mut survivors: HashMap<String, Grants>,
        sink: Arc<dyn FlowSink>,
        watch: AddressWatch,
    ) -> Result<(Arc<Self>, Adopted), Error> {
        // Opened before the node is set up, so that no change falls between the two.
        let node_watch = (!settings.wiring.is_cni()).then(NodeWatch::open).transpose();
        let node_watch = node_watch.context("watch the node's links and firewall")?;
        let network = Network::open(&settings, !survivors.is_empty())?;

        let addresses = Addresses::read(&settings.wiring)?;
        let (datapath, links, events) = sandgate_ebpf::load(
            network.uplink_ifindex,
            settings.quota.into(),
            Some(&network.pins()),
        )?;
        let links = Mutex::new(links);
        let ports = network.reclaim(|id| survivors.contains_key(id), &links)?;
        prune_journals(&settings, &ports).context("write to the state directory")?;
        let resets = network.resets().context("open a raw socket (this needs CAP_NET_RAW)")?;
        let egress = Arc::new(Self {
            node: ArcSwap::new(describe_node(&settings, &network, &addresses)),
            outside: Arc::new(Outside::new(&settings).context("set up the resolver")?),
            settings,
            network,
            datapath: Arc::new(Mutex::new(datapath)),
            links,
            resets: Arc::new(resets),
            lost_events: events.lost(),
            registry: Arc::default(),
            sink,
            stop: CancellationToken::new(),
            tasks: TaskTracker::new(),
        });

        // Each link moves to the new program only once the new maps hold its policy.
        let mut adopted = HashMap::new();
        for (id, port) in ports {
            // Its files may have changed. It is then closed, and the others are not held up.
            let rules =
                egress.compile_now(survivors.remove(&id).unwrap_or_default()).or_else(|error| {
                    tracing::warn!(sandbox = id, "denying everything: {error}");
                    egress.compile_now(Grants::closed(UNENFORCEABLE))
                })?;
            let sandbox = egress.register(&id, port);
            let _none_open = egress.enforce(&sandbox, rules)?;
            egress.network.filter(Some(port), &egress.links)?;
            adopted.insert(id, sandbox);
        }
        egress.network.filter(None, &egress.links)?;
        egress.datapath.lock().prune();
        egress.listen(&authority).context("listen in the edge namespace")?;
        egress.follow_events(events);
        egress.spawn(egress.clone().follow_addresses(watch, addresses));
        if let Some((uplink, watch)) = egress.network.uplink.clone().zip(node_watch) {
            egress.spawn(uplink.follow(watch));
        }
        if egress.settings.wiring.is_cni() {
            egress.spawn(egress.clone().sweep());
        }
        Ok((egress, adopted))
    }

    async fn sweep(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SWEEP_PERIOD).await;
            let egress = self.clone();
            if let Err(error) = unblock(move || egress.network.sweep()).await {
                tracing::warn!("cannot remove the pins of pods that have gone: {error}");
            }
        }
    }

    fn listen(&self, authority: &Arc<Authority>) -> io::Result<()> {
        let outside = &self.outside;
        let mut workers = self.settings.workers.clone();
        if workers.is_empty() {
            workers.push(Handle::current());
        }
        let v4 = (IpAddr::from(Ipv4Addr::UNSPECIFIED), IpAddr::from(Ipv4Addr::LOCALHOST));
        let v6 = (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into());
        for (any, loopback) in [v4].into_iter().chain(self.network.ipv6.then_some(v6)) {
            let (udp, tcp, proxy) = self.network.in_edge(|| {
                // A socket is polled by the runtime that opened it.
                let _first = workers[0].enter();
                let dns = SocketAddr::new(any, 53);
                Ok((
                    dns::datagram_socket(dns)?,
                    listen::listener(dns)?,
                    listen::listener((loopback, PROXY_PORT).into())?,
                ))
            })?;
            let _first = workers[0].enter();
            self.spawn(dns::serve_udp(udp, self.registry.clone(), outside.clone()));
            self.spawn(dns::serve_tcp(tcp, self.registry.clone(), outside.clone()));
            self.spawn(checked::serve(
                proxy,
                self.registry.clone(),
                outside.clone(),
                authority.clone(),
                workers.clone(),
            ));
        }
        Ok(())
    }

    fn follow_events(&self, events: Events) {
        let (registry, stop) = (self.registry.clone(), self.stop.clone());
        self.tasks.spawn(async move {
            let observe = |event: sandgate_ebpf::Event| {
                if let Some(sandbox) = registry.load().get(&event.ifindex) {
                    sandbox.observe(event);
                }
            };
            if let Err(error) = events.follow(stop.cancelled(), observe).await {
                tracing::error!("the kernel's verdicts are no longer recorded: {error}");
            }
        });
    }

    /// An address that the node or its cluster gains is closed to every sandbox from then on.
    async fn follow_addresses(self: Arc<Self>, mut watch: AddressWatch, mut known: Addresses) {
        let mut wiring = self.settings.wiring.clone();
        loop {
            tokio::select! {
                () = watch.changed() => {}
                () = wiring.cluster_changed() => {}
            }
            loop {
                let (egress, before) = (self.clone(), known.clone());
                match unblock(move || egress.refresh_node(&before)).await {
                    Ok(addresses) => break known = addresses,
                    Err(error) => {
                        tracing::error!("cannot follow a change of the node's addresses: {error}")
                    }
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }

    fn compile_now(&self, grants: Grants) -> Result<Rules, Unenforceable> {
        Rules::compile(grants, self.node.load_full(), self.settings.upstream_proxy.is_some())
    }

    /// Tries every sandbox, so that the failure of one leaves no other open.
    fn refresh_node(&self, known: &Addresses) -> Result<Addresses, Error> {
        let addresses = Addresses::read(&self.settings.wiring)?;
        if addresses == *known {
            return Ok(addresses);
        }
        self.node.store(describe_node(&self.settings, &self.network, &addresses));
        let refresh = |sandbox: &Arc<Sandbox>| {
            let next = |current: &Policy| {
                self.on_this_node(current).or_else(|error| {
                    tracing::warn!(sandbox = sandbox.id, "denying everything: {error}");
                    let closed = self.compile_now(Grants::closed(UNENFORCEABLE))?;
                    Ok((closed.policy, closed.table))
                })
            };
            sandbox.enforce(None, next).map(drop)
        };
        self.registry.load_full().values().map(refresh).fold(Ok(()), Result::and)?;
        Ok(addresses)
    }

    fn enforce(&self, sandbox: &Sandbox, rules: Rules) -> Result<Closing, Error> {
        sandbox.enforce(Some(rules.vault), |_| {
            let is_current = Arc::ptr_eq(&rules.node, &self.node.load());
            if is_current {
                Ok((rules.policy, rules.table))
            } else {
                self.on_this_node(&rules.policy)
            }
        })
    }

    fn on_this_node(&self, policy: &Policy) -> Result<(Policy, Table), Error> {
        let policy = policy.on(self.node.load_full());
        let table = Table::compile(&policy).map_err(Unenforceable::from)?;
        Ok((policy, table))
    }

    fn register(&self, id: &str, port: Port) -> Arc<Sandbox> {
        let journal = self.settings.dir.join(NAMES_DIR).join(id);
        let (datapath, resets, sink) =
            (self.datapath.clone(), self.resets.clone(), self.sink.clone());
        let sandbox =
            Arc::new(Sandbox::new(id, port, journal, self.settings.quota, datapath, resets, sink));
        self.registry.rcu(|all| {
            let mut all = (**all).clone();
            all.insert(port.interface.ifindex, sandbox.clone());
            all
        });
        sandbox
    }

    fn unregister(&self, sandbox: &Sandbox) -> Result<Closing, Error> {
        let closing = sandbox.retire();
        self.network.unplug(sandbox.port, &self.links)?;
        self.registry.rcu(|all| {
            let mut all = (**all).clone();
            all.remove(&sandbox.port.interface.ifindex);
            all
        });
        Ok(closing)
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stop.clone().run_until_cancelled_owned(task));
    }
}

impl Wiring {
    pub(crate) fn is_cni(&self) -> bool {
        matches!(self, Self::Cni { .. })
    }

    async fn cluster_changed(&mut self) {
        if let Self::Cni { cluster } = self
            && cluster.changed().await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }
}

impl Addresses {
    fn read(wiring: &Wiring) -> Result<Self, Error> {
        let own = network::node::addresses().context("read the node's addresses")?;
        let cluster = match wiring {
            Wiring::Own => Vec::new(),
            Wiring::Cni { cluster } => cluster.borrow().clone(),
        };
        Ok(Self { own, cluster })
    }
}

fn describe_node(settings: &Settings, network: &Network, addresses: &Addresses) -> Arc<Node> {
    let own = addresses.own.iter().map(|address| (*address).into()).chain(network.subnets());
    let listed = settings.internal.iter().map(|cidr| cidr.net());
    let node = Node::new(own.chain(listed), &settings.allow_internal);
    Arc::new(node.with_private(&addresses.cluster))
}

fn prune_journals(settings: &Settings, keep: &HashMap<String, Port>) -> io::Result<()> {
    let dir = settings.dir.join(NAMES_DIR);
    fs::create_dir_all(&dir)?;
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if !keep.contains_key(entry.file_name().to_string_lossy().as_ref()) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
