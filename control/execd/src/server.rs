//! The HTTP server, which accepts connections from one address only.
//!
//! execd holds no token: the gateway checks it. What keeps everyone else out, the sandbox's own
//! processes included, is the source address.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;

use axum::Router;
use axum::http::Request;
use axum::serve::Listener;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;

use crate::heap;

const BACKLOG: u32 = 1024;

pub(crate) struct Server {
    listener: TcpListener,
    peer: IpAddr,
}

impl Server {
    pub(crate) fn bind(address: SocketAddr, peer: IpAddr) -> io::Result<Self> {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        // Accepted connections inherit this.
        socket.set_nodelay(true)?;
        socket.bind(address)?;
        Ok(Self { listener: socket.listen(BACKLOG)?, peer: peer.to_canonical() })
    }

    pub(crate) async fn serve(mut self, routes: Routes) {
        loop {
            // Unlike tokio's own `accept`, this one waits and retries when descriptors run out.
            let (stream, from) = Listener::accept(&mut self.listener).await;
            if from.ip().to_canonical() == self.peer {
                tokio::spawn(converse(stream, routes.clone()));
            }
        }
    }
}

/// The routes in force. A change holds from the next request on, on open connections too.
#[derive(Clone, Default)]
pub(crate) struct Routes(Arc<Mutex<Router>>);

impl Routes {
    pub(crate) fn set(&self, router: Router) {
        // Otherwise axum prepares the handler anew for each request.
        *self.0.lock() = router.with_state(());
    }
}

/// The connection that a request came on. Every request has one as an extension.
#[derive(Clone)]
pub(crate) struct Connection(watch::Receiver<()>);

impl Connection {
    pub(crate) async fn closed(mut self) {
        let _ = self.0.changed().await;
    }
}

async fn converse(stream: TcpStream, routes: Routes) {
    let (_open, closed) = watch::channel(());
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(Connection(closed.clone()));
        TowerToHyperService::new(routes.0.lock().clone()).call(request)
    });
    let connection = http1::Builder::new().serve_connection(TokioIo::new(stream), service);
    let mut connection = connection.with_upgrades();
    let _ = poll_fn(|cx| {
        heap::note_activity();
        Pin::new(&mut connection).poll(cx)
    })
    .await;
}
