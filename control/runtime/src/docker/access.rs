//! Who may use which of the daemon's images. Docker gives any image to anyone who knows its name,
//! and any layer to a manifest that knows its digest.

use std::{io, path::Path};

use bollard::models::ImageInspect;
use parking_lot::Mutex;
use sandgate_images::Name;

use super::marks::Marks;

/// Images of the daemon that the operator lets tenants use.
#[derive(Debug, Clone)]
pub enum SharedImage {
    Repository(String),
    Exactly(String),
}

pub(super) struct AccessList {
    /// Pulled with one caller's credentials.
    private: Marks,
    /// The registry has given every byte of it to a caller with no credentials.
    public: Marks,
    shared: Vec<SharedImage>,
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

/// Guards a repository while a private image is pulled from it.
pub(super) struct Arrival<'a>(&'a AccessList, String);

impl SharedImage {
    /// A reference with no tag and no digest stands for its whole repository.
    pub fn parse(reference: &str) -> Result<Self, String> {
        let name: Name = reference.parse().map_err(|error| format!("{error}"))?;
        let has_version = reference.rsplit('/').next().is_some_and(|last| last.contains(':'));
        Ok(match has_version {
            true => Self::Exactly(name.to_string()),
            false => Self::Repository(name.repository()),
        })
    }

    fn covers(&self, name: &Name) -> bool {
        match self {
            Self::Repository(repository) => *repository == name.repository(),
            Self::Exactly(whole) => *whole == name.to_string(),
        }
    }
}

impl AccessList {
    pub(super) fn new(dir: &Path, shared: Vec<SharedImage>) -> Self {
        Self {
            private: Marks(dir.join("private")),
            public: Marks(dir.join("public")),
            shared,
            arriving: Mutex::default(),
        }
    }

    /// `image` is what Docker has found for `name`.
    pub(super) fn access(
        &self,
        name: &Name,
        image: &ImageInspect,
        is_tenant: bool,
    ) -> io::Result<Access> {
        // First, since an arrival ends only after its mark is made.
        if self.arriving.lock().contains(&name.repository()) {
            return Ok(Access::Guarded);
        }
        let id = id(image);
        let names = image.repo_tags.iter().chain(&image.repo_digests).flatten();
        let by_name =
            names.flat_map(|it| it.parse()).any(|it: Name| it.repository() == name.repository());
        Ok(match (by_name, is_tenant) {
            (true, _) if self.private.contains(id, name)? => Access::Guarded,
            (true, true) if self.public.contains(id, name)? => Access::Open,
            (true, true) if self.shared.iter().any(|shared| shared.covers(name)) => Access::Open,
            // The same as for an absent image, so that a tenant cannot tell what the daemon has.
            (_, true) => Access::Guarded,
            (false, false) if self.private.contains_image(id)? => Access::Hidden,
            (_, false) => Access::Open,
        })
    }

    pub(super) fn expect(&self, name: &Name) -> Arrival<'_> {
        self.arriving.lock().push(name.repository());
        Arrival(self, name.repository())
    }

    /// For an image that its registry has just given to a caller.
    pub(super) fn note_pull(
        &self,
        name: &Name,
        image: &ImageInspect,
        with_credentials: bool,
    ) -> io::Result<()> {
        if with_credentials {
            return self.private.insert(id(image), name);
        }
        // A mark that stays costs only another question to the registry.
        let _ = self.private.remove(id(image), name);
        Ok(())
    }

    pub(super) fn open_to_tenants(&self, name: &Name, image: &ImageInspect) -> io::Result<()> {
        self.public.insert(id(image), name)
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

pub(super) fn id(image: &ImageInspect) -> &str {
    image.id.as_deref().unwrap_or_default()
}
