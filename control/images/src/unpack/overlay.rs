//! Unpacks a hostile tar as a lower directory for overlayfs.
//!
//! The kernel resolves each parent directory beneath the root, and the last name is only ever used
//! with calls that do not follow it. So no entry can reach outside, whatever came before it.

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs,
    io::{self, Read},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{
        AtFlags, CWD, FileType, Gid, Mode, OFlags, ResolveFlags, Timespec, Uid, fchmod, linkat,
        mkdirat, mknodat, openat2, statat, symlinkat, unlinkat,
    },
    io::Errno,
};
use tar::{Entry, EntryType};

use super::{
    LayerInfo,
    attributes::{Attributes, create_file, is_allowed_xattr, make_opaque, make_whiteout, open_dir},
    budget::Budget,
    entries::{below_root, classify_error, each_entry},
    remove_tree,
};
use crate::model::Error;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";
/// Other names that start so are AUFS's own.
const RESERVED: &[u8] = b".wh..wh.";

/// Creates `root`, and unpacks `tar` into it.
pub(crate) fn unpack(tar: impl Read, root: &Path, budget: &Budget) -> Result<LayerInfo, Error> {
    fs::create_dir_all(root)?;
    let mut layer = Layer {
        root: open_dir(CWD, root).map_err(io::Error::from)?,
        budget,
        info: LayerInfo::default(),
        directories: Vec::new(),
        devices: HashSet::new(),
    };
    each_entry(tar, budget, |entry| layer.add(entry))?;
    // Apply the attributes of directories last, since each new entry changes its directory's time
    // and could inherit its ACL.
    for (path, attributes) in &layer.directories {
        // A later entry may have replaced it.
        if let Ok(dir) = layer.open(path) {
            attributes.apply(dir).map_err(|cause| classify_error(path, cause.into()))?;
        }
    }
    Ok(layer.info)
}

struct Layer<'a> {
    root: OwnedFd,
    budget: &'a Budget,
    info: LayerInfo,
    directories: Vec<(PathBuf, Attributes)>,
    /// The paths of device nodes. They are left out, and so are hard links to them.
    devices: HashSet<PathBuf>,
}

impl Layer<'_> {
    fn add(&mut self, entry: &mut Entry<impl Read>) -> io::Result<()> {
        let path = below_root(&entry.path()?)?;
        let kind = entry.header().entry_type();
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        let reserved = parent.iter().any(|name| name.as_bytes().starts_with(RESERVED));
        if kind == EntryType::XGlobalHeader || reserved {
            return Ok(());
        }
        let dir = self.make_parents(parent)?;
        if name.as_bytes() == OPAQUE_MARKER {
            self.info.hides_all |= parent.as_os_str().is_empty();
            return Ok(make_opaque(dir)?);
        } else if let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT) {
            return hide(&dir, hidden);
        }

        // Old archives mark a directory only by a trailing slash.
        if kind.is_dir() || (kind.is_file() && entry.path_bytes().ends_with(b"/")) {
            if kind_of(&dir, name) != Some(FileType::Directory) {
                make_dir(&dir, name)?;
            }
            let attributes = attributes(entry)?;
            let extended = attributes.extended.iter();
            let extended = extended.map(|pair| size_of_val(pair) + pair.0.len() + pair.1.len());
            self.budget.retain(path.as_os_str().len() + extended.sum::<usize>())?;
            self.directories.push((path, attributes));
            return Ok(());
        }
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        clear(&dir, name)?;
        match kind {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let attributes = attributes(entry)?;
                let mut file = create_file(&dir, name)?;
                let mut contents = io::BufReader::with_capacity(64 << 10, entry);
                self.info.bytes += io::copy(&mut contents, &mut file)?;
                attributes.apply(file)?;
            }
            EntryType::Symlink => {
                symlinkat(&target, &dir, name)?;
                attributes(entry)?.apply_at(&dir, name, FileType::Symlink)?;
            }
            EntryType::Fifo => {
                mknodat(&dir, name, FileType::Fifo, Mode::empty(), 0)?;
                attributes(entry)?.apply_at(&dir, name, FileType::Fifo)?;
            }
            EntryType::Link => self.link(&below_root(&target)?, &dir, name)?,
            EntryType::Char | EntryType::Block => {
                self.budget.retain(path.as_os_str().len())?;
                self.devices.insert(path);
            }
            _ => return Err(io::Error::other("its type is unknown")),
        }
        Ok(())
    }

    fn link(&self, target: &Path, dir: &OwnedFd, name: &OsStr) -> io::Result<()> {
        if self.devices.contains(target) {
            return Ok(());
        }
        let parent = self.open(target.parent().unwrap_or(target));
        let old = target.file_name().unwrap_or_default();
        match parent.and_then(|parent| linkat(parent, old, dir, name, AtFlags::empty())) {
            Err(Errno::NOENT | Errno::PERM) => Err(io::Error::other(format!(
                "it is a hard link to {target:?}, no file of its layer"
            ))),
            linked => Ok(linked?),
        }
    }

    fn open(&self, dir: &Path) -> rustix::io::Result<OwnedFd> {
        let path = Path::new(".").join(dir);
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let how = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
        // `openat2` fails with EAGAIN on a `..` in a symlink if anything on the node was renamed
        // meanwhile.
        let mut tries = (0..64).map(|_| openat2(&self.root, &path, flags, Mode::empty(), how));
        tries.find(|found| !matches!(found, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))
    }

    fn make_parents(&self, path: &Path) -> io::Result<OwnedFd> {
        if let Ok(dir) = self.open(path) {
            return Ok(dir);
        }
        let mut dir = self.open(Path::new(""))?;
        let mut so_far = PathBuf::new();
        for name in path {
            if matches!(kind_of(&dir, name), None | Some(FileType::CharacterDevice)) {
                self.budget.add_file()?;
                make_dir(&dir, name)?;
            }
            so_far.push(name);
            dir = self.open(&so_far)?;
        }
        Ok(dir)
    }
}

