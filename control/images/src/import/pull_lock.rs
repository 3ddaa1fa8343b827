//! The right to fetch something while other tasks and processes wait. It only saves work: two that
//! fetch the same thing at once do no harm.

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
    /// It polls, since a crowd of blocked threads could leave none for the one whose turn it is.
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
