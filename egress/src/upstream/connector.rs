//! Opens TCP and TLS connections from the node or in a pod's name, directly or through a proxy.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, OnceLock},
    time::Duration,
};

use hickory_proto::rr::RecordType;

use arc_swap::ArcSwapOption;
use ipnet::IpNet;
use rustls::{
    ClientConfig, RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use sandgate_policies::{Host, OwnName, is_stand_in};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{
    Resolver, SandboxProxy, UpstreamProxy,
    happy_eyeballs::connect_first,
    loopback,
    resolver::PodNameServers,
    tunnel::{self, TunnelError},
};
use crate::{edge::PodSource, shares::Account};

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Connector {
    pub resolver: Arc<Resolver>,
    proxy: Option<Arc<UpstreamProxy>>,
    /// Set in a copy that serves one client.
    pub(super) sandbox_proxy: Option<Arc<SandboxProxy>>,
    /// Set in a copy that serves one pod, and connects in its name.
    pub(super) pod: Option<Arc<PodNameServers>>,
    /// The ranges of Services, if a pod's socket replaces such an address before any packet is sent.
    pub hidden_services: Arc<ArcSwapOption<Vec<IpNet>>>,
    extra_roots: Arc<str>,
    /// One whose ALPN offers only HTTP/1.1, and one that adds HTTP/2. The roots are read at first
    /// use.
    tls_configs: Arc<OnceLock<[Arc<ClientConfig>; 2]>>,
}

impl Connector {
    /// `extra_roots` is PEM. With no `name_servers`, the node's own are used.
    pub(crate) fn new(
        name_servers: &[SocketAddr],
        proxy: Option<UpstreamProxy>,
        extra_roots: String,
    ) -> io::Result<Self> {
        Ok(Self {
            resolver: Arc::new(Resolver::new(name_servers)?),
            proxy: proxy.map(Arc::new),
            sandbox_proxy: None,
            pod: None,
            hidden_services: Arc::default(),
            extra_roots: extra_roots.into(),
            tls_configs: Arc::default(),
        })
    }

    pub(crate) fn for_pod(&self, source: PodSource) -> Self {
        Self { pod: Some(Arc::new(PodNameServers::new(source))), ..self.clone() }
    }

    fn source(&self) -> Option<&PodSource> {
        self.pod.as_ref().map(|pod| &pod.source)
    }

    pub(crate) fn has_proxy(&self) -> bool {
        self.proxy.is_some() || self.sandbox_proxy.is_some()
    }

    /// Whether a proxy is asked for `host`, unless its address turns out to be an exception.
    pub(super) fn is_proxied(&self, host: &Host) -> bool {
        self.sandbox_proxy.is_some() || self.proxy_for(Some(host), None).is_some()
    }

    /// Connects to one of `addresses`. Pass `host` only if they were resolved from it: the
    /// corporate proxy is then asked for the name, and its `except` is matched against the name.
    pub(crate) async fn connect(
        &self,
        host: Option<&Host>,
        addresses: &[SocketAddr],
        account: Option<&Arc<Account>>,
    ) -> io::Result<(TcpStream, SocketAddr)> {
        if let Some((proxy, &first)) = self.sandbox_proxy.as_ref().zip(addresses.first())
            && let Some(target) = proxy_target(host, first)
        {
            return Ok((Box::pin(proxy.connect(self, &target, account)).await?, first));
        }
        self.connect_from_node(host, addresses, account).await
    }

    /// As [`Self::connect`], but never through a sandbox's proxy.
    pub(super) async fn connect_from_node(
        &self,
        host: Option<&Host>,
        addresses: &[SocketAddr],
        account: Option<&Arc<Account>>,
    ) -> io::Result<(TcpStream, SocketAddr)> {
        let Some(&first) = addresses.first() else {
            return connect_first(addresses, account, self.source()).await;
        };
        let real = Some(first.ip()).filter(|address| !is_stand_in(*address));
        let stream = if host.and_then(OwnName::of) == Some(OwnName::Loopback) {
            Box::pin(loopback::connect(first.port(), account)).await?
        } else if let Some(proxy) = self.proxy_for(host, real)
            && let Some(target) = proxy_target(host, first)
        {
            Box::pin(self.tunnel(proxy, &target, account)).await?
        } else if real.is_some() {
            return connect_first(addresses, account, self.source()).await;
        } else {
            return Err(io::Error::other("a stand-in address cannot be dialled"));
        };
        Ok((stream, first))
    }

    /// Starts TLS, and verifies that the server's certificate is for `name`.
    pub(crate) async fn start_tls<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
        name: &str,
        offer_http2: bool,
    ) -> io::Result<TlsStream<S>> {
        handshake(self.tls_config(offer_http2).clone(), name, stream).await
    }

    /// The same for a protocol other than HTTP.
    pub(crate) async fn start_tls_for<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
        name: &str,
        alpn: &[u8],
    ) -> io::Result<TlsStream<S>> {
        let mut config = ClientConfig::clone(self.tls_config(false));
        config.alpn_protocols = vec![alpn.to_vec()];
        handshake(Arc::new(config), name, stream).await
    }

    pub(super) fn tls_config(&self, offer_http2: bool) -> &Arc<ClientConfig> {
        &self.tls_configs.get_or_init(|| tls_configs(&self.extra_roots))[usize::from(offer_http2)]
    }

    /// The corporate proxy, unless there is none or its `except` lists the destination.
    pub(super) fn proxy_for(
        &self,
        host: Option<&Host>,
        address: Option<IpAddr>,
    ) -> Option<&UpstreamProxy> {
        self.proxy.as_deref().filter(|proxy| proxy.applies_to(host, address))
    }

    async fn tunnel(
        &self,
        proxy: &UpstreamProxy,
        target: &str,
        account: Option<&Arc<Account>>,
    ) -> io::Result<TcpStream> {
        let open = async {
            let (mut stream, _) = connect_first(
                &self.resolve_configured(&proxy.host, proxy.port).await?,
                account,
                self.source(),
            )
            .await?;
            tunnel::request(&mut stream, target, &proxy.headers()?).await?;
            Ok(stream)
        };
        open.await.map_err(|error: TunnelError| error.blaming("the upstream proxy"))
    }

    /// Resolves a name from the configuration: through the upstream name servers, and then the C
    /// library, which also knows search domains.
    pub(super) async fn resolve_configured(
        &self,
        name: &str,
        port: u16,
    ) -> io::Result<Vec<SocketAddr>> {
        if let Some(host) = Host::from_wire(name.as_bytes())
            && let Ok(answer) =
                self.resolver.lookup(&host, RecordType::A, self.pod.as_deref()).await
            && !answer.addresses.is_empty()
        {
            return Ok(answer.addresses.iter().map(|address| (*address, port).into()).collect());
        }
        Ok(tokio::net::lookup_host((name.trim_matches(['[', ']']), port)).await?.collect())
    }
}

