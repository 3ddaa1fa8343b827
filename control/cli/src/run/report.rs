//! What a run was denied, for stderr, and all of its verdicts, for `--log`.

use std::{
    fs::File,
    io::{self, Write},
    net::IpAddr,
    path::Path,
};

use anyhow::Context;
use jiff::Timestamp;
use parking_lot::Mutex;
use sandgate_egress::{FlowRecord, FlowSink};
use sandgate_server::verdict_name;
use serde::Serialize;

const MAX_LISTED: usize = 100;

pub(super) struct Report(Mutex<State>);

struct State {
    /// Each distinct denial and its count, in order of first appearance.
    denials: Vec<(String, u64)>,
    unlisted: u64,
    log: Option<File>,
    log_error: Option<io::Error>,
}

#[derive(Serialize)]
struct Line<'a> {
    time: Timestamp,
    sandbox: &'a str,
    kind: &'a str,
    verdict: &'a str,
    rule: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    address: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    method: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    secret: Option<&'a str>,
}

impl Report {
    pub(super) fn new(log: Option<&Path>) -> anyhow::Result<Self> {
        let create = |path: &Path| {
            File::create(path).with_context(|| format!("cannot write {}", path.display()))
        };
        Ok(Self(Mutex::new(State {
            denials: Vec::new(),
            unlisted: 0,
            log: log.map(create).transpose()?,
            log_error: None,
        })))
    }

    /// `lost` is the number of the kernel's verdicts that never reached us.
    pub(super) fn print(&self, lost: u64) -> io::Result<()> {
        let (state, mut out) = (self.0.lock(), io::stderr().lock());
        for (denial, count) in &state.denials {
            let times = if *count > 1 { format!(" ({count} times)") } else { String::new() };
            writeln!(out, "sandgate: {denial}{times}")?;
        }
        if state.unlisted > 0 {
            writeln!(out, "sandgate: and {} more; use --log for all of them", state.unlisted)?;
        }
        if lost > 0 {
            writeln!(out, "sandgate: {lost} verdicts came too fast to be recorded")?;
        }
        state
            .log_error
            .iter()
            .try_for_each(|error| writeln!(out, "sandgate: the log is incomplete: {error}"))
    }
}

impl FlowSink for Report {
    fn record(&self, flow: &FlowRecord) {
        let mut state = self.0.lock();
        if let Some(Err(error)) = state.log.as_mut().map(|log| write_line(log, flow)) {
            (state.log, state.log_error) = (None, Some(error));
        }
        let verb = match (flow.verdict.allowed, flow.verdict.audited) {
            (false, _) => "blocked",
            (true, true) => "would block",
            (true, false) => return,
        };
        let denial = format!("{verb} {flow}: {}", flow.verdict.rule);
        match state.denials.iter().position(|(known, _)| *known == denial) {
            Some(at) => state.denials[at].1 += 1,
            None if state.denials.len() < MAX_LISTED => state.denials.push((denial, 1)),
            None => state.unlisted += 1,
        }
    }
}

fn write_line(log: &mut File, flow: &FlowRecord) -> io::Result<()> {
    let mut line = serde_json::to_vec(&Line {
        time: Timestamp::now(),
        sandbox: flow.sandbox,
        kind: flow.kind.as_str(),
        verdict: verdict_name(flow.verdict),
        rule: flow.verdict.rule,
        host: flow.host.map(|host| host.as_str()),
        address: flow.address,
        port: flow.port,
        method: flow.request.map(|request| request.method),
        path: flow.request.map(|request| request.path),
        secret: flow.secret,
    })?;
    line.push(b'\n');
    log.write_all(&line)
}
