//! One sandbox's connections for relayed requests: HTTP/1.1 in turn, and HTTP/2 shared for gRPC.

use std::sync::{Arc, Weak};

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

use crate::body::Body;
use crate::headers::HEAD_LIMIT;
use crate::upstream::IDLE_TIMEOUT;

const MOST_IDLE: usize = 32;

#[derive(Debug, Default)]
pub(crate) struct Pool(Mutex<Vec<Idle>>);

#[derive(Debug)]
struct Idle {
    port: u16,
    sender: Sender,
    since: Instant,
}

#[derive(Debug)]
pub(crate) enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Pool {
    pub(crate) fn take(&self, port: u16, is_http2: bool) -> Option<Sender> {
        let mut idle = self.sweep();
        let fits = |it: &Idle| it.port == port && matches!(it.sender, Sender::Http2(_)) == is_http2;
        let index = idle.iter().rposition(fits)?;
        Some(idle.remove(index).sender)
    }

    pub(crate) async fn adopt(
        self: &Arc<Self>,
        socket: TcpStream,
        is_http2: bool,
    ) -> hyper::Result<Sender> {
        let (socket, pool) = (TokioIo::new(socket), Arc::downgrade(self));
        if is_http2 {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.max_header_list_size(HEAD_LIMIT as u32);
            let (sender, connection) = builder.handshake(socket).await?;
            tokio::spawn(drive(connection, pool));
            return Ok(Sender::Http2(sender));
        }
        let (sender, connection) =
            http1::Builder::new().title_case_headers(true).handshake(socket).await?;
        tokio::spawn(drive(connection.with_upgrades(), pool));
        Ok(Sender::Http1(sender))
    }

    /// Sends a request, and takes the connection back as soon as it can carry another.
    pub(crate) async fn send(
        self: &Arc<Self>,
        port: u16,
        sender: Sender,
        request: Request<Body>,
    ) -> Result<Response<Incoming>, TrySendError<Request<Body>>> {
        match sender {
            Sender::Http2(mut sender) => {
                self.put(port, Sender::Http2(sender.clone()));
                sender.try_send_request(request).await
            }
            Sender::Http1(mut sender) => {
                let response = sender.try_send_request(request).await?;
                let pool = Arc::downgrade(self);
                tokio::spawn(async move {
                    if sender.ready().await.is_ok()
                        && let Some(pool) = pool.upgrade()
                    {
                        pool.put(port, Sender::Http1(sender));
                    }
                });
                Ok(response)
            }
        }
    }

    fn put(&self, port: u16, sender: Sender) {
        let mut idle = self.0.lock();
        if idle.len() == MOST_IDLE {
            idle.remove(0);
        }
        idle.push(Idle { port, sender, since: Instant::now() });
    }

    /// A connection closes once its sender is dropped and its exchanges have ended.
    fn sweep(&self) -> parking_lot::MutexGuard<'_, Vec<Idle>> {
        let mut idle = self.0.lock();
        idle.retain(|Idle { sender, since, .. }| {
            let is_closed = match sender {
                Sender::Http1(sender) => sender.is_closed(),
                Sender::Http2(sender) => sender.is_closed(),
            };
            !is_closed && since.elapsed() < IDLE_TIMEOUT
        });
        idle
    }
}

/// Runs a connection, and sweeps its pool meanwhile. Its errors reach the request that it carries.
async fn drive(connection: impl Future, pool: Weak<Pool>) {
    let sweeping = async {
        loop {
            sleep(IDLE_TIMEOUT / 2).await;
            if let Some(pool) = pool.upgrade() {
                drop(pool.sweep());
            }
        }
    };
    tokio::select! {
        _ = connection => {}
        () = sweeping => {}
    }
}
