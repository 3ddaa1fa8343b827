//! The right to fetch something while other tasks and processes wait. It only saves work: two that
//! fetch the same thing at once do no harm.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::PathBuf,
    time::Duration,
};

use crate::{Store, digest::Digest};

const POLL: Duration = Duration::from_millis(20);

pub(crate) struct Turn {
    path: PathBuf,
    _lock: File,
}

impl Turn {
    /// It polls, since a crowd of blocked threads could leave none for the one whose turn it is.
    pub(crate) async fn wait(store: &Store, subject: &str) -> io::Result<Self> {
        let path = store.path("locks").join(Digest::of(subject.as_bytes()).hex());
        loop {
            let _lock = File::options().create(true).append(true).open(&path)?;
            match _lock.try_lock() {
                Ok(()) => return Ok(Self { path, _lock }),
                Err(TryLockError::WouldBlock) => tokio::time::sleep(POLL).await,
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
