//! One sandbox, as the resolver and the lanes see it.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
};

use arc_swap::ArcSwap;
use parking_lot::{Mutex, RwLock};
use sandgate_ebpf::{Datapath, Table};
use sandgate_policies::{Flow, Host, Policy, Protocol, Request, Transport, Verdict};
use tokio::sync::Semaphore;

use crate::{
    Error, FlowRecord, FlowSink, Quota, RateLimit,
    connections::{Claim, Closing, Connections, Underway},
    denial::NEIGHBOUR_DENIES,
    names::{Evicted, Journal, Names},
    network::{Port, Resets},
    quota::most,
    scrub::Replacer,
    vault::Vault,
    web::Pool,
};

/// The most queries that one sandbox may have waiting on the upstream resolver.
const MAX_PENDING_QUERIES: usize = 256;
const MAX_BUFFERED_BYTES: usize = 32 << 20;

pub struct Sandbox {
    pub(crate) id: String,
    pub(crate) port: Port,
    pub(crate) quota: Quota,
    pub(crate) policy: ArcSwap<Policy>,
    pub(crate) vault: ArcSwap<Vault>,
    pub(crate) pool: Arc<Pool>,
    /// One permit for each byte of request bodies that we hold whole.
    pub(crate) buffer_room: Semaphore,
    pub(crate) names: RwLock<Names>,
    pub(crate) connections: Arc<Connections>,
    /// One permit for each HTTP/2 request that is under way.
    pub(crate) streams: Arc<Semaphore>,
    pub(crate) certificate_rate: RateLimit,
    /// Queries take turns at [`Self::learn`] here, so that they hold one blocking thread in all.
    pub(crate) learning: tokio::sync::Mutex<()>,
    pub(crate) dns_rate: RateLimit,
    pub(crate) dns_pending: Arc<Semaphore>,
    pub(crate) sink: Arc<dyn FlowSink>,
    log_rate: RateLimit,
    eviction_sweeps: RateLimit,
    datapath: Arc<Mutex<Datapath>>,
    resets: Arc<Resets>,
    /// Held while the kernel's table changes, so that it always follows from one policy and one
    /// set of names. `None` once the sandbox is retired. Never taken on an async thread.
    writer: Mutex<Option<Journal>>,
}

impl Sandbox {
    pub fn address(&self) -> Ipv4Addr {
        self.port.interface.v4
    }

    /// The policy that is in force.
    pub fn policy(&self) -> Arc<Policy> {
        self.policy.load_full()
    }

    /// Nothing is allowed until the first [`Self::enforce`].
    pub(crate) fn new(
        id: &str,
        port: Port,
        journal: PathBuf,
        quota: Quota,
        datapath: Arc<Mutex<Datapath>>,
        resets: Arc<Resets>,
        sink: Arc<dyn FlowSink>,
    ) -> Self {
        let (journal, names) = Journal::open(journal, most(quota.resolved_addresses));
        Self {
            id: id.to_owned(),
            port,
            quota,
            policy: ArcSwap::from_pointee(Policy::new(Vec::new(), Arc::default())),
            vault: ArcSwap::default(),
            pool: Pool::new(quota.connections),
            buffer_room: Semaphore::new(MAX_BUFFERED_BYTES),
            names: RwLock::new(names),
            connections: Connections::new(quota.connections),
            streams: Arc::new(Semaphore::new(most(quota.connections))),
            certificate_rate: RateLimit::new(quota.certificates_per_second),
            learning: tokio::sync::Mutex::default(),
            dns_rate: RateLimit::new(quota.dns_per_second),
            dns_pending: Arc::new(Semaphore::new(MAX_PENDING_QUERIES)),
            sink,
            log_rate: RateLimit::new(10),
            eviction_sweeps: RateLimit::new(10),
            datapath,
            resets,
            writer: Mutex::new(Some(journal)),
        }
    }

