//! The checked lane: connections that the kernel steers here are decided by SNI or Host.
//!
//! ```text
//! accept ─ sniff ┬ TLS ──── decide on SNI ───── dial ─ relay
//!                ├ HTTP ─── decide each Host ── dial ─ forward
//!                └ other ── decide on address ─ dial ─ relay
//! ```

mod dial;
mod hello;
mod http;
mod sniff;
mod splice;

use std::{io, net::IpAddr, sync::Arc, time::Duration};

use dial::{Dialer, Refusal};
use sandgate_policies::{Host, Protocol, Verdict};
use sniff::{Opening, sniff};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    runtime::Handle,
    time::timeout,
};

use crate::{
    dns::Resolver,
    listen::{self, Registry, reset_on_close},
};

/// How long a client that may use any protocol is given to speak before its server is.
const HEAD_START: Duration = Duration::from_millis(200);
/// The wait for a name at an address that we resolved. Browsers connect ahead of need.
const PATIENCE: Duration = Duration::from_secs(60);
/// The wait at any other address, which is most likely a bare one that must fail within a second.
const SHORT_PATIENCE: Duration = Duration::from_millis(750);

/// A fatal TLS `access_denied` alert.
const ACCESS_DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

pub(crate) async fn serve(
    listener: TcpListener,
    registry: Arc<Registry>,
    resolver: Arc<Resolver>,
    workers: Vec<Handle>,
) {
    for worker in workers.iter().cycle() {
        let (client, sandbox, ticket) = listen::accept(&listener, &registry).await;
        let (client, resolver) = (client.into_std(), resolver.clone());
        worker.spawn(async move {
            let mut client = TcpStream::from_std(client?)?;
            let original = client.local_addr()?;
            let dialer =
                Dialer { sandbox: &sandbox, ticket: &ticket, resolver: &resolver, original };
            if !matches!(ticket.unless_revoked(carry(dialer, &mut client)).await, Some(Ok(()))) {
                reset_on_close(&client);
            }
            // A policy change waits for the ticket, and must find the socket closed.
            drop(client);
            drop(ticket);
            io::Result::Ok(())
        });
    }
}

async fn carry(dialer: Dialer<'_>, client: &mut TcpStream) -> io::Result<()> {
    let sandbox = dialer.sandbox;
    let any_protocol =
        sandbox.judge(&sandbox.policy.load(), &dialer.unnamed(Protocol::Tcp)).allowed;
    let resolved = !sandbox.names.read().of(dialer.original.ip()).is_empty();
    let mut seen = Vec::new();
    let mut early = None;
    let mut server_spoke = false;
    if any_protocol && timeout(HEAD_START, client.peek(&mut [0])).await.is_err() {
        // The client may be waiting for a greeting. If it does speak first, it is still checked.
        let (origin, _) = dial::connect(&[dialer.original]).await?;
        let (mut ours, mut theirs) = ([0], [0]);
        server_spoke = tokio::select! {
            biased;
            _ = client.peek(&mut ours) => false,
            _ = origin.peek(&mut theirs) => true,
        };
        early = Some(origin);
    }
    let patience = if resolved && !any_protocol { PATIENCE } else { SHORT_PATIENCE };
    let opening =
        if server_spoke { Opening::Other } else { sniff(client, &mut seen, patience).await? };

    let (host, protocol) = match opening {
        Opening::Http => return Box::pin(http::serve(dialer, client, &seen, early)).await,
        Opening::Tls(host) => (host, Protocol::Tls),
        Opening::Other => (None, Protocol::Tcp),
        Opening::BrokenTls => {
            let refusal = dialer.report(
                &dialer.unnamed(Protocol::Tls),
                None,
                Verdict::deny("malformed ClientHello"),
            );
            return refusal.map_err(io::Error::other);
        }
    };
    let mut origin = match dialer.open(host, protocol, None, early).await {
        Ok((origin, _)) => origin,
        Err(Refusal::Denied(_)) if protocol == Protocol::Tls => {
            return client.write_all(&ACCESS_DENIED).await;
        }
        Err(refusal) => return Err(io::Error::other(refusal)),
    };
    origin.write_all(&seen).await?;
    drop(seen);
    splice::relay(client, &mut origin).await.inspect_err(|_| reset_on_close(&origin))
}

/// Reads what a client calls its server. An address gives no name; anything else odd gives `None`.
fn name_or_address(text: &[u8]) -> Option<Option<Host>> {
    if let Some(host) = Host::from_wire(text) {
        return Some(Some(host));
    }
    str::from_utf8(text).ok()?.trim_matches(['[', ']']).parse::<IpAddr>().ok().map(|_| None)
}
