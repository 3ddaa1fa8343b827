//! The recursive lookups of the daemon, and the DNS cache that all sandboxes share.

mod name_servers;
mod sockets;
mod system;
mod template;

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use hickory_proto::{
    op::{Query, ResponseCode},
    rr::{Name, RData, Record, RecordType},
};
use hickory_resolver::net::{DnsError, NetError};
use name_servers::LOOKUP_TIMEOUT;
pub(super) use name_servers::PodNameServers;
use quick_cache::{Weighter, sync::Cache};
use sandgate_policies::{Host, OwnName, is_stand_in};
use system::System;
pub(crate) use template::MAX_DATAGRAM;
use template::Template;
use tokio::time::timeout;

const MAX_CACHE_BYTES: u64 = 16 << 20;
const MAX_CHAIN: usize = 16;
const MAX_TTL: u32 = 3600;
const MAX_NEGATIVE_TTL: u32 = 60;
const DEFAULT_NEGATIVE_TTL: u32 = 5;
/// Short, so that a client gets the real address soon after it may have it.
const STAND_IN_TTL: u32 = 5;
const MAX_FAILURES: usize = 4096;
const FAILURE_MEMORY: Duration = Duration::from_secs(60);

/// A pod's ifindex, or `None` for the node. A CNI may refuse one pod's lookups, or learn from them
/// what it may reach, so pods share no answers.
type Asker = Option<u32>;

pub(crate) struct Resolver {
    system: System,
    cache: Cache<(Asker, Host, RecordType), Arc<Answer>, BySize>,
    /// When the lookup of a name last failed. Kept only for names that a proxy may know instead.
    failures: Cache<(Asker, Host), Instant>,
}

/// The records that answer one question, and nothing else that the upstream sent.
#[derive(Debug)]
pub(crate) struct Answer {
    pub template: Template,
    /// The names in the chain, after the first.
    pub aliases: Vec<Host>,
    pub addresses: Vec<IpAddr>,
    /// Why the name does not resolve.
    pub error: Option<&'static str>,
    expires: Instant,
}

#[derive(Clone)]
struct BySize;

fn asker(pod: Option<&PodNameServers>) -> Asker {
    pod.map(|pod| pod.source.ifindex)
}

impl Resolver {
    /// With no `name_servers`, those of /etc/resolv.conf are used.
    pub(crate) fn new(name_servers: &[SocketAddr]) -> io::Result<Self> {
        Ok(Self {
            system: System::new(name_servers)?,
            cache: Cache::with_weighter(4096, MAX_CACHE_BYTES, BySize),
            failures: Cache::new(MAX_FAILURES),
        })
    }

    pub(super) fn cached(
        &self,
        host: &Host,
        kind: RecordType,
        pod: Option<&PodNameServers>,
    ) -> Option<Arc<Answer>> {
        let now = Instant::now();
        if self.system.is_poll_due(now) {
            self.follow_system();
        }
        self.cache.get(&(asker(pod), host.clone(), kind)).filter(|answer| answer.expires > now)
    }

    pub(super) fn is_under_search_domain(&self, host: &Host) -> bool {
        if self.system.is_poll_due(Instant::now()) {
            self.follow_system();
        }
        self.system.is_under_search_domain(host)
    }

    pub(super) fn has_failed_lately(&self, host: &Host, pod: Option<&PodNameServers>) -> bool {
        self.failures
            .get(&(asker(pod), host.clone()))
            .is_some_and(|time| time.elapsed() < FAILURE_MEMORY)
    }

    pub(super) fn remember_failure(&self, host: &Host, pod: Option<&PodNameServers>) {
        self.failures.insert((asker(pod), host.clone()), Instant::now());
    }

    /// A query that has to leave does so in the name of `pod`.
    pub(super) async fn lookup(
        &self,
        host: &Host,
        kind: RecordType,
        pod: Option<&PodNameServers>,
    ) -> Result<Arc<Answer>, NetError> {
        if let Some(answer) = self.cached(host, kind, pod) {
            return Ok(answer);
        }
        // The future is boxed, so that those of cache hits stay small. It has its own timeout,
        // because hickory's restarts for a retry over TCP and for each CNAME.
        let fetch = Box::pin(timeout(LOOKUP_TIMEOUT, self.fetch(host, kind, pod)));
        let answer = Arc::new(fetch.await.map_err(|_| NetError::Timeout)??);
        self.cache.insert((asker(pod), host.clone(), kind), answer.clone());
        Ok(answer)
    }

    /// Other name servers may give other answers, as when a VPN has come up.
    fn follow_system(&self) {
        if self.system.refresh() {
            self.cache.clear();
            self.failures.clear();
        }
    }

