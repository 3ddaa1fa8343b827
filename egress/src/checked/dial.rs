//! Decides where a checked connection may go, and connects there from the node.

use std::{io, net::SocketAddr, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use hickory_proto::rr::RecordType;
use sandgate_policies::{Host, Protocol, Request, Verdict};
use socket2::SockRef;
use tokio::{net::TcpStream, time::timeout};

use crate::{
    FlowRecord, Sandbox,
    connections::{Claim, Ticket},
    dns::Resolver,
    listen,
};

const CONNECT_TIME: Duration = Duration::from_secs(30);
/// How long one address has to answer before the next is tried beside it (RFC 8305).
const STAGGER: Duration = Duration::from_millis(250);
const MAX_ATTEMPTS: usize = 4;

/// One steered connection's authority to reach the world.
#[derive(Clone, Copy)]
pub(super) struct Dialer<'a> {
    pub sandbox: &'a Sandbox,
    pub ticket: &'a Ticket,
    pub resolver: &'a Resolver,
    /// Where the sandbox sent the connection.
    pub original: SocketAddr,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("denied by: {0}")]
    Denied(String),
    #[error("{0}")]
    Unreachable(String),
}

impl Dialer<'_> {
    /// Connects on behalf of `host`. `early` is a connection to the original address, if one is open.
    pub(super) async fn open(
        &self,
        host: Option<Host>,
        protocol: Protocol,
        request: Option<Request<'_>>,
        early: Option<TcpStream>,
    ) -> Result<(TcpStream, Claim), Refusal> {
        let mut claim = Claim { host, destination: self.original, protocol };
        let dialed = async {
            let allowed = self.destinations(&claim, request).await?;
            match early {
                Some(stream) if allowed == [self.original] => Ok((stream, self.original)),
                _ => {
                    connect(&allowed).await.map_err(|error| Refusal::Unreachable(error.to_string()))
                }
            }
        };
        let dialed = dialed.await.inspect_err(|refusal| {
            if let Refusal::Unreachable(cause) = refusal {
                let flow = self.record(&claim, request, Verdict::allow(""));
                self.sandbox.trouble(format_args!("cannot reach {flow}: {cause}"));
            }
        });
        let (stream, destination) = dialed?;
        claim.destination = destination;
        self.authorise(&claim, request)?;
        Ok((stream, claim))
    }

    /// The verdict that counts. No byte of the sandbox's is sent before it.
    pub(super) fn authorise(&self, claim: &Claim, request: Option<Request>) -> Result<(), Refusal> {
        let policy = self.ticket.claim(claim, || self.sandbox.policy.load());
        self.report(claim, request, self.sandbox.judge(&policy, claim))
    }

    /// Records `verdict`, and fails if it is a denial.
    pub(super) fn report(
        &self,
        claim: &Claim,
        request: Option<Request>,
        verdict: Verdict,
    ) -> Result<(), Refusal> {
        self.sandbox.sink.record(&self.record(claim, request, verdict));
        if verdict.allowed { Ok(()) } else { Err(Refusal::Denied(verdict.rule.to_owned())) }
    }

    pub(super) fn unnamed(&self, protocol: Protocol) -> Claim {
        Claim { host: None, destination: self.original, protocol }
    }

    /// The address that the sandbox chose, if that is allowed for its own sake. Otherwise only
    /// addresses that we resolved, so that an allowed name cannot be sent to a stranger.
    async fn destinations(
        &self,
        claim: &Claim,
        request: Option<Request<'_>>,
    ) -> Result<Vec<SocketAddr>, Refusal> {
        let policy = self.sandbox.policy.load_full();
        let candidates = match &claim.host {
            Some(host) if !self.sandbox.judge(&policy, &self.unnamed(claim.protocol)).allowed => {
                let lookup = policy.resolve(host);
                if !lookup.allowed {
                    self.report(claim, request, lookup)?;
                }
                self.resolve(host).await?
            }
            _ => vec![self.original],
        };
        let at = |destination| Claim { destination, ..claim.clone() };
        let is_allowed = |to: &SocketAddr| self.sandbox.judge(&policy, &at(*to)).allowed;
        let allowed: Vec<_> =
            candidates.iter().copied().filter(is_allowed).take(MAX_ATTEMPTS).collect();
        if let (true, Some(first)) = (allowed.is_empty(), candidates.first()) {
            self.report(&at(*first), request, self.sandbox.judge(&policy, &at(*first)))?;
        }
        Ok(allowed)
    }

    /// The name's addresses in the sandbox's own family if it has any, with the sandbox's choice first.
    async fn resolve(&self, host: &Host) -> Result<Vec<SocketAddr>, Refusal> {
        let mut kinds = [RecordType::A, RecordType::AAAA];
        kinds.rotate_left(self.original.is_ipv6().into());
        for kind in kinds {
            let answer = match self.resolver.lookup(host, kind).await {
                Ok(answer) => answer,
                // We gave the sandbox this address for this name, and nothing says otherwise.
                Err(_) if self.sandbox.names.read().of(self.original.ip()).contains(host) => {
                    return Ok(vec![self.original]);
                }
                Err(error) => {
                    return Err(Refusal::Unreachable(format!("cannot resolve the name: {error}")));
                }
            };
            let mut found: Vec<_> = answer
                .addresses
                .iter()
                .map(|ip| SocketAddr::new(*ip, self.original.port()))
                .collect();
            found.sort_by_key(|address| *address != self.original);
            if !found.is_empty() {
                return Ok(found);
            }
        }
        Err(Refusal::Unreachable("the name has no address".into()))
    }

    fn record<'r>(
        &'r self,
        claim: &'r Claim,
        request: Option<Request<'r>>,
        verdict: Verdict<'r>,
    ) -> FlowRecord<'r> {
        FlowRecord {
            host: claim.host.as_ref(),
            address: Some(claim.destination.ip()),
            port: Some(claim.destination.port()),
            request,
            ..FlowRecord::new(&self.sandbox.id, claim.protocol.into(), verdict)
        }
    }
}

/// The first of `addresses` to answer.
pub(super) async fn connect(addresses: &[SocketAddr]) -> io::Result<(TcpStream, SocketAddr)> {
    let mut waiting = addresses.iter().copied();
    let mut attempts = FuturesUnordered::new();
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    loop {
        attempts.extend(waiting.next().map(|address| async move {
            let stream = timeout(CONNECT_TIME, TcpStream::connect(address)).await??;
            listen::tune(&SockRef::from(&stream))?;
            Ok((stream, address))
        }));
        let wait = if waiting.len() > 0 { STAGGER } else { CONNECT_TIME };
        match timeout(wait, attempts.next()).await {
            Ok(Some(Ok(connected))) => return Ok(connected),
            Ok(Some(Err(error))) => failure = error,
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}
