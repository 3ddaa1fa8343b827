//! Connections into a sandbox: opened by its [`Dial`], and pooled by pingora or in a [`Pool`].

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, io};

use async_trait::async_trait;
use pingora_core::connectors::L4Connect;
use pingora_core::protocols::l4::socket::SocketAddr;
use pingora_core::protocols::l4::stream::Stream;
use pingora_core::upstreams::peer::HttpPeer;
use pingora_core::{Error, ErrorType, OkOrErr, Result};
use tokio::net::TcpStream;

use crate::pool::Pool;
use crate::refusal::Refusal;
use crate::route::Dial;
use crate::tunnel;

/// Idle connections for all sandboxes together, in pingora's pool and again among the spares.
pub(crate) const POOL_SIZE: usize = 1024;
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// A publication and a port.
pub(crate) type Key = (u64, u16);

/// One published backend.
#[derive(Debug)]
pub(crate) struct Upstream {
    connector: Arc<Connector>,
    /// Pingora's pool key ignores the connector. This number is never used twice, so a connection
    /// cannot pass to another sandbox, whichever id or address that one has.
    group: u64,
    pub(crate) pool: Arc<Pool>,
}

impl Upstream {
    pub(crate) fn new(dial: Arc<dyn Dial>) -> Self {
        static NEXT_GROUP: AtomicU64 = AtomicU64::new(1);
        Self {
            connector: Arc::new(Connector { dial, loopback: OnceLock::new() }),
            group: NEXT_GROUP.fetch_add(1, Relaxed),
            pool: Arc::default(),
        }
    }

    /// The peer has no read or write timeout: a command may be silent for as long as it likes.
    pub(crate) fn peer(&self, port: u16) -> Box<HttpPeer> {
        // Only the port is used. Pingora drops a pooled socket whose remote address differs from
        // the peer's, unless the peer's is 0.0.0.0, and only the dialler knows the real one.
        let mut peer = HttpPeer::new((Ipv4Addr::UNSPECIFIED, port), false, String::new());
        peer.group_key = self.group;
        peer.options.custom_l4 = Some(self.connector.clone());
        peer.options.idle_timeout = Some(IDLE_TIMEOUT);
        Box::new(peer)
    }

    pub(crate) fn key(&self, port: u16) -> Key {
        (self.group, port)
    }

    /// A new connection, as pingora would open it.
    pub(crate) async fn stream(&self, port: u16) -> Result<pingora_core::protocols::Stream> {
        Ok(Box::new(self.connector.stream(port).await.map_err(Error::into_up)?))
    }

    pub(crate) async fn connect(&self, port: u16) -> Result<TcpStream, Refusal> {
        self.connector.open(port).await.map_err(|error| match error.kind() {
            io::ErrorKind::ConnectionRefused => Refusal::NotListening(port),
            _ => Refusal::Unreachable(port),
        })
    }

    /// Whether the latest connection to `port` found the service on the sandbox's loopback.
    pub(crate) fn is_loopback(&self, port: u16) -> bool {
        let (word, bit) = position(port);
        self.connector.loopback.get().is_some_and(|ports| ports[word].load(Relaxed) & bit != 0)
    }
}

struct Connector {
    dial: Arc<dyn Dial>,
    /// A bit for each port, once any is on loopback.
    loopback: OnceLock<Box<[AtomicU64]>>,
}

impl Connector {
    async fn stream(&self, port: u16) -> Result<Stream> {
        self.open(port).await.map(Stream::from).map_err(|error| {
            let kind = match error.kind() {
                io::ErrorKind::ConnectionRefused => ErrorType::ConnectRefused,
                _ => ErrorType::ConnectError,
            };
            Error::because(kind, "dialling the sandbox", error)
        })
    }

    async fn open(&self, port: u16) -> io::Result<TcpStream> {
        let (socket, is_loopback) = tunnel::reach(&*self.dial, port).await?;
        let (word, bit) = position(port);
        if is_loopback {
            let none = || (0..=position(u16::MAX).0).map(|_| AtomicU64::new(0)).collect();
            self.loopback.get_or_init(none)[word].fetch_or(bit, Relaxed);
        } else if let Some(ports) = self.loopback.get() {
            ports[word].fetch_and(!bit, Relaxed);
        }
        Ok(socket)
    }
}

#[async_trait]
impl L4Connect for Connector {
    async fn connect(&self, address: &SocketAddr) -> Result<Stream> {
        let address = address.as_inet();
        let address = address.or_err(ErrorType::InternalError, "the peer has no port")?;
        self.stream(address.port()).await
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector").finish_non_exhaustive()
    }
}

fn position(port: u16) -> (usize, u64) {
    (usize::from(port / 64), 1 << (port % 64))
}
