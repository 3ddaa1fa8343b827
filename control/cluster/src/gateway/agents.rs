//! Finding a node's agent, and calling it.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response, header::RETRY_AFTER};
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use sandgate_server::chain;
use tokio::net::TcpStream;

use crate::{
    cache::{WatchCache, watch_role},
    error::{ApiResult, Error, unavailable},
    labels,
    pod::{self, address},
    rpc::{keys::agent_name, protocol::CONTROL_PORT, transport::RpcClient, tunnel::Tunnels},
};

pub(crate) struct Agents {
    pods: WatchCache<Pod>,
    rpc: Arc<RpcClient>,
    tunnels: Tunnels,
}

impl Agents {
    pub(super) async fn start(client: &Client, rpc: Arc<RpcClient>) -> Result<Arc<Self>, Error> {
        let tunnels =
            Tunnels::new(rpc.clone()).await.map_err(Error::during("listen on loopback"))?;
        Ok(Arc::new(Self { pods: watch_role(client, labels::AGENT).await, rpc, tunnels }))
    }

    pub(crate) fn nodes(&self) -> Vec<String> {
        let mut nodes: Vec<_> = self
            .pods
            .all()
            .iter()
            .filter_map(|agent| pod::node(agent))
            .map(str::to_owned)
            .collect();
        nodes.sort();
        nodes.dedup();
        nodes
    }

    /// Agents use the host network, so these are the nodes' addresses.
    pub(crate) fn addresses(&self) -> Vec<IpAddr> {
        self.pods.all().iter().filter_map(|agent| address(agent)).collect()
    }

    pub(crate) fn serves(&self, node: &str) -> bool {
        self.pods.all().iter().any(|agent| pod::node(agent) == Some(node) && pod::is_ready(agent))
    }

    pub(crate) async fn send(
        &self,
        node: &str,
        request: Request<Bytes>,
    ) -> ApiResult<Response<Body>> {
        let address = self.address(node).map_err(unavailable)?;
        let send = async |request| {
            self.rpc.send(address, &agent_name(node), request).await.map_err(|error| {
                let cause = chain(&error);
                unavailable(format!("the agent of the node {node} does not answer: {cause}"))
            })
        };
        let reply = send(request.clone()).await?;
        // An agent that has handed its node over has done nothing, and the next has its port.
        let is_superseded = reply.headers().get(RETRY_AFTER).is_some_and(|delay| delay == "0");
        if is_superseded { send(request).await } else { Ok(reply) }
    }

    pub(super) async fn tunnel(
        &self,
        node: &str,
        sandbox: &str,
        port: u16,
    ) -> io::Result<TcpStream> {
        self.tunnels.open(self.address(node)?, &agent_name(node), sandbox, port).await
    }

    fn address(&self, node: &str) -> io::Result<SocketAddr> {
        let all = self.pods.all();
        let found = all
            .iter()
            .filter(|agent| pod::node(agent) == Some(node))
            .find_map(|agent| address(agent));
        found
            .map(|address| (address, CONTROL_PORT).into())
            .ok_or_else(|| io::Error::other(format!("the node {node} has no agent")))
    }
}
