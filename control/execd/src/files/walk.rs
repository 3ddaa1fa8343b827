//! Walking a tree in lexical order, a step at a time.
//!
//! Each entry is opened relative to its directory and never through a link, so a process that
//! swaps a directory for a link meanwhile cannot lead the walk out of the tree.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Dir, Mode, OFlags, openat};
use tokio::task::coop::consume_budget;

/// The kernel's own limit. Each level holds a descriptor and its whole path, so a tree with no
/// bottom would otherwise take all of the sandbox's memory.
const MAX_PATH: usize = 4 << 10;

pub(super) struct Entry {
    pub(super) path: PathBuf,
    pub(super) metadata: Metadata,
    /// Names the file, and gives no access to it.
    handle: File,
}

impl Entry {
    /// A link is an entry itself.
    pub(super) fn at(path: &Path) -> io::Result<Self> {
        Self::open(CWD, path.as_os_str(), path.into(), OFlags::NOFOLLOW)
    }

    pub(super) fn behind_links(path: &Path) -> io::Result<Self> {
        Self::open(CWD, path.as_os_str(), path.into(), OFlags::empty())
    }

    pub(super) fn name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }

    fn open(parent: BorrowedFd, name: &OsStr, path: PathBuf, flags: OFlags) -> io::Result<Self> {
        let handle = File::from(openat(
            parent,
            name,
            flags | OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        )?);
        Ok(Self { path, metadata: handle.metadata()?, handle })
    }
}

pub(super) enum Step {
    Found(Entry),
    /// All of this directory has been seen.
    Left(Entry),
}

pub(super) struct Walk {
    /// The directories that have been entered, each with its remaining names, last first.
    levels: Vec<(Entry, Vec<OsString>)>,
}

impl Walk {
    pub(super) async fn new(root: Entry) -> io::Result<Self> {
        let mut walk = Self { levels: Vec::new() };
        walk.enter(root).await?;
        Ok(walk)
    }

    /// Makes the entries of a directory that was just found come next.
    pub(super) async fn enter(&mut self, directory: Entry) -> io::Result<()> {
        if directory.path.as_os_str().len() > MAX_PATH {
            let cause = format!("it holds a directory whose path has more than {MAX_PATH} bytes");
            return Err(io::Error::new(ErrorKind::InvalidFilename, cause));
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut names = Vec::new();
        for entry in Dir::new(openat(&directory.handle, c".", flags, Mode::empty())?)? {
            match entry?.file_name().to_bytes() {
                b"." | b".." => {}
                name => names.push(OsStr::from_bytes(name).to_owned()),
            }
            consume_budget().await;
        }
        names.sort_unstable_by(|a, b| b.cmp(a));
        self.levels.push((directory, names));
        Ok(())
    }

    /// The last step leaves the root. Entries that have vanished are passed over.
    pub(super) async fn next(&mut self) -> io::Result<Option<Step>> {
        loop {
            consume_budget().await;
            let Some((directory, names)) = self.levels.last_mut() else { return Ok(None) };
            let Some(name) = names.pop() else {
                return Ok(self.levels.pop().map(|(directory, _)| Step::Left(directory)));
            };
            let path = directory.path.join(&name);
            match Entry::open(directory.handle.as_fd(), &name, path, OFlags::NOFOLLOW) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                entry => return Ok(Some(Step::Found(entry?))),
            }
        }
    }

    /// The depth of the last step's entry: 1 for the root's own entries.
    pub(super) fn depth(&self) -> usize {
        self.levels.len()
    }

    /// The last step's entry as a directory and a name, for calls such as `unlinkat`.
    pub(super) fn locate<'a>(&'a self, entry: &'a Entry) -> (BorrowedFd<'a>, &'a OsStr) {
        match self.levels.last() {
            Some((parent, _)) => (parent.handle.as_fd(), entry.name()),
            None => (CWD, entry.path.as_os_str()),
        }
    }
}

/// An absolute path without a trailing slash, which would make the kernel follow a final link.
pub(super) fn plain(path: &Path) -> io::Result<PathBuf> {
    Ok(std::path::absolute(path)?.components().collect())
}
