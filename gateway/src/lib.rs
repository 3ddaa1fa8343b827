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
//! Each form can carry a signed link after the port (`link.rs`).
//!
//! The crate knows nothing of runtimes or addresses. Its caller publishes a [`Route`] for each
//! sandbox, and the gateway reaches that sandbox only through the route's [`Dial`]. Both the
//! client and the sandbox are untrusted.
//!
//! Every request is decided in `admission.rs`. Pingora then carries plain HTTP/1 exchanges, and
//! `proxy.rs` has the chart of their phases. All others go through `relay.rs`.

#![forbid(unsafe_code)]

mod access;
mod activity;
mod admission;
mod admitted;
mod body;
mod bridge;
mod browser;
mod caller;
mod client;
mod cookie;
mod crowd;
mod detour;
mod devtools;
mod direct;
mod endpoint;
mod forward;
mod headers;
mod host;
mod http1;
mod http2;
mod link;
mod listener;
mod metrics;
mod observer;
mod outside;
mod page;
mod policy;
mod pool;
mod proxy;
mod refusal;
mod relay;
mod reply;
mod revocation;
mod rewrite;
mod route;
mod settings;
mod spares;
mod stream;
mod table;
mod target;
mod tls;
mod tunnel;
mod upstream;
mod vnc;

use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

pub use crate::activity::{Activity, Visit};
pub use crate::body::Body;
pub use crate::bridge::{TCP_PATH, TCP_PROTOCOL, bridge};
pub use crate::crowd::{Busy, Crowd, Seat, probe_silent_clients};
pub use crate::endpoint::{Endpoint, EndpointError, EndpointOptions, EndpointStyle};
pub use crate::forward::Forward;
pub use crate::link::{ShortKey, SigningKey};
pub use crate::observer::{Observer, Sighting};
pub use crate::policy::PolicyApi;
pub use crate::route::{Access, Backend, Dial, Route, Tokens, Wake};
pub use crate::settings::{Scheme, Settings};
pub use crate::tls::{Tls, TlsError};
pub use crate::tunnel::connect;
pub use crate::vnc::VNC_PATH;

use crate::host::Names;
use crate::metrics::Metrics;
use crate::table::Table;

/// The port of execd inside every sandbox. It always needs [`Tokens::execd`], or its own link.
pub const EXECD_PORT: u16 = 44772;

/// The port that [`PolicyApi`] answers in a sandbox's stead. It always needs [`Tokens::policy`],
/// or its own link.
pub const POLICY_PORT: u16 = 18080;

/// The routes of a node's sandboxes, and the proxy that serves them.
#[derive(Debug)]
pub struct Gateway {
    settings: Settings,
    names: Names,
    table: Table,
    metrics: Metrics,
    /// Requests and streams of one sandbox.
    most_open: usize,
    observer: OnceLock<Box<dyn Observer>>,
}

impl Gateway {
    /// Creates a gateway with no routes, and registers its metrics.
    pub fn new(settings: Settings, registry: &mut Registry) -> Arc<Self> {
        Arc::new(Self {
            names: Names::new(&settings.domain, settings.public_address.as_deref()),
            settings,
            table: Table::new(),
            metrics: Metrics::register(registry),
            most_open: listener::most_for_one_sandbox(),
            observer: OnceLock::new(),
        })
    }

    /// Inserts or replaces a sandbox's route. It decides every request that arrives after this
    /// returns, and inherits no pooled connection. Exchanges under way continue, except that
    /// a change of [`Tokens`] ends those that a link opened.
    pub fn publish(&self, sandbox: &str, route: Route) {
        self.table.insert(sandbox, route, &self.settings.signing_keys);
    }

    /// Removes a sandbox's route: every request that arrives after this returns gets a 404.
    /// Exchanges under way end when the sandbox's side of them is closed.
    pub fn withdraw(&self, sandbox: &str) {
        self.table.remove(sandbox);
    }

    /// The sandbox's record of use, which is the same one for as long as it has a route.
    pub fn activity(&self, sandbox: &str) -> Option<Arc<Activity>> {
        self.table.get(sandbox).map(|entry| entry.activity.clone())
    }

    /// The scheme that goes before an endpoint.
    pub fn scheme(&self) -> Scheme {
        self.settings.scheme()
    }

    /// Says how a client reaches `port` of `sandbox`. The result carries tokens.
    ///
    /// `caller_host` is the `Host` header of the API request that asked.
    pub fn endpoint(
        &self,
        sandbox: &str,
        port: u16,
        caller_host: &str,
    ) -> Result<Endpoint, EndpointError> {
        self.endpoint_with(sandbox, port, caller_host, EndpointOptions::default())
    }

    /// Like [`endpoint`](Self::endpoint), in a chosen form or as a signed link.
    pub fn endpoint_with(
        &self,
        sandbox: &str,
        port: u16,
        caller_host: &str,
        options: EndpointOptions,
    ) -> Result<Endpoint, EndpointError> {
        let entry = self.table.get(sandbox);
        let entry = entry.ok_or(EndpointError::UnknownSandbox)?;
        endpoint::describe(&self.settings, &self.names, &entry, port, caller_host, options)
    }

    /// Serves `listener` on `workers`, in turn, until `shutdown` is cancelled. Requests under
    /// way then get two seconds to finish, and every client is disconnected.
    ///
    /// An unboxed future is compiled in the crate that polls it, and those are built for size.
    pub fn serve(
        self: Arc<Self>,
        listener: TcpListener,
        policy: Arc<dyn PolicyApi>,
        workers: Vec<Handle>,
        shutdown: CancellationToken,
    ) -> BoxFuture<'static, ()> {
        Box::pin(async move { listener::serve(listener, self, policy, &workers, shutdown).await })
    }
}
