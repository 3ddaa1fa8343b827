//! Decides where a steered connection may go, and connects there from the node.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use hickory_proto::rr::RecordType;
use sandgate_policies::{Host, Policy, Protocol, Request, Verdict};
use tokio::net::TcpStream;

use crate::{
    FlowRecord, Sandbox, Stage,
    connections::{Claim, Pass, Underway},
    dns,
    meter::Meter,
    outside::Outside,
};

const MAX_ATTEMPTS: usize = 4;

/// One connection that the kernel has steered to us.
#[derive(Clone)]
pub(crate) struct Steered {
    pub sandbox: Arc<Sandbox>,
    pub outside: Arc<Outside>,
    pub pass: Pass,
    /// Where the sandbox sent it.
    pub original: SocketAddr,
}

/// What a connection, or one request on it, is asking for.
#[derive(Clone, Copy)]
pub(crate) struct Dialer<'a> {
    steered: &'a Steered,
    host: Option<&'a Host>,
    protocol: Protocol,
    /// We end the TLS ourselves.
    pub inspected: bool,
    pub request: Option<Request<'a>>,
    /// The name of the secret that the request will carry.
    pub secret: Option<&'a str>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("denied by: {0}")]
    Denied(String),
    #[error("{0}")]
    Failed(String),
    /// hyper resets the client's stream with this reason.
    #[error("the origin did not begin the request")]
    Unprocessed(#[source] h2::Error),
}

impl Steered {
    pub(crate) fn dialer<'a>(&'a self, host: Option<&'a Host>, protocol: Protocol) -> Dialer<'a> {
        Dialer { steered: self, host, protocol, inspected: false, request: None, secret: None }
    }
}

