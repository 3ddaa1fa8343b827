//! The lock that keeps two processes from using one state directory.

use std::{
    fs::{File, TryLockError},
    path::Path,
};

use anyhow::Context;

pub(crate) fn lock(dir: &Path) -> anyhow::Result<File> {
    try_lock(dir)?.with_context(|| {
        format!("another server is using {}; set [server] state_dir", dir.display())
    })
}

/// `None` if another process holds it.
pub(crate) fn try_lock(dir: &Path) -> anyhow::Result<Option<File>> {
    let file = File::open(dir)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => {
            Err(error).with_context(|| format!("cannot lock {}", dir.display()))
        }
    }
}
