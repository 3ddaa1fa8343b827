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
    Error, Spec, execd,
    target::{Found, Landing, Survey},
};

const MAX_KNOWN: usize = 4096;
/// As Go's `FileMode` has it.
const IS_DIRECTORY: u32 = 1 << 31;

/// By image and path.
pub(super) type Landings = Mutex<HashMap<(String, PathBuf), Landing>>;

impl Docker {
    /// Also refuses an image whose own `VOLUME` would land on a reserved path.
    pub(super) async fn survey(&self, spec: &Spec, image: &Image) -> Result<Survey, Error> {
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
        let mut landings = self.land_all(spec, image, &paths).await?;
        let execd_dir = landings.pop().expect("it was asked for").path;
        let declared = landings.split_off(spec.mounts.len());

        let mut survey = Survey { landings, execd_dir, others: Vec::new() };
        for (volume, landing) in volumes.into_iter().zip(declared) {
            if survey.is_reserved(volume) || survey.is_reserved(&landing.path) {
                return Err(refuse(volume, "leads to a reserved path"));
            }
            survey.others.extend([volume.to_owned(), landing.path]);
        }
        Ok(survey)
    }

    /// After a failure, the probe is removed with the sandbox.
    async fn land_all(
        &self,
        spec: &Spec,
        image: &Image,
        paths: &[&Path],
    ) -> Result<Vec<Landing>, Error> {
        let keys = || paths.iter().map(|&path| (image.id.clone(), path.to_owned()));
        if let Some(known) = keys().map(|key| self.landings.lock().get(&key).cloned()).collect() {
            return Ok(known);
        }
        let name = format!("sandgate-{}-probe", spec.id);
        let probe = self.make(name, self.template.probe(spec, image)).await?;
        let mut landings = Vec::new();
        for path in paths {
            landings.push(self.land(&probe, path).await?);
        }
        self.remove_container(&probe).await?;

        let mut known = self.landings.lock();
        if known.len() > MAX_KNOWN {
            known.clear();
        }
        known.extend(keys().zip(landings.clone()));
        Ok(landings)
    }

    /// Docker says where a link leads only if it is the last name of the path.
    async fn land(&self, probe: &str, target: &Path) -> Result<Landing, Error> {
        let (mut path, mut found) = (PathBuf::from("/"), Found::Directory);
        for name in target.iter().skip(1) {
            path.push(name);
            found = match found {
                Found::Nothing => Found::Nothing,
                Found::File | Found::Obstacle => Found::Obstacle,
                Found::Directory => {
                    let mut entry = self.stat(probe, &path).await?;
                    if let Some(link) = entry.take_if(|entry| !entry.link_target.is_empty()) {
                        path = link.link_target.into();
                        entry = self.stat(probe, &path).await?;
                    }
                    entry.map_or(Found::Nothing, |entry| match entry.file_mode & IS_DIRECTORY {
                        0 => Found::File,
                        _ => Found::Directory,
                    })
                }
            };
        }
        Ok(Landing { path, found })
    }

    async fn stat(&self, probe: &str, path: &Path) -> Result<Option<PathStatResponse>, Error> {
        let options = ContainerArchiveInfoOptions { path: path.to_string_lossy().into_owned() };
        let entry = self.daemon.api.get_container_archive_info(probe, Some(options)).await;
        optional(entry).map_err(self.daemon.failed("follow a mount's target in the image"))
    }
}
