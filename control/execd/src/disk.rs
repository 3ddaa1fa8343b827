//! Reading files that the sandbox controls, from the thread that also serves and reaps.
//!
//! With no thread pool, file I/O is done in place and in short steps. That is sound only for
//! regular files: a FIFO or a device could block for ever.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::libc::{O_NOCTTY, O_NONBLOCK};

const MAX_TEXT: u64 = 4 << 20;

pub(crate) fn open_regular(path: &Path) -> io::Result<(File, Metadata)> {
    let file = File::options().read(true).custom_flags(O_NONBLOCK | O_NOCTTY).open(path)?;
    let metadata = file.metadata()?;
    require_regular(&metadata)?;
    Ok((file, metadata))
}

pub(crate) fn require_regular(metadata: &Metadata) -> io::Result<()> {
    if metadata.is_dir() {
        return Err(ErrorKind::IsADirectory.into());
    }
    if !metadata.is_file() {
        return Err(io::Error::new(ErrorKind::InvalidInput, "not a regular file"));
    }
    Ok(())
}

/// Reads a file of settings. One that does not exist is empty.
pub(crate) fn read_settings(path: &Path) -> io::Result<String> {
    let file = match open_regular(path) {
        Ok((file, _)) => file,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(String::new()),
        Err(error) => return Err(error),
    };
    let mut text = Vec::new();
    if file.take(MAX_TEXT + 1).read_to_end(&mut text)? as u64 > MAX_TEXT {
        return Err(ErrorKind::FileTooLarge.into());
    }
    Ok(String::from_utf8_lossy(&text).into_owned())
}