/// What to ask a proxy for. `None` if it would mean nothing outside this node.
pub(super) fn proxy_target(host: Option<&Host>, address: SocketAddr) -> Option<String> {
    match host {
        Some(host) => OwnName::of(host).is_none().then(|| format!("{host}:{}", address.port())),
        None => (!is_stand_in(address.ip())).then(|| address.to_string()),
    }
}

/// ring, which the rest of the product uses too. rustls deprecates it for having no post-quantum
/// key exchange, which docs/secrets.md lists as a limit.
#[allow(deprecated)]
pub(crate) fn crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

async fn handshake<S: AsyncRead + AsyncWrite + Unpin>(
    config: Arc<ClientConfig>,
    name: &str,
    stream: S,
) -> io::Result<TlsStream<S>> {
    let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
    timeout(CONNECT_TIMEOUT, TlsConnector::from(config).connect(name, stream)).await?
}

fn tls_configs(extra_roots: &str) -> [Arc<ClientConfig>; 2] {
    let mut roots = RootCertStore::empty();
    let extra = CertificateDer::pem_slice_iter(extra_roots.as_bytes()).flatten();
    roots.add_parsable_certificates(
        rustls_native_certs::load_native_certs().certs.into_iter().chain(extra),
    );
    let roots = Arc::new(roots);
    [&["http/1.1"][..], &["h2", "http/1.1"]].map(|protocols| {
        let mut config = ClientConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .expect("ring serves TLS 1.2 and 1.3")
            .with_root_certificates(roots.clone())
            .with_no_client_auth();
        config.alpn_protocols =
            protocols.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
        Arc::new(config)
    })
}
