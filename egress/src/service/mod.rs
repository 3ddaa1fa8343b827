//! [`Egress`] attaches sandboxes to the edge, changes their policies and detaches them.

mod addresses;
mod approvals;
mod groups;
mod handover;
mod listen;
mod reclaim;
mod startup;
mod tasks;

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, Ipv4Addr},
    num::NonZeroU32,
    os::fd::OwnedFd,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use arc_swap::ArcSwap;
use groups::Rosters;
use listen::EdgeSockets;
use parking_lot::Mutex;
use sandgate_ebpf::{LostEvents, Programs, Table};
use sandgate_policies::{Host, Node, Policy};
use socket2::SockRef;
pub use startup::{InheritedSockets, Starting};
use tasks::TaskGroup;
use tokio::{
    net::{TcpSocket, TcpStream},
    sync::mpsc,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{debug, instrument};

use crate::{
    approvals::{Questions, Raised},
    blocking::run_blocking,
    dns::{self, Lookup},
    edge::{self, Attachment, Edge},
    error::{Error, Unenforceable},
    flowlog::FlowSink,
    sandbox::{ClosingConnections, Grants, Kernel, Registry, Rules, Sandbox},
    secrets::{CertificateAuthority, Issuers},
    settings::Settings,
    shares::Shares,
    upstream::Connector,
};

const NAMES_DIR: &str = "names";
const UNENFORCEABLE: &str = "the policy cannot be enforced";

/// The sandboxes that were taken over from an earlier process, by id.
pub type Adopted = HashMap<String, Arc<Sandbox>>;

pub struct Egress {
    settings: Settings,
    edge: Edge,
    kernel: Arc<Kernel>,
    shares: Arc<Shares>,
    programs: Mutex<Programs>,

    lost_events: LostEvents,
    node: ArcSwap<Node>,
    connector: Arc<Connector>,
    issuers: Arc<Issuers>,
    authority: Arc<CertificateAuthority>,
    registry: Arc<Registry>,
    rosters: Rosters,
    sink: Arc<dyn FlowSink>,
    questions: Arc<Questions>,
    /// The questions for the webhook, until it is started.
    raised: Mutex<Option<mpsc::UnboundedReceiver<Raised>>>,
    stop: CancellationToken,
    tasks: TaskTracker,
    sockets: EdgeSockets,
    /// The tasks that read `sockets`, and the lookups that they have begun.
    listening: TaskGroup,
    lookups: TaskTracker,
    /// The tasks that change the node unasked.
    upkeep: TaskGroup,
}

impl Egress {
    /// The sandboxes' name server, and the address that [`Self::dial`] connects from.
    pub fn edge_address(&self) -> Ipv4Addr {
        self.edge.edge_address()
    }

    /// Which addresses are closed on this node at present.
    pub fn node(&self) -> Arc<Node> {
        self.node.load_full()
    }

    /// The sandboxes' shares of the node's resources.
    pub fn shares(&self) -> &Shares {
        &self.shares
    }

    /// How many of the kernel's verdicts went unrecorded.
    pub fn lost_events(&self) -> LostEvents {
        self.lost_events.clone()
    }

    pub async fn compile(self: &Arc<Self>, grants: Grants) -> Result<Rules, Unenforceable> {
        let egress = self.clone();
        run_blocking(move || egress.compile_now(grants)).await
    }

    /// Connects the network namespace `namespace`, under `rules` from its first packet on.
    /// `own_stack` has the addresses of a pod that does not use the node's network stack.
    #[instrument(level = "debug", skip_all, fields(sandbox = id))]
    pub async fn attach(
        self: &Arc<Self>,
        id: &str,
        namespace: OwnedFd,
        own_stack: Option<Vec<IpAddr>>,
        rules: Rules,
    ) -> Result<Arc<Sandbox>, Error> {
        let egress = self.clone();
        let id = id.to_owned();
        run_blocking(move || {
            let attachment = egress.edge.attach(&id, namespace, own_stack, &egress.programs)?;
            debug!(ifindex = attachment.interface.ifindex, address = %attachment.interface.v4, "created the veth");
            let sandbox = egress.register(&id, attachment);
            match egress.enforce(&sandbox, rules) {
                Ok(_) => Ok(sandbox),
                Err(error) => egress.unregister(&sandbox, false).and(Err(error)),
            }
        })
        .await
    }

    /// Replaces the sandbox's rules, and resets the connections that they no longer allow.
    #[instrument(level = "debug", skip_all, fields(sandbox = sandbox.id))]
    pub async fn apply(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        rules: Rules,
    ) -> Result<(), Error> {
        let egress = self.clone();
        let changed = sandbox.clone();
        run_blocking(move || egress.enforce(&changed, rules)).await?.wait().await;
        sandbox.pool.clear();
        dns::survey_again(sandbox).await;
        debug!("closed the revoked connections");
        Ok(())
    }

    /// Removes the sandbox's link, map entries and connections. It may be called again if it fails.
    #[instrument(level = "debug", skip_all, fields(sandbox = sandbox.id))]
    pub async fn detach(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<(), Error> {
        // A pod's upstream connections can tell their peers only while it has its link.
        let has_lane_entries = self.settings.wiring.is_cni() && sandbox.is_connected();
        self.disconnect(sandbox).await;
        let egress = self.clone();
        let sandbox = sandbox.clone();
        run_blocking(move || egress.unregister(&sandbox, has_lane_entries)).await?;
        debug!("removed the veth and closed all connections");
        Ok(())
    }

    /// The addresses that the proxy would resolve for `host`. No policy applies. Empty if not
    /// known.
    pub async fn addresses_of(
        &self,
        sandbox: &Sandbox,
        host: &Host,
        lookup: Lookup,
    ) -> Vec<IpAddr> {
        dns::addresses_of(sandbox, &sandbox.connector, host, lookup).await
    }

    /// Connects to a port of the sandbox. This is the only way in.
    pub async fn dial(&self, sandbox: &Sandbox, port: u16) -> io::Result<TcpStream> {
        let socket = self.edge.enter(TcpSocket::new_v4)?;
        // Bind to the veth, so that the socket cannot reach the next owner of the address.
        SockRef::from(&socket)
            .bind_device_by_index_v4(NonZeroU32::new(sandbox.attachment.interface.ifindex))?;
        socket.set_nodelay(true)?;
        socket.connect((sandbox.address(), port).into()).await
    }

    /// Stops serving, after recording the kernel's last verdicts. Sandboxes that remain stay
    /// filtered by the pinned programs. If none remains, the whole network is removed.
    pub async fn stop(&self) -> Result<(), Error> {
        self.listening.cancel().await;
        self.upkeep.cancel().await;
        self.stop.cancel();
        self.issuers.stop().await;
        self.tasks.close();
        self.tasks.wait().await;
        // A pod can outlive its sandbox, and only its pins keep it closed.
        let has_pods = || self.edge.sweep().map_or(true, |veths| !veths.is_empty());
        if self.kernel.is_superseded.load(SeqCst) {
            return Ok(());
        }
        if !self.registry.load().is_empty() || self.settings.wiring.is_cni() && has_pods() {
            return Ok(());
        }
        let dir = self.settings.dir.clone();
        run_blocking(move || edge::dismantle(&dir)).await
    }

    fn compile_now(&self, grants: Grants) -> Result<Rules, Unenforceable> {
        let membership = grants.membership.clone();
        let proxied = self.settings.upstream_proxy.is_some();
        let rules = Rules::compile(grants, self.node.load_full(), proxied)?;
        Ok(Rules { policy: self.rosters.apply_to(rules.policy, membership), ..rules })
    }

    fn enforce(&self, sandbox: &Arc<Sandbox>, rules: Rules) -> Result<ClosingConnections, Error> {
        let membership = rules.policy.membership().cloned();
        let closing = sandbox.enforce(Some(rules.vault), |_| {
            // The group and the node's addresses may have changed since the rules were compiled.
            let policy = self.rosters.apply_to(rules.policy, membership.clone());
            let is_current = Arc::ptr_eq(&rules.node, &self.node.load());
            if is_current { Ok((policy, rules.table)) } else { self.on_this_node(&policy) }
        })?;
        self.place(sandbox, membership).map(|()| closing)
    }

    fn on_this_node(&self, policy: &Policy) -> Result<(Policy, Table), Error> {
        let policy = policy.on(self.node.load_full());
        let table = Table::compile(&policy).map_err(Unenforceable::from)?;
        Ok((policy, table))
    }

    fn register(&self, id: &str, attachment: Attachment) -> Arc<Sandbox> {
        let journal = self.settings.dir.join(NAMES_DIR).join(id);
        let connector = match self.edge.source_of(attachment) {
            Some(source) => Arc::new(self.connector.for_pod(source)),
            None => self.connector.clone(),
        };
        let sandbox = Arc::new(Sandbox::new(
            id,
            (attachment, connector),
            journal,
            self.settings.quota,
            self.kernel.clone(),
            self.sink.clone(),
            self.questions.clone(),
        ));
        self.registry.rcu(|all| {
            let mut all = (**all).clone();
            all.insert(attachment.interface.ifindex, sandbox.clone());
            all
        });
        self.shares.set_sandboxes(self.registry.load().len());
        sandbox
    }

    /// With `has_lane_entries`, conntrack may have the proxy's connections under its address.
    fn unregister(&self, sandbox: &Arc<Sandbox>, has_lane_entries: bool) -> Result<(), Error> {
        let interface = sandbox.attachment.interface;
        let tracked = self.kernel.datapath.tracked.count(interface.ifindex);
        sandbox.retire();
        // Before its address can go to another.
        self.place(sandbox, None)?;
        reclaim::forget_departed(self, interface, tracked, has_lane_entries);
        self.edge.detach(sandbox.attachment, &self.programs)?;
        self.registry.rcu(|all| {
            let mut all = (**all).clone();
            all.remove(&interface.ifindex);
            all
        });
        self.shares.set_sandboxes(self.registry.load().len());
        Ok(())
    }
}
