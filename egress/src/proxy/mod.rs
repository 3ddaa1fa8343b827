//! The transparent proxy. It decides the connections that the kernel steers here by SNI or Host.
//!
//! ```text
//! accept ─ sniff ┬ TLS ──┬ no secret or request rule ── passthrough, decided by SNI
//!                │       └ otherwise ────────────────── http, after terminating TLS
//!                ├ CONNECT ──────────────────────────── sniffed again, as a connection to its target
//!                ├ HTTP ─────────────────────────────── http, decided by each request's Host
//!                └ other ┬ the server greets ────────── passthrough, decided by name
//!                        └ otherwise ────────────────── passthrough, decided by address
//! ```
//!
//! A connection to a name and port with a secret for `ssh` or `postgres` goes there, unsniffed.
//!
//! Both `passthrough` and `http` take their verdicts through a [`ProxyFlow`], and log the outcome
//! through a `FlowRecorder`.

mod flow;
mod git_report;
mod greeting;
mod hold;
mod http;
mod login;
mod passthrough;
mod postgres;
mod recorder;
mod resolve;
mod sniff;
mod ssh;

use std::{io, pin::pin, sync::Arc};

use flow::{Downstream, ProxyFlow};
use login::LoginTarget;
pub use postgres::Opening as PostgresOpening;
use recorder::{FlowError, FlowRecorder};
use sandgate_policies::{Protocol, Verdict};
use sniff::{Detected, Sniffed, sniff};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    runtime::Handle,
};
use tracing::{Instrument, debug, debug_span};

use crate::{
    dns,
    sandbox::{Acceptor, Age, MALFORMED_HELLO, Registry},
    secrets::{CertificateAuthority, Issuers, Login},
    socket::reset_on_close,
};

/// A fatal TLS `access_denied` alert.
const ACCESS_DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

/// Accepts steered connections, and hands them to `workers` round-robin.
pub(crate) async fn serve(
    listener: TcpListener,
    registry: Arc<Registry>,
    issuers: Arc<Issuers>,
    authority: Arc<CertificateAuthority>,
    workers: Vec<Handle>,
) {
    let mut acceptor = Acceptor::new(listener, registry);
    for worker in workers.iter().cycle() {
        // The connection is registered before it is authorised, so no policy change can miss it.
        let (client, sandbox, guard) = acceptor.accept().await;
        let client = client.into_std();
        let connector = sandbox.connector.clone();
        let issuers = issuers.clone();
        let authority = authority.clone();
        worker.spawn(async move {
            let mut client = TcpStream::from_std(client?)?;
            let original = client.local_addr()?;
            let span = debug_span!("connection", sandbox = sandbox.id, destination = %original);
            let downstream = Downstream {
                sandbox,
                connector,
                issuers,
                handle: guard.handle.clone(),
                original,
                is_browser: false,
                approval: None,
            };
            let outcome = guard
                .unless_revoked(serve_in_turns(downstream, &authority, &mut client))
                .instrument(span.clone())
                .await;
            match &outcome {
                Some(Ok(())) => debug!(parent: &span, "closed"),
                Some(Err(error)) => debug!(parent: &span, cause = %error.kind(), "reset"),
                None => debug!(parent: &span, "revoked"),
            }
            if !matches!(outcome, Some(Ok(()))) {
                reset_on_close(&client);
            }
            // A policy change waits for the guard to drop, and must then find the socket closed.
            drop(client);
            drop(guard);
            io::Result::Ok(())
        });
    }
}

/// An error resets the connection.
async fn serve_in_turns(
    downstream: Downstream,
    authority: &CertificateAuthority,
    client: &mut TcpStream,
) -> io::Result<()> {
    downstream.sandbox.take_turn(client, &downstream.handle).await;
    let turns = downstream.sandbox.account.turns.clone();
    turns.run(pin!(serve_connection(downstream, authority, client))).await
}

