//! Builds the edge, adopts the sandboxes of an earlier process, and starts the background tasks.

use std::{
    collections::HashMap, fs, io, net::Ipv4Addr, os::fd::OwnedFd, sync::Arc, thread, time::Duration,
};

use arc_swap::ArcSwap;
use futures_util::future::{BoxFuture, OptionFuture};
use parking_lot::Mutex;
use sandgate_ebpf::{Datapath, Events, Programs};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Adopted, Egress, NAMES_DIR, UNENFORCEABLE,
    addresses::{Addresses, describe_node},
    groups::Rosters,
    listen::EdgeSockets,
};
use crate::{
    approvals::Questions,
    blocking::{join, run_blocking},
    edge::{self, AddressWatch, Attachment, Edge, NodeWatch},
    error::{Context, Error},
    flowlog::FlowSink,
    sandbox::{Grants, Kernel},
    secrets::{CertificateAuthority, Issuers},
    settings::{Settings, Wiring},
    shares::{Resource, Shares},
};

/// A pod's veth outlives its sandbox, and its pins must then be found and removed.
const SWEEP_PERIOD: Duration = Duration::from_secs(30);

/// Resolves to what [`Egress::release_sockets`] returns in the process that is serving the edge.
pub type InheritedSockets = BoxFuture<'static, io::Result<Vec<OwnedFd>>>;

/// An [`Egress`] that has only its edge. That has its address, so a sandbox can be made during
/// [`Self::finish`].
pub struct Starting {
    settings: Settings,
    survivors: HashMap<String, Grants>,
    edge: Edge,
    watch: AddressWatch,
    node_watch: Option<NodeWatch>,
    /// Whether the edge is our own, has no sandbox, and is not being served by another process.
    is_fresh: bool,
}

impl Starting {
    /// `survivors` are the sandboxes that an earlier process left running, with their policies.
    pub async fn open(
        settings: Settings,
        survivors: HashMap<String, Grants>,
    ) -> Result<Self, Error> {
        let is_fresh = survivors.is_empty() && !settings.wiring.is_cni();
        Self::with_edge(settings, survivors, is_fresh).await
    }

    /// As [`Self::open`], while the earlier process still serves the edge.
    pub async fn inheriting(
        settings: Settings,
        survivors: HashMap<String, Grants>,
    ) -> Result<Self, Error> {
        Self::with_edge(settings, survivors, false).await
    }

    async fn with_edge(
        settings: Settings,
        survivors: HashMap<String, Grants>,
        is_fresh: bool,
    ) -> Result<Self, Error> {
        // Opened before anything is read or set up, so that no change falls between the two.
        let watch = AddressWatch::open().context("watch the node's addresses")?;
        let node_watch = (!settings.wiring.is_cni()).then(NodeWatch::open).transpose();
        let node_watch = node_watch.context("watch the node's links and firewall")?;
        run_blocking(move || {
            let edge = Edge::open(&settings.edge(), !is_fresh)?;
            Ok(Self { settings, survivors, edge, watch, node_watch, is_fresh })
        })
        .await
    }

    /// As [`Egress::edge_address`].
    pub fn edge_address(&self) -> Ipv4Addr {
        self.edge.edge_address()
    }

    /// Takes over and returns the survivors whose link still exists. Any other link is removed.
    ///
    /// `sockets` is awaited as late as can be, since lookups wait from then on.
    pub async fn finish(
        self,
        authority: Arc<CertificateAuthority>,
        sink: Arc<dyn FlowSink>,
        sockets: Option<InheritedSockets>,
    ) -> Result<(Arc<Egress>, Adopted), Error> {
        let made_dir = self.is_fresh.then(|| self.settings.dir.clone());
        let start = async {
            let (loaded, this) = run_blocking(move || (self.load(), self)).await;
            let loaded = loaded?;
            let sockets = match OptionFuture::from(sockets).await {
                Some(inherited) => inherited.map(EdgeSockets::inherit),
                None => EdgeSockets::open(&this.edge),
            };
            let sockets = sockets.context("listen in the edge namespace")?;
            run_blocking(move || Egress::assemble(this, loaded, sockets, authority, sink)).await
        };
        let started = start.await;
        if let (Err(_), Some(dir)) = (&started, made_dir) {
            let _ = run_blocking(move || edge::dismantle(&dir)).await;
        }
        started
    }

    /// Loads the programs. That takes longest, so the node is set up meanwhile.
    fn load(&self) -> Result<(Datapath, Programs, Events), Error> {
        let Self { edge, settings, .. } = self;
        let is_fresh = self.is_fresh;
        thread::scope(|scope| {
            let connecting = scope.spawn(|| {
                edge.connect_node()?;
                if is_fresh { edge.forget_earlier_flows() } else { Ok(()) }
            });
            let loaded =
                sandgate_ebpf::load(edge.uplink_ifindex, settings.quota.into(), Some(&edge.pins()));
            join(connecting)?;
            Ok(loaded?)
        })
    }
}

