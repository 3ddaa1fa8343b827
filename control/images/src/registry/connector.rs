//! Opens every connection of a pull, so it is the one place that checks for closed addresses.

use std::{
    future::ready,
    io,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;
use http::{HeaderValue, Uri, uri::Scheme};
use hyper_util::{
    client::{
        legacy::connect::{Connected, Connection, HttpConnector, dns, proxy::Tunnel},
        proxy::matcher::{Intercept, Matcher},
    },
    rt::TokioIo,
};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use sandgate_policies::Node;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::lookup_host,
    time::timeout,
};
use tokio_rustls::TlsConnector;
use tower::{Service, ServiceExt, service_fn};

use super::error::TransportError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub(super) struct Connector {
    tls: TlsConnector,
    /// `HTTPS_PROXY`, `NO_PROXY` and the like.
    proxies: Arc<Matcher>,
    /// If present, no connection is made to an address that is closed on this node.
    guard: Option<Arc<Node>>,
}

pub(super) struct Stream {
    io: Box<dyn Io>,
    /// The peer is a proxy that takes whole URLs, as opposed to the far end of a tunnel.
    is_proxy: bool,
}

trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

impl Connector {
    /// Reads the node's roots from disk.
    pub(super) fn new(extra_roots: &str, guard: Option<Arc<Node>>) -> io::Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots.add_parsable_certificates(
            CertificateDer::pem_slice_iter(extra_roots.as_bytes()).flatten(),
        );
        // rustls deprecates ring, which the whole product uses, for lacking post-quantum key exchange.
        #[allow(deprecated)]
        let provider = rustls::crypto::ring::default_provider();
        let config = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self { tls: Arc::new(config).into(), proxies: Matcher::from_env().into(), guard })
    }

    /// The `Proxy-Authorization` that a request for `uri` must carry itself, as it has no tunnel.
    pub(super) fn proxy_authorization(&self, uri: &Uri) -> Option<HeaderValue> {
        let proxy = self.proxies.intercept(uri).filter(|_| !self.needs_tunnel(uri))?;
        proxy.basic_auth().cloned()
    }

    fn needs_tunnel(&self, uri: &Uri) -> bool {
        is_https(uri) || self.guard.is_some()
    }

    async fn connect(&self, uri: Uri) -> Result<Stream, TransportError> {
        let io = match self.proxies.intercept(&uri) {
            None => dial(&uri, self.allowed_addresses(&uri).await?).await?,
            Some(proxy) if !self.needs_tunnel(&uri) => {
                return Ok(Stream { io: self.dial_proxy(proxy.uri()).await?, is_proxy: true });
            }
            Some(proxy) if self.guard.is_none() => self.tunnel(&proxy, uri.clone()).await?,
            Some(proxy) => self.tunnel_by_address(&proxy, &uri).await?,
        };
        Ok(Stream { io: self.secure(&uri, io).await?, is_proxy: false })
    }

    async fn allowed_addresses(&self, uri: &Uri) -> Result<Vec<SocketAddr>, TransportError> {
        let addresses = resolve(uri).await?;
        match &self.guard {
            Some(node) if addresses.iter().any(|it| node.is_closed(it.ip())) => {
                Err(TransportError::Closed)
            }
            _ => Ok(addresses),
        }
    }

    /// A proxy that was given the name would resolve it again, and might get another answer.
    async fn tunnel_by_address(
        &self,
        proxy: &Intercept,
        uri: &Uri,
    ) -> Result<Box<dyn Io>, TransportError> {
        let addresses = match self.allowed_addresses(uri).await {
            Err(TransportError::Unresolved) => Vec::new(),
            allowed => allowed?,
        };
        for address in addresses {
            let target = address.to_string().parse().map_err(|_| TransportError::BadUrl)?;
            match self.tunnel(proxy, target).await {
                Err(TransportError::ProxyRefused) => {}
                outcome => return outcome,
            }
        }
        Err(TransportError::ProxyNeedsName)
    }

    async fn tunnel(&self, proxy: &Intercept, target: Uri) -> Result<Box<dyn Io>, TransportError> {
        let mut io = Some(self.dial_proxy(proxy.uri()).await?);
        let dialled = service_fn(move |_: Uri| {
            ready(io.take().map(TokioIo::new).ok_or(TransportError::ProxyUnreachable))
        });
        let mut tunnel = Tunnel::new(proxy.uri().clone(), dialled);
        if let Some(authorization) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(authorization.clone());
        }
        Ok(tunnel.call(target).await.map_err(|_| TransportError::ProxyRefused)?.into_inner())
    }

    /// The operator chose the proxy, so its address may be a closed one.
    async fn dial_proxy(&self, proxy: &Uri) -> Result<Box<dyn Io>, TransportError> {
        let dialled = async { self.secure(proxy, dial(proxy, resolve(proxy).await?).await?).await };
        dialled.await.map_err(|_| TransportError::ProxyUnreachable)
    }

    /// Starts TLS if the scheme asks for it.
    async fn secure(&self, uri: &Uri, io: Box<dyn Io>) -> Result<Box<dyn Io>, TransportError> {
        if !is_https(uri) {
            return Ok(io);
        }
        let name =
            ServerName::try_from(host(uri).to_owned()).map_err(|_| TransportError::BadUrl)?;
        Ok(Box::new(self.tls.connect(name, io).await.map_err(|error| TransportError::of(&error))?))
    }
}

impl Service<Uri> for Connector {
    type Response = TokioIo<Stream>;
    type Error = TransportError;
    type Future = BoxFuture<'static, Result<Self::Response, TransportError>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), TransportError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let this = self.clone();
        Box::pin(async move {
            let connected = timeout(2 * CONNECT_TIMEOUT, this.connect(uri)).await;
            connected.map_err(|_| TransportError::TimedOut)?.map(TokioIo::new)
        })
    }
}

async fn resolve(uri: &Uri) -> Result<Vec<SocketAddr>, TransportError> {
    let port = uri.port_u16().unwrap_or(if is_https(uri) { 443 } else { 80 });
    Ok(lookup_host((host(uri), port)).await.map_err(|_| TransportError::Unresolved)?.collect())
}

/// Connects to one of `addresses`, with no second lookup.
async fn dial(uri: &Uri, addresses: Vec<SocketAddr>) -> Result<Box<dyn Io>, TransportError> {
    let resolved = move |_: dns::Name| ready(io::Result::Ok(addresses.clone().into_iter()));
    let mut connector = HttpConnector::new_with_resolver(service_fn(resolved));
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let stream =
        connector.oneshot(uri.clone()).await.map_err(|error| TransportError::of(&error))?;
    Ok(Box::new(stream.into_inner()))
}

fn host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn is_https(uri: &Uri) -> bool {
    uri.scheme() == Some(&Scheme::HTTPS)
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.is_proxy)
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(context, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
