//! The configuration of the egress service.

use std::{io, net::SocketAddr, path::PathBuf, sync::Arc};

use ipnet::IpNet;
use sandgate_policies::{Cidr, Member};
use tokio::{runtime::Handle, sync::watch};

use crate::{
    approvals,
    edge::{EdgeSettings, SubnetChoice},
    quota::Quota,
    token_store::TokenStore,
    upstream::{Connector, UpstreamProxy},
};

pub struct Settings {
    pub wiring: Wiring,
    /// A directory of its own, for pins and other state that lasts until a reboot.
    pub dir: PathBuf,
    pub subnet: SubnetChoice,
    /// Absent: that of the node's default route.
    pub mtu: Option<u32>,
    /// Empty: the node's resolvers.
    pub dns_upstreams: Vec<SocketAddr>,
    /// PEM certificates that origins may chain to, besides the node's roots.
    pub extra_roots: String,
    pub upstream_proxy: Option<UpstreamProxy>,
    /// Closed as the node's own addresses are.
    pub internal: Vec<Cidr>,
    pub allow_internal: Vec<Cidr>,
    pub quota: Quota,
    pub approvals: approvals::Settings,
    pub token_store: Arc<dyn TokenStore>,
    /// The runtimes that proxied connections are spread over. Empty: the caller's own.
    pub workers: Vec<Handle>,
}

/// Who creates the sandboxes' veths: Sandgate itself, or a CNI.
#[derive(Debug, Clone, Default)]
pub enum Wiring {
    #[default]
    Own,
    /// Each namespace has one veth already, whose other end is on the node.
    Cni {
        /// The cluster's Services, pods and nodes. They are closed as private addresses are.
        cluster: watch::Receiver<Vec<IpNet>>,
        /// The members of all groups at the start. `Egress::set_members` replaces them.
        members: Vec<Member>,
        services: Option<Services>,
        /// Whether the proxy and the resolver connect from the pod's address, through its veth.
        leaves_as_pod: bool,
    },
}

#[derive(Debug, Clone)]
pub struct Services {
    /// Any one, by which to find out how the node balances them.
    pub any: SocketAddr,
    pub ranges: Vec<IpNet>,
}

impl Settings {
    pub(crate) fn edge(&self) -> EdgeSettings<'_> {
        EdgeSettings {
            dir: &self.dir,
            is_cni: self.wiring.is_cni(),
            leaves_as_pod: matches!(self.wiring, Wiring::Cni { leaves_as_pod: true, .. }),
            subnet: self.subnet,
            mtu: self.mtu,
            allow_internal: &self.allow_internal,
        }
    }

    pub(crate) fn connector(&self) -> io::Result<Connector> {
        Connector::new(&self.dns_upstreams, self.upstream_proxy.clone(), self.extra_roots.clone())
    }
}

impl Wiring {
    pub(crate) fn is_cni(&self) -> bool {
        matches!(self, Self::Cni { .. })
    }

    /// Resolves when the cluster's address ranges change, and never if there is no cluster.
    pub(crate) async fn cluster_changed(&mut self) {
        if let Self::Cni { cluster, .. } = self
            && cluster.changed().await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }
}
