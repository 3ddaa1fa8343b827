//! Decides where a steered connection may go, and connects there from the node.

use std::{fmt::Display, net::SocketAddr, sync::Arc, time::Instant};

use hickory_proto::rr::RecordType;
use sandgate_policies::{Host, Policy, Protocol, Request, RequestHead, Verdict};
use tokio::net::TcpStream;

use crate::{
    Binding, FlowRecord, Sandbox, Stage,
    connections::{Claim, Pass, Underway},
    denial::ONLY_WEB,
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
    pub request: Option<&'a Arc<RequestHead>>,
    /// Those whose secrets the request is to carry, with the best match last.
    pub bindings: &'a [&'a Binding],
}

/// Calls its function if it is dropped while it still has it.
struct OnDrop<F: FnOnce()>(Option<F>);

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
        Dialer { steered: self, host, protocol, inspected: false, request: None, bindings: &[] }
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
            _ => {
                let first = allowed.first().copied().unwrap_or(self.steered.original);
                let connect = self.steered.outside.connect(self.host.filter(|_| by_name), &allowed);
                let connected = noting_abandonment(connect, |cause| self.failed_at(first, cause));
                connected.await.map_err(|error| {
                    self.failed_at(first, format_args!("cannot connect: {error}"))
                })?
            }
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
        loop {
            let policy = sandbox.policy.load();
            let verdict = sandbox.judge(&policy, &claim, self.request.map(|head| head.line()));
            if !verdict.allowed || self.has_overrides() {
                self.deny_unless_allowed(&policy, destination)?;
            }
            let (request, binding) = self.request.map(|head| self.underway(&claim, head)).unzip();
            let is_current = || Arc::ptr_eq(&policy, &sandbox.policy.load());
            if !verdict.allowed || !pass.claim(&claim, request.as_ref(), is_current) {
                continue;
            }
            let meter = self.describe(destination, verdict, |flow| {
                let binding = binding.flatten();
                let vault = binding.is_some_and(|binding| !binding.is_from_file);
                let flow = FlowRecord { secret: binding.map(Binding::name), vault, ..flow };
                sandbox.sink.record(&flow);
                Meter::new(sandbox.clone(), &flow, destination, request)
            });
            for reading in self.request.iter().flat_map(|head| head.readings().skip(1)) {
                meter.record_override(reading, sandbox.judge(&policy, &claim, Some(reading)));
            }
            return Ok(meter);
        }
    }

    /// Records a denial.
    pub(crate) fn deny(&self, destination: SocketAddr, verdict: Verdict) -> Refusal {
        self.describe(destination, verdict, |flow| self.steered.sandbox.sink.record(&flow));
        Refusal::Denied(verdict.rule.to_owned())
    }

    /// Records why a flow did not work, before it was authorised. After that, use its [`Meter`].
    pub(crate) fn failed(&self, cause: impl Display) -> Refusal {
        self.failed_at(self.steered.original, cause)
    }

    pub(crate) fn judge<'p>(&self, policy: &'p Policy, destination: SocketAddr) -> Verdict<'p> {
        let claim = self.claim(destination);
        match self.request {
            Some(head) => {
                head.decide(|line| self.steered.sandbox.judge(policy, &claim, Some(line))).1
            }
            None => self.steered.sandbox.judge(policy, &claim, None),
        }
    }

    /// The allowed addresses, of which there is at least one.
    pub(crate) async fn destinations(&self, by_name: bool) -> Result<Vec<SocketAddr>, Refusal> {
        let (policy, original) = (self.steered.sandbox.policy.load_full(), self.steered.original);
        let candidates = match self.host.filter(|_| by_name) {
            Some(host) => {
                let lookup = policy.resolve(host);
                if !lookup.allowed {
                    return Err(self.deny(original, lookup));
                }
                self.resolve(host).await?
            }
            None => vec![original],
        };
        let is_allowed = |to: &SocketAddr| self.judge(&policy, *to).allowed;
        let allowed: Vec<_> =
            candidates.iter().copied().filter(is_allowed).take(MAX_ATTEMPTS).collect();
        if let (true, Some(first)) = (allowed.is_empty(), candidates.first()) {
            self.deny_unless_allowed(&policy, *first)?;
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

    fn has_overrides(&self) -> bool {
        self.request.is_some_and(|head| head.readings().nth(1).is_some())
    }

    /// A request is recorded under the method and path for which it is denied.
    fn deny_unless_allowed(&self, policy: &Policy, to: SocketAddr) -> Result<(), Refusal> {
        let (sandbox, claim) = (&self.steered.sandbox, self.claim(to));
        let Some(head) = self.request else {
            let verdict = sandbox.judge(policy, &claim, None);
            if verdict.allowed {
                return Ok(());
            }
            if self.protocol == Protocol::Tcp && sandbox.admits_by_name(policy, to) {
                return Err(self.deny(to, Verdict::deny(&format!("{}: {ONLY_WEB}", verdict.rule))));
            }
            return Err(self.deny(to, verdict));
        };
        let (reading, verdict) = head.decide(|line| sandbox.judge(policy, &claim, Some(line)));
        if verdict.allowed {
            return Ok(());
        }
        self.describe(to, verdict, |flow| {
            sandbox.sink.record(&FlowRecord { request: Some(reading), ..flow });
        });
        let (Request { method, path }, rule) = (reading, verdict.rule);
        let is_override = method != head.line().method || path != head.line().path;
        Err(Refusal::Denied(if is_override {
            format!("{rule}, since the request asks to be taken for {method} {path}")
        } else {
            rule.to_owned()
        }))
    }

    /// The request, and the binding of its secret. A secret that has been removed since the bindings
    /// were picked, as it may during a slow dial, is left out.
    fn underway(
        &self,
        claim: &Claim,
        head: &Arc<RequestHead>,
    ) -> (Arc<Underway>, Option<&Binding>) {
        let vault = self.steered.sandbox.vault.load();
        let is_bound = |binding: &&&Binding| {
            binding.credentials().all(|credential| vault.binds_credential(credential, claim, head))
        };
        let (mut credentials, mut secret) = (Vec::new(), None);
        for binding in self.bindings.iter().filter(is_bound) {
            credentials.extend(binding.credentials().cloned());
            secret = Some(*binding);
        }
        (Underway::new(claim.clone(), head.clone(), credentials), secret)
    }

    fn failed_at(&self, destination: SocketAddr, cause: impl Display) -> Refusal {
        let (sandbox, cause) = (&self.steered.sandbox, cause.to_string());
        let policy = sandbox.policy.load();
        self.describe(destination, self.judge(&policy, destination), |flow| {
            sandbox.trouble(format_args!("{flow} failed: {cause}"));
            sandbox.sink.record(&FlowRecord { error: Some(&cause), ..flow });
        });
        Refusal::Failed(cause)
    }

    pub(crate) fn claim(&self, destination: SocketAddr) -> Claim {
        Claim {
            host: self.host.cloned(),
            destination,
            protocol: self.protocol,
            inspected: self.inspected,
        }
    }

    /// Gives `then` the flow's record.
    fn describe<T>(
        &self,
        destination: SocketAddr,
        verdict: Verdict,
        then: impl FnOnce(FlowRecord) -> T,
    ) -> T {
        let sandbox = &self.steered.sandbox;
        let resolved =
            (self.protocol == Protocol::Tcp).then(|| sandbox.name_behind(destination)).flatten();
        let kind = if self.request.is_some() { Protocol::Http } else { self.protocol };
        then(FlowRecord {
            host: self.host.or(resolved.as_ref()),
            address: Some(destination.ip()),
            port: Some(destination.port()),
            request: self.request.map(|head| head.line()),
            ..FlowRecord::new(&sandbox.id, kind.into(), verdict)
        })
    }
}

/// Waits for an origin. If the wait is cancelled, as it is when the client gives up, `failed` is told.
pub(crate) async fn noting_abandonment<T>(
    wait: impl Future<Output = T>,
    failed: impl FnOnce(&str) -> Refusal,
) -> T {
    let mut guard = OnDrop(Some(|| {
        failed("the connection was closed before the origin answered");
    }));
    let output = wait.await;
    guard.0 = None;
    output
}

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        if let Some(function) = self.0.take() {
            function();
        }
    }
}
