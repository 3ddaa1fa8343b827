//! Holds a pod's container back until the pod is filtered. An init container runs only execd, which
//! waits for a file in the directory that it was mounted from. That works under any runtime class.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

pub(super) const WAIT_FLAG: &str = "--wait-for";
/// The directory of the barriers' files, beside execd.
const DIR: &str = "lifted";

/// The node's side of its pods' barriers.
pub struct Barriers(PathBuf);

/// The file that a barrier waits for. Dropping this removes it.
pub struct Lifted(PathBuf);

/// `dir` is where the container has execd. Every sandbox can see `token`, so it must tell nothing.
pub fn barrier_command(dir: &str, token: &str) -> Vec<String> {
    vec![format!("{dir}/execd"), WAIT_FLAG.into(), format!("{dir}/{DIR}/{token}")]
}

impl Barriers {
    /// `share` is what pods mount to get execd. The files of an earlier process are removed.
    pub fn new(share: &Path) -> io::Result<Self> {
        let dir = share.join(DIR);
        fs::create_dir_all(&dir)?;
        fs::set_permissions(&dir, Permissions::from_mode(0o755))?;
        fs::read_dir(&dir)?.try_for_each(|stale| fs::remove_file(stale?.path()))?;
        Ok(Self(dir))
    }

    /// `file` is the last word of the barrier's command.
    pub fn lift(&self, file: &Path) -> io::Result<Lifted> {
        let path = self.0.join(file.file_name().ok_or(io::ErrorKind::InvalidInput)?);
        fs::write(&path, "")?;
        Ok(Lifted(path))
    }
}

impl Drop for Lifted {
    fn drop(&mut self) {
        // A file that stays is removed at the next start.
        let _ = fs::remove_file(&self.0);
    }
}