/// A whiteout concerns lower layers only, wherever it stands among the entries of its own.
fn hide(dir: &OwnedFd, name: &[u8]) -> io::Result<()> {
    if matches!(name, b"" | b"." | b"..") {
        return Err(io::Error::other("it is a whiteout for no name"));
    } else if name.starts_with(WHITEOUT) {
        return Ok(());
    }
    let name = OsStr::from_bytes(name);
    match kind_of(dir, name) {
        None => make_whiteout(dir, name)?,
        Some(FileType::Directory) => make_opaque(open_dir(dir, name)?)?,
        Some(_) => {}
    }
    Ok(())
}

fn make_dir(parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
    let replaces = clear(parent, name)?;
    mkdirat(parent, name, Mode::RWXU)?;
    let dir = open_dir(parent, name)?;
    if replaces {
        make_opaque(&dir)?;
    }
    Ok(fchmod(dir, Mode::from_raw_mode(0o755))?)
}

/// Removes the entry `name`, and returns whether it existed.
fn clear(dir: &OwnedFd, name: &OsStr) -> io::Result<bool> {
    match unlinkat(dir, name, AtFlags::empty()) {
        Err(Errno::NOENT) => return Ok(false),
        Err(Errno::ISDIR) => {
            remove_tree(&Path::new("/proc/self/fd").join(dir.as_raw_fd().to_string()).join(name))?;
        }
        removed => removed?,
    }
    Ok(true)
}

fn kind_of(dir: &OwnedFd, name: &OsStr) -> Option<FileType> {
    let found = statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
    Some(FileType::from_raw_mode(found.st_mode))
}

fn attributes(entry: &mut Entry<impl Read>) -> io::Result<Attributes> {
    let extended = (entry.pax_extensions()?.into_iter().flatten().flatten())
        .filter_map(|record| {
            let name = record.key_bytes().strip_prefix(b"SCHILY.xattr.")?;
            is_allowed_xattr(name).then(|| (name.to_vec(), record.value_bytes().to_vec()))
        })
        .collect();
    let header = entry.header();
    // Some builders leave these fields blank.
    let id = |field: io::Result<u64>| match u32::try_from(field.unwrap_or(0)) {
        Ok(id) if id != u32::MAX => Ok(id),
        _ => Err(io::Error::other("its owner is out of range")),
    };
    Ok(Attributes {
        owner: Uid::from_raw(id(header.uid())?),
        group: Gid::from_raw(id(header.gid())?),
        mode: Mode::from_raw_mode(header.mode()? & 0o7777),
        modified: Timespec { tv_sec: header.mtime().unwrap_or(0).cast_signed(), tv_nsec: 0 },
        extended,
    })
}
