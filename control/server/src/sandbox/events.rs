//! What a sandbox has printed, and the last things that happened to it, as text for a person.

use std::collections::VecDeque;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::Lifecycle;
use crate::{
    error::Error,
    model::{record, record::Status},
};

const KEPT: usize = 100;
const LONGEST_LINE: usize = 512;
const LOG_BYTES: usize = 1 << 20;

/// They are not stored: a restart keeps only the sandbox's status.
#[derive(Default)]
pub(super) struct Events(Mutex<VecDeque<String>>);

impl Events {
    pub(super) fn add(&self, reason: &str, message: &str) {
        self.push(record::now(), reason, message);
    }

    pub(super) fn add_status(&self, status: &Status) {
        self.push(status.last_transition_at, &status.reason, &status.message);
    }

    fn push(&self, time: Timestamp, reason: &str, message: &str) {
        // A sandbox's own output must not pass for another event.
        let line = message.chars().map(|c| if c.is_control() { ' ' } else { c });
        let line = format!("{time} {reason} {}\n", String::from_iter(line.take(LONGEST_LINE)));
        let mut lines = self.0.lock();
        if lines.len() == KEPT {
            lines.pop_front();
        }
        lines.push_back(line);
    }
}

impl Lifecycle {
    /// The text, and whether earlier events may have been dropped.
    pub(crate) fn events(&self, id: &str) -> Result<(String, bool), Error> {
        let entry = self.entry(id)?;
        let lines = entry.events.0.lock();
        Ok((lines.iter().map(String::as_str).collect(), lines.len() == KEPT))
    }

    /// The end of the entrypoint's output, and whether there may have been more.
    pub(crate) async fn logs(&self, id: &str) -> Result<(String, bool), Error> {
        let record = self.get(id)?;
        let (text, most) = match record.status.state.has_ended() {
            true => (record.last_output.clone(), super::supervise::KEPT_OUTPUT),
            false => (self.output(id, LOG_BYTES).await, LOG_BYTES),
        };
        let is_cut = text.len() >= most;
        Ok((text, is_cut))
    }

    pub(super) async fn output(&self, id: &str, most: usize) -> String {
        String::from_utf8_lossy(&self.runtime.output(id, most as u64).await).into_owned()
    }
}
