//! The filtering DNS server. It answers all of a sandbox's port 53 traffic, whatever the address.

mod serve;
mod survey;

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Instant,
};

use hickory_proto::{
    op::{Edns, Message, MessageType, Metadata, OpCode, ResponseCode},
    rr::{DNSClass, RecordType, rdata::opt::EdnsOption},
};
use hickory_resolver::net::NetError;

use sandgate_policies::{Host, OwnName, Verdict};
pub(crate) use serve::{datagram_socket, serve_tcp, serve_udp};
pub(crate) use survey::{survey, survey_again};
use tracing::debug;

use crate::{
    flowlog::{FlowRecord, Kind, Stage},
    sandbox::{OverLimit, Sandbox},
    shares::{Cost, Permit},
    upstream::{Answer, Connector, Found, MAX_DATAGRAM},
};

/// RFC 8914: the option, and its code for "blocked by the operator".
const EXTENDED_ERROR: u16 = 15;
const BLOCKED: u16 = 15;
const OVER_RATE: &str = "quota: dns_per_second";
const TOO_MANY_PENDING: &str = "quota: queries in flight";

/// Whether a lookup may query the upstream name servers.
#[derive(Debug, Clone, Copy)]
pub enum Lookup {
    /// Nothing leaves the node.
    CacheOnly,
    Upstream,
}

#[derive(Clone, Copy)]
enum Transport {
    Udp,
    Tcp,
}

/// The outcome of the part of a query's handling that does not wait.
enum Step {
    Reply(Vec<u8>),
    Wait(Box<Pending>),
    /// Not a query at all.
    Ignore,
}

/// A query that needs the upstream resolver, a new stand-in address, or a change to the kernel's maps.
struct Pending {
    reply: Reply,
    sandbox: Arc<Sandbox>,
    host: Host,
    kind: RecordType,
    /// The name awaits an approval, or a secret logs in there. No query leaves for it.
    gets_stand_in: bool,
    /// The names under which the answer's addresses go into the FQDN cache.
    credited: Vec<Host>,
    /// The verdict that was recorded, to which a failure is added.
    rule: String,
    audited: bool,
    _permit: Permit,
}

struct Reply {
    message: Message,
    limit: usize,
}

/// A lookup that the proxy makes for the sandbox. A cache miss counts against the sandbox's quota,
/// or it could flood the upstream name servers through SNI and Host alone.
pub(crate) async fn lookup_for(
    sandbox: &Sandbox,
    connector: &Connector,
    host: &Host,
    kind: RecordType,
) -> Result<Found, NetError> {
    if let Some(found) = connector.cached(host, kind) {
        return Ok(found);
    }
    if !sandbox.limits.dns_queries.admit() {
        return Err(OVER_RATE.into());
    }
    let _permit = admit_pending(sandbox)?;
    connector.lookup(host, kind).await
}

/// Room for a query that waits upstream, on a socket of its own. The error names the limit.
fn admit_pending(sandbox: &Sandbox) -> Result<Permit, String> {
    sandbox.admit(&sandbox.limits.pending_dns_queries, Cost::SOCKET).map_err(|limit| match limit {
        OverLimit::Quota => TOO_MANY_PENDING.into(),
        OverLimit::Share(share) => share.to_string(),
    })
}

/// The addresses of both families, as far as they can be found.
pub(crate) async fn addresses_of(
    sandbox: &Sandbox,
    connector: &Connector,
    host: &Host,
    lookup: Lookup,
) -> Vec<IpAddr> {
    let find = async |kind| {
        let found = match lookup {
            Lookup::CacheOnly => connector.cached(host, kind),
            Lookup::Upstream => lookup_for(sandbox, connector, host, kind).await.ok(),
        };
        if let Some(Found::Answer(answer)) = found { Some(answer) } else { None }
    };
    let (v4, v6) = tokio::join!(find(RecordType::A), find(RecordType::AAAA));
    v4.iter().chain(&v6).flat_map(|answer| answer.addresses.iter().copied()).collect()
}

fn handle_query(sandbox: &Arc<Sandbox>, query: &[u8], transport: Transport) -> Step {
    let start = Instant::now();
    let step = decide(sandbox, query, transport);
    if let Step::Reply(_) = step {
        sandbox.sink.timed(Stage::DnsLocal, start.elapsed());
    }
    step
}