    /// Puts in force the policy that `next` makes from the current one, and `vault` if given. Blocks.
    pub(crate) fn enforce(
        &self,
        vault: Option<Vault>,
        next: impl FnOnce(&Policy) -> Result<(Policy, Table), Error>,
    ) -> Result<Closing, Error> {
        let writer = self.writer.lock();
        if writer.is_none() {
            return Ok(self.connections.seal());
        }
        let (policy, mut table) = next(&self.policy.load_full())?;
        let known: Vec<_> =
            self.names.read().iter().map(|(address, names)| (address, names.to_vec())).collect();
        for (address, names) in known {
            table.add_names(&policy, address, &names);
        }
        self.datapath.lock().install(self.port.interface, &table)?;
        let policy = Arc::new(policy);
        if let Some(vault) = vault {
            self.vault.store(Arc::new(vault.after(&self.vault.load())));
        }
        self.policy.store(policy.clone());
        self.pool.clear();
        let vault = self.vault.load();
        let closing = self.connections.revoke(
            |claim| !self.judge(&policy, claim, None).allowed,
            |Underway { claim, head, credentials, .. }| {
                let (_, verdict) = head.decide(|line| self.judge(&policy, claim, Some(line)));
                let is_bound = |credential| vault.binds_credential(credential, claim, head);
                !verdict.allowed || !credentials.iter().all(is_bound)
            },
        );
        self.reset_denied();
        Ok(closing)
    }

    /// Resets the kernel-lane connections that the table denies. They already carry nothing, so a
    /// failure here leaves the policy in force.
    fn reset_denied(&self) {
        let revoked = self.datapath.lock().revoke(self.port.interface);
        let sent = revoked.map_err(io::Error::other).and_then(|all| self.resets.send(&all));
        if let Err(error) = sent {
            self.trouble(format_args!("a denied connection may be left waiting: {error}"));
        }
    }

    /// Whether [`Self::learn`] would have nothing to do.
    pub(crate) fn knows(&self, hosts: &[Host], addresses: &[IpAddr], aliases: &[Host]) -> bool {
        let names = self.names.read();
        hosts.iter().all(|host| {
            addresses.iter().all(|address| names.of(*address).contains(host))
                && aliases.iter().all(|alias| names.origins(alias).contains(host))
        })
    }

    /// Opens in the kernel what the policy grants `hosts` at `addresses`. Blocks.
    pub(crate) fn learn(
        &self,
        hosts: &[Host],
        addresses: &[IpAddr],
        aliases: &[Host],
    ) -> Result<(), Error> {
        let mut writer = self.writer.lock();
        let Some(journal) = writer.as_mut() else { return Ok(()) };
        let policy = self.policy.load_full();
        let tell_kernel = |address, names: &[Host]| {
            self.datapath.lock().set_names(self.port.interface.ifindex, &policy, address, names)
        };
        let (mut new, mut has_cut) = (Vec::new(), false);
        for host in hosts {
            for &address in addresses {
                let mut names = self.names.read().of(address).to_vec();
                if names.contains(host) {
                    continue;
                }
                // The kernel first: once the pair is known, other queries are answered without waiting.
                names.push(host.clone());
                tell_kernel(address, &names)?;
                let evicted = self.names.write().insert(address, host.clone());
                if let Some(Evicted { address, was_carried }) = evicted {
                    has_cut |= was_carried;
                    let names = self.names.read().of(address).to_vec();
                    tell_kernel(address, &names)?;
                }
                new.push((address, host.clone()));
            }
            aliases.iter().for_each(|alias| self.names.write().add_alias(alias, host));
        }
        // The search reads every flow of the node, and a sandbox can cause evictions at will.
        if has_cut && self.eviction_sweeps.admit() {
            self.reset_denied();
        }
        if let Err(error) = journal.append(&new, &self.names.read()) {
            tracing::warn!(sandbox = self.id, "a restart would forget resolved addresses: {error}");
        }
        Ok(())
    }

    /// Takes the sandbox out of the kernel's maps for good. Blocks.
    pub(crate) fn retire(&self) -> Closing {
        self.pool.close();

        if let Some(journal) = self.writer.lock().take() {
            self.datapath.lock().remove(self.port.interface);
            if let Err(error) = journal.remove() {
                tracing::warn!(
                    sandbox = self.id,
                    "cannot remove the list of resolved addresses: {error}"
                );
            }
        }
        self.connections.seal()
    }

    /// Logs why an allowed flow failed. The sandbox can cause these at will, so they are rationed.
    pub(crate) fn trouble(&self, what: std::fmt::Arguments) {
        if self.log_rate.admit() {
            tracing::warn!(sandbox = self.id, "{what}");
        }
    }

