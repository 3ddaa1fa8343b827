//! The ingress proxy: the only way into a sandbox.
//!
//! One listener serves three routing forms at once:
//!
//! | Form   | Request                               |
//! |--------|---------------------------------------|
//! | Host   | `Host: {id}-{port}.{domain}`          |
//! | Header | `OpenSandbox-Ingress-To: {id}-{port}` |
//! | Path   | `/{id}/{port}/rest?query`             |
//!
//! Each form can carry a signature after the port (`routing/signed_url.rs`).
//!
//! The crate knows nothing of runtimes or addresses. Its caller publishes a [`Route`] for each
//! sandbox, and the gateway reaches that sandbox only through the route's [`Dial`]. Both the
//! client and the sandbox are untrusted.
//!
//! Each folder imports only from those below it. `proxy/mod.rs` has the chart of a request.
//!
//! | Folder      | Job                                                            |
//! |-------------|----------------------------------------------------------------|
//! | `server/`   | The listener, TLS, and the three ways in which requests arrive |
//! | `proxy/`    | The request loop, and what it changes in headers               |
//! | `browser/`  | DevTools, VNC, TCP over WebSocket, and error pages             |
//! | `auth/`     | Tokens, signatures, cookies and origins                        |
//! | `upstream/` | Connections into sandboxes, and their pool                     |
//! | `routing/`  | The route table, and which route a request names               |
//! | `protocol/` | Sockets, header fields and rejections, which all of them use   |

#![forbid(unsafe_code)]

mod auth;
mod browser;
mod endpoint;
mod protocol;
mod proxy;
mod routing;
mod server;
mod settings;
mod upstream;

use std::error::Error;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body_util::BodyExt;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::runtime::Handle;

pub use crate::auth::{ShortKey, SigningKey};
pub use crate::browser::bridge::{TCP_PATH, TCP_PROTOCOL, bridge};
pub use crate::browser::vnc::VNC_PATH;
pub use crate::endpoint::{Endpoint, EndpointError, EndpointOptions};
pub use crate::proxy::{AccessEvent, Observer, PolicyApi};
pub use crate::routing::{
    Access, Activity, Backend, Dial, EXECD_PORT, InFlightGuard, POLICY_PORT, Route, Scheme, Tokens,
    Wake,
};
pub use crate::server::{
    Body, Busy, ConnectionLimit, ConnectionSlot, Forward, Shutdown, Tls, TlsError,
    set_socket_options,
};
pub use crate::settings::{EndpointStyle, Settings};
pub use crate::upstream::connect;

use crate::auth::ApiKeys;
use crate::proxy::{Metrics, Proxy, Worker};
use crate::routing::{HostNames, Table};
use crate::upstream::{MAX_IDLE_CONNECTIONS, Pool};

/// The parsers that the fuzz targets call.
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::auth::signing::{derive_keys, verify};
    pub use crate::protocol::Rejection;
    pub use crate::routing::signed_url::{SignedUrl, appears_in};
    pub use crate::routing::{Form, Host, HostNames, Target};
}

/// The routes of a node's sandboxes, and the proxy that serves them.
pub struct Gateway {
    settings: Settings,
    proxy: Arc<Proxy>,
    /// For [`forward`](Self::forward), which runs on its caller's runtime.
    pool: Arc<Pool>,
}

impl Gateway {
    /// Creates a gateway with no routes, and registers its metrics.
    pub fn new(settings: Settings, registry: &mut Registry) -> Arc<Self> {
        let proxy = Arc::new(Proxy {
            table: Table::new(),
            names: HostNames::new(&settings.domain, settings.public_address.as_deref()),
            api_keys: ApiKeys::default(),
            trusted_proxies: settings.trusted_proxies.clone(),
            novnc_dir: settings.novnc_dir.clone(),
            max_in_flight: server::max_in_flight_per_sandbox(),
            metrics: Metrics::register(registry),
            observer: OnceLock::new(),
        });
        Arc::new(Self { settings, proxy, pool: Pool::new(MAX_IDLE_CONNECTIONS) })
    }

