//! `POST /files/replace`: replacing every occurrence of a text, in files of any size.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;

use axum::response::{IntoResponse, Response};
use memchr::memmem::Finder;
use serde::{Deserialize, Serialize};
use tokio::task::coop::consume_budget;

use super::attributes::Attributes;
use super::staged::Staged;
use crate::api::{ApiError, Context, Json, Query};
use crate::{chunk, disk};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ReplaceQuery {
    #[serde(default)]
    verbose: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Replacement {
    old: String,
    new: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Replaced {
    replaced_count: u64,
}

pub(super) async fn replace(
    Query(ReplaceQuery { verbose }): Query<ReplaceQuery>,
    Json(request): Json<BTreeMap<String, Replacement>>,
) -> Result<Response, ApiError> {
    if let Some((path, _)) = request.iter().find(|(_, replacement)| replacement.old.is_empty()) {
        return Err(ApiError::invalid(format!("the text to replace in {path} is empty")));
    }
    let mut counts = BTreeMap::new();
    for (path, replacement) in request {
        let count = rewrite(path.as_ref(), &replacement).await;
        let replaced_count = count.cannot(format_args!("replace text in {path}"))?;
        counts.insert(path, Replaced { replaced_count });
    }
    Ok(if verbose { axum::Json(counts).into_response() } else { ().into_response() })
}

/// A file without the text is left untouched.
async fn rewrite(path: &Path, Replacement { old, new }: &Replacement) -> io::Result<u64> {
    let (source, _) = disk::open_regular(path)?;
    let mut staged = Staged::create(path, Attributes::default())?;
    let finder = Finder::new(old);
    let mut unsearched = Vec::new();
    let mut output = Vec::new();
    let mut count = 0;
    let stride = chunk::SIZE.max(old.len()) as u64;

    while (&source).take(stride).read_to_end(&mut unsearched)? > 0 {
        let mut rest = &unsearched[..];
        while let Some(at) = finder.find(rest) {
            output.extend_from_slice(&rest[..at]);
            output.extend_from_slice(new.as_bytes());
            rest = &rest[at + old.len()..];
            count += 1;
            if output.len() >= chunk::SIZE {
                flush(&mut output, &mut staged).await?;
            }
        }
        // The last bytes may be the start of an occurrence that the next read completes.
        let (clear, doubtful) = rest.split_at(rest.len().saturating_sub(old.len() - 1));
        output.extend_from_slice(clear);
        unsearched.drain(..unsearched.len() - doubtful.len());
        flush(&mut output, &mut staged).await?;
    }
    if count > 0 {
        staged.write(&unsearched)?;
        staged.commit()?;
    }
    Ok(count)
}

async fn flush(output: &mut Vec<u8>, to: &mut Staged) -> io::Result<()> {
    to.write(output)?;
    output.clear();
    consume_budget().await;
    Ok(())
}
