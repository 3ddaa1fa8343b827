//! A sandbox's file system. It is mounted in a mount namespace that only the OCI runtime inherits,
//! so the node's mount table does not grow, and there is nothing to unmount.

use std::{
    env,
    ffi::CString,
    fs::{self, File},
    io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};

use super::host_image;
use crate::kernel::namespace::on_own_thread;

pub(super) const ROOT: &str = "rootfs";
/// Holds numbered symlinks to the layers, whose own paths would not fit in one mount's options.
pub(super) const LOWER: &str = "lower";
/// The upper directory of the root.
pub(super) const CHANGES: &str = "changes";
/// Holds an upper directory for each of the node's directories in the host image, by name.
pub(super) const UPPER: &str = "upper";
const WORK: &str = "work";

/// Without `volatile`, the end of each sandbox would sync the node's whole file system. The rest
/// keep an upper directory complete in itself, so that a copy of it is a layer.
const OPTIONS: &str = "volatile,index=off,metacopy=off,redirect_dir=nofollow";
/// The kernel silently truncates longer mount options.
const MAX_OPTIONS_BYTES: usize = 4095;

pub(super) struct OverlayStack {
    dir: PathBuf,
    /// Each mount point below the root, and its options.
    mounts: Vec<(&'static str, CString)>,
}

impl OverlayStack {
    /// `layers` has the topmost first. Each of `node_dirs` gets the node's directory of that name
    /// beneath them.
    pub(super) fn lay_out(
        dir: &Path,
        layers: &[PathBuf],
        node_dirs: &[&'static str],
    ) -> io::Result<Self> {
        [ROOT, LOWER].iter().try_for_each(|name| fs::create_dir(dir.join(name)))?;
        let links = Vec::from_iter((0..layers.len()).map(|number| format!("{number:x}")));
        for (layer, link) in layers.iter().zip(&links) {
            symlink(layer, dir.join(LOWER).join(link))?;
        }
        let mut mounts = vec![("", options(dir, &links, Path::new(CHANGES))?)];
        for &name in node_dirs {
            let mut lower: Vec<String> = (layers.iter().zip(&links))
                .filter(|(layer, _)| is_dir(&layer.join(name)))
                .map(|(_, link)| format!("{link}/{name}"))
                .collect();
            lower.push(format!("/{name}"));
            mounts.push((name, options(dir, &lower, &Path::new(UPPER).join(name))?));
        }
        Ok(Self { dir: dir.to_owned(), mounts })
    }

    /// Runs `work` where [`ROOT`] is mounted, as it is for the processes that `work` starts. Also
    /// returns the namespace, because the last to leave that has to wait for its teardown.
    pub(super) fn mounted<T: Send>(
        &self,
        work: impl FnOnce(&Path) -> io::Result<T> + Send,
    ) -> io::Result<(T, File)> {
        on_own_thread(|| {
            // This also gives the thread a working directory of its own.
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
            env::set_current_dir(self.dir.join(LOWER))?;
            let root = self.dir.join(ROOT);
            for (name, options) in &self.mounts {
                let place = root.join(name);
                if !is_dir(&place) {
                    return Err(io::Error::other(format!("/{name} is not a directory")));
                }
                mount("overlay", &place, "overlay", MountFlags::NODEV, options.as_c_str())
                    .map_err(|cause| {
                        io::Error::other(format!("cannot mount overlayfs: {cause}"))
                    })?;
            }
            Ok((work(&root)?, File::open("/proc/thread-self/ns/mnt")?))
        })
    }
}

fn options(dir: &Path, lower: &[String], upper: &Path) -> io::Result<CString> {
    let work = Path::new(WORK).join(upper.file_name().unwrap_or_default());
    host_image::make_dir(&dir.join(upper), 0o755)?;
    fs::create_dir_all(dir.join(&work))?;
    // The upper path is absolute, so that an operator can tell from a process's mounts which
    // sandbox it is in.
    let upper = dir.join(upper).to_string_lossy().replace('\\', r"\\").replace(',', r"\,");
    let lower = lower.join(":");
    let work = work.display();
    let options = format!("lowerdir={lower},upperdir={upper},workdir=../{work},{OPTIONS}");
    if options.len() > MAX_OPTIONS_BYTES {
        return Err(io::Error::other("there are too many layers for one mount"));
    }
    Ok(CString::new(options)?)
}

fn is_dir(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir())
}
