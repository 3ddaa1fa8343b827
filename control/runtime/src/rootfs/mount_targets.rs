//! Resolves the targets of a sandbox's mounts in its image.
//!
//! An OCI runtime follows the symlinks on the way to a target, and an image, a snapshot or a volume
//! may have any. A volume mounted on `/dev` would receive the runtime's device nodes, and could
//! offer it a `/dev/null` that leads elsewhere. So the runtime is given targets with no symlinks.

use std::path::{Path, PathBuf};

use super::{nested_mounts::NestedMount, pin::PinnedSource};
use crate::{
    execd,
    model::{Error, Mount},
};

/// The kernel's file systems hide the image's files at these paths before volumes are mounted.
const KERNEL_DIRS: [&str; 3] = ["/proc", "/sys", "/dev"];

/// Where a path leads in an image with nothing mounted on it.
#[derive(Clone)]
pub(crate) struct ResolvedPath {
    /// Absolute.
    pub path: PathBuf,
    pub kind: PathKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PathKind {
    Nothing,
    Directory,
    File,
    /// A file or a symlink loop is in the way.
    Blocked,
}

/// Where a sandbox's mount targets lead in its image.
pub(crate) struct MountTargets {
    /// One for each mount.
    pub resolved_paths: Vec<ResolvedPath>,
    /// Where [`execd::DIR`] leads.
    pub execd_dir: PathBuf,
    /// The mount points that the runtime adds by itself.
    pub others: Vec<PathBuf>,
}

impl MountTargets {
    pub(crate) fn is_reserved(&self, path: &Path) -> bool {
        path.parent().is_none()
            || path.starts_with(&self.execd_dir)
            || (is_kernel_dir(path) && !path.starts_with("/dev/shm"))
    }

    /// Refuses a target that the image's symlinks lead to a reserved path. A target that names one
    /// directly is allowed, because only the operator can ask for that.
    pub(crate) fn check_resolved(&self, target: &Path, resolved: &Path) -> Result<(), Error> {
        if resolved != target && self.is_reserved(resolved) {
            let cause = format!("the image's links lead it to {}", resolved.display());
            return Err(refuse(target, &cause));
        }
        Ok(())
    }

    /// Returns the mounts with their resolved targets, and the mount points that lie inside one of
    /// them, which the caller must check. `sources` has one entry for each mount.
    pub(crate) fn settle(
        &self,
        mounts: &[Mount],
        sources: &[PinnedSource],
    ) -> Result<(Vec<Mount>, Vec<NestedMount>), Error> {
        let mut settled = mounts.to_vec();
        for (number, mount) in mounts.iter().enumerate() {
            let target = self.true_target(mounts, &mount.target, number);
            self.check_resolved(&mount.target, &target)?;
            settled[number].target = target;
        }
        for ((mount, resolved), source) in settled.iter().zip(&self.resolved_paths).zip(sources) {
            let needed = if source.path.is_dir() { PathKind::Directory } else { PathKind::File };
            let on_image = !is_kernel_dir(&mount.target)
                && enclosing_mounts(&settled, &mount.target).next().is_none();
            if on_image && ![PathKind::Nothing, needed].contains(&resolved.kind) {
                let cause = "the image has a file where it needs a directory, or the reverse";
                return Err(refuse(&mount.target, cause));
            }
        }
        let execd = [self.execd_dir.join("execd"), execd::PATH.into()];
        let mut nested = Vec::new();
        for inner in settled.iter().map(|mount| &mount.target).chain(&execd).chain(&self.others) {
            for (outer, relative) in enclosing_mounts(&settled, inner) {
                nested.push(NestedMount {
                    target: inner.clone(),
                    outer: sources[outer].clone(),
                    relative: relative.to_owned(),
                });
            }
        }
        Ok((settled, nested))
    }

    fn true_target(&self, mounts: &[Mount], target: &Path, number: usize) -> PathBuf {
        // The image's symlinks do not apply beneath the outermost mount, which hides them.
        match enclosing_mounts(mounts, target).max_by_key(|(_, rest)| rest.components().count()) {
            _ if is_kernel_dir(target) => target.to_owned(),
            Some((outer, rest)) => self.resolved_paths[outer].path.join(rest),
            None => self.resolved_paths[number].path.clone(),
        }
    }
}

/// The index of each mount that encloses `inner`, with `inner` relative to that mount's target.
fn enclosing_mounts<'a>(
    mounts: &'a [Mount],
    inner: &'a Path,
) -> impl Iterator<Item = (usize, &'a Path)> {
    mounts.iter().enumerate().filter_map(move |(number, outer)| {
        let rest = inner.strip_prefix(&outer.target).ok()?;
        (!rest.as_os_str().is_empty()).then_some((number, rest))
    })
}

fn is_kernel_dir(path: &Path) -> bool {
    KERNEL_DIRS.iter().any(|dir| path.starts_with(dir))
}

pub(super) fn refuse(target: &Path, cause: &str) -> Error {
    Error::BadMount(format!("nothing can be mounted at {}: {cause}", target.display()))
}
