//! What a run was denied, for stderr, and all of its verdicts, for `--log`.

use std::{
    fs::File,
    io::{self, Write},
    path::Path,
};

use anyhow::Context;
use parking_lot::Mutex;
use sandgate_egress::{FlowRecord, FlowSink, flowlog::Entry};

const MAX_LISTED: usize = 100;

pub(super) struct Report(Mutex<State>);

struct State {
    /// Each distinct denial and its count, in order of first appearance.
    denials: Vec<(String, u64)>,
    unlisted: u64,
    log: Option<File>,
    log_error: Option<io::Error>,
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
    let mut line = serde_json::to_vec(&Entry::new(flow))?;
    line.push(b'\n');
    log.write_all(&line)
}
