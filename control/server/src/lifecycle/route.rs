//! What the gateway is told about a sandbox.

use std::{io, sync::Arc};

use async_trait::async_trait;
use sandgate_egress::{Egress, Sandbox};
use sandgate_gateway::{Access, Backend, Dial, Route};
use sandgate_policies::{Ingress, IngressAccess, PortSet};
use tokio::net::TcpStream;

use super::{Held, Lifecycle, grants::files};
use crate::record::State;

struct ThroughEdge(Arc<Egress>, Arc<Sandbox>);

impl Lifecycle {
    pub(super) fn publish(&self, held: &Held) {
        let record = held.entry.record();
        let backend = match (record.status.state, held.link.as_ref()) {
            (State::Pending, _) => Backend::Starting,
            (State::Running, Some(link)) => {
                Backend::Ready(Arc::new(ThroughEdge(self.egress.clone(), link.clone())))
            }
            (State::Paused, _) => Backend::Paused,
            _ => Backend::Stopped,
        };
        // The strictest of the server, the files and the request holds. A file that has gone
        // closes every port.
        let closed = || Some(Ingress { ports: Some(PortSet::default()), access: None });
        let tables: Vec<_> = (files(&self.catalog(), &record).into_iter())
            .filter_map(|(_, loaded)| loaded.map_or_else(closed, |loaded| loaded.ingress.clone()))
            .collect();
        let wants_token = record.secure_access
            || tables.iter().any(|table| table.access == Some(IngressAccess::Token));
        let ports = tables
            .into_iter()
            .filter_map(|table| table.ports)
            .reduce(|a, b| PortSet::intersection(&a, &b));
        let route = Route {
            backend,
            tokens: record.tokens.clone(),
            access: if wants_token { Access::Token } else { self.settings.access },
            ports: ports.map(|ports| ports.ranges().to_vec()),
        };
        self.gateway.publish(&record.id, route);
    }
}

#[async_trait]
impl Dial for ThroughEdge {
    async fn dial(&self, port: u16) -> io::Result<TcpStream> {
        self.0.dial(&self.1, port).await
    }
}
