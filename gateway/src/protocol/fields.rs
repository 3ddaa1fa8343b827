//! Header fields that mean something to the gateway.

use http::header::{CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName};

/// Of a request, and of a gRPC response.
pub(crate) const MAX_HEAD_SIZE: usize = 64 * 1024;
const MAX_CONNECTION_OPTIONS: usize = 256;

/// A header of OpenSandbox's protocol.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub(crate) name: &'static HeaderName,
    /// As OpenSandbox writes it, for endpoints and messages.
    pub(crate) spelling: &'static str,
}

macro_rules! field {
    ($name:literal, $spelling:literal) => {{
        static NAME: HeaderName = HeaderName::from_static($name);
        Field { name: &NAME, spelling: $spelling }
    }};
}

pub(crate) static INGRESS_TO: Field = field!("opensandbox-ingress-to", "OpenSandbox-Ingress-To");
pub(crate) static SECURE_ACCESS: Field =
    field!("opensandbox-secure-access", "OpenSandbox-Secure-Access");
pub(crate) static EXECD_TOKEN: Field = field!("x-execd-access-token", "X-EXECD-ACCESS-TOKEN");
pub(crate) static EGRESS_AUTH: Field = field!("opensandbox-egress-auth", "OPENSANDBOX-EGRESS-AUTH");

/// The fields of a request or response that concern only the connection on which it came.
pub(crate) fn hop_by_hop(headers: &HeaderMap) -> Vec<HeaderName> {
    let standard = headers.keys().filter(|name| match name.as_str() {
        "connection"
        | "http2-settings"
        | "keep-alive"
        | "proxy-authorization"
        | "proxy-connection"
        | "te"
        | "trailer"
        | "transfer-encoding"
        | "upgrade" => true,
        "content-length" => headers.contains_key(TRANSFER_ENCODING),
        _ => false,
    });
    // `Connection` names more, but may not take away a message's destination or its length.
    let named = (headers.get_all(CONNECTION).iter())
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b','))
        .take(MAX_CONNECTION_OPTIONS)
        .map(<[u8]>::trim_ascii)
        .filter(|option| !option.eq_ignore_ascii_case(b"keep-alive"))
        .filter_map(|option| HeaderName::from_bytes(option).ok())
        .filter(|name| name != HOST && name != CONTENT_LENGTH);
    standard.cloned().chain(named).collect()
}

pub(crate) fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}
