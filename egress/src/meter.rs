//! Counts the bytes of an allowed flow, and reports them when the flow ends in any way.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use sandgate_policies::{Host, Verdict};

use crate::{FlowRecord, Kind, Sandbox, Traffic, connections::Underway};

pub(crate) struct Meter {
    pub destination: SocketAddr,
    pub sent: Count,
    pub received: Count,
    pub request: Option<Arc<Underway>>,
    sandbox: Arc<Sandbox>,
    kind: Kind,
    rule: String,
    audited: bool,
    host: Option<Host>,
    secret: Option<String>,
}

#[derive(Default)]
pub(crate) struct Count(AtomicU64);

impl Meter {
    pub(crate) fn new(
        sandbox: Arc<Sandbox>,
        flow: &FlowRecord,
        destination: SocketAddr,
        request: Option<Arc<Underway>>,
    ) -> Self {
        Self {
            destination,
            sent: Count::default(),
            received: Count::default(),
            sandbox,
            kind: flow.kind,
            rule: flow.verdict.rule.to_owned(),
            audited: flow.verdict.audited,
            host: flow.host.cloned(),
            request,
            secret: flow.secret.map(str::to_owned),
        }
    }
}

impl Count {
    pub(crate) fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes as u64, Relaxed);
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let traffic =
            Traffic { sent: *self.sent.0.get_mut(), received: *self.received.0.get_mut() };
        if traffic == Traffic::default() {
            return;
        }
        let verdict = Verdict { audited: self.audited, ..Verdict::allow(&self.rule) };
        let flow = FlowRecord {
            host: self.host.as_ref(),
            address: Some(self.destination.ip()),
            port: Some(self.destination.port()),
            request: self.request.as_deref().map(Underway::line),
            secret: self.secret.as_deref(),
            ..FlowRecord::new(&self.sandbox.id, self.kind, verdict)
        };
        self.sandbox.sink.carried(&flow, traffic);
    }
}
