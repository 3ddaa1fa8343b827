//! Where we speak HTTP ourselves: plain HTTP, and the inspected lane, which ends the sandbox's TLS.
//!
//! Each request is parsed, decided and written anew, so an origin cannot find a request in the
//! stream that we did not.

pub(crate) mod body;
mod exchange;
mod form;
mod http2;
mod masking;
mod origin;
mod request;
mod upstreams;

use std::{io, sync::Arc, time::Duration};

use exchange::{Exchanges, Upgrade};
use hyper::{server::conn, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
pub(crate) use origin::Pool;
use sandgate_policies::{Host, Protocol, Verdict};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use crate::{Authority, Sandbox, checked::ACCESS_DENIED, dial::Steered};

const MAX_HEAD: usize = 128 << 10;
/// What one HTTP/2 stream may have in flight.
const WINDOW: u32 = 512 << 10;
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);
const LINGER_TIME: Duration = Duration::from_secs(5);

/// `seen` is what has been read from `client` already.
pub(crate) async fn serve_plain(
    steered: &Steered,
    client: &mut TcpStream,
    seen: &[u8],
    early: Option<TcpStream>,
) -> io::Result<()> {
    let watch = duplicate(client)?;
    let exchanges = Exchanges::new(steered.clone(), None, early);
    serve_http1(&steered.sandbox, exchanges, replay(seen, client), watch, true).await?;
    linger(client).await
}

pub(crate) async fn serve_inspected(
    steered: &Steered,
    authority: &Authority,
    host: Option<Host>,
    client: &mut TcpStream,
    seen: &[u8],
) -> io::Result<()> {
    let watch = duplicate(client)?;
    let name = host.as_ref().map_or_else(|| steered.original.ip().to_string(), Host::to_string);
    let acceptor = TlsAcceptor::from(match authority.cached(&name) {
        Some(config) => config,
        None if steered.sandbox.certificate_rate.admit() => {
            authority.issue(&name).map_err(io::Error::other)?
        }
        None => {
            let over = Verdict::deny("quota: certificates_per_second");
            steered.dialer(host.as_ref(), Protocol::Tls).deny(steered.original, over);
            return client.write_all(&ACCESS_DENIED).await;
        }
    });
    let stream = timeout(HANDSHAKE_TIME, acceptor.accept(replay(seen, client)))
        .await?
        .inspect_err(|error| {
            let mut dialer = steered.dialer(host.as_ref(), Protocol::Tls);
            dialer.inspected = true;
            dialer.failed(format_args!("the client did not accept our certificate: {error}"));
        })?;
    let exchanges = Exchanges::new(steered.clone(), Some(host), None);
    if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
        drop(watch);
        http2::serve(&steered.sandbox, exchanges, stream).await?;
    } else {
        serve_http1(&steered.sandbox, exchanges, stream, watch, false).await?;
    }
    linger(client).await
}

async fn serve_http1(
    sandbox: &Sandbox,
    exchanges: Arc<Exchanges>,
    client: impl AsyncRead + AsyncWrite + Unpin,
    watch: TcpStream,
    is_plain: bool,
) -> io::Result<()> {
    let served = conn::http1::Builder::new()
        // With no timer, hyper waits for a head for ever.
        .timer(TokioTimer::new())
        .header_read_timeout(head_time(sandbox))
        .half_close(true)
        .preserve_header_case(is_plain)
        .title_case_headers(true)
        .auto_date_header(false)
        .max_header_size(MAX_HEAD)
        .max_buf_size(MAX_HEAD)
        .serve_connection(
            TokioIo::new(client),
            service_fn(|request| Box::pin(exchanges.clone().answer(request))),
        )
        .without_shutdown();
    // A client may half-close, so hyper does not read while it waits for the origin. It would never
    // learn that the client has gone.
    let served = tokio::select! { served = served => served, _ = watch.ready(Interest::ERROR) => return Err(io::ErrorKind::ConnectionReset.into()), };
    drop(watch);
    let parts = match served {
        // hyper has answered with a 400, which a reset could overtake. Or the client was idle.
        Err(error) if error.is_parse() || error.is_timeout() => return Ok(()),
        other => other.map_err(io::Error::other)?,
    };
    let (mut client, upgrade) = (parts.io.into_inner(), exchanges.upgrade.lock().take());
    let Some(Upgrade { origin, masked_for, request: _underway }) = upgrade else {
        return client.shutdown().await;
    };

    let mut origin = TokioIo::new(origin.await.map_err(io::Error::other)?);
    origin.write_all(&parts.read_buf).await?;
    match masked_for {
        Some(owner) => masking::relay_frames(client, origin, &owner).await,
        None => tokio::io::copy_bidirectional(&mut client, &mut origin).await.map(drop),
    }
}

fn head_time(sandbox: &Sandbox) -> Option<Duration> {
    let seconds = sandbox.quota.request_head_seconds;
    (seconds > 0).then(|| Duration::from_secs(seconds.into()))
}

fn duplicate(client: &TcpStream) -> io::Result<TcpStream> {
    TcpStream::from_std(SockRef::from(client).try_clone()?.into())
}

fn replay<'a>(
    seen: &'a [u8],
    client: &'a mut TcpStream,
) -> impl AsyncRead + AsyncWrite + Unpin + Send {
    let (read, write) = client.split();
    tokio::io::join(seen.chain(read), write)
}

/// Closing on unread bytes sends a reset, and a client that is still uploading would miss its 403.
async fn linger(client: &mut TcpStream) -> io::Result<()> {
    let _ = client.shutdown().await;
    let _ = timeout(LINGER_TIME, tokio::io::copy(client, &mut tokio::io::sink())).await;
    Ok(())
}
