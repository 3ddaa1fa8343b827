//! Telling whether policy files have changed since they were read.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use sandgate_policies::MAX_POLICY_BYTES;

use super::lease::has_writer;

/// Every path whose change could change the catalog, as it was just before it was read. Links are
/// followed, so the swap of one, which is how a ConfigMap is updated, shows as another inode.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Stamps {
    by_path: BTreeMap<PathBuf, Stamp>,
    /// The files that were open for writing. Closing one does not change its stamp.
    unfinished: BTreeSet<PathBuf>,
}

#[derive(Clone, PartialEq)]
enum Stamp {
    Missing,
    /// A pipe or the like, which can be read only once.
    Stream,
    /// Device, inode, size and change time.
    Stored([i64; 5]),
}

impl Stamps {
    pub(super) fn is_empty(&self) -> bool {
        self.by_path.is_empty()
    }

    pub(super) fn follows(&self, path: &Path) -> bool {
        self.by_path.get(path).is_some_and(|stamp| *stamp != Stamp::Stream)
    }

    pub(super) fn has_changed(&self, path: &Path) -> bool {
        self.by_path.get(path).is_some_and(|stamp| *stamp != Stamp::of(path))
    }

    /// Stamps the same paths again.
    pub(super) fn restat(&self) -> Self {
        let is_unfinished = |path: &&PathBuf| File::open(path).is_ok_and(|file| has_writer(&file));
        Self {
            by_path: self.by_path.keys().map(|path| (path.clone(), Stamp::of(path))).collect(),
            unfinished: self.unfinished.iter().filter(is_unfinished).cloned().collect(),
        }
    }

    pub(super) fn add(&mut self, path: &Path) {
        self.by_path.entry(path.to_owned()).or_insert_with(|| Stamp::of(path));
    }

    pub(super) fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        self.add(path);
        fs::read(path)
    }

    /// Fails while the file is open for writing: its first half may be valid, without its denials.
    pub(super) fn read_finished(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        self.add(path);
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let file = File::open(path)?;
        if has_writer(&file) {
            self.unfinished.insert(path.to_owned());
            return Err(io::Error::other(match file.metadata()?.len() {
                0 => "it has become empty, and its writer has not closed it yet",
                _ => "its writer has not closed it yet",
            }));
        }
        let mut text = Vec::new();
        // One byte more than is allowed, so that the loader names its limit.
        file.take(MAX_POLICY_BYTES as u64 + 1).read_to_end(&mut text)?;
        Ok(text)
    }
}

impl Stamp {
    fn of(path: &Path) -> Self {
        match fs::metadata(path) {
            Err(_) => Self::Missing,
            Ok(found) if !found.is_file() && !found.is_dir() => Self::Stream,
            Ok(found) => {
                let [device, inode, size] =
                    [found.dev(), found.ino(), found.size()].map(u64::cast_signed);
                Self::Stored([device, inode, size, found.ctime(), found.ctime_nsec()])
            }
        }
    }
}
