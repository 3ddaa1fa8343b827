//! Upstream HTTP connections, and each sandbox's pool of idle ones.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{
            AtomicBool,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::{Duration, Instant},
};

use http::{Request, Response};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use sandgate_policies::{Host, Protocol};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::Semaphore,
};

use super::AbortHandle;
use crate::{
    body::Body,
    quota::limit_or_max,
    shares::Permit,
    wire::{EditedWrites, MAX_HEAD, MAX_HEADERS, Outbox, http2::Restorer, target},
};

/// The most requests that an HTTP/2 client may have open on one connection.
pub(crate) const MAX_STREAMS: u32 = 100;
/// The flow control window of an HTTP/2 stream, on either side of the proxy.
pub(crate) const HTTP2_WINDOW: u32 = 512 << 10;
pub(crate) const MAX_IDLE: usize = 32;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// A request may reuse only a connection that was opened under an equal key.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct PoolKey {
    pub host: Option<Host>,
    pub protocol: Protocol,
    pub port: u16,
    /// Set if the connection goes to the address that the sandbox chose. No secret is sent on it.
    pub original_address: Option<SocketAddr>,
    /// Set if it passes through a proxy that the sandbox chose.
    pub via: Option<super::Via>,
    pub wants_http2: bool,
}

pub(crate) struct UpstreamConn {
    pub key: PoolKey,
    pub address: SocketAddr,
    pub socket: AbortHandle,
    sender: Sender,
}

enum Sender {
    Http1(http1::SendRequest<Body>, Outbox),
    /// With the switch of its [`Restorer`].
    Http2(http2::SendRequest<Body>, Arc<AtomicBool>),
}

/// One sandbox's idle connections. They are never shared with another sandbox.
pub(crate) struct Pool {
    idle: Mutex<Vec<(Instant, UpstreamConn)>>,
    /// Whether a task is expiring the idle connections. Changed only under their lock.
    is_expiring: AtomicBool,
    /// One permit for each open upstream connection. A single HTTP/2 client can need many to an
    /// HTTP/1.1 server.
    pub(crate) permits: Arc<Semaphore>,
}

impl UpstreamConn {
    /// Does the HTTP handshake. The connection closes once this is dropped and its requests have
    /// ended.
    pub(crate) async fn start(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        is_http2: bool,
        key: PoolKey,
        address: SocketAddr,
        socket: AbortHandle,
        permit: Permit,
    ) -> hyper::Result<Self> {
        let turns = permit.1.turns();
        let sender = if is_http2 {
            let restores = Arc::new(AtomicBool::new(false));
            let stream = TokioIo::new(EditedWrites::new(stream, Restorer::new(restores.clone())));
            let mut builder = http2::Builder::new(turns.clone());
            let (sender, connection) = builder
                .initial_stream_window_size(HTTP2_WINDOW)
                // With less, a sandbox could stall one reply at a byte of its choice by leaving
                // others unread, and the scrubber would take that for the origin's silence.
                .initial_connection_window_size(2 * MAX_STREAMS * HTTP2_WINDOW)
                .max_header_list_size(MAX_HEAD as u32)
                .handshake(stream)
                .await?;
            turns.spawn(async move { (connection.await, drop(permit)) });
            Sender::Http2(sender, restores)
        } else {
            let outbox = Outbox::default();
            let stream = TokioIo::new(EditedWrites::new(stream, outbox.clone()));
            let mut builder = http1::Builder::new();
            builder.preserve_header_case(!key.wants_http2).title_case_headers(true);
            builder.max_headers(MAX_HEADERS);
            // hyper then takes a request only when the last body has been written, so the next
            // write starts with its head, where the outbox looks for it.
            builder.writev(true);
            // The head is written anew, so the client cannot read these in any other way than we do.
            builder
                .allow_obsolete_multiline_headers_in_responses(true)
                .allow_spaces_after_header_name_in_responses(true)
                .ignore_invalid_headers_in_responses(true);
            let (sender, connection) = builder.handshake(stream).await?;
            turns.spawn(async move { (connection.with_upgrades().await, drop(permit)) });
            Sender::Http1(sender, outbox)
        };
        Ok(Self { key, address, socket, sender })
    }

    pub(crate) fn is_http2(&self) -> bool {
        matches!(self.sender, Sender::Http2(..))
    }

