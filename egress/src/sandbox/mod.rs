//! One sandbox's state, as the DNS server and the proxy see it.
//!
//! `enforce` changes that state and the kernel's maps together, and `events` records the verdicts
//! that the kernel took by itself.

mod admission;
mod approvals;
mod body_budget;
mod connections;
mod denial;
mod enforce;
mod event_streams;
mod events;
mod fqdn_cache;
mod fronting;
mod limits;
mod recent_denials;
mod registry;
mod rules;
mod scans;
mod stand_in;

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
};

use arc_swap::ArcSwap;
pub(crate) use body_budget::{BodyBudget, Charge, SMALL_BODY};
use connections::Connections;
pub(crate) use connections::{ClosingConnections, ConnectionHandle, InFlightRequest, OverLimit};
pub use denial::is_beyond_policy;
pub(crate) use denial::{
    MALFORMED_HELLO, MALFORMED_REQUEST, NOT_READ, ONLY_WEB, OUT_OF_SCOPE, OWN_LISTENER,
};
pub(crate) use enforce::Kernel;
use enforce::KernelTable;
use event_streams::EventStreams;
pub(crate) use event_streams::MessageEndpoint;
use fqdn_cache::{FqdnCache, Journal};
use fronting::GuardedAddresses;
pub(crate) use fronting::{Age, Survey};
use jiff::Timestamp;
pub(crate) use limits::CERTIFICATE_QUOTA;
use limits::Limits;
use parking_lot::RwLock;
use recent_denials::RecentDenials;
pub(crate) use recent_denials::{Denial, DeniedFlow};
pub(crate) use registry::{Acceptor, Registry};
pub use rules::{Grants, Rules};
use sandgate_policies::{
    Host, Inspection, Policy, Protocol, ProxiedFlow, Request, RequestHead, Subject, Transport,
    Verdict,
};
pub(crate) use scans::RangeQuery;
use scans::Scans;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{
    approvals::Questions,
    edge::Attachment,
    flowlog::FlowSink,
    quota::{Quota, limit_or_max},
    scrub::Replacer,
    secrets::Vault,
    shares::Account,
    target::FlowTarget,
    upstream::{Connector, Pool},
};

pub struct Sandbox {
    pub(crate) id: String,
    pub(crate) attachment: Attachment,
    pub(crate) policy: ArcSwap<Policy>,
    /// Wakes the flows that are held.
    pub(crate) policy_changes: watch::Sender<()>,
    pub(crate) questions: Arc<Questions>,
    pub(crate) vault: ArcSwap<Vault>,
    pub(crate) fqdn_cache: RwLock<FqdnCache>,
    pub(crate) guarded: GuardedAddresses,
    pub(crate) denials: Arc<RecentDenials>,
    /// Its open connections to the proxy and the DNS server.
    pub(crate) connections: Arc<Connections>,
    /// Cancelled once another process takes its new connections.
    pub(crate) draining: CancellationToken,
    pub(crate) connector: Arc<Connector>,
    /// Its idle upstream connections.
    pub(crate) pool: Arc<Pool>,
    pub(crate) event_streams: EventStreams,
    pub(crate) limits: Limits,
    pub(crate) scans: Scans,
    pub(crate) account: Arc<Account>,
    pub(crate) sink: Arc<dyn FlowSink>,
    table: KernelTable,
}

impl Sandbox {
    pub fn address(&self) -> Ipv4Addr {
        self.attachment.interface.v4
    }

    /// The policy that is in force.
    pub fn policy(&self) -> Arc<Policy> {
        self.policy.load_full()
    }

    /// Whether it has a connection to this process's proxy or DNS server.
    pub fn is_connected(&self) -> bool {
        !self.connections.is_empty()
    }

