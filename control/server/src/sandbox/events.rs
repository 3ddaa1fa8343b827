//! Diagnostics as text: a sandbox's output, and its recent events.

use std::collections::VecDeque;

use jiff::Timestamp;

use super::{Lifecycle, supervise::MAX_STORED_OUTPUT};
use crate::{
    error::Error,
    model::record::{Status, now},
};

const MAX_EVENTS: usize = 100;
const MAX_MESSAGE_CHARS: usize = 512;
const MAX_LOG_BYTES: usize = 1 << 20;

/// A sandbox's recent events. They are not stored, so a restart keeps only its status.
#[derive(Default)]
pub(super) struct Events(parking_lot::Mutex<VecDeque<String>>);

impl Events {
    pub(super) fn add(&self, reason: &str, message: &str) {
        self.push(now(), reason, message);
    }

    pub(super) fn add_status(&self, status: &Status) {
        self.push(status.last_transition_at, &status.reason, &status.message);
    }

    fn push(&self, time: Timestamp, reason: &str, message: &str) {
        // Remove line breaks, so that quoted output of the sandbox cannot forge an event.
        let line = message.chars().map(|c| if c.is_control() { ' ' } else { c });
        let line = format!("{time} {reason} {}\n", String::from_iter(line.take(MAX_MESSAGE_CHARS)));
        let mut lines = self.0.lock();
        if lines.len() == MAX_EVENTS {
            lines.pop_front();
        }
        lines.push_back(line);
    }
}

impl Lifecycle {
    /// The text, and whether earlier events may have been dropped.
    pub(crate) fn events(&self, id: &str) -> Result<(String, bool), Error> {
        let entry = self.sandboxes.get(id)?;
        let lines = entry.events.0.lock();
        Ok((lines.iter().map(String::as_str).collect(), lines.len() == MAX_EVENTS))
    }

    /// The end of the entrypoint's output, and whether there may have been more.
    pub(crate) async fn logs(&self, id: &str) -> Result<(String, bool), Error> {
        let record = self.get(id)?;
        let (text, max_bytes) = match record.status.state.has_ended() {
            true => (record.last_output.clone(), MAX_STORED_OUTPUT),
            false => (self.node.output(id, MAX_LOG_BYTES).await, MAX_LOG_BYTES),
        };
        let is_truncated = text.len() >= max_bytes;
        Ok((text, is_truncated))
    }
}
