//! A durable set of pairs of an image and a repository, for facts that Docker does not remember.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
};

use sandgate_images::Name;

/// Has a directory for each image id, with a file for each repository.
pub(super) struct Marks(pub PathBuf);

impl Marks {
    pub(super) fn contains(&self, id: &str, name: &Name) -> io::Result<bool> {
        self.path(id, name).try_exists()
    }

    /// Whether the image is marked for any repository.
    pub(super) fn contains_image(&self, id: &str) -> io::Result<bool> {
        self.0.join(id).try_exists()
    }

    pub(super) fn insert(&self, id: &str, name: &Name) -> io::Result<()> {
        if self.contains(id, name)? {
            return Ok(());
        }
        let dir = self.0.join(id);
        fs::create_dir_all(&dir)?;
        File::create(self.path(id, name))?;
        dir.ancestors().take(3).try_for_each(|dir| File::open(dir)?.sync_all())
    }

    /// Fails if the pair is absent, or if the image keeps other marks.
    pub(super) fn remove(&self, id: &str, name: &Name) -> io::Result<()> {
        fs::remove_file(self.path(id, name)).and_then(|()| fs::remove_dir(self.0.join(id)))
    }

    fn path(&self, id: &str, name: &Name) -> PathBuf {
        self.0.join(id).join(name.repository().replace('/', "+"))
    }
}
