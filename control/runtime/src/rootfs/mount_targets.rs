//! Where a sandbox's mounts land.
//!
//! An OCI runtime follows the links on the way to a target, and an image, a snapshot or a volume
//! may have any. A volume that landed on `/dev` would get the runtime's device nodes, and could
//! offer it a `/dev/null` that leads elsewhere. So the runtime is given targets with no link in them.

use std::path::{Path, PathBuf};

use rustix::{
    fs::{Mode, OFlags, ResolveFlags, open, openat2},
    io::Errno,
};

use crate::{
    execd,
    model::{Error, Mount},
};

/// What an image has there is hidden by the time that volumes are mounted.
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
    /// A file or a loop of links is in the way.
    Blocked,
}

/// What an image makes of a sandbox's targets.
pub(crate) struct MountTargets {
    /// One for each mount.
    pub resolved_paths: Vec<ResolvedPath>,
    /// Where [`execd::DIR`] leads.
    pub execd_dir: PathBuf,
    /// Where the runtime will mount things of its own accord.
    pub others: Vec<PathBuf>,
}

impl MountTargets {
    pub(crate) fn is_reserved(&self, path: &Path) -> bool {
        path.parent().is_none()
            || path.starts_with(&self.execd_dir)
            || (is_kernel_dir(path) && !path.starts_with("/dev/shm"))
    }

    /// Refuses a target that the image's links lead to a reserved path. Whoever names one outright
    /// is the operator.
    pub(crate) fn check_resolved(&self, target: &Path, resolved: &Path) -> Result<(), Error> {
        if resolved != target && self.is_reserved(resolved) {
            let cause = format!("the image's links lead it to {}", resolved.display());
            return Err(refuse(target, &cause));
        }
        Ok(())
    }

    /// Returns the mounts with their true targets. `sources` has a path of the node for each.
    pub(crate) fn settle(
        &self,
        mounts: &[Mount],
        sources: &[PathBuf],
    ) -> Result<Vec<Mount>, Error> {
        let mut settled = mounts.to_vec();
        for (number, mount) in mounts.iter().enumerate() {
            let target = self.true_target(mounts, &mount.target, number);
            self.check_resolved(&mount.target, &target)?;
            settled[number].target = target;
        }
        for ((mount, resolved), source) in settled.iter().zip(&self.resolved_paths).zip(sources) {
            let needed = if source.is_dir() { PathKind::Directory } else { PathKind::File };
            let on_image = !is_kernel_dir(&mount.target)
                && enclosing_mounts(&settled, &mount.target).next().is_none();
            if on_image && ![PathKind::Nothing, needed].contains(&resolved.kind) {
                let cause = "the image has a file where it needs a directory, or the reverse";
                return Err(refuse(&mount.target, cause));
            }
        }
        let execd = [self.execd_dir.join("execd"), execd::PATH.into()];
        for inner in settled.iter().map(|mount| &mount.target).chain(&execd).chain(&self.others) {
            if enclosing_mounts(&settled, inner)
                .any(|(outer, rest)| has_symlink(&sources[outer], rest))
            {
                return Err(refuse(inner, "the volume around it has a link on the way"));
            }
        }
        Ok(settled)
    }

    fn true_target(&self, mounts: &[Mount], target: &Path, number: usize) -> PathBuf {
        // The image has no say beneath the outermost mount.
        match enclosing_mounts(mounts, target).max_by_key(|(_, rest)| rest.components().count()) {
            _ if is_kernel_dir(target) => target.to_owned(),
            Some((outer, rest)) => self.resolved_paths[outer].path.join(rest),
            None => self.resolved_paths[number].path.clone(),
        }
    }
}

/// The number of each mount that `inner` lies in, and the way from there.
fn enclosing_mounts<'a>(
    mounts: &'a [Mount],
    inner: &'a Path,
) -> impl Iterator<Item = (usize, &'a Path)> {
    mounts.iter().enumerate().filter_map(move |(number, outer)| {
        let rest = inner.strip_prefix(&outer.target).ok()?;
        (!rest.as_os_str().is_empty()).then_some((number, rest))
    })
}

fn has_symlink(source: &Path, rest: &Path) -> bool {
    let (flags, how) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
    let top = open(source, flags, Mode::empty());
    matches!(top.and_then(|top| openat2(top, rest, flags, Mode::empty(), how)), Err(Errno::LOOP))
}

fn is_kernel_dir(path: &Path) -> bool {
    KERNEL_DIRS.iter().any(|dir| path.starts_with(dir))
}

fn refuse(target: &Path, cause: &str) -> Error {
    Error::BadMount(format!("nothing can be mounted at {}: {cause}", target.display()))
}
