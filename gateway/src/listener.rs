//! The accept loop. It deals connections out to the caller's runtimes, each with a pingora of its own.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use pingora_core::apps::ServerApp;
use pingora_core::server::configuration::ServerConf;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::client::Client;
use crate::proxy::Proxy;
use crate::upstream::POOL_SIZE;

const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
/// A request that may be repeated can meet a second stale connection in the pool.
const ATTEMPTS: usize = 3;

pub(crate) async fn serve(
    listener: TcpListener,
    proxy: Proxy,
    workers: &[Handle],
    shutdown: CancellationToken,
) {
    if let Err(error) = probe_silent_clients(&listener) {
        warn!(%error, "the gateway cannot enable TCP keep-alive, so vanished clients will linger");
    }
    // A pooled connection belongs to the runtime that opened it, so the pools are not shared.
    let pingora =
        || Arc::new(pingora_proxy::http_proxy(&configuration(workers.len()), proxy.clone()));
    let proxies: Vec<_> = workers.iter().map(|worker| (worker, pingora())).collect();
    let mut turns = proxies.iter().cycle();
    let (stop, stopping) = watch::channel(false);
    let mut connections = JoinSet::new();
    let mut failing = false;

    loop {
        let accepted = tokio::select! {
            () = shutdown.cancelled() => break,
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((socket, address)) => {
                if std::mem::take(&mut failing) {
                    info!("the gateway accepts connections again");
                }
                let Some((worker, proxy)) = turns.next() else { break };
                let (socket, proxy, stopping) =
                    (socket.into_std(), proxy.clone(), stopping.clone());
                let serve = async move {
                    if let Ok(socket) = socket.and_then(TcpStream::from_std)
                        && let Ok(client) = Client::new(socket, address.ip())
                    {
                        proxy.process_new(Box::new(client), &stopping).await;
                    }
                };
                connections.spawn_on(serve, worker);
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
    for (_, proxy) in &proxies {
        proxy.cleanup().await;
    }
    let finished = async { while connections.join_next().await.is_some() {} };
    if timeout(SHUTDOWN_GRACE, finished).await.is_err() {
        connections.shutdown().await;
    }
}

/// A stream may be silent for ever, so only the kernel can tell that its client has vanished.
/// Accepted sockets inherit the setting.
fn probe_silent_clients(listener: &TcpListener) -> io::Result<()> {
    let probes = TcpKeepalive::new()
        .with_time(Duration::from_secs(60))
        .with_interval(Duration::from_secs(15))
        .with_retries(8);
    SockRef::from(listener).set_tcp_keepalive(&probes)
}

fn configuration(workers: usize) -> Arc<ServerConf> {
    Arc::new(ServerConf {
        threads: 1,
        upstream_keepalive_pool_size: POOL_SIZE.div_ceil(workers),
        max_retries: ATTEMPTS,
        ..ServerConf::default()
    })
}
