//! The accept loop. It deals connections out to the caller's runtimes, each with a pingora of its own.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use pingora_core::apps::ServerApp;
use pingora_core::server::configuration::ServerConf;
use pingora_proxy::HttpProxy;
use pingora_timeout::fast_timeout::set_fast_timeout_to_tokio_threshold;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::caller::Caller;
use crate::client::{Client, HEAD_TIMEOUT, Transport};
use crate::crowd::{self, Crowd, Seat, probe_silent_clients};
use crate::proxy::{ATTEMPTS, Proxy};
use crate::spares::Spares;
use crate::upstream::POOL_SIZE;
use crate::{Gateway, PolicyApi, http1, http2};

const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);
const MOST_CONNECTIONS: usize = 65_536;
/// A client takes a second descriptor for its way in, and a third is left for the rest of the node.
const DESCRIPTORS_EACH: u64 = 3;
const MOST_OPEN: usize = 8192;

/// One sandbox's visitors always leave seats for those of the others.
pub(crate) fn most_for_one_sandbox() -> usize {
    MOST_OPEN.min(crowd::seats(MOST_CONNECTIONS, DESCRIPTORS_EACH) * 4 / 5)
}

pub(crate) async fn serve(
    listener: TcpListener,
    gateway: Arc<Gateway>,
    policy: Arc<dyn PolicyApi>,
    workers: &[Handle],
    shutdown: CancellationToken,
) {
    probe_silent_clients(&listener);
    // Pingora's own timers need a thread that wakes a hundred times a second, for ever.
    set_fast_timeout_to_tokio_threshold(Some(Duration::ZERO));
    // A pooled connection belongs to the runtime that opened it, so the pools are not shared.
    let tls = gateway.settings.tls.as_ref().map(|tls| tls.acceptor(&["h2", "http/1.1"]));
    let mut keepers = JoinSet::new();
    let mut server = |worker| {
        let spares = Arc::new(Spares::new(POOL_SIZE.div_ceil(workers.len())));
        keepers.spawn_on(spares.clone().keep(), worker);
        let proxy = Proxy { gateway: gateway.clone(), policy: policy.clone(), spares };
        let pingora = pingora_proxy::http_proxy(&configuration(workers.len()), proxy.clone());
        Arc::new(Server { proxy, pingora: Arc::new(pingora), tls: tls.clone() })
    };
    let servers: Vec<_> = workers.iter().map(|worker| (worker, server(worker))).collect();
    let mut turns = servers.iter().cycle();
    let (stop, stopping) = watch::channel(false);
    let mut crowd = Crowd::new(MOST_CONNECTIONS, DESCRIPTORS_EACH);
    let mut failing = false;

    loop {
        let accepted = tokio::select! {
            biased;
            () = shutdown.cancelled() => break,
            Some(()) = crowd.next_departure() => continue,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((socket, address)) => {
                if std::mem::take(&mut failing) {
                    info!("the gateway accepts connections again");
                }
                let Some((worker, server)) = turns.next() else { break };
                let Ok(socket) = socket.into_std() else { continue };
                crowd.admit(worker, |seat| {
                    server.clone().serve(socket, address.ip(), seat, stopping.clone())
                });
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            // Out of descriptors or memory. The listener stays readable, so an immediate retry
            // would spin; clients wait in the backlog meanwhile.
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    warn!(%error, "the gateway cannot accept connections, and keeps trying");
                }
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }

    drop(listener);
    stop.send_replace(true);
    for (_, server) in &servers {
        server.pingora.cleanup().await;
    }
    let finished = async { while crowd.next_departure().await.is_some() {} };
    if timeout(SHUTDOWN_GRACE, finished).await.is_err() {
        crowd.disperse().await;
    }
}

/// What serves connections on one runtime.
struct Server {
    proxy: Proxy,
    pingora: Arc<HttpProxy<Proxy>>,
    tls: Option<TlsAcceptor>,
}

impl Server {
    /// Each stage is boxed, so that an idle WebSocket holds no memory for the others.
    async fn serve(
        self: Arc<Self>,
        socket: std::net::TcpStream,
        address: IpAddr,
        seat: Seat,
        mut stopping: watch::Receiver<bool>,
    ) {
        let deadline = Instant::now() + HEAD_TIMEOUT;
        let opened = tokio::select! {
            opened = Box::pin(timeout_at(deadline, self.open(socket))) => opened,
            _ = stopping.changed() => return,
        };
        let Ok(Ok((transport, is_http2))) = opened else { return };
        let caller = Caller::of_listener(&self.proxy.gateway.settings, address);
        if is_http2 {
            return Box::pin(http2::serve(self.proxy.clone(), transport, caller, seat, stopping))
                .await;
        }
        let (client, handover) = Client::new(transport, caller, seat, deadline);
        Box::pin(http1::serve(&self.proxy, &self.pingora, Box::new(client), &stopping)).await;
        if let Ok(handover) = handover.await {
            Box::pin(handover.run()).await;
        }
    }

    /// Ends TLS, if there is any, and says whether the client speaks HTTP/2.
    async fn open(&self, socket: std::net::TcpStream) -> io::Result<(Transport, bool)> {
        let socket = TcpStream::from_std(socket)?;
        socket.set_nodelay(true)?;
        let Some(tls) = &self.tls else {
            let mut start = [0; 4];
            socket.peek(&mut start).await?;
            return Ok((Either::Left(socket), &start == b"PRI "));
        };
        let stream = tls.accept(socket).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok((Either::Right(Box::new(stream)), is_http2))
    }
}

fn configuration(workers: usize) -> Arc<ServerConf> {
    Arc::new(ServerConf {
        threads: 1,
        upstream_keepalive_pool_size: POOL_SIZE.div_ceil(workers),
        max_retries: ATTEMPTS,
        ..ServerConf::default()
    })
}
