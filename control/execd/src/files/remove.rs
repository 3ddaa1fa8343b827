//! Deleting files and trees. What is gone already counts as deleted.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use rustix::fs::{AtFlags, unlinkat};
use tokio::task::coop::consume_budget;

use super::walk::{Entry, Step, Walk, plain};
use crate::api::{ApiError, Context, Query};

pub(super) async fn files(Query(query): Query<Vec<(String, String)>>) -> Result<(), ApiError> {
    for path in super::paths(query)? {
        unless_gone(fs::remove_file(&path)).cannot(format_args!("delete {path}"))?;
        consume_budget().await;
    }
    Ok(())
}

pub(super) async fn directories(
    Query(query): Query<Vec<(String, String)>>,
) -> Result<(), ApiError> {
    for path in super::paths(query)? {
        let removed = tree(path.as_ref()).await;
        unless_gone(removed).cannot(format_args!("delete {path}"))?;
    }
    Ok(())
}

/// As `rm -r` does it: links are not followed, and the root and `..` are refused.
pub(super) async fn tree(path: &Path) -> io::Result<()> {
    let root = Entry::at(&plain(path)?)?;
    if root.name().is_empty() {
        return Err(io::Error::new(ErrorKind::InvalidInput, "it is the root, or ends in \"..\""));
    }
    if !root.metadata.is_dir() {
        return fs::remove_file(&root.path);
    }
    let mut walk = Walk::new(root).await?;
    while let Some(step) = walk.next().await? {
        unless_gone(match step {
            Step::Found(entry) if entry.metadata.is_dir() => walk.enter(entry).await,
            Step::Found(entry) => unlink(&walk, &entry, AtFlags::empty()),
            Step::Left(entry) => unlink(&walk, &entry, AtFlags::REMOVEDIR),
        })?;
    }
    Ok(())
}

fn unlink(walk: &Walk, entry: &Entry, flags: AtFlags) -> io::Result<()> {
    let (directory, name) = walk.locate(entry);
    Ok(unlinkat(directory, name, flags)?)
}

fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
