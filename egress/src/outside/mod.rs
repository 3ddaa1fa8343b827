//! The world as the node reaches it: its resolvers, its roots of trust, and perhaps a proxy. No
//! policy applies here.

mod proxy;
mod race;

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use hickory_proto::rr::RecordType;
pub use proxy::UpstreamProxy;
use race::first_to_answer;
use rustls::{
    ClientConfig, RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use sandgate_policies::Host;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{Settings, dns::Resolver};

const CONNECT_TIME: Duration = Duration::from_secs(30);

pub(crate) struct Outside {
    pub resolver: Resolver,
    proxy: Option<UpstreamProxy>,
    extra_roots: String,
    /// For HTTP/1.1 alone, and with HTTP/2. The roots are read when they are first needed.
    connectors: OnceLock<[TlsConnector; 2]>,
}

impl Outside {
    pub(crate) fn new(settings: &Settings) -> io::Result<Self> {
        Ok(Self {
            resolver: Resolver::new(&settings.dns_upstreams)?,
            proxy: settings.upstream_proxy.clone(),
            extra_roots: settings.extra_roots.clone(),
            connectors: OnceLock::new(),
        })
    }

    pub(crate) fn has_proxy(&self) -> bool {
        self.proxy.is_some()
    }

    /// Connects to one of `addresses`. Give `host` only if we resolved it to them: a proxy is asked
    /// for it instead, and may be skipped for its sake.
    pub(crate) async fn connect(
        &self,
        host: Option<&Host>,
        addresses: &[SocketAddr],
    ) -> io::Result<(TcpStream, SocketAddr)> {
        let proxied = self.proxy.as_ref().zip(addresses.first());
        let Some((proxy, first)) =
            proxied.filter(|(proxy, first)| proxy.carries(host, Some(first.ip())))
        else {
            return first_to_answer(addresses).await;
        };
        let target =
            host.map_or_else(|| first.to_string(), |host| format!("{host}:{}", first.port()));
        Ok((Box::pin(self.tunnel(proxy, &target)).await?, *first))
    }

    /// Starts TLS, and verifies that the far end is `name`.
    pub(crate) async fn secure<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
        name: &str,
        offer_http2: bool,
    ) -> io::Result<TlsStream<S>> {
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        let connector = &self.connectors.get_or_init(|| connectors(&self.extra_roots))
            [usize::from(offer_http2)];
        timeout(CONNECT_TIME, connector.connect(name, stream)).await?
    }

    /// TLS to a server that the operator has named, which may be anywhere.
    pub(crate) async fn connect_for_operator(
        &self,
        name: &str,
        port: u16,
    ) -> io::Result<TlsStream<TcpStream>> {
        let stream = self.dial_for_operator(name, port).await?;
        self.secure(stream, name.trim_matches(['[', ']']), false).await
    }

    /// As [`Self::connect_for_operator`], with no TLS.
    pub(crate) async fn dial_for_operator(&self, name: &str, port: u16) -> io::Result<TcpStream> {
        let (host, addresses) = (Host::from_wire(name.as_bytes()), self.locate(name, port).await);
        let first = addresses.iter().flatten().next().map(SocketAddr::ip);
        match self.proxy.as_ref().filter(|proxy| proxy.carries(host.as_ref(), first)) {
            Some(proxy) => self.tunnel(proxy, &format!("{name}:{port}")).await,
            None => Ok(first_to_answer(&addresses?).await?.0),
        }
    }

    async fn tunnel(&self, proxy: &UpstreamProxy, target: &str) -> io::Result<TcpStream> {
        let open = async {
            let (mut stream, _) =
                first_to_answer(&self.locate(&proxy.host, proxy.port).await?).await?;
            timeout(CONNECT_TIME, proxy.tunnel(&mut stream, target)).await??;
            Ok(stream)
        };
        open.await.map_err(|error: io::Error| {
            io::Error::new(error.kind(), format!("the upstream proxy failed: {error}"))
        })
    }

    /// Asks our resolvers, and then the C library, which also knows /etc/hosts and search domains.
    async fn locate(&self, name: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        if let Some(host) = Host::from_wire(name.as_bytes())
            && let Ok(answer) = self.resolver.lookup(&host, RecordType::A).await
            && !answer.addresses.is_empty()
        {
            return Ok(answer.addresses.iter().map(|address| (*address, port).into()).collect());
        }
        Ok(tokio::net::lookup_host((name.trim_matches(['[', ']']), port)).await?.collect())
    }
}

/// ring, which the rest of the product uses too. rustls deprecates it for having no post-quantum
/// key exchange, which docs/secrets.md lists as a limit.
#[allow(deprecated)]
pub(crate) fn cryptography() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn connectors(extra_roots: &str) -> [TlsConnector; 2] {
    let mut roots = RootCertStore::empty();
    let extra = CertificateDer::pem_slice_iter(extra_roots.as_bytes()).flatten();
    roots.add_parsable_certificates(
        rustls_native_certs::load_native_certs().certs.into_iter().chain(extra),
    );
    let roots = Arc::new(roots);
    [&["http/1.1"][..], &["h2", "http/1.1"]].map(|protocols| {
        let mut config = ClientConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()
            .expect("ring serves TLS 1.2 and 1.3")
            .with_root_certificates(roots.clone())
            .with_no_client_auth();
        config.alpn_protocols =
            protocols.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
        Arc::new(config).into()
    })
}