    pub(crate) fn judge<'p>(
        &self,
        policy: &'p Policy,
        claim: &Claim,
        request: Option<Request>,
    ) -> Verdict<'p> {
        let (address, port) = (claim.destination.ip(), claim.destination.port());
        let as_plain_tcp =
            |names: &[Host]| policy.decide_unnamed(names, address, port, Transport::Tcp).0;
        if claim.host.is_none() {
            // A name rule that lets any bytes reach this address lets these, whatever they look like.
            let verdict = as_plain_tcp(self.names.read().of(address));
            if claim.protocol == Protocol::Tcp || verdict.allowed && !as_plain_tcp(&[]).allowed {
                return verdict;
            }
        }
        let (host, protocol) = (claim.host.as_ref(), claim.protocol);
        let verdict =
            policy.decide(&Flow { host, address: Some(address), port, protocol, request });
        if verdict.allowed
            && protocol == Protocol::Tls
            && !claim.inspected
            && self.must_inspect(policy, host, claim.destination)
        {
            return Verdict::deny("the connection is not inspected, and now has to be");
        }
        verdict
    }

    /// The name that a connection which gives none is judged by, if the sandbox resolved any.
    pub(crate) fn name_behind(&self, destination: SocketAddr) -> Option<Host> {
        let (policy, names, address) = (self.policy.load(), self.names.read(), destination.ip());
        policy
            .decide_unnamed(names.of(address), address, destination.port(), Transport::Tcp)
            .1
            .cloned()
    }

    /// Whether TLS or HTTP could reach `destination`, under a name that the sandbox resolved to it.
    pub(crate) fn admits_by_name(&self, policy: &Policy, destination: SocketAddr) -> bool {
        let (address, port) = (destination.ip(), destination.port());
        self.names.read().of(address).iter().any(|host| {
            let (host, address) = (Some(host), Some(address));
            [Protocol::Tls, Protocol::Http].into_iter().any(|protocol| {
                policy.decide(&Flow { host, address, port, protocol, request: None }).allowed
            })
        })
    }

    pub(crate) fn masks(&self) -> Arc<Replacer> {
        self.vault.load().masks()
    }

    /// Whether TLS to `destination` has to end here.
    pub(crate) fn must_inspect(
        &self,
        policy: &Policy,
        host: Option<&Host>,
        destination: SocketAddr,
    ) -> bool {
        policy.inspects(host, destination)
            || self.vault.load().binds(host, Protocol::Tls, destination.port())
    }

    /// Records what the kernel did, with the rule and the name that it does not know.
    pub(crate) fn observe(&self, event: sandgate_ebpf::Event) {
        use sandgate_ebpf::Outcome;

        let policy = self.policy.load();
        let (verdict, host) = match (event.outcome, event.transport) {
            (Outcome::Dropped(reason), _) => {
                (Verdict::deny(reason), self.names.read().of(event.address).last().cloned())
            }
            (_, None) => return,
            (outcome, Some(transport)) => {
                let mut names = self.names.write();
                let (verdict, host) = policy.decide_unnamed(
                    names.of(event.address),
                    event.address,
                    event.port,
                    transport,
                );
                let (host, allowed) = (host.cloned(), outcome != Outcome::Refused);
                if let Some(host) = host.clone().filter(|_| allowed) {
                    names.mark_carried(event.address, host);
                }
                let earlier =
                    Verdict { allowed, audited: false, rule: "a policy that has since changed" };
                (if verdict.allowed == allowed { verdict } else { earlier }, host)
            }
        };
        let kind = event
            .transport
            .map_or(crate::Kind::Packet, |transport| Protocol::from(transport).into());
        let flow = FlowRecord {
            host: host.as_ref(),
            address: Some(event.address).filter(|address| !address.is_unspecified()),
            port: Some(event.port).filter(|port| *port != 0),
            ..FlowRecord::new(&self.id, kind, verdict)
        };
        let (verdict, error) = match event.outcome {
            Outcome::Failed(cause) => (verdict, cause),
            Outcome::DeniedByNeighbour => {
                (Verdict::deny(NEIGHBOUR_DENIES), "dropped by the neighbour's policy")
            }
            Outcome::Forwarded | Outcome::Refused | Outcome::Dropped(_) => {
                return self.sink.record(&flow);
            }
        };
        self.sink.amend(&flow, &FlowRecord { verdict, error: Some(error), ..flow });
    }
}
