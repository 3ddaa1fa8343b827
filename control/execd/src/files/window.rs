//! Picks a run of lines out of a file's chunks, however long the lines are.

use std::mem;
use std::num::NonZeroU64;

/// Yields its lines joined by newlines, with none after the last.
pub(super) struct LineWindow {
    to_skip: u64,
    to_take: u64,
    /// A line has ended, and its newline is sent only if another line follows.
    newline_held: bool,
}

impl LineWindow {
    /// The first line of a file is at offset 1.
    pub(super) fn new(offset: Option<NonZeroU64>, limit: Option<NonZeroU64>) -> Self {
        Self {
            to_skip: offset.map_or(0, |offset| offset.get() - 1),
            to_take: limit.map_or(u64::MAX, NonZeroU64::get),
            newline_held: false,
        }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.to_take == 0
    }

    /// Returns the part of the file's next chunk that lies in the window.
    pub(super) fn select(&mut self, chunk: &[u8]) -> Vec<u8> {
        let mut selected = Vec::new();
        for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
            let line = piece.strip_suffix(b"\n");
            if self.to_skip > 0 {
                self.to_skip -= u64::from(line.is_some());
                continue;
            }
            if self.is_complete() {
                break;
            }
            if mem::replace(&mut self.newline_held, line.is_some()) {
                selected.push(b'\n');
            }
            selected.extend_from_slice(line.unwrap_or(piece));
            self.to_take -= u64::from(line.is_some());
        }
        selected
    }
}
