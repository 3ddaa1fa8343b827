//! The latest output of a background command.
//!
//! A cursor counts bytes since the command started. Unlike a count of lines, that lets a line with
//! no ending yet be read exactly once.

use std::collections::VecDeque;

use parking_lot::Mutex;

use super::utf8;

const CAPACITY: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Log(Mutex<Tail>);

#[derive(Default)]
struct Tail {
    bytes: VecDeque<u8>,
    /// The cursor of the first byte that is still kept.
    start: u64,
    closed: bool,
}

impl Log {
    pub(super) fn append(&self, chunk: &[u8]) {
        let mut tail = self.0.lock();
        let kept = &chunk[chunk.len().saturating_sub(CAPACITY)..];
        let excess = (tail.bytes.len() + kept.len()).saturating_sub(CAPACITY);
        tail.bytes.drain(..excess);
        tail.start += (excess + chunk.len() - kept.len()) as u64;

        // Growing by powers of two ends exactly at the capacity, which plain doubling may pass.
        let length = tail.bytes.len();
        tail.bytes.reserve_exact((length + kept.len()).next_power_of_two() - length);
        tail.bytes.extend(kept);
    }

    /// Notes that no more will be written.
    pub(super) fn close(&self) {
        let mut tail = self.0.lock();
        tail.closed = true;
        tail.bytes.shrink_to_fit();
    }

    pub(super) fn size(&self) -> usize {
        self.0.lock().bytes.len()
    }

    /// Returns what is kept of the output from `cursor` on, and the cursor to pass next.
    pub(super) fn read(&self, cursor: u64) -> (String, u64) {
        let Tail { bytes, start, closed } = &mut *self.0.lock();
        let skip = cursor.saturating_sub(*start).min(bytes.len() as u64);
        let mut unread = &bytes.make_contiguous()[skip as usize..];
        if !*closed {
            unread = utf8::without_unfinished_char(unread);
        }
        (String::from_utf8_lossy(unread).into_owned(), *start + skip + unread.len() as u64)
    }
}
