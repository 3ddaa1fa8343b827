//! Where a sandbox's targets lead in its image, which is mounted for the purpose.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use sandgate_images::remove_tree;

use super::{fitting::Fitting, overlay::Stack};
use crate::{
    Mount, execd,
    target::{Found, Landing, Survey},
    trust::Patch,
};

/// `scratch` is made, and removed again.
pub(super) fn of(fitting: &Fitting, mounts: &[Mount], scratch: &Path) -> io::Result<Survey> {
    fs::create_dir(scratch)?;
    let surveyed = Stack::lay_out(scratch, &fitting.layers, &fitting.node_dirs).and_then(|stack| {
        stack.mounted(|image| {
            let patch = Patch { image, layer: scratch };
            Ok(Survey {
                landings: mounts.iter().map(|mount| landing(&patch, &mount.target)).collect(),
                execd_dir: landing(&patch, Path::new(execd::DIR)).path,
                others: Vec::new(),
            })
        })
    });
    remove_tree(scratch)?;
    let (survey, namespace) = surveyed?;
    tokio::task::spawn_blocking(|| drop(namespace));
    Ok(survey)
}

fn landing(patch: &Patch, target: &Path) -> Landing {
    let Some(real) = patch.resolve(target) else {
        return Landing { path: target.to_owned(), found: Found::Obstacle };
    };
    let found = match patch.image.join(&real).symlink_metadata() {
        Ok(found) if found.is_dir() => Found::Directory,
        Ok(_) => Found::File,
        Err(error) if error.kind() == io::ErrorKind::NotFound => Found::Nothing,
        Err(_) => Found::Obstacle,
    };
    Landing { path: PathBuf::from("/").join(real), found }
}
