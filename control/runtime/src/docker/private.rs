//! Which images were pulled with one caller's credentials. Docker does not remember that, and would
//! give them to anyone who knows the name.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use bollard::models::ImageInspect;
use parking_lot::Mutex;
use sandgate_images::Name;

pub(super) struct Private {
    /// Has a directory for each such image, with a file for each repository that it came from.
    dir: PathBuf,
    /// Docker shows an image a moment before we can learn its id.
    arriving: Mutex<Vec<String>>,
}

#[derive(PartialEq, Eq)]
pub(super) enum Access {
    Open,
    /// The registry decides.
    Guarded,
    /// It was named by its id, so there is no registry to ask.
    Hidden,
}

/// Guards a name while it is pulled.
pub(super) struct Arrival<'a>(&'a Private, String);

impl Private {
    pub(super) fn new(dir: &Path) -> Self {
        Self { dir: dir.join("private"), arriving: Mutex::default() }
    }

    /// `image` is what Docker has found for `name`.
    pub(super) fn access(&self, name: &Name, image: &ImageInspect) -> io::Result<Access> {
        // First, since an arrival ends only after its mark is made.
        if self.arriving.lock().contains(&name.to_string()) {
            return Ok(Access::Guarded);
        }
        let (marks, mark) = self.marks(name, image);
        let names = image.repo_tags.iter().chain(&image.repo_digests).flatten();
        let by_name =
            names.flat_map(|it| it.parse()).any(|it: Name| it.repository() == name.repository());
        Ok(match by_name {
            true if mark.try_exists()? => Access::Guarded,
            false if marks.try_exists()? => Access::Hidden,
            _ => Access::Open,
        })
    }

    pub(super) fn expect(&self, name: &Name) -> Arrival<'_> {
        self.arriving.lock().push(name.to_string());
        Arrival(self, name.to_string())
    }

    pub(super) fn mark(&self, name: &Name, image: &ImageInspect) -> io::Result<()> {
        let (marks, mark) = self.marks(name, image);
        if mark.try_exists()? {
            return Ok(());
        }
        fs::create_dir_all(&marks)?;
        File::create(mark)?;
        marks.ancestors().take(3).try_for_each(|dir| File::open(dir)?.sync_all())
    }

    /// For an image that its registry has given to a caller with no credentials.
    pub(super) fn unmark(&self, name: &Name, image: &ImageInspect) {
        let (marks, mark) = self.marks(name, image);
        // A mark that stays costs only another question to the registry.
        let _ = fs::remove_file(mark).and_then(|()| fs::remove_dir(marks));
    }

    fn marks(&self, name: &Name, image: &ImageInspect) -> (PathBuf, PathBuf) {
        let marks = self.dir.join(image.id.as_deref().unwrap_or_default());
        let mark = marks.join(name.repository().replace('/', "+"));
        (marks, mark)
    }
}

impl Drop for Arrival<'_> {
    fn drop(&mut self) {
        let mut arriving = self.0.arriving.lock();
        if let Some(place) = arriving.iter().position(|name| *name == self.1) {
            arriving.swap_remove(place);
        }
    }
}
