//! Chromium's DevTools server, known by its paths on whichever port.
//!
//! It refuses any `Host` but an address or `localhost`, and any WebSocket that has an `Origin`. The
//! gateway has made both checks by its own rules, so it presents a request that passes them.

use bytes::Bytes;
use http::StatusCode;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use pingora_http::ResponseHeader;
use serde_json::Value;

use crate::outside::Outside;

const LISTING_LIMIT: u64 = 4 * 1024 * 1024;

pub(crate) fn is_path(path: &str) -> bool {
    let Some(rest) = path.strip_prefix("/json") else { return path.starts_with("/devtools/") };
    matches!(rest.trim_end_matches('/'), "" | "/list" | "/version" | "/new" | "/protocol")
        || rest.starts_with("/activate/")
        || rest.starts_with("/close/")
}

/// Whether a reply may list targets, and is small enough to be read whole.
pub(crate) fn is_listing(path: &str, reply: &ResponseHeader, length: Option<u64>) -> bool {
    let kind = reply.headers.get(CONTENT_TYPE);
    path.starts_with("/json")
        && is_path(path)
        && reply.status == StatusCode::OK
        && kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/json"))
        && !reply.headers.contains_key(CONTENT_ENCODING)
        && length.is_some_and(|length| (1..=LISTING_LIMIT).contains(&length))
}

/// Makes the URLs of a listing lead back through the gateway. Any other body is left as it is.
pub(crate) fn relocate(body: Bytes, outside: &Outside) -> Bytes {
    let Ok(mut listing) = serde_json::from_slice(&body) else { return body };
    let targets = match &mut listing {
        Value::Array(targets) => targets.as_mut_slice(),
        target => std::slice::from_mut(target),
    };
    match targets.iter_mut().filter_map(|target| relocate_target(target, outside)).count() {
        0 => body,
        _ => format!("{listing:#}\n").into(),
    }
}

fn relocate_target(target: &mut Value, outside: &Outside) -> Option<()> {
    let url = target.get_mut("webSocketDebuggerUrl")?;
    let (_, path) = url.as_str()?.strip_prefix("ws://")?.split_once('/')?;
    let (scheme, prefix) = (if outside.secure { "wss" } else { "ws" }, outside.prefix());
    let socket = format!("{}{prefix}/{path}", outside.host());
    let is_chromium = path.starts_with("devtools/");
    *url = format!("{scheme}://{socket}").into();

    // Chromium names a copy of its front end on the web, which must not be handed a link. It
    // serves the same one itself.
    if is_chromium && let Some(front_end) = target.get_mut("devtoolsFrontendUrl") {
        *front_end = format!("{prefix}/devtools/inspector.html?{scheme}={socket}").into();
    }
    Some(())
}
