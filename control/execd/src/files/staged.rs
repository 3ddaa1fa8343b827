//! A file that takes its destination's place only once it is whole.

use std::fs::{self, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, fchown};
use std::path::{self, Path, PathBuf};

use nix::errno::Errno;
use rustix::fs::{Access, AtFlags, CWD, accessat};
use tempfile::NamedTempFile;

use super::attributes::Attributes;
use crate::disk;

const DEFAULT_MODE: u32 = 0o644;
/// The kernel's own limit.
const MAX_SYMLINKS: usize = 40;

/// Dropping it before [`commit`](Self::commit) leaves the destination as it was.
pub(super) struct Staged {
    file: NamedTempFile,
    destination: PathBuf,
    replaced: Option<Metadata>,
    attributes: Attributes,
}

impl Staged {
    pub(super) fn create(path: &Path, attributes: Attributes) -> io::Result<Self> {
        let (destination, replaced) = follow_links(path::absolute(path)?)?;
        if let Some(replaced) = &replaced {
            disk::require_regular(replaced)?;
        }
        let directory = destination.parent().ok_or(ErrorKind::IsADirectory)?;
        create_directories(directory, attributes)?;
        // Beside the destination, because a rename cannot cross file systems.
        let file = tempfile::Builder::new().prefix(".upload-").tempfile_in(directory)?;
        // A rename asks only for rights to the directory, which must not open other users' files.
        if let Some(replaced) = &replaced
            && replaced.uid() != file.as_file().metadata()?.uid()
        {
            accessat(CWD, &destination, Access::WRITE_OK, AtFlags::EACCESS)?;
        }
        Ok(Self { file, destination, replaced, attributes })
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.as_file_mut().write_all(bytes)
    }

    /// Attributes that the request left open are those of the file being replaced.
    pub(super) fn commit(self) -> io::Result<()> {
        let Attributes { mode, uid, gid } = self.attributes;
        let file = self.file.as_file();
        if let Some(replaced) = &self.replaced {
            // Only root may give a file away, but any member may keep its group. Nobody asked for
            // either outright.
            let _ = fchown(file, None, Some(replaced.gid()));
            let _ = fchown(file, Some(replaced.uid()), None);
        }
        fchown(file, uid, gid)?;
        // After the owner, because changing that clears the set-id bits.
        let inherited = self.replaced.map_or(DEFAULT_MODE, |replaced| replaced.mode() & 0o777);
        file.set_permissions(Permissions::from_mode(mode.unwrap_or(inherited)))?;
        self.file.persist(&self.destination)?;
        Ok(())
    }
}

/// Finds the file that opening `path` would write, since a rename would replace the link itself.
fn follow_links(mut path: PathBuf) -> io::Result<(PathBuf, Option<Metadata>)> {
    for _ in 0..MAX_SYMLINKS {
        match fs::symlink_metadata(&path) {
            Ok(metadata) if metadata.is_symlink() => {
                path = path.with_file_name(fs::read_link(&path)?)
            }
            Ok(metadata) => return Ok((path, Some(metadata))),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok((path, None)),
            Err(error) => return Err(error),
        }
    }
    Err(Errno::ELOOP.into())
}

/// New directories get the file's owner, who could otherwise not work beside it.
pub(super) fn create_directories(directory: &Path, attributes: Attributes) -> io::Result<()> {
    let missing: Vec<_> = directory.ancestors().take_while(|path| !path.is_dir()).collect();
    for directory in missing.into_iter().rev() {
        match fs::create_dir(directory) {
            Ok(()) => chown(directory, attributes.uid, attributes.gid)?,
            Err(_) if directory.is_dir() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
