//! A copy of each policy file as it was last loaded, for a start at which the file has an error.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use data_encoding::HEXLOWER;
use ring::digest::{SHA256, digest};

use super::{FileCopy, LoadedFile, Role};

type Files = BTreeMap<Role, Arc<LoadedFile>>;

/// A directory with one JSON file for each role.
#[derive(Clone)]
pub(super) struct LastGood(PathBuf);

impl LastGood {
    pub(super) fn new(dir: PathBuf) -> Self {
        Self(dir)
    }

    pub(super) fn is_new(&self) -> bool {
        !self.0.exists()
    }

    /// A copy that cannot be used is removed, so that it never comes back in place of later rules.
    pub(super) fn load(&self) -> Files {
        let paths = fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path());
        let load = |path: PathBuf| {
            let copy = read(&path).inspect_err(|error| {
                tracing::warn!("discarding {}: {error}", path.display());
                let _ = fs::remove_file(&path);
            });
            copy.ok()
        };
        paths.filter_map(load).collect()
    }

    pub(super) fn update(&self, old: &Files, new: &Files) {
        // If this fails, each write below fails too, and logs the cause.
        let _ = fs::create_dir_all(&self.0);
        for role in old.keys().filter(|role| !new.contains_key(role)) {
            self.forget(role);
        }
        let has_changed = |role, loaded| old.get(role).is_none_or(|old| !Arc::ptr_eq(old, loaded));
        for (role, loaded) in new.iter().filter(|(role, loaded)| has_changed(*role, *loaded)) {
            if let Err(error) = self.write(role, loaded) {
                tracing::error!("cannot keep a copy of {}: {error}", loaded.path.display());
                // The older copy may allow more than the rules that are now in force.
                self.forget(role);
            }
        }
    }

    fn write(&self, role: &Role, loaded: &LoadedFile) -> io::Result<()> {
        let stored = FileCopy::of(role.clone(), loaded);
        let mut temporary = tempfile::Builder::new().prefix(".").tempfile_in(&self.0)?;
        temporary.write_all(&serde_json::to_vec(&stored)?)?;
        temporary.as_file().sync_all()?;
        temporary.persist(self.path_of(role))?;
        File::open(&self.0)?.sync_all()
    }

    fn forget(&self, role: &Role) {
        let path = self.path_of(role);
        match fs::remove_file(&path).and_then(|()| File::open(&self.0)?.sync_all()) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::error!("cannot remove {}: {error}", path.display());
            }
            _ => {}
        }
    }

    /// The file's name is a digest, since a tenant's name may hold any character.
    fn path_of(&self, role: &Role) -> PathBuf {
        let role = serde_json::json!(role).to_string();
        self.0.join(HEXLOWER.encode(digest(&SHA256, role.as_bytes()).as_ref()) + ".json")
    }
}

fn read(copy: &Path) -> io::Result<(Role, Arc<LoadedFile>)> {
    if copy.extension().is_none() {
        return Err(io::Error::other("a crash left it unfinished"));
    }
    let copy: FileCopy = serde_json::from_slice(&fs::read(copy)?)?;
    Ok((copy.role.clone(), Arc::new(copy.load()?)))
}
