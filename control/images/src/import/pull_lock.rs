//! A file lock that lets one task or process fetch something while the others wait. It only saves
//! work: two that fetch the same thing at once do no harm.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::PathBuf,
    time::Duration,
};

use crate::{model::digest::Digest, store::Store};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct PullLock {
    path: PathBuf,
    _lock: File,
}

impl PullLock {
    /// Polls, because many blocked threads could exhaust the blocking pool that the lock's holder
    /// needs.
    pub(crate) async fn acquire(store: &Store, subject: &str) -> io::Result<Self> {
        let path = store.path("locks").join(Digest::of(subject.as_bytes()).hex());
        loop {
            let _lock = File::options().create(true).append(true).open(&path)?;
            match _lock.try_lock() {
                Ok(()) => return Ok(Self { path, _lock }),
                Err(TryLockError::WouldBlock) => tokio::time::sleep(POLL_INTERVAL).await,
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }
}

impl Drop for PullLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
