//! The node's side of an uplink: its firewall rules and its forwarding, which are reconciled
//! whenever the node's links, sysctls or nftables change.

use std::{
    collections::HashSet,
    fs::{File, TryLockError},
    io,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rtnetlink::sys::{
    AsyncSocket, AsyncSocketExt, TokioSocket,
    protocols::{NETLINK_NETFILTER, NETLINK_ROUTE},
};
use sandgate_policies::Cidr;
use tokio::time::sleep;

use super::{
    firewall::{self, Damage, ForwardChains, LegacyTables},
    forwarding::{self, ForwardingScope},
    ignore_not_found, namespace,
    netlink::{Link, Netlink},
};
use crate::{
    blocking::{join, run_blocking},
    error::{Context, Error},
};

const PREFIX: &str = "sg";
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// Legacy iptables announces no change, so it is read this often.
const LEGACY_PERIOD: Duration = Duration::from_millis(700);
/// From linux/netfilter/nfnetlink.h.
const NFTABLES_GROUP: u32 = 7;

pub(crate) struct Uplink {
    name: String,
    allow_internal: Vec<Cidr>,
    ipv6: bool,
    /// What the firewall was last written for.
    installed: Mutex<Option<ForwardingScope>>,
    /// Other tables' chains, as they were last read.
    chains: Mutex<ForwardChains>,
    /// Each is logged once.
    warnings: Mutex<HashSet<String>>,
}

/// Wakes when a link, a forwarding switch or the firewall changes.
pub(crate) struct NodeWatch {
    settings: TokioSocket,
    firewall: TokioSocket,
}

impl Uplink {
    pub(super) fn random_name() -> io::Result<String> {
        Ok(format!("{PREFIX}{:08x}", getrandom::u32().map_err(io::Error::other)?))
    }

    pub(super) fn new(name: String, allow_internal: Vec<Cidr>, ipv6: bool) -> Arc<Self> {
        let (installed, chains, warnings) = Default::default();
        Arc::new(Self { name, allow_internal, ipv6, installed, chains, warnings })
    }

    pub(super) fn connect(&self) -> Result<(), Error> {
        self.installed.lock().take();
        self.forward()?;
        self.pass_legacy_chains();
        self.pass_other_chains()
    }

    /// Reconciles our own rules and the forwarding. The rules come first, so nothing is forwarded
    /// unfiltered.
    fn forward(&self) -> Result<(), Error> {
        let _lock = lock_node().context("lock the node's network settings")?;
        let links = read_links()?;
        if !links.iter().any(|link| link.name == self.name) {
            return Ok(());
        }
        let scope = ForwardingScope::read(&links, self.ipv6);
        let mut installed = self.installed.lock();
        if installed.as_ref() != Some(&scope) {
            firewall::install(&self.name, &self.allow_internal, &scope)
                .context("set up masquerading")?;
        }
        installed.insert(scope).turn_on(&links).context("turn on forwarding")
    }

    fn pass_other_chains(&self) -> Result<(), Error> {
        let (chains, warnings) = firewall::admit(&self.name).context("read the node's firewall")?;
        *self.chains.lock() = chains;
        self.warn(warnings);
        Ok(())
    }

    fn pass_legacy_chains(&self) {
        self.warn(LegacyTables::read().admit(&self.name));
    }

    fn warn(&self, warnings: Vec<String>) {
        let mut logged = self.warnings.lock();
        for warning in warnings.into_iter().filter(|it| logged.insert(it.clone())) {
            tracing::warn!("{warning}");
        }
    }

    /// Reconciles after each change. Docker, for example, enables forwarding and sets the forward
    /// chain's policy to drop when it starts.
    pub(crate) async fn follow(self: Arc<Self>, watch: NodeWatch) {
        tokio::join!(self.follow_notices(watch), self.poll_legacy_tables());
    }

    async fn follow_notices(self: &Arc<Self>, mut watch: NodeWatch) {
        loop {
            let damage = Arc::new(watch.changed(self).await);
            let uplink = self.clone();
            let repair = move || {
                if damage.affects_our_tables() {
                    uplink.installed.lock().take();
                }
                uplink.forward()?;
                if damage.affects_other_chains() { uplink.pass_other_chains() } else { Ok(()) }
            };
            while let Err(error) = run_blocking(repair.clone()).await {
                tracing::error!(?error, "cannot follow a change of the node's network");
                sleep(RETRY_DELAY).await;
            }
        }
    }

    async fn poll_legacy_tables(self: &Arc<Self>) {
        loop {
            sleep(LEGACY_PERIOD).await;
            if !LegacyTables::read().is_empty() {
                let uplink = self.clone();
                run_blocking(move || uplink.pass_legacy_chains()).await;
            }
        }
    }
}

/// Deletes the uplink and its rules. If it was the node's last, forwarding is put back as it was.
pub(super) fn remove(name: &str) -> Result<(), Error> {
    let node = Netlink::open().context("open a netlink socket")?;
    let find = || node.find_link(name).context("find the uplink");
    let Some(link) = find()? else { return remove_rules(name) };
    // The link goes at once, but the kernel answers only after some RCU grace periods. nft waits
    // for one too, so it runs meanwhile.
    thread::scope(|scope| {
        let deleting = scope.spawn(|| Netlink::open()?.delete_link(link.index));
        while !deleting.is_finished() && find()?.is_some() {
            thread::sleep(Duration::from_micros(500));
        }
        let removed = if find()?.is_none() { remove_rules(name) } else { Ok(()) };
        join(deleting).context("delete the uplink").and(removed)
    })
}

fn remove_rules(name: &str) -> Result<(), Error> {
    let _lock = lock_node().context("lock the node's network settings")?;
    let links = read_links()?;
    let is_last = !links.iter().any(Link::is_uplink);
    if is_last {
        forwarding::turn_off(&links).context("turn off forwarding")?;
    }
    // Without nft, no rules can have been written.
    ignore_not_found(firewall::remove(name, is_last)).context("remove our nftables rules")
}

impl Link {
    /// Whether it is the node's end of some instance's uplink.
    pub(super) fn is_uplink(&self) -> bool {
        let is_id = |id: &str| id.len() == 8 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        self.is_veth && self.name.strip_prefix(PREFIX).is_some_and(is_id)
    }
}

impl NodeWatch {
    pub(crate) fn open() -> io::Result<Self> {
        use nix::libc::{RTNLGRP_IPV4_NETCONF, RTNLGRP_IPV6_NETCONF};

        let subscribe = |protocol, groups: &[u32]| {
            let mut socket = TokioSocket::new(protocol)?;
            socket.socket_mut().bind_auto()?;
            groups.iter().try_for_each(|group| socket.socket_mut().add_membership(*group))?;
            io::Result::Ok(socket)
        };
        Ok(Self {
            // A link that comes or goes is announced in these groups too.
            settings: subscribe(NETLINK_ROUTE, &[RTNLGRP_IPV4_NETCONF, RTNLGRP_IPV6_NETCONF])?,
            firewall: subscribe(NETLINK_NETFILTER, &[NFTABLES_GROUP])?,
        })
    }

    async fn changed(&mut self, uplink: &Uplink) -> Damage {
        let mut has_changed = false;
        let mut damage = Damage::default();
        loop {
            let needs_work = has_changed || damage.is_due_for_repair();
            // One change sends many notices, so all that are waiting are read first.
            tokio::select! {
                biased;
                _ = self.settings.recv_from_full() => has_changed = true,
                notices = self.firewall.recv_from_full() => match notices {
                    Ok((bytes, _)) => damage.note(&bytes, &uplink.name, &uplink.chains.lock()),
                    Err(_) => damage.note_missed_notices(),
                },
                () = std::future::ready(()), if needs_work => return damage,
            }
        }
    }
}

fn read_links() -> Result<Vec<Link>, Error> {
    Netlink::open().and_then(|node| node.links()).context("read the node's links")
}

/// Instances share no directory, so they lock the node's network namespace file. Any user of the
/// node can hold that lock, so after a timeout the caller proceeds without it.
fn lock_node() -> io::Result<File> {
    let file = File::open(namespace::CURRENT)?;
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_TIMEOUT => {
                thread::sleep(Duration::from_millis(2));
            }
            Err(TryLockError::WouldBlock) | Ok(()) => return Ok(file),
        }
    }
}
