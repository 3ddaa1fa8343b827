//! The checked lane: connections that the kernel steers here are decided by SNI or Host.
//!
//! ```text
//! accept ─ sniff ┬ TLS ──┬ decide on SNI ─────── dial ─ relay
//!                │       └ secrets or paths ──── inspect, in `web`
//!                ├ HTTP ── decide each Host ──── forward, in `web`
//!                └ other ─ decide on address ─── dial ─ relay
//! ```

mod hello;
mod sniff;
mod splice;

use std::{io, net::IpAddr, sync::Arc, time::Duration};

use sandgate_policies::{Host, Protocol, Verdict};
use sniff::{Opening, sniff};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    runtime::Handle,
    time::timeout,
};

use crate::{
    Authority,
    denial::MALFORMED_HELLO,
    dial::{Refusal, Steered},
    listen::{self, Registry, reset_on_close},
    outside::Outside,
    web,
};

/// How long a client that may use any protocol is given to speak before its server is.
const HEAD_START: Duration = Duration::from_millis(200);
/// The wait for a name at an address that we resolved. Browsers connect ahead of need.
const PATIENCE: Duration = Duration::from_secs(60);
/// The wait at any other address, which is most likely a bare one that must fail within a second.
const SHORT_PATIENCE: Duration = Duration::from_millis(750);

/// A fatal TLS `access_denied` alert.
pub(crate) const ACCESS_DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

/// Is reset if its relay fails or is revoked. A plain close would still deliver what is queued.
struct Origin {
    stream: TcpStream,
    is_finished: bool,
}

pub(crate) async fn serve(
    listener: TcpListener,
    registry: Arc<Registry>,
    outside: Arc<Outside>,
    authority: Arc<Authority>,
    workers: Vec<Handle>,
) {
    for worker in workers.iter().cycle() {
        let (client, sandbox, ticket) = listen::accept(&listener, &registry).await;
        let (client, outside, authority) = (client.into_std(), outside.clone(), authority.clone());
        worker.spawn(async move {
            let mut client = TcpStream::from_std(client?)?;
            let original = client.local_addr()?;
            let steered = Steered { sandbox, outside, pass: ticket.pass.clone(), original };
            if !matches!(
                ticket.unless_revoked(carry(&steered, &authority, &mut client)).await,
                Some(Ok(()))
            ) {
                reset_on_close(&client);
            }
            // A policy change waits for the ticket, and must find the socket closed.
            drop(client);
            drop(ticket);
            io::Result::Ok(())
        });
    }
}

async fn carry(steered: &Steered, authority: &Authority, client: &mut TcpStream) -> io::Result<()> {
    let Steered { sandbox, outside, original, .. } = steered;
    let any_protocol =
        steered.dialer(None, Protocol::Tcp).judge(&sandbox.policy.load(), *original).allowed;
    let resolved = !sandbox.names.read().of(original.ip()).is_empty();
    let mut seen = Vec::new();
    let mut early = None;
    let mut server_spoke = false;
    // A silent client may be waiting for a greeting. If it does speak first, it is still checked.
    if any_protocol
        && timeout(HEAD_START, client.peek(&mut [0])).await.is_err()
        && let Ok((origin, _)) = outside.connect(None, &[*original]).await
    {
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
        Opening::Http => return Box::pin(web::serve_plain(steered, client, &seen, early)).await,
        Opening::Tls(host) => (host, Protocol::Tls),
        Opening::Other => (None, Protocol::Tcp),
        Opening::BrokenTls => {
            let malformed = Verdict::deny(MALFORMED_HELLO);
            let refusal = steered.dialer(None, Protocol::Tls).deny(*original, malformed);
            return Err(io::Error::other(refusal));
        }
    };
    let mut dialer = steered.dialer(host.as_ref(), protocol);
    dialer.inspected = protocol == Protocol::Tls
        && sandbox.must_inspect(&sandbox.policy.load(), host.as_ref(), *original);
    let opened = if dialer.inspected {
        // Each request dials for itself, so that a failure can be explained in a reply.
        drop(early);
        match dialer.destinations(dialer.goes_by_name()).await {
            Ok(allowed) => allowed
                .first()
                .map_or(Ok(()), |first| dialer.authorise(*first).map(drop))
                .map(|()| None),
            Err(Refusal::Failed(_)) => Ok(None),
            Err(denial) => Err(denial),
        }
    } else {
        dialer.open(dialer.goes_by_name(), early).await.map(Some)
    };
    let (origin, meter) = match opened {
        Ok(Some(opened)) => opened,
        Ok(None) => {
            return Box::pin(web::serve_inspected(steered, authority, host, client, &seen)).await;
        }
        Err(Refusal::Denied(_)) if protocol == Protocol::Tls => {
            return client.write_all(&ACCESS_DENIED).await;
        }
        Err(refusal) => return Err(io::Error::other(refusal)),
    };
    let mut origin = Origin { stream: origin, is_finished: false };
    origin.stream.write_all(&seen).await?;
    meter.sent.add(seen.len());
    drop(seen);
    splice::relay(client, &mut origin.stream, &meter).await.inspect_err(|error| {
        // Many servers end a finished exchange with a reset, and that is no failure.
        if meter.received.get() == 0 && origin.stream.peer_addr().is_err() {
            meter.failed(format_args!("the origin did not answer: {error}"));
        }
    })?;
    origin.is_finished = true;
    Ok(())
}

impl Drop for Origin {
    fn drop(&mut self) {
        if !self.is_finished {
            reset_on_close(&self.stream);
        }
    }
}

/// Reads what a client calls its server. An address gives no name; anything else odd gives `None`.
pub(crate) fn name_or_address(text: &[u8]) -> Option<Option<Host>> {
    if let Some(host) = Host::from_wire(text) {
        return Some(Some(host));
    }
    str::from_utf8(text).ok()?.trim_matches(['[', ']']).parse::<IpAddr>().ok().map(|_| None)
}
