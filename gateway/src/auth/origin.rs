//! What a browser says about a request: whether it loads a page, and which page sent it.

use http::header::{ACCEPT, ORIGIN, REFERER, UPGRADE};
use http::{HeaderName, HeaderValue, Method};
use pingora_http::RequestHeader;

use crate::routing::ExternalUrl;

pub(crate) fn accepts_html(request: &RequestHeader) -> bool {
    (request.headers.get_all(ACCEPT).iter())
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split([',', ';']))
        .any(|item| item.trim().eq_ignore_ascii_case("text/html"))
}

/// Whether a browser sent the request. Old ones send no `Sec-Fetch-Site`, but ask for pages as HTML.
pub(crate) fn is_browser(request: &RequestHeader) -> bool {
    request.headers.contains_key("sec-fetch-site") || accepts_html(request)
}

/// Whether a browser is loading a page. Other clients may not follow a redirect.
pub(crate) fn is_navigation(request: &RequestHeader) -> bool {
    static MODE: HeaderName = HeaderName::from_static("sec-fetch-mode");
    let wants_page = match request.headers.get(&MODE) {
        Some(mode) => mode == "navigate",
        // Browsers send that header only to HTTPS and loopback.
        None => accepts_html(request),
    };
    wants_page && request.method == Method::GET && !request.headers.contains_key(UPGRADE)
}

/// Whether that page is a tab's own, and not in a frame.
pub(crate) fn is_top_navigation(request: &RequestHeader) -> bool {
    is_navigation(request)
        && request.headers.get("sec-fetch-dest").is_none_or(|it| it == "document")
}

pub(crate) fn is_websocket(request: &RequestHeader) -> bool {
    let names_it = |value: &HeaderValue| value.as_bytes().eq_ignore_ascii_case(b"websocket");
    request.headers.get(UPGRADE).is_some_and(names_it) && request.method == Method::GET
}

/// Whether a page of another origin sent the request, other than by leading its visitor there.
///
/// `SameSite` cannot tell: under most domains, every sandbox is the same site.
pub(crate) fn is_cross_origin(request: &RequestHeader, external: &ExternalUrl) -> bool {
    let headers = &request.headers;
    let site = headers.get("sec-fetch-site");
    if let Some(origin) = headers.get(ORIGIN) {
        // A page that sends no referrers posts even its own forms from `null`.
        let is_own_form = origin == "null" && site.is_some_and(|site| site == "same-origin");
        return !(external.is_own(origin) || is_own_form);
    }
    let is_foreign = match site {
        Some(site) => site != "same-origin" && site != "none",
        None => headers.get(REFERER).is_some_and(|referer| !external.is_own(referer)),
    };
    is_foreign && !is_top_navigation(request)
}
