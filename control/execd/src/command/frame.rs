//! The wire format of a stream. It is served as `text/event-stream`, but each frame is bare JSON
//! and a blank line.

use std::mem;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use serde::Serialize;

use super::execution::Outcome;

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Event<'a> {
    Init { text: &'a str },
    Ping { text: &'a str },
    Stdout { text: &'a str },
    Stderr { text: &'a str },
    Error { error: Failure },
    ExecutionComplete { execution_time: u128 },
}

impl Event<'_> {
    pub(super) fn complete(elapsed: Duration) -> Self {
        Self::ExecutionComplete { execution_time: elapsed.as_millis() }
    }

    pub(super) fn ending(outcome: &Outcome) -> Self {
        let Some(cause) = outcome.failure() else {
            return Self::complete(outcome.elapsed);
        };
        let evalue = outcome.exit.code().to_string();
        Self::Error { error: Failure { ename: "CommandExecError", evalue, traceback: [cause] } }
    }
}

#[derive(Serialize)]
pub(super) struct Failure {
    ename: &'static str,
    /// Clients parse the exit code out of this.
    evalue: String,
    traceback: [String; 1],
}

/// Frames that wait to be written together.
#[derive(Default)]
pub(super) struct Frames(Vec<u8>);

impl Frames {
    pub(super) fn push(&mut self, event: Event<'_>) {
        #[derive(Serialize)]
        struct Frame<'a> {
            #[serde(flatten)]
            event: Event<'a>,
            timestamp: u128,
        }

        let timestamp = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        serde_json::to_writer(&mut self.0, &Frame { event, timestamp })
            .expect("strings and numbers serialize into memory");
        self.0.extend_from_slice(b"\n\n");
    }

    pub(super) fn take(&mut self) -> Bytes {
        mem::take(&mut self.0).into()
    }
}
