//! Keeps other sandboxes from redirecting a mount whose mount point lies inside a volume.
//!
//! The OCI runtime reaches such a mount point by path. A sandbox that can write to a directory on
//! that path could swap in a symlink after our check, and so send the mount to `/dev`, or supply its
//! own execd. So no such sandbox may run between the check and the end of the start:
//!
//! 1. [`StartingSandboxes::enter`] orders the starts that could affect each other.
//! 2. [`NestedMount::check`] refuses the mount if a sandbox that has started can write to the path.

use std::{
    collections::{HashMap, HashSet},
    io,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;
use rustix::{
    fs::{Mode, OFlags, ResolveFlags, fstat, open, openat2, stat},
    io::Errno,
};
use tokio::sync::Notify;

use super::{
    mount_targets::refuse,
    pin::{FileId, PinnedSource},
};
use crate::model::{Error, Mount};

/// A mount point inside one of the same sandbox's volumes. It may be execd's.
pub(crate) struct NestedMount {
    /// The mount point, as the sandbox sees it.
    pub target: PathBuf,
    /// The source of the enclosing volume.
    pub outer: PinnedSource,
    /// The mount point, relative to `outer`.
    pub relative: PathBuf,
}

/// The sources that sandboxes have mounted writable.
pub(crate) struct WritableSources(HashSet<FileId>);

/// The sandboxes that have been created and have not finished starting, by id.
#[derive(Default)]
pub(crate) struct StartingSandboxes {
    sandboxes: Mutex<HashMap<String, Starting>>,
    left: Notify,
}

struct Starting {
    writable: Vec<PinnedSource>,
    /// The sources that hold a nested mount point.
    enclosing: Vec<PinnedSource>,
}

impl NestedMount {
    /// Call it after [`StartingSandboxes::enter`], with the `writable` sources of the other
    /// sandboxes as they were listed after that call.
    pub(crate) fn check(&self, writable: &WritableSources) -> Result<(), Error> {
        let mut parents = self.outer.ancestry.clone();
        let has_symlink = self.walk(&mut parents).map_err(Error::during("check a nested mount"))?;
        if has_symlink {
            return Err(refuse(&self.target, "the volume around it has a link on the way"));
        }
        if parents.iter().any(|parent| writable.0.contains(parent)) {
            return Err(refuse(
                &self.target,
                "another sandbox can write to the volume around it, and could redirect the mount; \
                 mount the volumes side by side, and none at /opt",
            ));
        }
        Ok(())
    }

    /// Adds the existing directories between `outer` and the mount point to `parents`. Returns
    /// whether it met a symlink.
    fn walk(&self, parents: &mut Vec<FileId>) -> Result<bool, Errno> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let mut dir = open(&self.outer.path, flags, Mode::empty())?;
        for name in &self.relative {
            parents.push(FileId::of(&fstat(&dir)?));
            dir = match openat2(&dir, name, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
                Ok(child) => child,
                Err(Errno::LOOP) => return Ok(true),
                // The OCI runtime creates the rest, or reports that it cannot.
                Err(Errno::NOENT | Errno::NOTDIR | Errno::NAMETOOLONG) => break,
                Err(error) => return Err(error),
            };
        }
        Ok(false)
    }
}

impl WritableSources {
    /// A path that no longer exists is skipped, because its sandbox has been destroyed.
    pub(crate) fn at(paths: &[impl AsRef<Path>]) -> io::Result<Self> {
        let mut ids = HashSet::new();
        for path in paths {
            match stat(path.as_ref()) {
                Ok(found) => _ = ids.insert(FileId::of(&found)),
                Err(Errno::NOENT) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(Self(ids))
    }
}

impl StartingSandboxes {
    /// Waits until no starting sandbox could redirect one of `nested`, or have a nested mount
    /// redirected through one of `mounts`. The sandbox then counts as starting until [`Self::leave`].
    pub(crate) async fn enter(
        &self,
        id: &str,
        mounts: &[Mount],
        sources: &[PinnedSource],
        nested: &[NestedMount],
    ) {
        let writable = mounts.iter().zip(sources).filter(|(mount, _)| !mount.read_only);
        let ours = Starting {
            writable: writable.map(|(_, source)| source.clone()).collect(),
            enclosing: nested.iter().map(|mount| mount.outer.clone()).collect(),
        };
        loop {
            // Subscribe before looking, so that a `leave` in between is not missed.
            let left = self.left.notified();
            {
                let mut sandboxes = self.sandboxes.lock();
                if !sandboxes.values().any(|other| other.endangers(&ours) || ours.endangers(other))
                {
                    sandboxes.insert(id.to_owned(), ours);
                    return;
                }
            }
            tracing::debug!("waiting for a sandbox that shares a volume to start");
            left.await;
        }
    }

    /// Call it once the sandbox has started and its runtime lists its mounts, or it is destroyed.
    pub(crate) fn leave(&self, id: &str) {
        if self.sandboxes.lock().remove(id).is_some() {
            self.left.notify_waiters();
        }
    }
}

impl Starting {
    fn endangers(&self, other: &Self) -> bool {
        self.writable.iter().any(|ours| other.enclosing.iter().any(|theirs| ours.overlaps(theirs)))
    }
}
