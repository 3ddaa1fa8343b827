//! `GET /files/download`: a whole file, a range of its bytes, or a window of its lines.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use axum::body::Body;
use axum::http::header::{
    ACCEPT_RANGES, CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, RANGE,
};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde::Deserialize;

use super::range::ByteRange;
use super::window::LineWindow;
use crate::api::{ApiError, Context, Query};
use crate::disk;

const CHUNK_BYTES: usize = 64 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct DownloadQuery {
    path: PathBuf,
    offset: Option<NonZeroU64>,
    limit: Option<NonZeroU64>,
}

pub(super) async fn download(
    Query(DownloadQuery { path, offset, limit }): Query<DownloadQuery>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let range = headers.get(RANGE).map(ByteRange::parse).transpose()?;
    let by_line = offset.is_some() || limit.is_some();
    if by_line && range.is_some() {
        return Err(ApiError::invalid("offset and limit cannot be combined with Range"));
    }

    let action = format!("read {}", path.display());
    let (file, metadata) = disk::open_regular(&path).cannot(&action)?;
    if by_line {
        return Ok(lines(file, LineWindow::new(offset, limit)));
    }
    match range {
        Some(range) => part(file, &path, metadata.len(), range),
        None => whole(file, &path, metadata.len()),
    }
    .cannot(&action)
}

fn whole(mut file: File, path: &Path, size: u64) -> io::Result<Response> {
    // Files in /proc and /sys misstate their size, so trust the first chunk over the metadata.
    let head = read_chunk(&mut file)?;
    if head.len() < CHUNK_BYTES {
        return Ok(attachment(path, Body::from(head)));
    }
    let content = io::Cursor::new(head).chain(file);
    if size < CHUNK_BYTES as u64 {
        return Ok(attachment(path, body(content)));
    }
    let length = [(CONTENT_LENGTH, size)];
    Ok((length, attachment(path, body(content.take(size)))).into_response())
}

fn part(mut file: File, path: &Path, size: u64, range: ByteRange) -> io::Result<Response> {
    let Some(bytes) = range.within(size) else {
        let message = format!("the range lies outside the file's {size} bytes");
        let error =
            ApiError::new(StatusCode::RANGE_NOT_SATISFIABLE, "RANGE_NOT_SATISFIABLE", message);
        return Ok(([(CONTENT_RANGE, format!("bytes */{size}"))], error).into_response());
    };
    file.seek(SeekFrom::Start(bytes.start))?;
    let length = bytes.end - bytes.start;
    let headers = [
        (CONTENT_RANGE, format!("bytes {}-{}/{size}", bytes.start, bytes.end - 1)),
        (CONTENT_LENGTH, length.to_string()),
    ];
    let content = attachment(path, body(file.take(length)));
    Ok((StatusCode::PARTIAL_CONTENT, headers, content).into_response())
}

fn lines(mut file: File, mut window: LineWindow) -> Response {
    let content = body_from(move || {
        if window.is_complete() {
            return Ok(None);
        }
        let chunk = read_chunk(&mut file)?;
        Ok((!chunk.is_empty()).then(|| window.select(&chunk)))
    });
    ([(CONTENT_TYPE, "text/plain; charset=utf-8")], content).into_response()
}

fn attachment(path: &Path, content: Body) -> Response {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
    let name = percent_encode(path.file_name().unwrap_or_default().as_encoded_bytes(), ESCAPED);
    let disposition = format!("attachment; filename=\"{name}\"; filename*=UTF-8''{name}");
    let headers = [
        (CONTENT_TYPE, "application/octet-stream"),
        (ACCEPT_RANGES, "bytes"),
        (CONTENT_DISPOSITION, &disposition),
    ];
    (headers, content).into_response()
}

fn body(mut content: impl Read + Send + 'static) -> Body {
    body_from(move || Ok(Some(read_chunk(&mut content)?).filter(|chunk| !chunk.is_empty())))
}

/// Calls `next` whenever the client has room, until it returns `None`.
fn body_from(next: impl FnMut() -> io::Result<Option<Vec<u8>>> + Send + 'static) -> Body {
    Body::from_stream(stream::try_unfold(next, |mut next| async move {
        // A file is always ready, so without this the task would never yield.
        tokio::task::coop::consume_budget().await;
        io::Result::Ok(next()?.map(|chunk| (chunk, next)))
    }))
}

/// A short chunk is the last one.
fn read_chunk(content: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    content.take(CHUNK_BYTES as u64).read_to_end(&mut chunk)?;
    Ok(chunk)
}
