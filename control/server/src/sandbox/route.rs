//! What the gateway is told about a sandbox.

use std::{io, sync::Arc};

use async_trait::async_trait;
use sandgate_egress::{Egress, FlowRecord, FlowSink, Kind, Sandbox};
use sandgate_gateway::{Access, Backend, Dial, Observer, Route, Sighting};
use sandgate_policies::{Ingress, IngressAccess, PortSet, Request, Verdict};
use tokio::net::TcpStream;

use super::{Held, Lifecycle, grants::files, idle::Waker};
use crate::{
    error::Error,
    model::{
        record::{Record, State},
        settings::Settings,
    },
    policy_files::Catalog,
};

/// Records the gateway's verdicts beside those of egress.
#[derive(Clone)]
pub(super) struct IngressFlows(pub Arc<dyn FlowSink>);

struct ThroughEdge(Arc<Egress>, Arc<Sandbox>);

impl Lifecycle {
    /// Ends every signed link to the sandbox, and the cookies and streams that came from them.
    pub(crate) async fn revoke_links(self: &Arc<Self>, id: &str) -> Result<(), Error> {
        self.change(id, async |this, held| {
            let mut record = Record::clone(&held.entry.record());
            record.tokens.link_generation += 1;
            this.commit(&held, record).await?;
            this.publish(&held);
            Ok(())
        })
        .await
    }

    pub(super) fn dialler(&self, link: Arc<Sandbox>) -> Arc<dyn Dial> {
        Arc::new(ThroughEdge(self.egress.clone(), link))
    }

    pub(super) fn publish(self: &Arc<Self>, held: &Held) {
        self.publish_as(held, held.entry.record().status.state);
    }

    pub(super) fn publish_as(self: &Arc<Self>, held: &Held, state: State) {
        let record = held.entry.record();
        let alive = held.link.as_ref().filter(|_| state.is_alive());
        *held.entry.reachable.lock() = alive.map(Arc::downgrade).unwrap_or_default();
        let backend = match (state, held.link.as_ref()) {
            (State::Pending, _) => Backend::Starting,
            (State::Running, Some(link)) => Backend::Ready(self.dialler(link.clone())),
            (State::Paused, _) if record.wakes_on_access() => {
                Backend::Asleep(Arc::new(Waker(Arc::downgrade(self), record.id.clone())))
            }
            (State::Paused, _) => Backend::Paused,
            _ => Backend::Stopped,
        };
        self.gateway
            .publish(&record.id, route_for(&self.settings, &self.catalog(), &record, backend));
    }

    /// Connects to a port of the sandbox, for a gateway that runs elsewhere.
    pub async fn dial(&self, id: &str, port: u16) -> io::Result<TcpStream> {
        let entry = self.entry(id).map_err(|_| io::ErrorKind::NotFound)?;
        let mut link = entry.reachable.lock().upgrade();
        if link.is_none() {
            // The gateway can learn of a start from its record, before the start has ended.
            link = entry.hold().await.and_then(|held| held.entry.reachable.lock().upgrade());
        }
        self.egress.dial(&*link.ok_or(io::ErrorKind::NotFound)?, port).await
    }

    /// Records a verdict of such a gateway.
    pub fn observe(&self, sandbox: &str, port: u16, request: Request, verdict: Result<&str, &str>) {
        self.ingress.record(sandbox, port, request, verdict);
    }
}

/// The strictest of the server, the files and the request holds. A file that has gone closes every
/// port.
pub(crate) fn route_for(
    settings: &Settings,
    catalog: &Catalog,
    record: &Record,
    backend: Backend,
) -> Route {
    let closed = || Some(Ingress { ports: Some(PortSet::default()), access: None });
    let tables: Vec<_> = (files(catalog, record).into_iter())
        .filter_map(|(_, loaded)| loaded.map_or_else(closed, |loaded| loaded.ingress.clone()))
        .collect();
    let wants_token = record.secure_access
        || tables.iter().any(|table| table.access == Some(IngressAccess::Token));
    let ports = tables
        .into_iter()
        .filter_map(|table| table.ports)
        .reduce(|a, b| PortSet::intersection(&a, &b));
    Route {
        backend,
        tokens: record.tokens.clone(),
        access: if wants_token { Access::Token } else { settings.access },
        ports: ports.map(|ports| ports.ranges().to_vec()),
    }
}

#[async_trait]
impl Dial for ThroughEdge {
    async fn dial(&self, port: u16) -> io::Result<TcpStream> {
        self.0.dial(&self.1, port).await
    }
}

impl Observer for IngressFlows {
    fn observe(&self, Sighting { sandbox, port, method, path, verdict }: Sighting) {
        self.record(sandbox, port, Request { method, path }, verdict);
    }
}

impl IngressFlows {
    fn record(&self, sandbox: &str, port: u16, request: Request, verdict: Result<&str, &str>) {
        let verdict = verdict.map_or_else(Verdict::deny, Verdict::allow);
        self.0.record(&FlowRecord {
            port: Some(port),
            request: Some(request),
            ..FlowRecord::new(sandbox, Kind::Ingress, verdict)
        });
    }
}
