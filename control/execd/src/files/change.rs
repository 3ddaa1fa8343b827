//! Setting attributes, and making directories that have them.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tokio::task::coop::consume_budget;

use super::attributes::Attributes;
use super::staged::create_directories;
use super::walk::plain;
use crate::api::{ApiError, Context, Json};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Permission {
    mode: Option<u32>,
    owner: Option<String>,
    group: Option<String>,
}

type Request = BTreeMap<PathBuf, Permission>;

pub(super) async fn permissions(Json(request): Json<Request>) -> Result<(), ApiError> {
    for_each(request, "set the permissions of", |path, attributes| attributes.apply(path)).await
}

/// As with `mkdir -p`, a directory that exists is left as it is. Clients always send a mode.
pub(super) async fn make_directories(Json(request): Json<Request>) -> Result<(), ApiError> {
    for_each(request, "make the directory", |path, attributes| {
        let path = plain(path)?;
        if path.is_dir() {
            return Ok(());
        }
        create_directories(&path, attributes)?;
        attributes.apply(&path)
    })
    .await
}

/// Nothing is changed until every mode and name has been understood.
async fn for_each(
    request: Request,
    verb: &str,
    change: fn(&Path, Attributes) -> io::Result<()>,
) -> Result<(), ApiError> {
    let mut changes = Vec::new();
    for (path, Permission { mode, owner, group }) in request {
        changes.push((path, Attributes::resolve(mode, owner.as_deref(), group.as_deref())?));
        consume_budget().await;
    }
    for (path, attributes) in changes {
        change(&path, attributes).cannot(format_args!("{verb} {}", path.display()))?;
        consume_budget().await;
    }
    Ok(())
}