fn decide(sandbox: &Arc<Sandbox>, query: &[u8], transport: Transport) -> Step {
    let connector = &sandbox.connector;
    let Some(query) =
        Message::from_vec(query).ok().filter(|query| query.message_type == MessageType::Query)
    else {
        return Step::Ignore;
    };
    let reply = Reply::to(query, transport);
    let (OpCode::Query, [question]) = (reply.message.op_code, reply.message.queries.as_slice())
    else {
        return Step::Reply(reply.encode(ResponseCode::NotImp));
    };
    let host = Host::from_labels(question.name.iter());
    let kind = question.query_type;
    let class = question.query_class;
    let record = |verdict: Verdict, error: Option<&str>| {
        debug!(sandbox = sandbox.id, host = host.as_ref().map(Host::as_str), %kind, verdict.allowed, verdict.rule, "DNS query");
        sandbox.sink.record(&FlowRecord {
            host: host.as_ref(),
            error,
            ..FlowRecord::new(&sandbox.id, Kind::Dns, verdict)
        });
    };
    let deny = |reply: Reply, code, verdict: Verdict| {
        record(verdict, None);
        Step::Reply(reply.denial(code, verdict.rule))
    };
    if !sandbox.limits.dns_queries.admit() {
        return deny(reply, ResponseCode::ServFail, Verdict::deny(OVER_RATE));
    }
    let Some(name) = &host else {
        return deny(reply, ResponseCode::NXDomain, Verdict::deny("not a host name"));
    };

    let policy = sandbox.policy.load();
    let mut verdict = policy.resolve(name);
    let mut credited = Vec::from_iter(verdict.allowed.then(|| name.clone()));
    for head in sandbox.fqdn_cache.read().chain_heads(name) {
        let as_alias = policy.resolve_alias(name, head);
        if as_alias.allowed {
            credited.push(head.clone());
            verdict = if verdict.allowed && !verdict.audited { verdict } else { as_alias };
        }
    }
    // If a default that asks answered every name, a client would stop at its first search domain,
    // and never try the name that it means. A pod inherits the node's search domains.
    let is_held = verdict.asks()
        && (name.is_public() && !connector.is_under_search_domain(name)
            || policy.has_rule_for(name));
    if !verdict.allowed && !is_held {
        // Not REFUSED, which would stop musl's search list.
        return deny(reply, ResponseCode::NXDomain, Verdict::deny(verdict.rule));
    }
    let own = OwnName::of(name);
    let gets_stand_in = is_held || sandbox.vault.load().logs_in_to(name);

    let ready = match kind {
        _ if class != DNSClass::IN => Err(ResponseCode::NotImp),
        RecordType::ANY | RecordType::AXFR | RecordType::IXFR => Err(ResponseCode::NotImp),
        // These advertise ECH keys and HTTP/3, and either would hide the name from the checked lane.
        RecordType::HTTPS | RecordType::SVCB => Err(ResponseCode::NoError),
        _ if gets_stand_in || own.is_some() => Ok(Some(Found::StandIn)),
        _ => Ok(connector.cached(name, kind).map(|found| connector.for_sandbox(found))),
    };
    let error = if let Ok(Some(Found::Answer(answer))) = &ready { answer.error } else { None };
    let step = match ready {
        Err(code) => Step::Reply(reply.encode(code)),
        Ok(Some(Found::Answer(answer)))
            if sandbox.has_resolved(&credited, &answer.addresses, &answer.aliases) =>
        {
            Step::Reply(reply.answer(&answer))
        }
        Ok(Some(Found::StandIn)) if kind != RecordType::A => {
            Step::Reply(reply.encode(ResponseCode::NoError))
        }
        Ok(Some(Found::StandIn)) if let Some(member) = policy.member_named(name) => {
            Step::Reply(reply.stand_in(name, member.address))
        }
        Ok(Some(Found::StandIn)) if let Some(address) = sandbox.known_stand_in(name) => {
            Step::Reply(reply.stand_in(name, address))
        }
        Ok(_) => match admit_pending(sandbox) {
            Ok(_permit) => {
                let sandbox = sandbox.clone();
                let host = name.clone();
                let rule = verdict.rule.to_owned();
                let audited = verdict.audited;
                let pending = Pending {
                    reply,
                    sandbox,
                    host,
                    kind,
                    gets_stand_in,
                    credited,
                    rule,
                    audited,
                    _permit,
                };
                Step::Wait(Box::new(pending))
            }
            Err(limit) => return deny(reply, ResponseCode::ServFail, Verdict::deny(&limit)),
        },
    };
    // Such a lookup is neither allowed nor denied. The connection that follows it is what is logged.
    let precedes_question =
        is_held && matches!(kind, RecordType::A | RecordType::AAAA | RecordType::HTTPS);
    if own != Some(OwnName::Denials) && !precedes_question {
        record(verdict, error);
    }
    step
}

