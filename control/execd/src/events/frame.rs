//! The wire format of a stream. It is served as `text/event-stream`, but each frame is bare JSON
//! and a blank line.

use std::io::{self, Write};
use std::mem;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};
use serde_json::{Map, Value};

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum Event<'a> {
    Init { text: &'a str },
    Ping { text: &'a str },
    Stdout { text: &'a str },
    Stderr { text: &'a str },
    Result { results: Map<String, Value> },
    ExecutionCount { execution_count: u64 },
    Error { error: Failure },
    ExecutionComplete { execution_time: u128 },
}

impl Event<'_> {
    pub(crate) fn complete(elapsed: Duration) -> Self {
        Self::ExecutionComplete { execution_time: elapsed.as_millis() }
    }
}

#[derive(Serialize)]
pub(crate) struct Failure {
    pub(crate) ename: String,
    /// For a command, clients parse the exit code out of this.
    pub(crate) evalue: String,
    pub(crate) traceback: Vec<String>,
    /// Of a command that ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) exit_code: Option<u8>,
}

/// Frames that wait to be written together.
#[derive(Default)]
pub(crate) struct Frames(Vec<u8>);

impl Frames {
    pub(crate) fn push(&mut self, content: impl Serialize) {
        #[derive(Serialize)]
        struct Frame<T> {
            #[serde(flatten)]
            content: T,
            timestamp: u128,
        }

        Frame { content, timestamp: timestamp() }
            .serialize(&mut Serializer::with_formatter(&mut self.0, OneLine))
            .expect("strings and numbers serialize into memory");
        self.0.extend_from_slice(b"\n\n");
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn take(&mut self) -> Bytes {
        mem::take(&mut self.0).into()
    }
}

/// The current time, in Unix milliseconds.
pub(crate) fn timestamp() -> u128 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis()
}

/// Also escapes the three characters that JSON allows but Python takes for the end of a line.
struct OneLine;

impl Formatter for OneLine {
    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        to: &mut W,
        mut text: &str,
    ) -> io::Result<()> {
        if !text.is_ascii() {
            let ends_line =
                |&(_, c): &(usize, char)| matches!(c, '\u{85}' | '\u{2028}' | '\u{2029}');
            while let Some((at, c)) = text.char_indices().find(ends_line) {
                write!(to, "{}\\u{:04x}", &text[..at], u32::from(c))?;
                text = &text[at + c.len_utf8()..];
            }
        }
        to.write_all(text.as_bytes())
    }
}
