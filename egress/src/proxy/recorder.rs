//! Logs how an allowed flow ended: its byte counts, and its failure if it had one.

use std::{
    fmt::Display,
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use sandgate_policies::{Host, Request, Verdict};

use crate::{
    flowlog::{FlowRecord, Kind, Traffic},
    sandbox::{InFlightRequest, Sandbox},
};

pub(super) struct FlowRecorder {
    pub destination: SocketAddr,
    pub sent: ByteCount,
    pub received: ByteCount,
    pub request: Option<Arc<InFlightRequest>>,
    sandbox: Arc<Sandbox>,
    kind: Kind,
    rule: String,
    audited: bool,
    host: Option<Host>,
    secret: Option<String>,
    vault: bool,
    /// Only the first failure is kept, since any later one follows from it.
    error: OnceLock<String>,
}

/// Why a connection or a request was not carried.
#[derive(Debug, thiserror::Error)]
pub(super) enum FlowError {
    #[error("denied by: {0}")]
    Denied(String),
    #[error("{0}")]
    Failed(String),
    /// hyper resets the client's stream with this reason.
    #[error("the origin did not begin the request")]
    Unprocessed(#[source] h2::Error),
}

#[derive(Default)]
pub(super) struct ByteCount(AtomicU64);

impl FlowRecorder {
    pub(super) fn new(
        sandbox: Arc<Sandbox>,
        flow: &FlowRecord,
        destination: SocketAddr,
        request: Option<Arc<InFlightRequest>>,
    ) -> Self {
        Self {
            destination,
            sent: ByteCount::default(),
            received: ByteCount::default(),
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
    pub(super) fn failed(&self, cause: impl Display) -> FlowError {
        let cause = cause.to_string();
        let is_revoked = self.request.as_deref().is_some_and(InFlightRequest::is_revoked);
        if !is_revoked && self.error.set(cause.clone()).is_ok() {
            let earlier = self.flow();
            let is_unsent = self.request.as_deref().is_some_and(InFlightRequest::is_unsent);
            let secret = earlier.secret.filter(|_| !is_unsent);
            let flow = FlowRecord { secret, error: Some(&cause), ..earlier };
            self.sandbox.warn(format_args!("{flow} failed: {cause}"));
            self.sandbox.sink.amend(&earlier, &flow);
        }
        FlowError::Failed(cause)
    }

    /// Records the verdict on another method or path that the request names.
    pub(super) fn record_override(&self, reading: Request, verdict: Verdict) {
        let flow = self.flow();
        let secret = flow.secret.filter(|_| verdict.allowed);
        self.sandbox.sink.record(&FlowRecord { request: Some(reading), verdict, secret, ..flow });
    }

    /// The record that was logged with the verdict.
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

impl ByteCount {
    pub(super) fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes as u64, Relaxed);
    }

    pub(super) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Drop for FlowRecorder {
    fn drop(&mut self) {
        let traffic = Traffic { sent: self.sent.get(), received: self.received.get() };
        if traffic != Traffic::default() {
            let flow = FlowRecord { error: self.error.get().map(String::as_str), ..self.flow() };
            self.sandbox.sink.carried(&flow, traffic);
        }
    }
}