impl Egress {
    fn assemble(
        starting: Starting,
        (datapath, programs, events): (Datapath, Programs, Events),
        sockets: EdgeSockets,
        authority: Arc<CertificateAuthority>,
        sink: Arc<dyn FlowSink>,
    ) -> Result<(Arc<Self>, Adopted), Error> {
        let Starting { settings, mut survivors, edge, watch, node_watch, .. } = starting;
        let addresses = Addresses::read(&settings.wiring)?;
        let programs = Mutex::new(programs);
        let attachments = edge.reclaim(|id| survivors.contains_key(id), &programs)?;
        prune_journals(&settings, &attachments).context("write to the state directory")?;
        let resets = edge.resets().context("open a raw socket (this needs CAP_NET_RAW)")?;
        let (questions, raised) = Questions::new(settings.approvals.timeout);
        let shares = Shares::new(settings.quota.machine_percent);
        let connector = Arc::new(settings.connector().context("set up the resolver")?);
        let egress = Arc::new(Self {
            node: ArcSwap::new(describe_node(&settings, &edge, &addresses)),
            issuers: Issuers::new(connector.clone(), settings.token_store.clone()),
            connector,
            settings,
            edge,
            kernel: Arc::new(Kernel::new(datapath, shares.clone(), resets)),
            shares,
            programs,
            lost_events: events.lost(),
            authority,
            registry: Arc::default(),
            rosters: Rosters::default(),
            sink,
            questions,
            raised: Mutex::new(Some(raised)),
            stop: CancellationToken::new(),
            tasks: TaskTracker::new(),
            sockets,
            listening: <_>::default(),
            lookups: TaskTracker::new(),
            upkeep: <_>::default(),
        });

        // The groups are whole before the first table, which would otherwise reset their connections.
        if let Wiring::Cni { members, .. } = &egress.settings.wiring {
            egress.rosters.replace(members.clone());
            egress.confirm_members()?;
        } else {
            for (id, attachment) in &attachments {
                let membership = survivors.get(id).and_then(|grants| grants.membership.clone());
                egress.rosters.place(id, attachment.interface.v4, membership);
            }
        }
        let mut adopted = HashMap::new();
        for (id, attachment) in attachments {
            // The sandbox's policy files may have changed. If they no longer compile, it gets
            // deny-all, so that the others can still be adopted.
            let rules =
                egress.compile_now(survivors.remove(&id).unwrap_or_default()).or_else(|error| {
                    tracing::warn!(sandbox = id, "denying everything: {error}");
                    egress.compile_now(Grants::closed(UNENFORCEABLE))
                })?;
            let sandbox = egress.register(&id, attachment);
            let _none_open = egress.enforce(&sandbox, rules)?;
            adopted.insert(id, sandbox);
        }
        // The veths are switched to the new program only once the new maps hold every policy, since
        // a packet within a group needs those of both its ends.
        egress.attach_programs()?;
        egress.kernel.datapath.prune();
        egress.kernel.datapath.tracked.allow(egress.shares.share(Resource::Conntrack).into())?;
        egress.listen().context("listen in the edge namespace")?;
        egress.follow_events(events);
        egress.spawn(egress.clone().follow_addresses(watch, addresses));
        egress.start_upkeep(node_watch);
        Ok((egress, adopted))
    }

    /// Puts this process's programs on every link. Blocks.
    pub(super) fn attach_programs(&self) -> Result<(), Error> {
        let sandboxes = self.registry.load_full();
        let links = sandboxes.values().map(|sandbox| Some(sandbox.attachment)).chain([None]);
        links.into_iter().try_for_each(|link| {
            let filtered = self.edge.filter(link, &self.programs);
            // A process that failed to take over has removed the links of the sandboxes that had ended.
            if filtered.is_err() && link.is_some_and(|it| self.edge.has_lost(it)) {
                return Ok(());
            }
            filtered
        })
    }

    pub(super) fn start_upkeep(self: &Arc<Self>, node_watch: Option<NodeWatch>) {
        self.upkeep.spawn(self.clone().reclaim());
        if let Some((uplink, watch)) = self.edge.uplink.clone().zip(node_watch) {
            self.upkeep.spawn(uplink.follow(watch));
        }
        if self.settings.wiring.is_cni() {
            self.upkeep.spawn(self.clone().sweep());
        }
    }

    async fn sweep(self: Arc<Self>) {
        loop {
            let egress = self.clone();
            run_blocking(move || egress.probe_services()).await;
            tokio::time::sleep(SWEEP_PERIOD).await;
            let egress = self.clone();
            if let Err(error) = run_blocking(move || egress.edge.sweep()).await {
                tracing::warn!("cannot remove the pins of pods that have gone: {error}");
            }
        }
    }

    /// Repeated, since the CNI may start after us, or be configured anew. Blocks.
    fn probe_services(&self) {
        let Wiring::Cni { services: Some(services), .. } = &self.settings.wiring else { return };
        let hidden = &self.connector.hidden_services;
        match edge::is_balanced_in_socket(services.any) {
            Ok(false) => hidden.store(None),
            Ok(true) if hidden.swap(Some(services.ranges.clone().into())).is_some() => {}
            Ok(_) => tracing::warn!(
                "this node balances Services in the socket, so a sandbox reaches one only by name \
                 and over TCP; to lift that with Cilium, set socketLB.hostNamespaceOnly=true"
            ),
            Err(error) => tracing::warn!("cannot tell how this node balances Services: {error}"),
        }
    }

    fn follow_events(&self, events: Events) {
        let registry = self.registry.clone();
        let stop = self.stop.clone();
        self.tasks.spawn(async move {
            let record_event = |event: sandgate_ebpf::Event| {
                if let Some(sandbox) = registry.load().get(&event.ifindex) {
                    sandbox.record_event(event);
                }
            };
            if let Err(error) = events.follow(stop.cancelled(), record_event).await {
                tracing::error!("the kernel's verdicts are no longer recorded: {error}");
            }
        });
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stop.clone().run_until_cancelled_owned(task));
    }
}

fn prune_journals(settings: &Settings, keep: &HashMap<String, Attachment>) -> io::Result<()> {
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
