//! Describing files: by name, by directory, or by pattern.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::{Deserialize, Serialize};

use super::walk::{Entry, Step, Walk, plain};
use crate::accounts::{self, Group, User};
use crate::api::{ApiError, Context, Query};

const BATCH_BYTES: usize = 32 << 10;
/// A single match cannot yield to other requests, so its cost is bounded beforehand.
const MAX_PATTERN: usize = 1 << 10;
const MAX_ALTERNATIVES: usize = 256;
/// The start of the last day that RFC 3339 can spell.
const LAST_DAY: Duration = Duration::from_secs(253_402_214_400);

#[derive(Serialize)]
pub(super) struct FileInfo {
    path: String,
    r#type: &'static str,
    size: u64,
    modified_at: String,
    created_at: String,
    owner: String,
    group: String,
    /// Octal digits, written as a decimal number.
    mode: u32,
}

pub(super) async fn info(
    Query(query): Query<Vec<(String, String)>>,
) -> Result<axum::Json<BTreeMap<String, FileInfo>>, ApiError> {
    let names = Names::load();
    let describe = |path: String| {
        let entry = plain(path.as_ref()).and_then(|path| Entry::at(&path));
        let info = names.describe(&entry.cannot(format_args!("inspect {path}"))?);
        Ok((path, info))
    };
    super::paths(query)?.into_iter().map(describe).collect::<Result<_, _>>().map(axum::Json)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ListQuery {
    path: PathBuf,
    depth: Option<usize>,
}

pub(super) async fn list(Query(query): Query<ListQuery>) -> Result<Response, ApiError> {
    let action = format!("list {}", query.path.display());
    let root = plain(&query.path).and_then(|path| Entry::at(&path)).cannot(&action)?;
    if root.metadata.is_symlink() {
        return Err(ApiError::invalid(format!("cannot {action}: it is a symbolic link")));
    }
    Listing::reply(root, query.depth.unwrap_or(1), Box::new(|_| true)).await.cannot(&action)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SearchQuery {
    path: PathBuf,
    pattern: Option<String>,
}

/// A pattern with a slash is matched against the path below the root, any other against the name.
pub(super) async fn search(Query(query): Query<SearchQuery>) -> Result<Response, ApiError> {
    let pattern = query.pattern.filter(|pattern| !pattern.is_empty()).unwrap_or("**".into());
    check_pattern(&pattern)
        .map_err(|cause| ApiError::invalid(format!("pattern {pattern:?}: {cause}")))?;
    let action = format!("search {}", query.path.display());
    let root = plain(&query.path).and_then(|path| Entry::behind_links(&path)).cannot(&action)?;

    let base = if pattern.starts_with('/') { PathBuf::new() } else { root.path.clone() };
    let matches = move |entry: &Entry| {
        let subject = match pattern.contains('/') {
            true => entry.path.strip_prefix(&base).map_or(entry.name(), Path::as_os_str),
            false => entry.name(),
        };
        !entry.metadata.is_dir() && fast_glob::glob_match(&pattern, subject.as_encoded_bytes())
    };
    Listing::reply(root, usize::MAX, Box::new(matches)).await.cannot(&action)
}

fn check_pattern(pattern: &str) -> Result<(), String> {
    if pattern.len() > MAX_PATTERN {
        return Err(format!("it has more than {MAX_PATTERN} bytes"));
    }
    fast_glob::validate(pattern).map_err(|cause| cause.to_string())?;
    // Exact for groups side by side, and an estimate for nested ones.
    let choices = pattern.split(['{', '}']).skip(1).map(|part| part.split(',').count());
    if choices.fold(1, usize::saturating_mul) > MAX_ALTERNATIVES {
        return Err(format!("its braces give more than {MAX_ALTERNATIVES} combinations"));
    }
    Ok(())
}

type Filter = Box<dyn Fn(&Entry) -> bool + Send>;

/// A JSON array that is written as the walk goes.
struct Listing {
    walk: Walk,
    depth: usize,
    wanted: Filter,
    names: Names,
    is_empty: bool,
}

impl Listing {
    async fn reply(root: Entry, depth: usize, wanted: Filter) -> io::Result<Response> {
        let walk = Walk::new(root).await?;
        let listing = Self { walk, depth, wanted, names: Names::load(), is_empty: true };
        let batches = stream::try_unfold(Some(listing), async |listing| {
            let Some(mut listing) = listing else { return io::Result::Ok(None) };
            let mut batch = Vec::new();
            let more = listing.fill(&mut batch).await?;
            Ok(Some((batch, more.then_some(listing))))
        });
        Ok(([(CONTENT_TYPE, "application/json")], Body::from_stream(batches)).into_response())
    }

    /// Returns whether there is more to come.
    async fn fill(&mut self, batch: &mut Vec<u8>) -> io::Result<bool> {
        while batch.len() < BATCH_BYTES {
            match self.step(batch).await {
                Ok(true) => {}
                Ok(false) => {
                    batch.extend(if self.is_empty { "[]" } else { "]" }.bytes());
                    return Ok(false);
                }
                // As with find, what may not be read is left out. Any other failure cuts the reply
                // short, so that it cannot pass for a whole one.
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::PermissionDenied | ErrorKind::NotFound
                    ) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    async fn step(&mut self, batch: &mut Vec<u8>) -> io::Result<bool> {
        let entry = match self.walk.next().await? {
            Some(Step::Found(entry)) if self.depth > 0 => entry,
            Some(Step::Left(_)) => return Ok(true),
            _ => return Ok(false),
        };
        if (self.wanted)(&entry) {
            batch.push(if self.is_empty { b'[' } else { b',' });
            serde_json::to_writer(&mut *batch, &self.names.describe(&entry))?;
            self.is_empty = false;
        }
        if entry.metadata.is_dir() && self.walk.depth() < self.depth {
            self.walk.enter(entry).await?;
        }
        Ok(true)
    }
}

/// An id that has no name stands for itself.
struct Names {
    users: Vec<User>,
    groups: Vec<Group>,
}

impl Names {
    fn load() -> Self {
        Self {
            users: accounts::users().unwrap_or_default(),
            groups: accounts::groups().unwrap_or_default(),
        }
    }

    fn describe(&self, Entry { path, metadata, .. }: &Entry) -> FileInfo {
        let uid = metadata.uid();
        let gid = metadata.gid();
        let user = self.users.iter().find(|user| user.uid.as_raw() == uid);
        let group = self.groups.iter().find(|group| group.gid.as_raw() == gid);
        let modified = metadata.modified().unwrap_or(UNIX_EPOCH);
        FileInfo {
            path: path.to_string_lossy().into_owned(),
            r#type: kind(metadata),
            size: metadata.len(),
            modified_at: rfc3339(modified),
            created_at: rfc3339(metadata.created().unwrap_or(modified)),
            owner: user.map_or_else(|| uid.to_string(), |user| user.name.clone()),
            group: group.map_or_else(|| gid.to_string(), |group| group.name.clone()),
            mode: [9, 6, 3, 0]
                .iter()
                .fold(0, |digits, at| digits * 10 + (metadata.mode() >> at & 7)),
        }
    }
}

fn kind(metadata: &Metadata) -> &'static str {
    match metadata.file_type() {
        kind if kind.is_file() => "file",
        kind if kind.is_dir() => "directory",
        kind if kind.is_symlink() => "symlink",
        _ => "other",
    }
}

/// A file can be given any time, but the formatter takes only the years from 1970 to 9999.
fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time.clamp(UNIX_EPOCH, UNIX_EPOCH + LAST_DAY)).to_string()
}