    /// The query is built afresh, so nothing of a sandbox's own message leaves the node.
    async fn fetch(
        &self,
        host: &Host,
        kind: RecordType,
        pod: Option<&PodNameServers>,
    ) -> Result<Answer, NetError> {
        self.follow_system();
        let mut name = name_of(host)?;
        let question = Query::query(name.clone(), kind);
        let briefly = Some(DEFAULT_NEGATIVE_TTL);
        if let Some(listed) = self.system.listed(&name, kind) {
            return Answer::new(question, ResponseCode::NoError, listed, None, briefly);
        }
        let shared = self.system.name_servers();
        let name_servers = pod.map(|pod| pod.like(&shared)).unwrap_or(shared);
        let mut records = Vec::new();
        loop {
            // A CNAME may lead to such a name too.
            if Host::from_labels(name.iter()).is_some_and(|host| OwnName::of(&host).is_some()) {
                return Answer::new(question, ResponseCode::NXDomain, records, None, briefly);
            }
            let reply = match name_servers.ask(&Query::query(name.clone(), kind)).await {
                Ok(reply) => reply,
                Err(NetError::Dns(DnsError::NoRecordsFound(none))) => {
                    let soa = none.soa.map(|soa| soa.into_record_of_rdata());
                    let ttl = none.negative_ttl.unwrap_or(DEFAULT_NEGATIVE_TTL);
                    return Answer::new(question, none.response_code, records, soa, Some(ttl));
                }
                Err(error) => return Err(error),
            };

            let asked = name.clone();
            let found = follow(&reply.answers, &mut name, kind, &mut records)?;
            // A server that stops at a CNAME has left the rest of the chain to us.
            if found || name == asked || reply.response_code != ResponseCode::NoError {
                let negative =
                    (!found).then(|| reply.negative_ttl().unwrap_or(DEFAULT_NEGATIVE_TTL));
                return Answer::new(question, reply.response_code, records, None, negative);
            }
        }
    }
}

fn name_of(host: &Host) -> Result<Name, NetError> {
    Ok(Name::from_labels(host.as_str().split('.').map(str::as_bytes))?)
}

/// Walks the chain from `name`, moving it along, and keeps only the records on the way. Returns
/// whether the chain ended in records of `kind`.
fn follow(
    section: &[Record],
    name: &mut Name,
    kind: RecordType,
    kept: &mut Vec<Record>,
) -> Result<bool, NetError> {
    loop {
        let here = || section.iter().filter(|record| record.name == *name);
        let before = kept.len();
        kept.extend(here().filter(|record| record.record_type() == kind).cloned());
        if kept.len() > before {
            return Ok(true);
        }
        let cname = here().find_map(|record| match &record.data {
            RData::CNAME(target) => Some((record, target.0.clone())),
            _ => None,
        });
        let Some((record, target)) = cname else { return Ok(false) };
        if kept.len() >= MAX_CHAIN {
            return Err("the CNAME chain is too long, or loops".into());
        }
        kept.push(record.clone());
        *name = target;
    }
}

impl Answer {
    /// The seconds that a client may keep it.
    pub(crate) fn ttl(&self) -> u32 {
        self.expires.saturating_duration_since(Instant::now()).as_secs_f32().ceil() as u32
    }

    /// The answer to a question for the IPv4 address of `host`.
    pub(crate) fn stand_in(host: &Host, address: Ipv4Addr) -> Result<Self, NetError> {
        let name = name_of(host)?;
        let record = Record::from_rdata(name.clone(), STAND_IN_TTL, RData::A(address.into()));
        let question = Query::query(name, RecordType::A);
        Self::of_records(question, ResponseCode::NoError, vec![record], None, None)
    }

    /// Leaves out the addresses in the stand-in range, or one name could pose as another.
    fn new(
        question: Query,
        code: ResponseCode,
        mut records: Vec<Record>,
        soa: Option<Record>,
        negative_ttl: Option<u32>,
    ) -> Result<Self, NetError> {
        records.retain(|record| !record.data.ip_addr().is_some_and(is_stand_in));
        Self::of_records(question, code, records, soa, negative_ttl)
    }

    fn of_records(
        question: Query,
        code: ResponseCode,
        records: Vec<Record>,
        soa: Option<Record>,
        negative_ttl: Option<u32>,
    ) -> Result<Self, NetError> {
        let ttls = records
            .iter()
            .map(|record| record.ttl)
            .chain(negative_ttl.map(|ttl| ttl.min(MAX_NEGATIVE_TTL)));
        let ttl = ttls.min().unwrap_or_default().clamp(1, MAX_TTL);
        let alias = |record: &Record| match &record.data {
            RData::CNAME(target) => Host::from_labels(target.0.iter()),
            _ => None,
        };
        let addresses = records.iter().filter_map(|record| record.data.ip_addr());
        Ok(Self {
            aliases: records.iter().filter_map(alias).collect(),
            addresses: addresses.map(|address| address.to_canonical()).collect(),
            error: match code {
                ResponseCode::NoError => None,
                ResponseCode::NXDomain => Some("the name does not exist"),
                _ => Some(code.to_str()),
            },
            expires: Instant::now() + Duration::from_secs(ttl.into()),
            template: Template::new(question, code, records, soa)?,
        })
    }
}

impl Weighter<(Asker, Host, RecordType), Arc<Answer>> for BySize {
    fn weight(&self, (_, host, _): &(Asker, Host, RecordType), answer: &Arc<Answer>) -> u64 {
        // The addresses, aliases and offsets together take about as much again as the message.
        (size_of::<Answer>() + host.as_str().len() + 2 * answer.template.len()) as u64
    }
}
