//! Counts the bytes of an allowed flow, and reports them when the flow ends in any way. If it
//! fails, that is recorded here too.

use std::{
    fmt::Display,
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use sandgate_policies::{Host, Request, Verdict};

use crate::{FlowRecord, Kind, Sandbox, Traffic, connections::Underway, dial::Refusal};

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
    vault: bool,
    /// The first failure. Any other follows from it.
    error: OnceLock<String>,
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
            vault: flow.vault,
            error: OnceLock::new(),
        }
    }

    /// Records why the flow did not work.
    pub(crate) fn failed(&self, cause: impl Display) -> Refusal {
        let cause = cause.to_string();
        let is_revoked = self.request.as_deref().is_some_and(Underway::is_revoked);
        if !is_revoked && self.error.set(cause.clone()).is_ok() {
            let earlier = self.flow();
            let is_unsent = self.request.as_deref().is_some_and(Underway::is_unsent);
            let secret = earlier.secret.filter(|_| !is_unsent);
            let flow = FlowRecord { secret, error: Some(&cause), ..earlier };
            self.sandbox.trouble(format_args!("{flow} failed: {cause}"));
            self.sandbox.sink.amend(&earlier, &flow);
        }
        Refusal::Failed(cause)
    }

    /// Records the verdict on another method or path that the request names.
    pub(crate) fn record_override(&self, reading: Request, verdict: Verdict) {
        let flow = self.flow();
        let secret = flow.secret.filter(|_| verdict.allowed);
        self.sandbox.sink.record(&FlowRecord { request: Some(reading), verdict, secret, ..flow });
    }

    /// As it was first recorded.
    fn flow(&self) -> FlowRecord<'_> {
        let verdict = Verdict { audited: self.audited, ..Verdict::allow(&self.rule) };
        FlowRecord {
            host: self.host.as_ref(),
            address: Some(self.destination.ip()),
            port: Some(self.destination.port()),
            request: self.request.as_deref().map(|request| request.head.line()),
            secret: self.secret.as_deref(),
            vault: self.vault,
            ..FlowRecord::new(&self.sandbox.id, self.kind, verdict)
        }
    }
}

impl Count {
    pub(crate) fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes as u64, Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let traffic = Traffic { sent: self.sent.get(), received: self.received.get() };
        if traffic != Traffic::default() {
            let flow = FlowRecord { error: self.error.get().map(String::as_str), ..self.flow() };
            self.sandbox.sink.carried(&flow, traffic);
        }
    }
}
