//! Walking a tar that may be hostile.

use std::{
    cell::Cell,
    io::{self, Read},
    path::{Component, Path, PathBuf},
};

use rustix::io::Errno;
use tar::{Archive, Entry};

use super::budget::Budget;
use crate::model::Error;

/// The limit on all that precedes an entry's contents, which the tar library keeps in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const OUTSIDE: &str = "it leads outside the image's root";

/// `tar` must be metered by `budget`, which is charged here for the entries and their holes.
pub(crate) fn each_entry(
    tar: impl Read,
    budget: &Budget,
    mut visit: impl FnMut(&mut Entry<Limited<&mut dyn Read>>) -> io::Result<()>,
) -> Result<(), Error> {
    let mut tar = tar;
    let header_limit = Cell::new(MAX_HEADER_BYTES);
    let mut archive =
        Archive::new(Limited { inner: &mut tar as &mut dyn Read, left: &header_limit });
    // The library's message may quote any bytes of the file.
    let malformed = |_| match header_limit.get() {
        0 => Error::Bad("it is not a valid tar: a header is too large".into()),
        _ => Error::Bad("it is not a valid tar".into()),
    };
    for entry in archive.entries().map_err(malformed)? {
        let mut entry = entry.map_err(malformed)?;
        header_limit.set(u64::MAX);
        budget.add_file()?;
        budget.expect(entry.size())?;
        if entry.header().entry_type().is_gnu_sparse() {
            budget.add_bytes(entry.size())?;
        }
        let path = entry.path().map_err(malformed)?.into_owned();
        (visit(&mut entry).and_then(|()| io::copy(&mut entry, &mut io::sink())))
            .map_err(|cause| classify_error(&path, cause))?;
        header_limit.set(MAX_HEADER_BYTES);
    }
    Ok(())
}

pub(crate) struct Limited<'a, R> {
    inner: R,
    left: &'a Cell<u64>,
}

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.left.set(self.left.get().saturating_sub(count as u64));
        if self.left.get() == 0 { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(count) }
    }
}

/// Some builders write absolute names, and mean the image's root.
pub(crate) fn below_root(path: &Path) -> io::Result<PathBuf> {
    let names = path.components().filter_map(|part| match part {
        Component::Normal(name) => Some(Ok(name)),
        Component::ParentDir => Some(Err(io::Error::other(OUTSIDE))),
        _ => None,
    });
    names.collect()
}

/// Tells a failure of the node, such as a full disk, from a fault of the image.
pub(crate) fn classify_error(path: &Path, cause: io::Error) -> Error {
    match Errno::from_io_error(&cause) {
        Some(
            Errno::NOSPC
            | Errno::DQUOT
            | Errno::IO
            | Errno::ROFS
            | Errno::MFILE
            | Errno::NFILE
            | Errno::NOMEM
            | Errno::PERM,
        ) => Error::Store(cause),
        Some(Errno::XDEV) => Error::Bad(format!("entry {path:?}: {OUTSIDE}")),
        _ => Error::Bad(format!("entry {path:?}: {cause}")),
    }
}
