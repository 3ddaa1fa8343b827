//! HTTP over TLS between replicas and agents, with certificates from the cluster's own CA.
//!
//! Calls share one HTTP/2 connection to each peer. A tunnel upgrades an HTTP/1.1 connection of its
//! own, so that a sandbox's traffic can neither delay a call nor use up its streams.

use std::{collections::HashMap, io, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Extension, Router,
    body::{Body, to_bytes},
    middleware::{self, Next},
    serve::Listener,
};
use bytes::Bytes;
use http::{Request, Response, header};
use http_body_util::Full;
use hyper::{
    body::Incoming,
    client::conn::http2::SendRequest,
    server::conn::{http1, http2},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use parking_lot::Mutex;
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName},
    server::WebPkiClientVerifier,
    version::TLS13,
};
use sandgate_gateway::Shutdown;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{Instrument, debug, debug_span};

use crate::{
    apiserver::provider,
    error::{ApiResult, Error, api_error, unavailable},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The idle time before an HTTP/2 ping, and the timeout for its answer.
const PING_INTERVAL: Duration = Duration::from_secs(10);
/// Without TCP keepalive, the tunnels to a node that vanished would stay open for ever.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));
/// The ALPN name of HTTP/1.1. A connection that names no protocol speaks HTTP/2.
const HTTP1: &[u8] = b"http/1.1";
const MAX_STREAMS: u32 = 10_000;
/// Room for any head that the API or the gateway accepts and passes on.
const MAX_HEADER_LIST: u32 = 128 << 10;
pub(crate) const MAX_MESSAGE_BYTES: usize = 64 << 20;

type Sender = SendRequest<Full<Bytes>>;

/// A certificate and its private key, in DER.
#[derive(Serialize, Deserialize)]
pub(crate) struct Identity {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

/// Keeps one connection to each peer.
pub(crate) struct RpcClient {
    http2: TlsConnector,
    http1: TlsConnector,
    open: Mutex<HashMap<(SocketAddr, String), Sender>>,
}

/// A server's connections. A tunnel runs in a task of its own, which counts as one.
#[derive(Clone, Default)]
pub(super) struct Connections {
    tasks: TaskTracker,
    cut: CancellationToken,
}

#[derive(Deserialize)]
struct ErrorBody {
    code: String,
    message: String,
}

impl RpcClient {
    pub(crate) fn new(ca_certificate: &[u8], identity: Option<Identity>) -> Result<Self, Error> {
        let config = ClientConfig::builder_with_provider(provider().into())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots(ca_certificate)?);
        let config = match identity.map(Identity::split) {
            Some((chain, key)) => config.with_client_auth_cert(chain, key)?,
            None => config.with_no_client_auth(),
        };
        let mut http1 = config.clone();
        http1.alpn_protocols = vec![HTTP1.to_vec()];
        let [http2, http1] = [config, http1].map(|config| Arc::new(config).into());
        Ok(Self { http2, http1, open: Mutex::default() })
    }

    /// `name` is what the peer's certificate must say. A request is never sent twice.
    pub(crate) async fn send(
        &self,
        address: SocketAddr,
        name: &str,
        request: Request<Bytes>,
    ) -> io::Result<Response<Body>> {
        let mut request = request.map(Full::new);
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() = format!("https://{name}{path}").parse().map_err(io::Error::other)?;
        *request.version_mut() = http::Version::HTTP_2;
        let peer = (address, name.to_owned());
        let open = self.open.lock().get(&peer).cloned();
        if let Some(mut sender) = open {
            match sender.try_send_request(request).await {
                Ok(reply) => return Ok(forwardable(reply)),
                // It comes back unsent if the peer has closed the connection, or is draining it.
                Err(mut error) => {
                    request =
                        error.take_message().ok_or_else(|| io::Error::other(error.into_error()))?;
                }
            }
        }
        let sender = timeout(CONNECT_TIMEOUT, self.connect(address, name)).await??;
        let mut sender = {
            let mut open = self.open.lock();
            open.retain(|_, sender| !sender.is_closed());
            open.entry(peer).or_insert(sender).clone()
        };
        sender.send_request(request).await.map(forwardable).map_err(io::Error::other)
    }

    /// Sends `request` on a new HTTP/1.1 connection, which its reply may upgrade.
    pub(crate) async fn send_upgradable(
        &self,
        address: SocketAddr,
        name: &str,
        request: Request<Body>,
    ) -> io::Result<Response<Body>> {
        let stream = TokioIo::new(dial(&self.http1, address, name).await?);
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(stream).await.map_err(io::Error::other)?;
        tokio::spawn(connection.with_upgrades());
        Ok(sender.send_request(request).await.map_err(io::Error::other)?.map(Body::new))
    }

    async fn connect(&self, address: SocketAddr, name: &str) -> io::Result<Sender> {
        let stream = TokioIo::new(dial(&self.http2, address, name).await?);
        let mut builder = hyper::client::conn::http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_INTERVAL);
        // A stream of flows that nobody reads must not use up the window of all the others.
        builder.initial_stream_window_size(1 << 18).initial_connection_window_size(1 << 30);
        let (sender, connection) = builder.handshake(stream).await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(sender)
    }
}

/// The reply may go on to a client that does not speak HTTP/2.
fn forwardable(mut reply: Response<Incoming>) -> Response<Body> {
    *reply.version_mut() = http::Version::default();
    reply.map(Body::new)
}

impl Connections {
    pub(super) fn spawn(&self, connection: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.cut.clone().run_until_cancelled_owned(connection));
    }
}

impl Identity {
    fn split(self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        (vec![self.certificate.into()], PrivateKeyDer::Pkcs8(self.key.into()))
    }