    /// Another handle on the same connection, if that can carry several exchanges at once.
    pub(crate) fn share(&self) -> Option<Self> {
        let Sender::Http2(sender, restores) = &self.sender else { return None };
        Some(Self {
            key: self.key.clone(),
            address: self.address,
            socket: self.socket.clone(),
            sender: Sender::Http2(sender.clone(), restores.clone()),
        })
    }

    pub(crate) fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender, _) => sender.is_closed(),
            Sender::Http2(sender, _) => sender.is_closed(),
        }
    }

    pub(crate) fn is_ready(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender, _) => sender.is_ready(),
            Sender::Http2(sender, _) => !sender.is_closed(),
        }
    }

    /// Waits for the last exchange to finish. False if the connection has closed.
    pub(crate) async fn ready(&mut self) -> bool {
        match &mut self.sender {
            Sender::Http1(sender, _) => sender.ready().await.is_ok(),
            Sender::Http2(sender, _) => sender.ready().await.is_ok(),
        }
    }

    /// The error gives the request back only if none of it was written.
    pub(crate) async fn send(
        &mut self,
        request: Request<Body>,
    ) -> Result<Response<Incoming>, TrySendError<Request<Body>>> {
        let escaped = request.uri().path_and_query().map(|target| target.as_str());
        match (&self.sender, escaped.filter(|target| !target.is_ascii())) {
            (_, None) => {}
            (Sender::Http1(_, outbox), Some(_)) => {
                // A proxy is sent the whole URL.
                let escaped = request.uri().to_string();
                let line =
                    |target: &[u8]| [request.method().as_str().as_bytes(), b" ", target].concat();
                outbox.swap_next(line(escaped.as_bytes()), line(&target::restore(&escaped)));
            }
            (Sender::Http2(_, restores), Some(_)) => restores.store(true, SeqCst),
        }
        match &mut self.sender {
            Sender::Http1(sender, _) => sender.try_send_request(request).await,
            Sender::Http2(sender, _) => sender.try_send_request(request).await,
        }
    }
}

impl Pool {
    /// Zero means no limit.
    pub(crate) fn new(connections: u32) -> Arc<Self> {
        let permits = limit_or_max(connections) + MAX_IDLE;
        Arc::new(Self {
            idle: Mutex::default(),
            is_expiring: false.into(),
            permits: Arc::new(Semaphore::new(permits)),
        })
    }

    /// Closes the idle connections.
    pub(crate) fn clear(&self) {
        self.idle.lock().clear();
    }

    /// Resets the idle connections at once, and permits no new ones.
    pub(crate) fn close(&self) {
        self.permits.close();
        let idle = std::mem::take(&mut *self.idle.lock());
        idle.iter().filter_map(|(_, it)| it.socket.upgrade()).for_each(|socket| socket.abort());
    }

    pub(crate) fn take(&self, key: &PoolKey) -> Option<UpstreamConn> {
        let mut idle = self.idle.lock();
        let at = idle
            .iter()
            .rposition(|(_, connection)| connection.key == *key && connection.is_ready())?;
        Some(idle.remove(at).1)
    }

    /// Adds idle connections, and closes the oldest if there are then more than `max_idle`.
    pub(crate) fn keep(self: &Arc<Self>, connections: Vec<UpstreamConn>, max_idle: usize) {
        let mut idle = self.idle.lock();
        if connections.is_empty() || self.permits.is_closed() {
            return;
        }
        if !self.is_expiring.swap(true, Relaxed) {
            tokio::spawn(expire(Arc::downgrade(self)));
        }
        idle.extend(connections.into_iter().map(|connection| (Instant::now(), connection)));
        let excess = idle.len().saturating_sub(max_idle);
        idle.drain(..excess);
    }
}

/// Closes connections that have been idle too long. It runs until the pool is empty.
async fn expire(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(IDLE_TIMEOUT / 4).await;
        let Some(pool) = pool.upgrade() else { return };
        let mut idle = pool.idle.lock();
        idle.retain(|(since, connection)| {
            since.elapsed() < IDLE_TIMEOUT && !connection.is_closed()
        });
        if idle.is_empty() {
            pool.is_expiring.store(false, Relaxed);
            return;
        }
    }
}
