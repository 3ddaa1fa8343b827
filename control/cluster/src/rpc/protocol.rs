//! What replicas and agents say to each other. Two releases meet here during an upgrade, so a
//! message may only gain optional fields.

use std::{collections::BTreeMap, net::Ipv6Addr};

use ipnet::IpNet;
use sandgate_server::Start;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use crate::{
    crds::{NodeReport, Sandbox, SandboxSpec},
    error::Error,
    rpc::transport::Identity,
};

/// On an API replica, for agents.
pub(crate) const HUB_PORT: u16 = 28890;
/// On an agent and on a gateway, for replicas.
pub(crate) const CONTROL_PORT: u16 = 28891;
/// On an agent.
pub(crate) const HEALTH_PORT: u16 = 28893;

pub(crate) const API_NAME: &str = "api.sandgate.internal";
/// Of the token with which an agent proves its node.
pub(crate) const AUDIENCE: &str = "sandgate";

/// The routes of an API replica's hub. Each may be repeated.
pub(crate) mod hub {
    pub(crate) const ENROL: &str = "/enrol";
    pub(crate) const VAULTS: &str = "/vaults";
    pub(crate) const SAVE: &str = "/save";
    pub(crate) const REMOVE: &str = "/remove";
    pub(crate) const APPLIED: &str = "/applied";
    pub(crate) const ENFORCED: &str = "/enforced";
    pub(crate) const REPORT: &str = "/report";
}

/// The routes of an agent, besides those of the API.
pub(crate) mod agent {
    pub(crate) const START: &str = "/node/start";
    pub(crate) const USAGE: &str = "/node/usage";
    /// Followed by `namespace.id`, and a path of its policy port.
    pub(crate) const POLICY: &str = "/node/policy";
    /// Followed by `namespace.id` and a port.
    pub(crate) const TUNNEL: &str = "/node/tunnel";
}

/// The route of a gateway.
pub(crate) mod gateway {
    /// Takes a `Sandbox`, and answers once its route is at least that new.
    pub(crate) const PUBLISH: &str = "/gateway/publish";
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Enrolment {
    pub identity: Identity,
    pub vault_key: String,
    /// Where the apiserver allocates Services, if it has no `ServiceCIDR` to say so.
    #[serde(default)]
    pub service_ranges: Vec<IpNet>,
}

/// Sealed, by the id of their sandbox.
pub(crate) type Vaults = BTreeMap<String, String>;

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Name {
    pub namespace: String,
    pub name: String,
}

/// Only the fields in which the spec differs from `before` are written, so that an edit which the
/// agent has not seen yet is not lost.
#[derive(Serialize, Deserialize)]
pub(crate) struct Save {
    pub before: SandboxSpec,
    pub after: Sandbox,
    pub batch: Option<String>,
    /// Absent: unchanged. Empty: there is none now.
    pub vault: Option<String>,
    /// Rises with each save. One that a replica held up must not undo a later one.
    pub sequence: i64,
}

/// Whether an edit of a sandbox is in force, or a pod is enforced.
#[derive(Serialize, Deserialize)]
pub(crate) struct Finding {
    pub of: Name,
    pub problem: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub batch: Name,
    pub report: NodeReport,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Launch {
    pub sandbox: Sandbox,
    pub start: Start,
}

/// What a gateway replica has seen of a node's sandboxes since it last said.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub used: Vec<String>,
    /// Each with the number of requests that it stands for.
    pub visits: Vec<(Visit, u32)>,
}

#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Visit {
    pub sandbox: String,
    pub port: u16,
    pub method: String,
    pub path: String,
    pub verdict: Result<String, String>,
}

/// On every address, of both families where there are two.
pub(crate) async fn bind(port: u16) -> Result<TcpListener, Error> {
    let bound = match TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).await {
        Ok(listener) => Ok(listener),
        Err(_) => TcpListener::bind(("0.0.0.0", port)).await,
    };
    bound.map_err(|error| Error::during("listen")(format!("port {port}: {error}")))
}