    /// Nothing is allowed until the first [`Self::enforce`].
    pub(crate) fn new(
        id: &str,
        (attachment, connector): (Attachment, Arc<Connector>),
        journal: PathBuf,
        quota: Quota,
        kernel: Arc<Kernel>,
        sink: Arc<dyn FlowSink>,
        questions: Arc<Questions>,
    ) -> Self {
        let (journal, fqdn_cache) = Journal::open(journal, limit_or_max(quota.resolved_addresses));
        let account = Account::new(kernel.shares.clone(), attachment.interface.ifindex);
        let denials = Arc::new(RecentDenials::default());
        let sink = Arc::new((denials.clone(), sink));
        Self {
            id: id.to_owned(),
            attachment,
            policy: ArcSwap::from_pointee(Policy::new(Vec::new(), Arc::default())),
            policy_changes: watch::Sender::default(),
            questions,
            vault: ArcSwap::default(),
            fqdn_cache: RwLock::new(fqdn_cache),
            guarded: GuardedAddresses::default(),
            denials,
            connections: Connections::new(quota.connections, account.clone()),
            draining: CancellationToken::new(),
            connector,
            pool: Pool::new(quota.connections),
            event_streams: EventStreams::default(),
            scans: Scans::default(),
            limits: Limits::new(quota, account.clone()),
            account,
            sink,
            table: KernelTable::new(kernel, journal),
        }
    }

    /// Asks `policy` about a proxied flow.
    pub(crate) fn decide<'p>(
        &self,
        policy: &'p Policy,
        target: &FlowTarget,
        request: Option<Request>,
    ) -> Verdict<'p> {
        self.with_flow(policy, target, request, |flow| policy.decide_proxied(flow))
    }

    /// What to show an approver about a proxied flow.
    pub(crate) fn subject(
        &self,
        policy: &Policy,
        target: &FlowTarget,
        request: Option<Request>,
    ) -> Subject {
        self.with_flow(policy, target, request, |flow| policy.subject(flow))
    }

    /// Supplies what a policy needs of the sandbox's state.
    fn with_flow<T>(
        &self,
        policy: &Policy,
        target: &FlowTarget,
        request: Option<Request>,
        then: impl FnOnce(&ProxiedFlow) -> T,
    ) -> T {
        let FlowTarget { destination, protocol, inspected, .. } = *target;
        let host = target.host.as_ref();
        let inspection = if inspected {
            Inspection::Inspected
        } else {
            let has_secret = self.has_tls_secret(host, destination)
                || self.could_front(policy, target, Age::Open);
            Inspection::Passthrough { has_secret }
        };
        // Only a flow with no host needs the cache, so no request takes its lock.
        let cache = host.is_none().then(|| self.fqdn_cache.read());
        let resolved_names =
            cache.as_ref().map_or(&[][..], |cache| cache.names_of(destination.ip()));
        then(&ProxiedFlow {
            host,
            resolved_names,
            destination,
            protocol,
            inspection,
            request,
            approval: target.approval.as_deref().filter(|it| !it.has_expired(Timestamp::now())),
        })
    }

    /// The strictest verdict on any method and path that `head` names, and the pair that gets it.
    pub(crate) fn decide_request<'h, 'p>(
        &self,
        policy: &'p Policy,
        target: &FlowTarget,
        head: &'h RequestHead,
    ) -> (Request<'h>, Verdict<'p>) {
        head.decide(|reading| self.decide(policy, target, Some(reading)))
    }

    /// Whether a secret is bound to some TLS requests to `host`.
    pub(crate) fn has_tls_secret(&self, host: Option<&Host>, destination: SocketAddr) -> bool {
        self.vault.load().binds(host, Protocol::Tls, destination.port())
    }

    /// The resolved name by which a connection with no SNI or Host is decided, if there is one.
    pub(crate) fn resolved_name(&self, destination: SocketAddr) -> Option<Host> {
        let policy = self.policy.load();
        let cache = self.fqdn_cache.read();
        let address = destination.ip();
        let (_, name) = policy.decide_unnamed(
            cache.names_of(address),
            address,
            destination.port(),
            Transport::Tcp,
        );
        name.cloned()
    }

    /// The replacer that masks the sandbox's secrets.
    pub(crate) fn masks(&self) -> Arc<Replacer> {
        self.vault.load().masks()
    }

    /// Logs why an allowed flow failed. It is rate-limited, since a sandbox can cause such failures.
    pub(crate) fn warn(&self, message: std::fmt::Arguments) {
        if self.limits.warnings.admit() {
            tracing::warn!(sandbox = self.id, "{message}");
        }
    }
}