    /// Sets the observer. There is only ever one.
    pub fn report_to(&self, observer: Box<dyn Observer>) {
        let _ = self.proxy.observer.set(observer);
    }

    /// Says which values are API keys, which no sandbox may be sent. Until this is called, every
    /// `X-API-Key` is removed. Only the first call counts.
    pub fn withhold_keys(&self, is_key: impl Fn(&[u8]) -> bool + Send + Sync + 'static) {
        let _ = self.proxy.api_keys.0.set(Box::new(is_key));
    }

    /// One for each key under which a signed URL is valid.
    pub fn key_fingerprints(&self) -> Vec<Vec<u8>> {
        auth::signing::fingerprints(&self.settings.signing_keys)
    }

    /// Inserts or replaces a sandbox's route. It decides every request that arrives after this
    /// returns, and inherits no pooled connection. Exchanges under way continue, except that
    /// a change of [`Tokens`] ends those that a signed URL opened.
    pub fn publish(&self, sandbox: &str, route: Route) {
        let keys = auth::signing::derive_keys(&self.settings.signing_keys, sandbox, &route.tokens);
        self.proxy.table.insert(sandbox, route, keys);
    }

    /// Removes a sandbox's route: every request that arrives after this returns gets a 404.
    /// Exchanges under way end when the sandbox's side of them is closed.
    pub fn withdraw(&self, sandbox: &str) {
        self.proxy.table.remove(sandbox);
    }

    /// The sandbox's record of use, which is the same one for as long as it has a route.
    pub fn activity(&self, sandbox: &str) -> Option<Arc<Activity>> {
        self.proxy.table.get(sandbox).map(|entry| entry.activity.clone())
    }

    /// The scheme that goes before an endpoint.
    pub fn scheme(&self) -> Scheme {
        self.settings.scheme()
    }

    /// Serves `listener` on `workers`, in turn, until `shutdown` has ended it and its connections.
    ///
    /// An unboxed future is compiled in the crate that polls it, and those are built for size.
    pub fn serve(
        self: Arc<Self>,
        listener: TcpListener,
        policy: Arc<dyn PolicyApi>,
        workers: Vec<Handle>,
        shutdown: impl Into<Shutdown>,
    ) -> BoxFuture<'static, ()> {
        let shutdown = shutdown.into();
        let capacity = MAX_IDLE_CONNECTIONS.div_ceil(workers.len());
        let worker = || Arc::new(self.worker(policy.clone(), Pool::new(capacity)));
        let workers = workers.into_iter().map(|runtime| (runtime, worker())).collect();
        let security = (self.settings.tls.clone(), self.scheme() == Scheme::Https);
        Box::pin(async {
            if let Err(error) = server::serve(listener, security, workers, shutdown).await {
                tracing::error!(%error, "the gateway cannot use its listener");
            }
        })
    }

    /// Passes a request on without asking it for a token. In all else it is treated like one on a
    /// path route. A WebSocket needs hyper's `OnUpgrade` among the request's extensions.
    ///
    /// The reply has `Content-Security-Policy: sandbox`, since it is served from another's origin.
    pub async fn forward(
        &self,
        to: Forward<'_>,
        policy: Arc<dyn PolicyApi>,
        request: Request<
            impl hyper::body::Body<Data = Bytes, Error: Error + Send + Sync> + Send + 'static,
        >,
    ) -> Response<Body> {
        let request = request.map(|body| body.map_err(io::Error::other).boxed_unsync());
        server::forward(self.worker(policy, self.pool.clone()), to, request).await
    }

    fn worker(&self, policy: Arc<dyn PolicyApi>, pool: Arc<Pool>) -> Worker {
        Worker { proxy: self.proxy.clone(), policy, pool }
    }
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gateway").field("routes", &self.proxy.table).finish_non_exhaustive()
    }
}
