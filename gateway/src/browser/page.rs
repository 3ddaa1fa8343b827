//! The pages that the gateway writes for people.

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, RETRY_AFTER, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Response, StatusCode};

use crate::protocol::{Rejection, reply};

/// What a client is told of a rejection: a page if it is a browser, and otherwise JSON.
pub(crate) fn error(rejection: &Rejection, as_page: bool) -> Response<Bytes> {
    let (status, code) = rejection.status_and_code();
    let message = rejection.to_string();
    let mut response = if as_page {
        let message = escape(&message);
        let content =
            format!("<p>{message}</p>\n<p><small>Sandgate: <code>{code}</code></small></p>");
        new(status, &status.to_string(), &content)
    } else {
        let body = serde_json::json!({ "code": code, "message": message });
        reply::new(status, "application/json", body.to_string())
    };

    let headers = response.headers_mut();
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if matches!(rejection, Rejection::Starting | Rejection::Busy(_)) {
        headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

/// `title` is text. `content` is HTML, so all text in it must have been through [`escape`].
pub(crate) fn new(status: StatusCode, title: &str, content: &str) -> Response<Bytes> {
    let title = escape(title);
    let page = format!(
        r#"<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark">
<title>{title}</title>
<body style="font: 1rem/1.5 system-ui, sans-serif; max-width: 36rem; margin: 4rem auto; padding: 1rem; overflow-wrap: anywhere">
<h1>{title}</h1>
{content}
"#
    );
    let mut response = reply::new(status, "text/html; charset=utf-8", page);
    let headers = response.headers_mut();
    let policy = "default-src 'none'; style-src 'unsafe-inline'";
    headers.insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static(policy));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub(crate) fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '&' => escaped.push_str("&amp;"),
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            '"' => escaped.push_str("&quot;"),
            '\'' => escaped.push_str("&#39;"),
            other => escaped.push(other),
        }
    }
    escaped
}
