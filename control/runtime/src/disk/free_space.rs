//! Detects writes to a file system with one system call, by watching its free space.

use std::path::PathBuf;

use rustix::fs::statvfs;

use super::usage::MIN_FILE_BYTES;

pub(crate) struct FreeSpace {
    dir: PathBuf,
    /// Free bytes, and free inodes.
    last: Option<[u64; 2]>,
}

impl FreeSpace {
    /// `None` if `dir` cannot be seen.
    pub(crate) fn new(dir: PathBuf) -> Option<Self> {
        let mut free_space = Self { dir, last: None };
        free_space.change();
        free_space.last.is_some().then_some(free_space)
    }

    /// By how many bytes free space has changed since the last call. A rise counts too, because
    /// it may hide someone's writes.
    pub(crate) fn change(&mut self) -> u64 {
        let Ok(found) = statvfs(&self.dir) else { return 0 };
        let now = [found.f_bfree.saturating_mul(found.f_frsize), found.f_ffree];
        let [bytes, inodes] = self.last.replace(now).unwrap_or(now);
        let files = inodes.abs_diff(now[1]).saturating_mul(MIN_FILE_BYTES);
        bytes.abs_diff(now[0]).saturating_add(files)
    }
}
