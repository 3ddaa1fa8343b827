//! Replies that the gateway writes itself.

use std::time::Duration;

use bytes::Bytes;
use http::header::{
    CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, LOCATION, REFERRER_POLICY,
    TRANSFER_ENCODING,
};
use http::{HeaderValue, Response, StatusCode};
use pingora_core::Result;
use pingora_http::{RequestHeader, ResponseHeader};
use pingora_proxy::Session;
use tokio::time::timeout;

use crate::refusal::Refusal;

/// An unwanted body is read to keep the connection, if that costs less than a new connection.
const DISCARD_LIMIT: usize = 64 * 1024;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(1);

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

/// Either address may have a link in it, so the redirect is neither stored nor referred to.
pub(crate) fn redirect(location: String) -> Result<Response<Bytes>, Refusal> {
    let location = HeaderValue::try_from(location).map_err(|_| Refusal::InvalidRequest)?;
    let mut response = text(StatusCode::TEMPORARY_REDIRECT, "");
    let headers = response.headers_mut();
    headers.insert(LOCATION, location);
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(REFERRER_POLICY, HeaderValue::from_static("no-referrer"));
    Ok(response)
}

pub(crate) fn declared_length(request: &RequestHeader) -> Option<usize> {
    let length = request.headers.get(CONTENT_LENGTH)?;
    length.to_str().ok()?.parse().ok()
}

/// Writes `response`. The connection stays usable only if the request was read to its end.
pub(crate) async fn send(session: &mut Session, response: Response<Bytes>) -> Result<()> {
    if session.get_keepalive().is_some() && !discard_body(session).await {
        session.set_keepalive(None);
    }
    let (head, body) = response.into_parts();
    let mut head = ResponseHeader::from(head);
    head.remove_header(&TRANSFER_ENCODING);
    if head.status != StatusCode::NO_CONTENT {
        head.set_content_length(body.len())?;
    }
    session.write_response_header(Box::new(head), false).await?;
    session.write_response_body(Some(body), true).await?;
    session.finish_body().await
}

async fn discard_body(session: &mut Session) -> bool {
    if session.is_body_done() {
        return true;
    }
    let request = session.req_header();
    let is_small = declared_length(request).is_some_and(|length| length <= DISCARD_LIMIT);
    // A client that waits for `100 Continue` is not going to send its body.
    if !is_small || request.headers.contains_key(EXPECT) {
        return false;
    }
    let discarded = timeout(DISCARD_TIMEOUT, session.drain_request_body()).await;
    matches!(discarded, Ok(Ok(())))
}
