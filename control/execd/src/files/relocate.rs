//! `POST /files/mv`: renaming, or copying where the kernel cannot rename.
//!
//! That is so between file systems, and also for a directory that came with the image.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use axum::http::StatusCode;
use rustix::fs::{
    Access, AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps, accessat,
    mknodat, openat, readlinkat, renameat_with, utimensat,
};
use rustix::io::Errno;
use serde::Deserialize;
use tokio::task::yield_now;

use super::attributes::Attributes;
use super::remove;
use super::staged::create_directories;
use super::walk::{Entry, Step, Walk, plain};
use crate::api::{ApiError, Context, Json};

/// How much is copied before other requests get a turn.
const COPY_STEP_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Move {
    src: PathBuf,
    dest: PathBuf,
}

pub(super) async fn relocate(Json(moves): Json<Vec<Move>>) -> Result<(), ApiError> {
    let is_empty = |path: &Path| path.as_os_str().is_empty();
    if moves.iter().any(|Move { src, dest }| is_empty(src) || is_empty(dest)) {
        let cause = "src and dest must not be empty; nothing was moved";
        return Err(ApiError::new(StatusCode::BAD_REQUEST, "INVALID_REQUEST_BODY", cause));
    }
    for Move { src, dest } in moves {
        let moved = move_one(&src, &dest).await;
        moved.cannot(format_args!("move {} to {}", src.display(), dest.display()))?;
        yield_now().await;
    }
    Ok(())
}

async fn move_one(source: &Path, destination: &Path) -> io::Result<()> {
    let source = plain(source)?;
    let destination = plain(destination)?;
    let entry = Entry::at(&source)?;
    if destination.symlink_metadata().is_ok() {
        return Err(Errno::EXIST.into());
    }
    refuse_nesting(&entry, &destination)?;
    let directory = destination.parent().ok_or(ErrorKind::InvalidInput)?;
    create_directories(directory, Attributes::default())?;
    match rename(&source, &destination) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {}
        renamed => return renamed,
    }

    // A source that cannot be deleted should fail the move before there are two of it.
    let origin = source.parent().ok_or(ErrorKind::InvalidInput)?;
    accessat(CWD, origin, Access::WRITE_OK, AtFlags::EACCESS)?;
    // The copy appears whole or not at all, and nobody else can reach into it meanwhile.
    let mut private = tempfile::Builder::new();
    private.prefix(".move-").permissions(Permissions::from_mode(0o700));
    let staging = private.tempdir_in(directory)?.keep();
    let draft = staging.join("draft");
    let copied = copy_tree(entry, &draft).await.and_then(|()| rename(&draft, &destination));
    let _ = remove::tree(&staging).await;
    copied?;
    remove::tree(&source).await
}

/// A rename checks this for itself, but a copy would never end.
fn refuse_nesting(source: &Entry, destination: &Path) -> io::Result<()> {
    let nearest = destination.ancestors().find_map(|path| path.canonicalize().ok());
    if source.metadata.is_dir()
        && nearest.unwrap_or_default().starts_with(source.path.canonicalize()?)
    {
        return Err(io::Error::new(ErrorKind::InvalidInput, "a directory cannot go inside itself"));
    }
    Ok(())
}

fn rename(from: &Path, to: &Path) -> io::Result<()> {
    match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // Not every file system has the flag. The caller has seen that nothing is in the way.
        Err(Errno::INVAL | Errno::NOSYS) => fs::rename(from, to),
        renamed => Ok(renamed?),
    }
}

async fn copy_tree(root: Entry, to: &Path) -> io::Result<()> {
    if !root.metadata.is_dir() {
        return copy_leaf(&root, (CWD, root.path.as_os_str()), to).await;
    }
    let skip = root.path.components().count();
    let target = |entry: &Entry| -> PathBuf {
        to.components().chain(entry.path.components().skip(skip)).collect()
    };
    fs::create_dir(to)?;
    let mut walk = Walk::new(root).await?;
    while let Some(step) = walk.next().await? {
        match step {
            Step::Found(entry) if entry.metadata.is_dir() => {
                fs::create_dir(target(&entry))?;
                walk.enter(entry).await?;
            }
            Step::Found(entry) => copy_leaf(&entry, walk.locate(&entry), &target(&entry)).await?,
            Step::Left(entry) => copy_attributes(&entry, &target(&entry))?,
        }
    }
    Ok(())
}

async fn copy_leaf(
    entry: &Entry,
    (parent, name): (BorrowedFd<'_>, &OsStr),
    to: &Path,
) -> io::Result<()> {
    match FileType::from_raw_mode(entry.metadata.mode()) {
        FileType::RegularFile => {
            let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let source = File::from(openat(parent, name, flags, Mode::empty())?);
            let mut copy = File::create_new(to)?;
            while io::copy(&mut (&source).take(COPY_STEP_BYTES), &mut copy)? == COPY_STEP_BYTES {
                yield_now().await;
            }
        }
        FileType::Symlink => {
            symlink(OsStr::from_bytes(readlinkat(parent, name, [])?.as_bytes()), to)?
        }
        special => mknodat(CWD, to, special, Mode::empty(), entry.metadata.rdev())?,
    }
    copy_attributes(entry, to)
}

fn copy_attributes(Entry { metadata, .. }: &Entry, to: &Path) -> io::Result<()> {
    // Only root may change a file's owner. A copy that stays the caller's must lose its set-id
    // bits.
    let kept_owner = lchown(to, Some(metadata.uid()), Some(metadata.gid())).is_ok();
    if !metadata.is_symlink() {
        let mode = metadata.mode() & if kept_owner { 0o7777 } else { 0o1777 };
        rustix::fs::chmod(to, Mode::from_raw_mode(mode))?;
    }
    let times = Timestamps {
        last_access: Timespec { tv_sec: metadata.atime(), tv_nsec: metadata.atime_nsec() },
        last_modification: Timespec { tv_sec: metadata.mtime(), tv_nsec: metadata.mtime_nsec() },
    };
    Ok(utimensat(CWD, to, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
