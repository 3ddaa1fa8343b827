//! Replies that the gateway writes itself.

use std::time::Duration;

use bytes::Bytes;
use http::header::{
    ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, LOCATION, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderValue, Method, Response, StatusCode};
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

/// Sends a browser from `/{id}/{port}` to `/{id}/{port}/`, where relative links stay on the route.
pub(crate) fn add_slash(prefix: &[u8], query: &[u8]) -> Result<Response<Bytes>, Refusal> {
    let location = HeaderValue::from_bytes(&[prefix, b"/", query].concat());
    let location = location.map_err(|_| Refusal::InvalidRequest)?;
    let mut response = text(StatusCode::TEMPORARY_REDIRECT, "");
    response.headers_mut().insert(LOCATION, location);
    Ok(response)
}

pub(crate) fn accepts_html(request: &RequestHeader) -> bool {
    (request.headers.get_all(ACCEPT).iter())
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split([',', ';']))
        .any(|item| item.trim().eq_ignore_ascii_case("text/html"))
}

/// Whether a browser is loading a page. Other clients may not follow a redirect.
pub(crate) fn is_navigation(request: &RequestHeader) -> bool {
    if request.method != Method::GET || request.headers.contains_key(UPGRADE) {
        return false;
    }
    match request.headers.get("sec-fetch-mode") {
        Some(mode) => mode == "navigate",
        // Browsers send that header only to HTTPS and loopback.
        None => accepts_html(request),
    }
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
