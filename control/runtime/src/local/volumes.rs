//! Named volumes, each a directory.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::PathBuf,
};

use sandgate_images::remove_tree;

use crate::{kernel::unblock, model::Error};

/// Only root may enter this directory, since a sandbox can make setuid files.
pub(super) struct Volumes(pub PathBuf);

impl Volumes {
    pub(super) fn path(&self, name: &str) -> Result<PathBuf, Error> {
        if name.is_empty() || name.starts_with('.') || name.contains(['/', '\0']) {
            return Err(Error::BadMount(format!("{name:?} cannot be the name of a volume")));
        }
        Ok(self.0.join(name))
    }

    pub(super) async fn create(&self, name: &str) -> Result<(), Error> {
        let all = self.0.clone();
        let path = self.path(name)?;
        let made = unblock(move || {
            DirBuilder::new().recursive(true).mode(0o700).create(&all)?;
            match fs::create_dir(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
                made => made?,
            }
            // Images run as all kinds of users.
            fs::set_permissions(path, Permissions::from_mode(0o777))?;
            File::open(all)?.sync_all()
        });
        made.await.map_err(Error::during("create a volume"))
    }

    pub(super) async fn remove(&self, name: &str) -> Result<(), Error> {
        let path = self.path(name)?;
        let trash = self.0.join(format!(".{name}"));
        let removed = unblock(move || {
            remove_tree(&trash)?;
            // Rename first, so that a crash cannot leave half a volume under its name.
            match fs::rename(path, &trash) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                moved => moved.and_then(|()| remove_tree(&trash)),
            }
        });
        removed.await.map_err(Error::during("remove a volume"))
    }
}
