//! The files that a sandbox gets on top of its image: trust stores, directories and DNS settings.
//! They are written into the container's own layer, so that its programs can replace them.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::{
    fs::{
        AtFlags, Mode, OFlags, ResolveFlags, fchmod, mkdirat, openat, openat2, symlinkat, unlinkat,
    },
    io::Errno,
};
use tar::{EntryType, Header};

use super::{fitting, image::Image, process::Root};
use crate::{
    Error, Mount, Spec, profile,
    trust::{self, Patch},
};

/// Each takes about as much memory as its image's bundle of roots.
const CACHED_IMAGES: usize = 32;

/// What was worked out for the images last used, and is the same for each of their sandboxes.
pub(super) struct Layers {
    roots: String,
    /// Locked while a layer is staged in it.
    stage: Mutex<PathBuf>,
    recent: Mutex<VecDeque<(Basis, Arc<[Entry]>)>>,
}

/// An image's id and a sandbox's targets, whose mount points we cannot tell from the image's files.
type Basis = (String, Vec<PathBuf>);

/// A directory comes before its contents.
pub(crate) struct Files(Vec<Entry>);

#[derive(Clone)]
struct Entry {
    /// Relative to the root.
    path: PathBuf,
    mode: u32,
    owner: (u32, u32),
    kind: Kind,
}

#[derive(Clone)]
enum Kind {
    Directory,
    File(Bytes),
    Link(PathBuf),
}

impl Layers {
    pub(super) fn new(dir: &Path, roots: &str) -> Self {
        Self { roots: roots.to_owned(), stage: dir.join("stage").into(), recent: Mutex::default() }
    }

    /// `root` holds the image's files, which nothing has changed.
    pub(super) fn files(&self, image: &Image, root: &Root, spec: &Spec) -> io::Result<Files> {
        let mut entries = self.layer(image, root, &spec.mounts)?.to_vec();
        // Docker has made /etc a directory, and mounts the hostname itself.
        let network =
            profile::network_files(spec).into_iter().filter(|(name, _)| *name != "hostname");
        entries.extend(network.map(|(name, text)| Entry {
            path: Path::new("etc").join(name),
            mode: 0o644,
            owner: (0, 0),
            kind: Kind::File(text.into()),
        }));
        Ok(Files(entries))
    }

    fn layer(&self, image: &Image, root: &Root, mounts: &[Mount]) -> io::Result<Arc<[Entry]>> {
        let basis = (image.id.clone(), mounts.iter().map(|mount| mount.target.clone()).collect());
        if let Some(entries) = self.cached(&basis) {
            return Ok(entries);
        }
        let stage = self.stage.lock();
        if let Some(entries) = self.cached(&basis) {
            return Ok(entries);
        }
        if stage.exists() {
            fs::remove_dir_all(&*stage)?;
        }
        fs::create_dir(&*stage)?;
        let path = PathBuf::from(format!("/proc/self/fd/{}/.", root.files.as_raw_fd()));
        trust::install(&self.roots, &path, &stage)?;
        fitting::provide(&Patch { image: &path, layer: &stage }, image, root.user)?;
        let entries: Arc<[Entry]> = read_tree(&stage)?.into();
        fs::remove_dir_all(&*stage)?;

        let mut recent = self.recent.lock();
        recent.push_front((basis, entries.clone()));
        recent.truncate(CACHED_IMAGES);
        Ok(entries)
    }

    fn cached(&self, basis: &Basis) -> Option<Arc<[Entry]>> {
        let mut recent = self.recent.lock();
        let place = recent.iter().position(|(known, _)| known == basis)?;
        recent.make_contiguous()[..=place].rotate_right(1);
        recent.front().map(|(_, entries)| entries.clone())
    }
}

