//! `POST /files/upload`: pairs of multipart parts, `metadata` and then `file`.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::body::{Body, BodyDataStream};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use futures_util::StreamExt;
use multer::{Constraints, Field, Multipart, SizeLimit};
use serde::Deserialize;

use super::attributes::Attributes;
use super::staged::Staged;
use crate::api::{ApiError, Context, parse_json};

const MAX_METADATA: u64 = 64 << 10;
/// Well above the most that the server reads from a connection at once.
const MAX_UNPARSED: usize = 2 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Metadata {
    path: PathBuf,
    mode: Option<u32>,
    owner: Option<String>,
    group: Option<String>,
}

pub(super) async fn upload(headers: HeaderMap, body: Body) -> Result<(), ApiError> {
    let mut body = body.into_data_stream();
    let stored = store_all(&headers, &mut body).await;
    // Clients read no reply until they have sent everything. Closing on them early would turn the
    // error's message into a connection reset.
    while let Some(Ok(_)) = body.next().await {}
    stored
}

async fn store_all(headers: &HeaderMap, body: &mut BodyDataStream) -> Result<(), ApiError> {
    let boundary = headers
        .get(CONTENT_TYPE)
        .and_then(|value| multer::parse_boundary(value.to_str().ok()?).ok())
        .ok_or_else(|| {
            ApiError::invalid("Content-Type must be multipart/form-data, with a boundary")
        })?;

    // multer buffers without limit while it seeks the first boundary or the end of a part's
    // headers. So count the bytes that go in, and reset the count whenever content comes out.
    let unparsed = AtomicUsize::new(0);
    let body = body.map(|chunk| {
        let chunk = chunk.map_err(io::Error::other)?;
        if unparsed.fetch_add(chunk.len(), Relaxed) > MAX_UNPARSED {
            return Err(io::Error::other("a boundary or the end of a part's headers is missing"));
        }
        Ok(chunk)
    });
    let limits = SizeLimit::new().for_field("metadata", MAX_METADATA);
    let mut parts =
        Multipart::with_constraints(body, boundary, Constraints::new().size_limit(limits));

    let mut stored_any = false;
    while let Some(metadata) = next_part(&mut parts, "metadata").await? {
        let metadata = parse_json("metadata", &metadata.bytes().await?)?;
        let content = next_part(&mut parts, "file").await?;
        let content =
            content.ok_or_else(|| ApiError::invalid("the last metadata has no file part"))?;
        store(metadata, content, &unparsed).await?;
        stored_any = true;
    }
    if !stored_any {
        return Err(ApiError::invalid("the upload has no metadata and file parts"));
    }
    Ok(())
}

async fn next_part<'a>(
    parts: &mut Multipart<'a>,
    name: &str,
) -> Result<Option<Field<'a>>, ApiError> {
    match parts.next_field().await? {
        Some(part) if part.name() != Some(name) => Err(ApiError::invalid(format!(
            "expected a part named {name:?}, not {:?}",
            part.name().unwrap_or_default()
        ))),
        part => Ok(part),
    }
}

async fn store(
    metadata: Metadata,
    mut content: Field<'_>,
    unparsed: &AtomicUsize,
) -> Result<(), ApiError> {
    let Metadata { path, mode, owner, group } = metadata;
    if let [] | [.., b'/'] = path.as_os_str().as_encoded_bytes() {
        return Err(ApiError::invalid(format!("path {path:?} does not name a file")));
    }
    let attributes = Attributes::resolve(mode, owner.as_deref(), group.as_deref())?;

    let action = format!("write {}", path.display());
    let mut file = Staged::create(&path, attributes).cannot(&action)?;
    while let Some(chunk) = content.chunk().await? {
        unparsed.store(0, Relaxed);
        file.write(&chunk).cannot(&action)?;
    }
    file.commit().cannot(&action)
}

impl From<multer::Error> for ApiError {
    fn from(error: multer::Error) -> Self {
        let cause = match error {
            multer::Error::StreamReadFailed(cause) => cause.to_string(),
            error => error.to_string(),
        };
        Self::invalid(format!("invalid multipart body: {cause}"))
    }
}
