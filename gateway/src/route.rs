//! What the gateway is told about one sandbox.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::{fmt, io};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;

use crate::{EXECD_PORT, POLICY_PORT};

/// How to reach a sandbox, and who may.
#[derive(Clone, Debug)]
pub struct Route {
    /// Where requests go.
    pub backend: Backend,
    /// The secrets that open its ports.
    pub tokens: Tokens,
    /// Whether the user's ports need a token.
    pub access: Access,
    /// The user's ports that are open, or `None` for all. It never restricts [`EXECD_PORT`] or
    /// [`POLICY_PORT`].
    pub ports: Option<Vec<RangeInclusive<u16>>>,
}

impl Route {
    pub(crate) fn exposes(&self, port: u16) -> bool {
        match (port, &self.ports) {
            (0, _) => false,
            (EXECD_PORT | POLICY_PORT, _) | (_, None) => true,
            (_, Some(ranges)) => ranges.iter().any(|range| range.contains(&port)),
        }
    }
}

/// Whether a sandbox can take requests.
#[derive(Clone)]
pub enum Backend {
    /// Not yet: clients are told to retry.
    Starting,
    /// Yes, over connections from this dialler.
    Ready(Arc<dyn Dial>),
    /// Not until it is resumed.
    Paused,
    /// No longer.
    Stopped,
}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Starting => "Starting",
            Self::Ready(_) => "Ready",
            Self::Paused => "Paused",
            Self::Stopped => "Stopped",
        })
    }
}

/// Opens connections into one sandbox.
#[async_trait]
pub trait Dial: Send + Sync + 'static {
    /// Connects to `port`. [`io::ErrorKind::ConnectionRefused`] means that nothing listens there.
    /// The future is dropped if it takes too long.
    async fn dial(&self, port: u16) -> io::Result<TcpStream>;
}

/// Who may reach the user's ports of a sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    /// Anyone who can reach the gateway and knows the sandbox's id.
    Public,
    /// Only holders of [`Tokens::access`].
    Token,
}

/// The secrets of one sandbox's route. None of them enters the sandbox. An empty one opens nothing.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tokens {
    /// Opens [`EXECD_PORT`], in `X-EXECD-ACCESS-TOKEN`.
    pub execd: String,
    /// Opens [`POLICY_PORT`], in `OPENSANDBOX-EGRESS-AUTH`.
    pub policy: String,
    /// Opens the user's ports, in `OpenSandbox-Secure-Access`.
    pub access: String,
}

impl fmt::Debug for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokens").finish_non_exhaustive()
    }
}
