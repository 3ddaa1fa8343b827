//! Reads an image's `/etc` and writes the layer that replaces it. Paths are as a sandbox sees them.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

pub(super) struct Etc<'a> {
    /// Its links are followed as the node would follow them.
    pub image: &'a Path,
    pub layer: &'a Path,
}

impl Etc<'_> {
    pub(super) fn has(&self, path: &str) -> bool {
        self.image.join(inside(path)).exists()
    }

    /// Only what any user may read, since it will be shown to sandboxes.
    pub(super) fn read(&self, path: &str) -> Option<Vec<u8>> {
        let path = self.image.join(inside(path));
        let metadata = path.metadata().ok()?;
        let public = metadata.is_file() && metadata.permissions().mode() & 0o004 != 0;
        public.then(|| fs::read(path).ok())?
    }

    /// Whether the layer has an entry of that name, be it a link that leads nowhere.
    pub(super) fn is_taken(&self, path: &str) -> bool {
        self.layer.join(inside(path)).symlink_metadata().is_ok()
    }

    /// A link that was copied into the layer may lead back to the node's own files, so any link on
    /// the way is replaced, and never followed.
    pub(super) fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> io::Result<()> {
        let mut at = self.layer.to_owned();
        for name in inside(path).parent().into_iter().flatten() {
            at.push(name);
            if !at.symlink_metadata().is_ok_and(|found| found.is_dir()) {
                remove(&at)?;
                fs::create_dir(&at)?;
                fs::set_permissions(&at, Permissions::from_mode(0o755))?;
            }
        }
        let target = self.layer.join(inside(path));
        remove(&target)?;
        let mut file = File::create_new(target)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.write_all(contents.as_ref())
    }
}

fn inside(path: &str) -> &Path {
    Path::new(path.strip_prefix("/etc/").expect("every store is in /etc"))
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
