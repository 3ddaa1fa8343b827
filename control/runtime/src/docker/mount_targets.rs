//! Where a sandbox's targets lead in its image. Docker shows an image's files only through a
//! container, so one is made that never starts.

use std::{
    collections::HashMap,
    path::{Component, Path, PathBuf},
};

use bollard::{container::PathStatResponse, query_parameters::ContainerArchiveInfoOptions};
use parking_lot::Mutex;

use super::{Docker, daemon::optional, image::Image};
use crate::{
    execd,
    model::{Error, Spec},
    rootfs::mount_targets::{MountTargets, PathKind, ResolvedPath},
};

const MAX_CACHED_PATHS: usize = 4096;
/// Docker mounts this file in every container.
const HOSTNAME_FILE: &str = "/etc/hostname";
/// The directory bit of Go's `FileMode`.
const IS_DIRECTORY: u32 = 1 << 31;

/// A cache, keyed by image id and path.
pub(super) type ResolvedPaths = Mutex<HashMap<(String, PathBuf), ResolvedPath>>;

impl Docker {
    /// Also refuses an image whose own `VOLUME` would land on a reserved path.
    pub(super) async fn mount_targets(
        &self,
        spec: &Spec,
        image: &Image,
    ) -> Result<MountTargets, Error> {
        let refuse = |volume: &Path, cause| {
            Error::BadImage(format!("the image cannot be run: its VOLUME {volume:?} {cause}"))
        };
        let volumes = Vec::from_iter(image.volumes().map(Path::new));
        let is_odd = |path: &&&Path| {
            path.is_relative() || path.components().any(|it| it == Component::ParentDir)
        };
        if let Some(odd) = volumes.iter().find(is_odd) {
            return Err(refuse(odd, "is not a plain, absolute path"));
        }

        let mut paths = Vec::from_iter(spec.mounts.iter().map(|mount| &*mount.target));
        paths.extend(&volumes);
        paths.push(Path::new(execd::DIR));
        let mut resolved_paths = self.resolve_all(spec, image, &paths).await?;
        let execd_dir = resolved_paths.pop().expect("it was asked for").path;
        let declared = resolved_paths.split_off(spec.mounts.len());

        let mut targets =
            MountTargets { resolved_paths, execd_dir, others: vec![HOSTNAME_FILE.into()] };
        for (volume, resolved) in volumes.into_iter().zip(declared) {
            if targets.is_reserved(volume) || targets.is_reserved(&resolved.path) {
                return Err(refuse(volume, "leads to a reserved path"));
            }
            targets.others.extend([volume.to_owned(), resolved.path]);
        }
        Ok(targets)
    }

    /// After a failure, the probe is removed with the sandbox.
    async fn resolve_all(
        &self,
        spec: &Spec,
        image: &Image,
        paths: &[&Path],
    ) -> Result<Vec<ResolvedPath>, Error> {
        let keys = || paths.iter().map(|&path| (image.id.clone(), path.to_owned()));
        if let Some(known) =
            keys().map(|key| self.resolved_paths.lock().get(&key).cloned()).collect()
        {
            return Ok(known);
        }
        let name = format!("sandgate-{}-probe", spec.id);
        let probe = self.make(name, self.template.probe(spec, image)).await?;
        let mut resolved_paths = Vec::new();
        for path in paths {
            resolved_paths.push(self.resolve_path(&probe, path).await?);
        }
        self.remove_container(&probe).await?;

        let mut known = self.resolved_paths.lock();
        if known.len() > MAX_CACHED_PATHS {
            known.clear();
        }
        known.extend(keys().zip(resolved_paths.clone()));
        Ok(resolved_paths)
    }

    /// Walks one name at a time, because Docker resolves a symlink only if it is the last name of
    /// the path.
    async fn resolve_path(&self, probe: &str, target: &Path) -> Result<ResolvedPath, Error> {
        let mut path = PathBuf::from("/");
        let mut kind = PathKind::Directory;
        for name in target.iter().skip(1) {
            path.push(name);
            kind = match kind {
                PathKind::Nothing => PathKind::Nothing,
                PathKind::File | PathKind::Blocked => PathKind::Blocked,
                PathKind::Directory => {
                    let mut entry = self.stat(probe, &path).await?;
                    if let Some(link) = entry.take_if(|entry| !entry.link_target.is_empty()) {
                        path = link.link_target.into();
                        entry = self.stat(probe, &path).await?;
                    }
                    entry.map_or(PathKind::Nothing, |entry| match entry.file_mode & IS_DIRECTORY {
                        0 => PathKind::File,
                        _ => PathKind::Directory,
                    })
                }
            };
        }
        Ok(ResolvedPath { path, kind })
    }

    async fn stat(&self, probe: &str, path: &Path) -> Result<Option<PathStatResponse>, Error> {
        let options = ContainerArchiveInfoOptions { path: path.to_string_lossy().into_owned() };
        let entry = self.daemon.api.get_container_archive_info(probe, Some(options)).await;
        optional(entry).map_err(self.daemon.failed("follow a mount's target in the image"))
    }
}
