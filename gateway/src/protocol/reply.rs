//! Replies that the gateway writes itself.

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, LOCATION, REFERRER_POLICY};
use http::{HeaderValue, Response, StatusCode};

use super::Rejection;

pub(crate) fn new(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<Bytes>,
) -> Response<Bytes> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    let content_type = HeaderValue::from_static(content_type);
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

pub(crate) fn text(status: StatusCode, body: &'static str) -> Response<Bytes> {
    new(status, "text/plain; charset=utf-8", body)
}

/// Either URL may be signed, so the redirect must be neither cached nor sent as a `Referer`.
pub(crate) fn redirect(location: String) -> Result<Response<Bytes>, Rejection> {
    let location = HeaderValue::try_from(location).map_err(|_| Rejection::InvalidRequest)?;
    let mut response = text(StatusCode::TEMPORARY_REDIRECT, "");
    let headers = response.headers_mut();
    headers.insert(LOCATION, location);
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(REFERRER_POLICY, HeaderValue::from_static("no-referrer"));
    Ok(response)
}
