//! The owner, mode, times and extended attributes that a file keeps in a layer.

use std::{ffi::OsStr, os::fd::AsFd};

use rustix::{
    fs::{
        AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags, chmodat,
        chownat, fchmod, fchown, fsetxattr, futimens, mknodat, openat, utimensat,
    },
    io::{Errno, Result},
};

/// Marks a directory that hides those of the same name in lower layers.
pub(crate) const OPAQUE: &[u8] = b"trusted.overlay.opaque";

pub(crate) struct Attributes {
    pub owner: Uid,
    pub group: Gid,
    pub mode: Mode,
    pub modified: Timespec,
    pub extended: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Attributes {
    /// Applies the attributes to a regular file or a directory.
    pub(crate) fn apply(&self, file: impl AsFd) -> Result<()> {
        // Change the owner first, because that clears the setuid bit and capabilities.
        fchown(&file, Some(self.owner), Some(self.group))?;
        fchmod(&file, self.mode)?;
        for (name, value) in &self.extended {
            match fsetxattr(&file, &name[..], value, XattrFlags::empty()) {
                Err(Errno::OPNOTSUPP) if name != OPAQUE => {}
                set => set?,
            }
        }
        futimens(&file, &self.times())
    }

    /// Applies the attributes to an entry that cannot be opened, and has just been created as
    /// `kind`.
    pub(crate) fn apply_at(&self, dir: impl AsFd, name: &OsStr, kind: FileType) -> Result<()> {
        chownat(&dir, name, Some(self.owner), Some(self.group), AtFlags::SYMLINK_NOFOLLOW)?;
        if kind != FileType::Symlink {
            chmodat(&dir, name, self.mode, AtFlags::empty())?;
        }
        utimensat(&dir, name, &self.times(), AtFlags::SYMLINK_NOFOLLOW)
    }

    fn times(&self) -> Timestamps {
        Timestamps { last_access: self.modified, last_modification: self.modified }
    }
}

/// Whether a layer may keep this extended attribute. Others would control overlayfs, or the node's
/// security modules.
pub(crate) fn is_allowed_xattr(name: &[u8]) -> bool {
    name == b"security.capability"
        || name.starts_with(b"system.posix_acl_")
        || (name.starts_with(b"user.") && !name.starts_with(b"user.overlay."))
}

pub(crate) fn make_whiteout(dir: impl AsFd, name: &OsStr) -> Result<()> {
    mknodat(dir, name, FileType::CharacterDevice, Mode::empty(), 0)
}

pub(crate) fn make_opaque(dir: impl AsFd) -> Result<()> {
    fsetxattr(dir, OPAQUE, b"y", XattrFlags::empty())
}

pub(crate) fn open_dir(parent: impl AsFd, name: impl AsRef<OsStr>) -> Result<std::os::fd::OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat(parent, name.as_ref(), flags, Mode::empty())
}

pub(crate) fn create_file(dir: impl AsFd, name: &OsStr) -> Result<std::fs::File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(openat(dir, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}
