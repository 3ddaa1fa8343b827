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
//! The crate knows nothing of runtimes or addresses. Its caller publishes a [`Route`] for each
//! sandbox, and the gateway reaches that sandbox only through the route's [`Dial`]. Both the
//! client and the sandbox are untrusted. `proxy.rs` has the chart of a request's phases.

#![forbid(unsafe_code)]

mod access;
mod admission;
mod client;
mod endpoint;
mod headers;
mod host;
mod listener;
mod metrics;
mod policy;
mod proxy;
mod refusal;
mod reply;
mod route;
mod table;
mod target;
mod upstream;

use std::net::SocketAddr;
use std::sync::Arc;

use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

pub use crate::endpoint::{Endpoint, EndpointError, EndpointStyle};
pub use crate::policy::PolicyApi;
pub use crate::route::{Access, Backend, Dial, Route, Tokens};

use crate::host::Names;
use crate::metrics::Metrics;
use crate::proxy::Proxy;
use crate::table::Table;

/// The port of execd inside every sandbox. It always needs [`Tokens::execd`].
pub const EXECD_PORT: u16 = 44772;

/// The port that [`PolicyApi`] answers in a sandbox's stead. It always needs [`Tokens::policy`].
pub const POLICY_PORT: u16 = 18080;

/// How the gateway is reached.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The listener's address, as bound.
    pub address: SocketAddr,
    /// Host routes are `{id}-{port}.{domain}`.
    pub domain: String,
    /// The `host` or `host:port` that endpoints name, instead of the host that the caller used.
    pub public_address: Option<String>,
    /// The routing form that endpoints use. The gateway serves all three regardless.
    pub endpoint_style: EndpointStyle,
}

/// The routes of a node's sandboxes, and the proxy that serves them.
#[derive(Debug)]
pub struct Gateway {
    settings: Settings,
    names: Names,
    table: Table,
    metrics: Metrics,
}

impl Gateway {
    /// Creates a gateway with no routes, and registers its metrics.
    pub fn new(settings: Settings, registry: &mut Registry) -> Arc<Self> {
        Arc::new(Self {
            names: Names::new(&settings.domain, settings.public_address.as_deref()),
            settings,
            table: Table::new(),
            metrics: Metrics::register(registry),
        })
    }

    /// Inserts or replaces a sandbox's route. It decides every request that arrives after this
    /// returns, and inherits no pooled connection. Exchanges under way continue.
    pub fn publish(&self, sandbox: &str, route: Route) {
        self.table.insert(sandbox, route);
    }

    /// Removes a sandbox's route: every request that arrives after this returns gets a 404.
    /// Exchanges under way end when the sandbox's side of them is closed.
    pub fn withdraw(&self, sandbox: &str) {
        self.table.remove(sandbox);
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
        let entry = self.table.get(sandbox);
        let entry = entry.ok_or(EndpointError::UnknownSandbox)?;
        endpoint::describe(&self.settings, &self.names, &entry, port, caller_host)
    }

    /// Serves `listener` on `workers`, in turn, until `shutdown` is cancelled. Requests under
    /// way then get two seconds to finish, and every client is disconnected.
    pub async fn serve(
        self: Arc<Self>,
        listener: TcpListener,
        policy: Arc<dyn PolicyApi>,
        workers: Vec<Handle>,
        shutdown: CancellationToken,
    ) {
        listener::serve(listener, Proxy::new(self, policy), &workers, shutdown).await;
    }
}