async fn serve_connection(
    mut downstream: Downstream,
    authority: &CertificateAuthority,
    client: &mut TcpStream,
) -> io::Result<()> {
    if let Some(target) = LoginTarget::of(&downstream) {
        return match &target.login {
            Login::Ssh(_) => Box::pin(ssh::serve(&target, authority, client)).await,
            Login::Postgres(login) => {
                Box::pin(postgres::serve(&target, login, authority, client)).await
            }
        };
    }
    let mut sniffed = sniff(&downstream, client, Vec::new()).await?;
    let mut _proxy_recorder = None;
    if matches!(sniffed.detected, Detected::Http) && sniffed.prefix.starts_with(b"CONNECT ") {
        let mut prefix = sniffed.prefix;
        let accepted = Box::pin(http::accept_connect(&downstream, client, &mut prefix)).await?;
        let Some(tunnel) = accepted else { return Ok(()) };
        downstream = tunnel.downstream;
        _proxy_recorder = Some(tunnel.recorder);
        sniffed = sniff(&downstream, client, prefix).await?;
    }
    let Sniffed { detected, prefix, early_upstream, greeted } = sniffed;
    debug!(?detected, "sniffed");
    if let Some(greeted) = greeted {
        return Box::pin(greeted.relay(&downstream, client, prefix)).await;
    }
    downstream.is_browser = matches!(detected, Detected::Tls { is_browser: true, .. });
    let stand_in_for = || downstream.sandbox.name_behind(downstream.original.ip());
    let (host, protocol) = match detected {
        Detected::Http => {
            return Box::pin(http::serve_plain(&downstream, client, &prefix, early_upstream)).await;
        }
        // With no SNI, TLS proves the name no more than any other bytes do.
        Detected::Tls { sni: None, .. } if let Some(host) = stand_in_for() => {
            (Some(host), Protocol::Tcp)
        }
        Detected::Tls { sni, .. } => (sni, Protocol::Tls),
        Detected::Other => (stand_in_for(), Protocol::Tcp),
        Detected::MalformedTls => {
            let flow = downstream.flow(None, Protocol::Tls);
            let denial = flow.deny(downstream.original, Verdict::deny(MALFORMED_HELLO));
            return Err(io::Error::other(denial));
        }
    };
    match downstream.flow(host.as_ref(), protocol).hold(Some(client)).await {
        Ok(approval) => downstream.approval = approval,
        Err(error) => return reject(client, protocol, error).await,
    }
    let downstream = &downstream;
    let flow = downstream.flow(host.as_ref(), protocol);
    match open_passthrough(&flow, early_upstream).await {
        Ok(Some((upstream, recorder))) => {
            passthrough::relay(downstream, client, prefix, upstream, &recorder).await
        }
        Ok(None) => {
            if let Err(error) = authorise_inspection(&flow.inspected()).await {
                return reject(client, protocol, error).await;
            }
            Box::pin(http::serve_inspected(downstream, authority, host, client, &prefix)).await
        }
        Err(error) => reject(client, protocol, error).await,
    }
}

/// Connects and authorises a flow that may be relayed unread. `None` if it has to be inspected.
async fn open_passthrough(
    flow: &ProxyFlow<'_>,
    early_upstream: Option<TcpStream>,
) -> Result<Option<(TcpStream, FlowRecorder)>, FlowError> {
    let Downstream { sandbox, connector, original, .. } = flow.downstream;
    let could_front =
        |address| sandbox.could_front(&sandbox.policy.load(), &flow.target(address), Age::New);
    if flow.must_inspect() || could_front(*original) {
        return Ok(None);
    }
    let (upstream, address) = flow.connect(flow.routes_by_name(), early_upstream).await?;
    dns::survey(sandbox, connector).await;
    if could_front(address) {
        return Ok(None);
    }
    let recorder = flow.authorise(address)?;
    // Another name may have turned up at the address just before the connection was registered.
    Ok((!could_front(address)).then_some((upstream, recorder)))
}

/// Decides an inspected connection without connecting upstream, which each request does for itself.
async fn authorise_inspection(flow: &ProxyFlow<'_>) -> Result<(), FlowError> {
    if flow.asks_by_request() {
        return Ok(());
    }
    match flow.allowed_addresses(flow.routes_by_name()).await {
        Ok(allowed) => allowed.first().map_or(Ok(()), |first| flow.authorise(*first).map(drop)),
        // The first request meets the same failure, and an HTTP response can explain it.
        Err(FlowError::Failed(_)) => Ok(()),
        Err(denial) => Err(denial),
    }
}

/// A denied TLS client gets an alert. Any other client is reset.
async fn reject(client: &mut TcpStream, protocol: Protocol, error: FlowError) -> io::Result<()> {
    match error {
        FlowError::Denied(_) if protocol == Protocol::Tls => client.write_all(&ACCESS_DENIED).await,
        error => Err(io::Error::other(error)),
    }
}