impl Files {
    pub(crate) fn staged_in(dir: &Path) -> io::Result<Self> {
        read_tree(dir).map(Self)
    }
    /// As a layer would lie on `root`: what is in the way is replaced, and no link is followed.
    pub(crate) fn write(&self, root: &OwnedFd) -> io::Result<()> {
        self.0.iter().try_for_each(|entry| {
            let named = |error: io::Error| {
                io::Error::new(error.kind(), format!("/{}: {error}", entry.path.display()))
            };
            entry.write(root).map_err(named)
        })
    }

    /// For Docker to unpack. It does so with the `mounts` in place, which must not be written to.
    pub(super) fn archive(&self, mounts: &[Mount]) -> io::Result<Vec<u8>> {
        let mut archive = tar::Builder::new(Vec::new());
        for Entry { path, mode, owner, kind } in &self.0 {
            if mounts.iter().any(|mount| Path::new("/").join(path).starts_with(&mount.target)) {
                continue;
            }
            let mut header = Header::new_gnu();
            header.set_mode(*mode);
            header.set_uid(owner.0.into());
            header.set_gid(owner.1.into());
            header.set_size(0);
            match kind {
                Kind::Directory => {
                    header.set_entry_type(EntryType::Directory);
                    archive.append_data(&mut header, path, io::empty())
                }
                Kind::File(contents) => {
                    header.set_size(contents.len() as u64);
                    archive.append_data(&mut header, path, &contents[..])
                }
                Kind::Link(target) => {
                    header.set_entry_type(EntryType::Symlink);
                    archive.append_link(&mut header, path, target)
                }
            }?;
        }
        archive.into_inner()
    }

    pub(crate) fn refusal(error: io::Error) -> Error {
        match error.kind() {
            io::ErrorKind::IsADirectory
            | io::ErrorKind::NotADirectory
            | io::ErrorKind::InvalidData
            | io::ErrorKind::InvalidInput
            | io::ErrorKind::InvalidFilename => {
                Error::BadImage(format!("the image cannot be run: {error}"))
            }
            _ => Error::during("prepare the image")(error),
        }
    }
}

impl Entry {
    fn write(&self, root: &OwnedFd) -> io::Result<()> {
        let directory = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let above = Path::new(".").join(self.path.parent().unwrap_or(&self.path));
        let how = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let parent = openat2(root, above, directory, Mode::empty(), how)?;
        let name = self.path.file_name().ok_or(Errno::INVAL)?;
        match (unlinkat(&parent, name, AtFlags::empty()), &self.kind) {
            (Err(Errno::ISDIR), Kind::Directory) => return Ok(()),
            (Ok(()) | Err(Errno::NOENT), _) => {}
            (Err(error), _) => return Err(error.into()),
        }
        let made = match &self.kind {
            Kind::Link(target) => return Ok(symlinkat(target, &parent, name)?),
            Kind::Directory => {
                mkdirat(&parent, name, Mode::RWXU)?;
                File::from(openat(&parent, name, directory, Mode::empty())?)
            }
            Kind::File(contents) => {
                let new = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(openat(&parent, name, new, Mode::RUSR)?);
                file.write_all(contents)?;
                file
            }
        };
        std::os::unix::fs::fchown(&made, Some(self.owner.0), Some(self.owner.1))?;
        Ok(fchmod(made, Mode::from_raw_mode(self.mode))?)
    }
}

fn read_tree(top: &Path) -> io::Result<Vec<Entry>> {
    let (mut entries, mut pending) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(dir) = pending.pop() {
        for found in fs::read_dir(top.join(&dir))? {
            let found = found?;
            let (path, metadata) = (dir.join(found.file_name()), found.metadata()?);
            let kind = if metadata.is_dir() {
                pending.push(path.clone());
                Kind::Directory
            } else if metadata.is_symlink() {
                Kind::Link(fs::read_link(found.path())?)
            } else {
                Kind::File(fs::read(found.path())?.into())
            };
            let (mode, owner) = (metadata.mode() & 0o7777, (metadata.uid(), metadata.gid()));
            entries.push(Entry { path, mode, owner, kind });
        }
    }
    Ok(entries)
}