impl Dialer<'_> {
    /// Connects. `early` is a connection to the original address, if one is
    /// open. `by_name` is [`Self::goes_by_name`], as the caller will remember it.
    pub(crate) async fn open(
        &self,
        by_name: bool,
        early: Option<TcpStream>,
    ) -> Result<(TcpStream, Meter), Refusal> {
        let start = Instant::now();
        let allowed = self.destinations(by_name).await?;
        let (stream, destination) = match early {
            Some(stream) if !by_name => (stream, self.steered.original),
            _ => self
                .steered
                .outside
                .connect(self.host.filter(|_| by_name), &allowed)
                .await
                .map_err(|error| self.failed(error))?,
        };
        let ends_tls = self.inspected && self.protocol == Protocol::Tls;
        let stage = if ends_tls { Stage::InspectedConnect } else { Stage::CheckedConnect };
        self.steered.sandbox.sink.timed(stage, start.elapsed());
        Ok((stream, self.authorise(destination)?))
    }

    /// Whether the connection goes to an address that we resolve for its name. The sandbox's own
    /// choice stands only if that is allowed for its own sake, and no secret could end up there.
    pub(crate) fn goes_by_name(&self) -> bool {
        let Some(host) = self.host else { return false };
        let Steered { sandbox, outside, original, .. } = self.steered;
        let policy = sandbox.policy.load();
        sandbox.vault.load().binds(self.host, self.protocol, original.port())
            || !Self { host: None, ..*self }.judge(&policy, *original).allowed
            || outside.has_proxy() && policy.resolve(host).allowed
    }

    /// The verdict that counts. No byte of the sandbox's is sent before it.
    pub(crate) fn authorise(&self, destination: SocketAddr) -> Result<Meter, Refusal> {
        let Steered { sandbox, pass, .. } = self.steered;
        let claim = self.claim(destination);
        let request = self.request.map(|line| Underway::new(claim.clone(), line));
        loop {
            let policy = sandbox.policy.load();
            let verdict = sandbox.judge(&policy, &claim, self.request);
            let is_current = || Arc::ptr_eq(&policy, &sandbox.policy.load());
            if !verdict.allowed || pass.claim(&claim, request.as_ref(), is_current) {
                return self.publish(destination, verdict, |flow| {
                    Meter::new(sandbox.clone(), flow, destination, request)
                });
            }
        }
    }

    /// Records `verdict`, and fails if it is a denial.
    pub(crate) fn report(&self, destination: SocketAddr, verdict: Verdict) -> Result<(), Refusal> {
        self.publish(destination, verdict, |_| ())
    }

    /// Logs why an allowed flow did not work.
    pub(crate) fn failed(&self, cause: impl std::fmt::Display) -> Refusal {
        let flow = self.record(self.steered.original, Verdict::allow(""));
        self.steered.sandbox.trouble(format_args!("{flow} failed: {cause}"));
        Refusal::Failed(cause.to_string())
    }

    pub(crate) fn judge<'p>(&self, policy: &'p Policy, destination: SocketAddr) -> Verdict<'p> {
        self.steered.sandbox.judge(policy, &self.claim(destination), self.request)
    }

    /// The allowed addresses, of which there is at least one.
    pub(crate) async fn destinations(&self, by_name: bool) -> Result<Vec<SocketAddr>, Refusal> {
        let (policy, original) = (self.steered.sandbox.policy.load_full(), self.steered.original);
        let candidates = match self.host.filter(|_| by_name) {
            Some(host) => {
                let lookup = policy.resolve(host);
                if !lookup.allowed {
                    self.report(original, lookup)?;
                }
                self.resolve(host).await?
            }
            None => vec![original],
        };
        let is_allowed = |to: &SocketAddr| self.judge(&policy, *to).allowed;
        let allowed: Vec<_> =
            candidates.iter().copied().filter(is_allowed).take(MAX_ATTEMPTS).collect();
        if let (true, Some(first)) = (allowed.is_empty(), candidates.first()) {
            self.report(*first, self.judge(&policy, *first))?;
        }
        Ok(allowed)
    }

    /// The name's addresses, with the sandbox's choice first.
    async fn resolve(&self, host: &Host) -> Result<Vec<SocketAddr>, Refusal> {
        let Steered { sandbox, outside, original, .. } = self.steered;
        let mut kinds = [RecordType::A, RecordType::AAAA];
        kinds.rotate_left(original.is_ipv6().into());
        let mut found = Vec::new();
        for kind in kinds {
            match dns::lookup_for(sandbox, &outside.resolver, host, kind).await {
                Ok(answer) => found.extend(
                    answer.addresses.iter().map(|ip| SocketAddr::new(*ip, original.port())),
                ),
                Err(_) if !found.is_empty() => break,
                // We gave the sandbox this address for this name, and nothing says otherwise.
                Err(_) if sandbox.names.read().of(original.ip()).contains(host) => {
                    return Ok(vec![*original]);
                }
                Err(error) => {
                    return Err(self.failed(format_args!("cannot resolve the name: {error}")));
                }
            }
            // A client whose IPv6 connection we have accepted will not fall back to IPv4, so we must.
            if original.is_ipv4() && !found.is_empty() {
                break;
            }
        }
        found.sort_by_key(|address| (address != original, address.is_ipv6()));
        if found.is_empty() { Err(self.failed("the name has no address")) } else { Ok(found) }
    }

    fn publish<T>(
        &self,
        destination: SocketAddr,
        verdict: Verdict,
        if_allowed: impl FnOnce(&FlowRecord) -> T,
    ) -> Result<T, Refusal> {
        let sandbox = &self.steered.sandbox;
        let resolved =
            (self.protocol == Protocol::Tcp).then(|| sandbox.name_behind(destination)).flatten();
        let flow = FlowRecord {
            host: self.host.or(resolved.as_ref()),
            ..self.record(destination, verdict)
        };
        sandbox.sink.record(&flow);
        if verdict.allowed {
            Ok(if_allowed(&flow))
        } else {
            Err(Refusal::Denied(verdict.rule.to_owned()))
        }
    }

    fn claim(&self, destination: SocketAddr) -> Claim {
        Claim {
            host: self.host.cloned(),
            destination,
            protocol: self.protocol,
            inspected: self.inspected,
        }
    }

    fn record<'r>(&'r self, destination: SocketAddr, verdict: Verdict<'r>) -> FlowRecord<'r> {
        let kind = if self.request.is_some() { Protocol::Http } else { self.protocol };
        FlowRecord {
            host: self.host,
            address: Some(destination.ip()),
            port: Some(destination.port()),
            request: self.request,
            secret: self.secret.filter(|_| verdict.allowed),
            ..FlowRecord::new(&self.steered.sandbox.id, kind.into(), verdict)
        }
    }
}
