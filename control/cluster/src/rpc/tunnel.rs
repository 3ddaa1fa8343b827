//! Tunnels, the only way into a pod. A gateway upgrades a connection to the node's agent, which
//! dials the sandbox by its id. So a stale route cannot reach another pod that has reused the
//! address.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use http::{Request, StatusCode, header};
use hyper::upgrade::{self, Upgraded};
use hyper_util::rt::TokioIo;
use tokio::{
    io::copy_bidirectional_with_sizes,
    net::{TcpListener, TcpStream},
    sync::Mutex,
    time::timeout,
};

use crate::rpc::{
    protocol::agent,
    transport::{Connections, RpcClient},
};

const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// The payload of one TLS record.
const BUFFER_BYTES: usize = 16 << 10;
const PROTOCOL: &str = "tcp";
/// The agent's answer when nothing listens on the sandbox's port.
const REFUSED: StatusCode = StatusCode::BAD_GATEWAY;

/// A gateway's side. The gateway's `Dial` returns a `TcpStream`, so each tunnel is handed over as
/// one end of a loopback connection.
pub(crate) struct Tunnels {
    rpc: Arc<RpcClient>,
    /// Locked from a connect to its accept.
    loopback: Mutex<TcpListener>,
}

impl Tunnels {
    pub(crate) async fn new(rpc: Arc<RpcClient>) -> io::Result<Self> {
        Ok(Self { rpc, loopback: TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?.into() })
    }

    /// `name` is what the agent's certificate must say, and `sandbox` is `namespace.id`.
    #[tracing::instrument(name = "tunnel", level = "debug", skip_all, fields(sandbox = sandbox, port = port))]
    pub(crate) async fn open(
        &self,
        agent: SocketAddr,
        name: &str,
        sandbox: &str,
        port: u16,
    ) -> io::Result<TcpStream> {
        let request = Request::get(format!("{}/{sandbox}/{port}", agent::TUNNEL))
            .header(header::HOST, name)
            .header(header::CONNECTION, "upgrade")
            .header(header::UPGRADE, PROTOCOL);
        let request = request.body(Body::empty()).map_err(io::Error::other)?;
        // Wrap the error: a connection that the agent refused must not read as refused by the
        // sandbox.
        let reply =
            self.rpc.send_upgradable(agent, name, request).await.map_err(io::Error::other)?;
        tracing::debug!(%agent, status = %reply.status(), "the agent answered");
        match reply.status() {
            StatusCode::SWITCHING_PROTOCOLS => {}
            REFUSED => return Err(io::ErrorKind::ConnectionRefused.into()),
            _ => return Err(io::Error::other("the node's agent cannot reach the sandbox")),
        }
        let tunnel = upgrade::on(reply).await.map_err(io::Error::other)?;
        let (near, far) = self.socket_pair().await.map_err(io::Error::other)?;
        tokio::spawn(relay(tunnel, far));
        Ok(near)
    }

    async fn socket_pair(&self) -> io::Result<(TcpStream, TcpStream)> {
        let listener = self.loopback.lock().await;
        let near = TcpStream::connect(listener.local_addr()?).await?;
        loop {
            // Skip connections from other processes, and those left by a dial that was cancelled.
            let (far, peer) = listener.accept().await?;
            if peer == near.local_addr()? {
                far.set_nodelay(true)?;
                return Ok((near, far));
            }
        }
    }
}

/// An agent's side. `dial` connects to the sandbox.
pub(crate) async fn accept(
    request: Request<Body>,
    dial: impl Future<Output = io::Result<TcpStream>>,
) -> Response {
    let socket = match timeout(DIAL_TIMEOUT, dial).await {
        Ok(Ok(socket)) => socket,
        Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => {
            return REFUSED.into_response();
        }
        _ => return StatusCode::SERVICE_UNAVAILABLE.into_response(),
    };
    let tasks = request.extensions().get::<Connections>().cloned().unwrap_or_default();
    tasks.spawn(async move {
        if let Ok(tunnel) = upgrade::on(request).await {
            relay(tunnel, socket).await;
        }
    });
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, PROTOCOL)];
    (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
}

/// A reset must not look like an orderly end, or a cut reply would pass for a whole one. It crosses
/// the tunnel as an end without TLS's `close_notify`, which the other side reads as an error.
async fn relay(tunnel: Upgraded, mut socket: TcpStream) {
    let mut tunnel = TokioIo::new(tunnel);
    if copy_bidirectional_with_sizes(&mut tunnel, &mut socket, BUFFER_BYTES, BUFFER_BYTES)
        .await
        .is_err()
    {
        let _ = socket.set_zero_linger();
    }
}

#[cfg(test)]
mod tests {
    use axum::Router;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio_util::sync::CancellationToken;

    use super::*;
    use crate::rpc::{
        keys::{Keys, agent_name},
        transport,
    };

    /// An agent whose sandbox `a` has `service` on port 80.
    async fn agent(keys: &Keys, service: SocketAddr) -> SocketAddr {
        let router = Router::new().fallback(async move |request: Request<Body>| {
            let target = request.uri().path()[agent::TUNNEL.len()..].to_owned();
            let dial = async {
                match target.as_str() {
                    "/a/80" => TcpStream::connect(service).await,
                    "/a/81" => Err(io::ErrorKind::ConnectionRefused.into()),
                    _ => Err(io::ErrorKind::NotFound.into()),
                }
            };
            accept(request, dial).await
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let acceptor = keys.enrol("node").unwrap().identity.acceptor(Some(&keys.ca_certificate));
        tokio::spawn(transport::serve(
            listener,
            acceptor.unwrap(),
            router,
            CancellationToken::new(),
        ));
        address
    }

    #[tokio::test]
    async fn only_a_replica_opens_a_tunnel_and_each_way_of_ending_is_kept() {
        let keys = Keys::new(&[1; 32]).unwrap();
        let service = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let agent = agent(&keys, service.local_addr().unwrap()).await;
        let open = async |identity, sandbox, port| {
            let rpc = Arc::new(RpcClient::new(&keys.ca_certificate, identity).unwrap());
            let tunnels = Tunnels::new(rpc).await.unwrap();
            let opened = tunnels.open(agent, &agent_name("node"), sandbox, port).await;
            opened.map_err(|error| error.kind())
        };
        let replica = || keys.replica().ok();

        assert_eq!(open(None, "a", 80).await.err(), Some(io::ErrorKind::Other));
        assert_eq!(open(replica(), "a", 81).await.err(), Some(io::ErrorKind::ConnectionRefused));
        assert_eq!(open(replica(), "b", 80).await.err(), Some(io::ErrorKind::Other));

        let mut outside = open(replica(), "a", 80).await.unwrap();
        let (mut inside, _) = service.accept().await.unwrap();
        outside.shutdown().await.unwrap();
        assert_eq!(inside.read(&mut [0]).await.unwrap(), 0);
        inside.write_u8(7).await.unwrap();
        assert_eq!(outside.read_u8().await.unwrap(), 7);

        let mut outside = open(replica(), "a", 80).await.unwrap();
        service.accept().await.unwrap().0.set_zero_linger().unwrap();
        assert_eq!(outside.read_u8().await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    }
}