    /// With `clients`, a CA's certificate, the acceptor requires a client certificate from that CA.
    pub(crate) fn acceptor(self, clients: Option<&[u8]>) -> Result<TlsAcceptor, Error> {
        let verifier = match clients {
            Some(ca_certificate) => (WebPkiClientVerifier::builder_with_provider(
                roots(ca_certificate)?.into(),
                provider().into(),
            )
            .build())
            .map_err(Error::during("set up TLS"))?,
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let (chain, key) = self.split();
        let config = ServerConfig::builder_with_provider(provider().into())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier);
        let mut config = config.with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"h2".to_vec(), HTTP1.to_vec()];
        Ok(Arc::new(config).into())
    }
}

pub(crate) async fn serve(
    mut listener: TcpListener,
    acceptor: TlsAcceptor,
    router: Router,
    shutdown: impl Into<Shutdown>,
) {
    let shutdown = shutdown.into();
    let connections = Connections::default();
    let _cut_at_the_end = connections.cut.clone().drop_guard();
    let router =
        router.layer(middleware::from_fn(trace_request)).layer(Extension(connections.clone()));
    while let Some((stream, peer)) =
        shutdown.begun().run_until_cancelled(Listener::accept(&mut listener)).await
    {
        let _ = set_socket_options(&stream);
        let handshake = acceptor.accept(stream);
        let shutdown = shutdown.clone();
        let service = TowerToHyperService::new(router.clone());
        let connection = async move {
            let Ok(Ok(stream)) = timeout(CONNECT_TIMEOUT, handshake).await else {
                debug!("the TLS handshake failed");
                return;
            };
            if stream.get_ref().1.alpn_protocol() == Some(HTTP1) {
                let mut builder = http1::Builder::new();
                builder.timer(TokioTimer::new());
                let _ =
                    builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
                return;
            }
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.timer(TokioTimer::new()).max_concurrent_streams(MAX_STREAMS);
            builder.max_header_list_size(MAX_HEADER_LIST);
            builder.keep_alive_interval(3 * PING_INTERVAL).keep_alive_timeout(PING_INTERVAL);
            let mut connection =
                std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
            if shutdown.begun().run_until_cancelled(connection.as_mut()).await.is_none() {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        };
        connections.spawn(connection.instrument(debug_span!("rpc_connection", %peer)));
    }
    drop(listener);
    connections.tasks.close();
    tokio::select! {
        () = connections.tasks.wait() => {}
        () = shutdown.deadline() => {}
    }
}

async fn trace_request(request: Request<Body>, next: Next) -> Response<Body> {
    let span = debug_span!("rpc", method = %request.method(), path = request.uri().path());
    let response = next.run(request).instrument(span.clone()).await;
    debug!(parent: &span, status = %response.status(), "answered");
    response
}

pub(crate) fn post(path: &str, message: &impl Serialize) -> ApiResult<Request<Bytes>> {
    let body = serde_json::to_vec(message).map_err(unavailable)?;
    let request = Request::post(path).header(header::CONTENT_TYPE, "application/json");
    request.body(body.into()).map_err(unavailable)
}

/// Decodes a reply. A peer's error keeps its status, code and message.
pub(crate) async fn read<T: DeserializeOwned>(reply: Response<Body>) -> ApiResult<T> {
    let (head, body) = reply.into_parts();
    let bytes = to_bytes(body, MAX_MESSAGE_BYTES).await.map_err(unavailable)?;
    if head.status.is_success() {
        return serde_json::from_slice(if bytes.is_empty() { b"null" } else { &bytes })
            .map_err(unavailable);
    }
    Err(match serde_json::from_slice(&bytes) {
        Ok(ErrorBody { code, message }) => api_error(head.status, &code, message),
        Err(_) => unavailable(format!("{}: {}", head.status, String::from_utf8_lossy(&bytes))),
    })
}

async fn dial(
    connector: &TlsConnector,
    address: SocketAddr,
    name: &str,
) -> io::Result<TlsStream<TcpStream>> {
    let stream = TcpStream::connect(address).await?;
    set_socket_options(&stream)?;
    let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
    connector.connect(name, stream).await
}

fn set_socket_options(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_tcp_keepalive(&KEEPALIVE)
}

fn roots(ca_certificate: &[u8]) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    roots.add(ca_certificate.into())?;
    Ok(roots)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rpc::keys::{Keys, agent_name};

    #[tokio::test]
    async fn an_agent_hears_only_replicas_and_answers_only_for_its_own_node() {
        let [ours, theirs] = [[1; 32], [2; 32]].map(|key| Keys::new(&key).unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let acceptor =
            ours.enrol("a").unwrap().identity.acceptor(Some(&ours.ca_certificate)).unwrap();
        let router = Router::new().fallback(async || "7");
        tokio::spawn(serve(listener, acceptor, router, CancellationToken::new()));
        let call = async |identity, node| {
            let rpc = RpcClient::new(&ours.ca_certificate, identity).unwrap();
            let reply = rpc.send(address, &agent_name(node), post("/", &()).unwrap()).await;
            read::<u8>(reply.ok()?).await.ok()
        };

        let another_replica = Keys::new(&[1; 32]).unwrap();
        assert_eq!(call(another_replica.replica().ok(), "a").await, Some(7));
        assert_eq!(call(ours.replica().ok(), "b").await, None);
        assert_eq!(call(None, "a").await, None);
        assert_eq!(call(theirs.replica().ok(), "a").await, None);
        assert_eq!(call(Some(ours.enrol("b").unwrap().identity), "a").await, None);
    }
}