impl Pending {
    async fn finish(self) -> Vec<u8> {
        let Self { reply, sandbox, host, kind, gets_stand_in, credited, rule, audited, _permit } =
            self;
        let failed = |error: &str| {
            let verdict = Verdict { audited, ..Verdict::allow(&rule) };
            let flow = FlowRecord {
                host: Some(&host),
                ..FlowRecord::new(&sandbox.id, Kind::Dns, verdict)
            };
            sandbox.sink.amend(&flow, &FlowRecord { error: Some(error), ..flow });
        };
        let start = Instant::now();
        let connector = &sandbox.connector;
        let found =
            if gets_stand_in { Ok(Found::StandIn) } else { connector.lookup(&host, kind).await };
        let answer = match found.map(|found| connector.for_sandbox(found)) {
            Ok(Found::Answer(answer)) => answer,
            Ok(Found::StandIn) if kind != RecordType::A => {
                return reply.encode(ResponseCode::NoError);
            }
            Ok(Found::StandIn) => match sandbox.stand_in(&host).await {
                Ok(address) => return reply.stand_in(&host, address),
                Err(error) => {
                    sandbox.warn(format_args!("cannot answer for {host}: {error}"));
                    return reply.encode(ResponseCode::ServFail);
                }
            },
            Err(error) => {
                sandbox.warn(format_args!("cannot resolve {host}: {error}"));
                failed(&format!("cannot resolve the name: {error}"));
                return reply.encode(ResponseCode::ServFail);
            }
        };
        if let Some(error) = answer.error {
            failed(error);
        }
        // Before the reply, after which a browser would reuse another name's connection.
        for name in credited.iter().filter(|name| sandbox.is_guarded(name)) {
            sandbox.guard(name, &answer.addresses, false).await;
        }
        // Open the addresses in the kernel before replying, or the client's first packet would be
        // denied.
        if !sandbox.has_resolved(&credited, &answer.addresses, &answer.aliases)
            && let Err(error) = sandbox.add_resolved(credited, answer.clone()).await
        {
            sandbox.warn(format_args!("cannot open the addresses of {host}: {error}"));
            failed(&format!("cannot open the name's addresses: {error}"));
            return reply.encode(ResponseCode::ServFail);
        }
        sandbox.sink.timed(Stage::DnsUpstream, start.elapsed());
        reply.answer(&answer)
    }
}

impl Reply {
    fn to(query: Message, transport: Transport) -> Self {
        let limit = match transport {
            Transport::Udp => query.max_payload().min(MAX_DATAGRAM),
            Transport::Tcp => u16::MAX,
        };
        let mut message = Message::response(query.id, query.op_code);
        message.metadata = Metadata::response_from_request(&query.metadata);
        message.metadata.recursion_available = true;
        message.edns = query.edns.map(|_| Edns::new().set_max_payload(MAX_DATAGRAM).clone());
        message.queries = query.queries;
        Self { message, limit: limit.into() }
    }

    fn answer(mut self, answer: &Answer) -> Vec<u8> {
        let bytes = answer.template.fill(&self.message, answer.ttl());
        if bytes.len() <= self.limit {
            return bytes;
        }
        self.message.metadata.truncation = true;
        self.encode(ResponseCode::NoError)
    }

    fn stand_in(self, host: &Host, address: Ipv4Addr) -> Vec<u8> {
        match Answer::stand_in(host, address) {
            Ok(answer) => self.answer(&answer),
            Err(_) => self.encode(ResponseCode::ServFail),
        }
    }

    /// A denial carries no SOA, so that no client caches it past a change of policy.
    fn denial(mut self, code: ResponseCode, rule: &str) -> Vec<u8> {
        if let Some(edns) = &mut self.message.edns {
            let reason = format!("sandgate: {}", &rule[..rule.floor_char_boundary(200)]);
            let option = [&BLOCKED.to_be_bytes(), reason.as_bytes()].concat();
            edns.options_mut().insert(EdnsOption::Unknown(EXTENDED_ERROR, option));
        }
        self.encode(code)
    }

    fn encode(mut self, code: ResponseCode) -> Vec<u8> {
        self.message.metadata.response_code = code;
        self.message.to_vec().unwrap_or_default()
    }
}
