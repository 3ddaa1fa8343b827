//! Connections into a sandbox: opened by its [`Dial`], and pooled by pingora.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fmt, io};

use async_trait::async_trait;
use pingora_core::connectors::L4Connect;
use pingora_core::protocols::l4::socket::SocketAddr;
use pingora_core::protocols::l4::stream::Stream;
use pingora_core::upstreams::peer::HttpPeer;
use pingora_core::{Error, ErrorType, OkOrErr, OrErr, Result};
use tokio::time::timeout;

use crate::route::Dial;

/// Idle connections kept, for all sandboxes together. The least recently used goes first.
pub(crate) const POOL_SIZE: usize = 1024;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Long enough for three retransmissions to a service whose backlog is full.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// One published backend.
#[derive(Debug)]
pub(crate) struct Upstream {
    connector: Arc<Connector>,
    /// Pingora's pool key ignores the connector. This number is never used twice, so a connection
    /// cannot pass to another sandbox, whichever id or address that one has.
    pool: u64,
}

impl Upstream {
    pub(crate) fn new(dial: Arc<dyn Dial>) -> Self {
        static NEXT_POOL: AtomicU64 = AtomicU64::new(1);
        Self {
            connector: Arc::new(Connector(dial)),
            pool: NEXT_POOL.fetch_add(1, Ordering::Relaxed),
        }
    }

    /// The peer has no read or write timeout: a command may be silent for as long as it likes.
    pub(crate) fn peer(&self, port: u16) -> Box<HttpPeer> {
        // Only the port is used. Pingora drops a pooled socket whose remote address differs from
        // the peer's, unless the peer's is 0.0.0.0, and only the dialler knows the real one.
        let mut peer = HttpPeer::new((Ipv4Addr::UNSPECIFIED, port), false, String::new());
        peer.group_key = self.pool;
        peer.options.custom_l4 = Some(self.connector.clone());
        peer.options.idle_timeout = Some(IDLE_TIMEOUT);
        Box::new(peer)
    }
}

struct Connector(Arc<dyn Dial>);

#[async_trait]
impl L4Connect for Connector {
    /// Pingora sets `TCP_NODELAY` on the result.
    async fn connect(&self, address: &SocketAddr) -> Result<Stream> {
        let address = address.as_inet();
        let address = address.or_err(ErrorType::InternalError, "the peer has no port")?;
        let dialled = timeout(CONNECT_TIMEOUT, self.0.dial(address.port())).await;
        let dialled = dialled.or_err(ErrorType::ConnectError, "dialling the sandbox")?;
        dialled.map(Stream::from).map_err(|error| {
            let kind = match error.kind() {
                io::ErrorKind::ConnectionRefused => ErrorType::ConnectRefused,
                _ => ErrorType::ConnectError,
            };
            Error::because(kind, "dialling the sandbox", error)
        })
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector").finish_non_exhaustive()
    }
}
