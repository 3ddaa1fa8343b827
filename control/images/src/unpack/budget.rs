//! How much one image may unpack to. Its layers draw on one budget, from several threads.

use std::{
    io::{self, Read},
    sync::atomic::{AtomicU64, Ordering},
};

use crate::model::{Error, Settings};

/// For the names and attributes that stay in memory until a tar has been read to its end.
const MAX_RETAINED_BYTES: u64 = 128 << 20;

pub(crate) struct Budget {
    bytes: Counter,
    files: Counter,
    retained: Counter,
}

/// Charges a budget for what is read through it.
pub(crate) struct Metered<'a, R> {
    inner: R,
    budget: &'a Budget,
}

struct Counter {
    used: AtomicU64,
    limit: u64,
}

impl Budget {
    pub(crate) fn new(settings: &Settings) -> Self {
        let counter = |limit| Counter { used: AtomicU64::new(0), limit };
        Self {
            bytes: counter(settings.max_bytes),
            files: counter(settings.max_files),
            retained: counter(MAX_RETAINED_BYTES),
        }
    }

    pub(crate) fn metering<R>(&self, inner: R) -> Metered<'_, R> {
        Metered { inner, budget: self }
    }

    /// Fails at once if `bytes` that are yet to be read will not fit.
    pub(crate) fn expect(&self, bytes: u64) -> Result<(), Error> {
        if bytes > self.bytes.limit.saturating_sub(self.bytes.used.load(Ordering::Relaxed)) {
            self.bytes.add(bytes);
        }
        self.check()
    }

    pub(crate) fn add_bytes(&self, bytes: u64) -> io::Result<()> {
        self.charge(&self.bytes, bytes)
    }

    pub(crate) fn add_file(&self) -> io::Result<()> {
        self.charge(&self.files, 1)
    }

    pub(crate) fn retain(&self, bytes: usize) -> io::Result<()> {
        self.charge(&self.retained, bytes as u64)
    }

    /// Fails if a limit has been exceeded, and keeps failing. This recovers the true cause of an
    /// error that has since passed through a decoder or the tar library.
    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.bytes.is_exceeded() {
            let mebibytes = self.bytes.limit >> 20;
            Err(Error::TooLarge(format!(
                "the image is larger than the limit of {mebibytes} MiB, set by [images] max_size"
            )))
        } else if self.files.is_exceeded() {
            Err(Error::TooLarge(format!(
                "the image has more files than the limit of {}, set by [images] max_files",
                self.files.limit
            )))
        } else if self.retained.is_exceeded() {
            Err(Error::too_large("the list of the image's directories", self.retained.limit))
        } else {
            Ok(())
        }
    }

    fn charge(&self, counter: &Counter, amount: u64) -> io::Result<()> {
        counter.add(amount);
        self.check().map_err(io::Error::other)
    }
}

impl Counter {
    fn add(&self, amount: u64) {
        self.used.update(Ordering::Relaxed, Ordering::Relaxed, |used| used.saturating_add(amount));
    }

    fn is_exceeded(&self) -> bool {
        self.used.load(Ordering::Relaxed) > self.limit
    }
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.budget.add_bytes(count as u64).map(|()| count)
    }
}
