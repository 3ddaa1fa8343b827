//! Disk that is set aside for the next start, so that a server can come back on a full one.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use rustix::fs::{FallocateFlags, fallocate};

const RESERVED_BYTES: u64 = 8 << 20;

/// The reserved space is free until this is dropped.
pub(crate) struct Released(PathBuf);

pub(crate) fn release(state_dir: &Path) -> Released {
    let path = state_dir.join("ballast");
    // Absent at the first start.
    let _ = fs::remove_file(&path);
    Released(path)
}

impl Drop for Released {
    fn drop(&mut self) {
        let taken = File::create(&self.0)
            .and_then(|file| Ok(fallocate(file, FallocateFlags::empty(), 0, RESERVED_BYTES)?));
        if let Err(error) = taken {
            tracing::warn!("too little disk is set aside for the next start: {error}");
        }
    }
}
