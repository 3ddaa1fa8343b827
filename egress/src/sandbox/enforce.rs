//! Keeps a sandbox's table in the kernel in step with its policy, its FQDN cache and its group.

use std::{
    io,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use foldhash::HashMap;
use parking_lot::Mutex;
use sandgate_ebpf::{Datapath, Table};
use sandgate_policies::{Host, Member, Policy};
use tracing::debug;

use super::{
    ClosingConnections, InFlightRequest, Sandbox,
    fqdn_cache::{Evicted, Journal},
};
use crate::{
    approvals::in_force,
    blocking::run_blocking,
    edge::ResetSender,
    error::Error,
    quota::RateLimit,
    secrets::Vault,
    shares::{Claim, Cost, Resource, Shares},
    upstream::Answer,
};

/// For one sandbox. The node allows three times as many.
const MAX_EVICTION_SWEEPS_PER_SECOND: u32 = 10;

/// The handles on the kernel lane and the node's resources, which all sandboxes share.
pub(crate) struct Kernel {
    pub datapath: Datapath,
    pub shares: Arc<Shares>,
    /// Another process has the links, and owns what the two share: the flows and the journals.
    pub is_superseded: AtomicBool,
    resets: ResetSender,
    eviction_sweeps: RateLimit,
}

/// Serialises the changes to one sandbox's table.
pub(super) struct KernelTable {
    kernel: Arc<Kernel>,
    /// Held while the table changes, so that the table always follows from one policy and one set
    /// of names. `None` once the sandbox is retired. Never taken on an async thread.
    writer: Mutex<Option<Journal>>,
    /// DNS answers queue here for `writer`, so that together they hold only one blocking thread.
    dns_queue: tokio::sync::Mutex<()>,
    eviction_sweeps: RateLimit,
    /// The table's part of the share of policy entries.
    entries: Mutex<Option<Claim>>,
}

impl Kernel {
    pub(crate) fn new(datapath: Datapath, shares: Arc<Shares>, resets: ResetSender) -> Self {
        let eviction_sweeps = RateLimit::new(3 * MAX_EVICTION_SWEEPS_PER_SECOND);
        Self { datapath, shares, is_superseded: false.into(), resets, eviction_sweeps }
    }
}

impl KernelTable {
    pub(super) fn new(kernel: Arc<Kernel>, journal: Journal) -> Self {
        Self {
            kernel,
            writer: Mutex::new(Some(journal)),
            dns_queue: tokio::sync::Mutex::default(),
            entries: Mutex::default(),
            eviction_sweeps: RateLimit::new(MAX_EVICTION_SWEEPS_PER_SECOND),
        }
    }
}

impl Sandbox {
    /// Puts in force the policy that `next` makes from the current one, and `vault` if given. Blocks.
    pub(crate) fn enforce(
        self: &Arc<Self>,
        vault: Option<Vault>,
        next: impl FnOnce(&Policy) -> Result<(Policy, Table), Error>,
    ) -> Result<ClosingConnections, Error> {
        let writer = self.table.writer.lock();
        if writer.is_none() {
            return Ok(self.connections.close_all());
        }
        let (policy, mut table) = next(&self.policy.load_full())?;
        let cost = Cost::of(Resource::PolicyEntries, table.entries());
        let entries = self.account.claim_in_place_of(self.table.entries.lock().as_ref(), cost)?;
        let resolved: Vec<_> = self
            .fqdn_cache
            .read()
            .iter()
            .map(|(address, names)| (address, names.to_vec()))
            .collect();
        let members = policy.members().iter().map(|member| (member.address.into(), Vec::new()));
        for (address, names) in resolved.into_iter().chain(members) {
            table.add_names(&policy, address, &names);
        }
        self.table.kernel.datapath.install(self.attachment.interface, &table)?;
        *self.table.entries.lock() = Some(entries);
        debug!("installed the kernel's table");

        // The order is vault, policy, revocation. `connections` explains why nothing slips between.
        if let Some(vault) = vault {
            self.vault.store(Arc::new(vault.replacing(&self.vault.load())));
        }
        let closing = self.publish(policy);
        self.pool.clear();
        self.reset_denied();
        Ok(closing)
    }

    /// Puts in force the policy that `next` makes from the current one, from which it differs only in
    /// the members of the group. Only their entries of the table are written. Blocks.
    pub(crate) fn change_members(
        self: &Arc<Self>,
        next: impl FnOnce(&Policy) -> Policy,
    ) -> Result<(), Error> {
        let writer = self.table.writer.lock();
        let old = self.policy.load_full();
        let new = next(&old);
        if writer.is_none() || new.members() == old.members() {
            return Ok(());
        }
        let write = |policy: &Policy, member: &Member| {
            let address = member.address.into();
            let names = self.fqdn_cache.read().names_of(address).to_vec();
            let ifindex = self.attachment.interface.ifindex;
            self.table.kernel.datapath.set_names(ifindex, policy, address, &names)
        };
        // Those that have gone come first, so that a member at the same address inherits no flow.
        let gone = only_in(&old, &new);
        let alone = Policy::clone(&old).among(None, Arc::default());
        let closed = gone.iter().map(|member| write(&alone, member)).fold(Ok(()), Result::and);
        if !gone.is_empty() {
            self.reset_denied();
        }
        let joined = only_in(&new, &old).into_iter();
        let opened = joined.map(|member| write(&new, member)).fold(Ok(()), Result::and);
        // The proxy carries nothing of a group, so there is no connection to wait for.
        drop(self.publish(new));
        Ok(closed.and(opened)?)
    }

    /// As [`Self::enforce`], for a change on which the kernel's table does not depend. Blocks.
    pub(super) fn amend_policy(
        self: &Arc<Self>,
        amend: impl FnOnce(Policy) -> Policy,
    ) -> ClosingConnections {
        let _writer = self.table.writer.lock();
        self.publish(amend(Policy::clone(&self.policy.load())))
    }

    /// Makes `policy` the proxy's, and has it decide again all that is open or held.
    fn publish(self: &Arc<Self>, policy: Policy) -> ClosingConnections {
        let approvals = in_force(policy.approvals());
        let next_expiry = approvals.iter().filter_map(|approval| approval.expires_at).min();
        let policy = Arc::new(policy.approving(approvals.into()));
        self.policy.store(policy.clone());
        self.policy_changes.send_replace(());
        if let Some(time) = next_expiry {
            self.expire_at(time, Arc::downgrade(&policy));
        }
        let vault = self.vault.load();
        self.connections.revoke(
            |target| {
                // On an inspected connection, it is each request that asks.
                let verdict = self.decide(&policy, target, None);
                verdict.denies() || verdict.asks() && !target.inspected
            },
            |InFlightRequest { target, head, credentials, .. }| {
                let (_, verdict) = self.decide_request(&policy, target, head);
                let is_bound = |credential| vault.binds_credential(credential, target, head);
                !verdict.allowed || !credentials.iter().all(is_bound)
            },
        )
    }

    /// Whether [`Self::add_resolved`] would have nothing to do.
    pub(crate) fn has_resolved(
        &self,
        hosts: &[Host],
        addresses: &[IpAddr],
        aliases: &[Host],
    ) -> bool {
        let cache = self.fqdn_cache.read();
        hosts.iter().all(|host| {
            addresses.iter().all(|address| cache.names_of(*address).contains(host))
                && aliases.iter().all(|alias| cache.chain_heads(alias).contains(host))
        })
    }

    /// Caches a DNS answer, and opens in the kernel what the policy grants `hosts` at its addresses.
    pub(crate) async fn add_resolved(
        self: &Arc<Self>,
        hosts: Vec<Host>,
        answer: Arc<Answer>,
    ) -> Result<(), Error> {
        let _queued = self.table.dns_queue.lock().await;
        let sandbox = self.clone();
        run_blocking(move || sandbox.write_resolved(&hosts, &answer.addresses, &answer.aliases))
            .await
    }

    /// Takes the sandbox out of the kernel's maps for good. Blocks.
    pub(crate) fn retire(&self) {
        if let Some(journal) = self.table.writer.lock().take() {
            self.table.kernel.datapath.remove(self.attachment.interface);
            self.table.entries.lock().take();
            if let Err(error) = journal.remove() {
                tracing::warn!(
                    sandbox = self.id,
                    "cannot remove the list of resolved addresses: {error}"
                );
            }
        }
    }

    fn write_resolved(
        &self,
        hosts: &[Host],
        addresses: &[IpAddr],
        aliases: &[Host],
    ) -> Result<(), Error> {
        let mut writer = self.table.writer.lock();
        let Some(journal) = writer.as_mut() else { return Ok(()) };
        if self.table.kernel.is_superseded.load(SeqCst) {
            return Err(Error::Superseded);
        }
        let policy = self.policy.load_full();
        let ifindex = self.attachment.interface.ifindex;
        let update_kernel = |address, names: &[Host]| {
            self.table.kernel.datapath.set_names(ifindex, &policy, address, names)
        };
        let mut added = Vec::new();
        let mut evicted_used_pair = false;
        for host in hosts {
            for &address in addresses {
                let mut names = self.fqdn_cache.read().names_of(address).to_vec();
                if names.contains(host) {
                    continue;
                }
                // The kernel first: once the pair is cached, other queries are answered at once.
                names.push(host.clone());
                update_kernel(address, &names)?;
                let evicted = self.fqdn_cache.write().insert(address, host.clone());
                if let Some(Evicted { address, was_used }) = evicted {
                    evicted_used_pair |= was_used;
                    let names = self.fqdn_cache.read().names_of(address).to_vec();
                    update_kernel(address, &names)?;
                }
                added.push((address, host.clone()));
            }
            for alias in aliases {
                self.fqdn_cache.write().add_alias(alias, host);
            }
        }
        // A sweep reads every flow of the node, and a sandbox can cause evictions at will.
        let sweeps = [&self.table.eviction_sweeps, &self.table.kernel.eviction_sweeps];
        if evicted_used_pair && sweeps.into_iter().all(RateLimit::admit) {
            self.reset_denied();
        }
        if let Err(error) = journal.append(&added, &self.fqdn_cache.read()) {
            tracing::warn!(sandbox = self.id, "a restart would forget resolved addresses: {error}");
        }
        Ok(())
    }

    /// Resets the kernel-lane connections that the table denies. Their packets are already dropped,
    /// so a failure here leaves the policy in force.
    fn reset_denied(&self) {
        let Kernel { datapath, resets, is_superseded, .. } = &*self.table.kernel;
        if is_superseded.load(SeqCst) {
            return;
        }
        let revoked = datapath.revoke(self.attachment.interface);
        let sent = revoked.map_err(io::Error::other).and_then(|all| resets.send(&all));
        if let Err(error) = sent {
            self.warn(format_args!("a denied connection may be left waiting: {error}"));
        }
    }
}

/// The members that `ours` has and `theirs` has not.
fn only_in<'a>(ours: &'a Policy, theirs: &Policy) -> Vec<&'a Member> {
    let theirs: HashMap<_, _> = theirs.members().iter().map(|it| (it.address, it)).collect();
    ours.members().iter().filter(|member| theirs.get(&member.address) != Some(member)).collect()
}
