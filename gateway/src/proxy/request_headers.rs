//! What changes in a request on its way into a sandbox.

use bytes::Bytes;
use http::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, HOST, ORIGIN, REFERER, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderValue, Version};
use pingora_core::Result;
use pingora_http::RequestHeader;

use super::admitted::Admitted;
use crate::auth::{cookie, origin};
use crate::browser::devtools;
use crate::protocol::fields::hop_by_hop;
use crate::routing::signed_url;

/// Secrets that a sandbox must not learn, and claims that it must not believe.
const INTERNAL: [&str; 9] = [
    "opensandbox-ingress-to",
    "opensandbox-secure-access",
    "opensandbox-egress-auth",
    "x-execd-access-token",
    "open-sandbox-api-key",
    "x-api-key",
    "forwarded",
    "x-forwarded",
    "x-real-ip",
];
const INTERNAL_PREFIX: &str = "x-forwarded-";

pub(crate) fn has_api_key(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| matches!(name.as_str(), "open-sandbox-api-key" | "x-api-key"))
}

/// Removes everything that the client said to the gateway rather than to the sandbox.
pub(crate) fn strip_internal_headers(request: &mut RequestHeader) -> Result<()> {
    // One pass over the names spares most requests every other look-up.
    let (mut internal, mut has_cookie, mut has_referer) = (Vec::new(), false, false);
    for name in request.headers.keys() {
        match *name {
            COOKIE => has_cookie = true,
            REFERER => has_referer = true,
            HOST | CONNECTION => {}
            _ if is_internal(name.as_str().as_bytes()) => internal.push(name.clone()),
            _ => {}
        }
    }
    for name in internal {
        request.remove_header(&name);
    }
    if has_cookie {
        cookie::strip(request)?;
    }
    let is_signed = |url: &HeaderValue| signed_url::appears_in(url.as_bytes());
    if has_referer && request.headers.get_all(REFERER).iter().any(is_signed) {
        request.remove_header(&REFERER);
    }
    Ok(())
}

/// The head that the service receives. `is_loopback` is known only once the connection is open.
pub(crate) fn for_upstream(
    request: &RequestHeader,
    admitted: &Admitted,
    is_loopback: bool,
    has_body: bool,
) -> Result<Box<RequestHeader>> {
    let mut head =
        Box::new(if request.has_case() { request.clone() } else { title_case(request)? });
    head.set_version(Version::HTTP_11);
    // Removed before ours are added, so that a client cannot have ours removed by `Connection`.
    for name in hop_by_hop(&request.headers) {
        head.remove_header(&name);
    }
    if has_body && !head.headers.contains_key(CONTENT_LENGTH) {
        head.insert_header(TRANSFER_ENCODING, "chunked")?;
    }
    if !has_body && origin::is_websocket(request) {
        head.insert_header(CONNECTION, "Upgrade")?;
        head.insert_header(UPGRADE, "websocket")?;
    }
    add_forwarded_headers(&mut head, admitted, is_loopback)?;
    Ok(head)
}

/// HTTP/2 and hyper do not keep the case of names, and some HTTP/1 services insist on the usual one.
fn title_case(request: &RequestHeader) -> Result<RequestHeader> {
    // With room for the forwarding headers.
    let size = Some(request.headers.len() + 4);
    let mut titled = RequestHeader::build(request.method.clone(), request.raw_path(), size)?;
    for (name, value) in &request.headers {
        let mut name = name.as_str().as_bytes().to_vec();
        for word in name.split_inclusive_mut(|&byte| byte == b'-') {
            word[0].make_ascii_uppercase();
        }
        titled.append_header(Bytes::from(name), value)?;
    }
    Ok(titled)
}

/// Tells the sandbox who asked, and under which name and prefix.
///
/// A service on loopback expects to be called `localhost`, and may refuse any other name for fear
/// of DNS rebinding, which admission has ruled out. An `Origin` that matched `Host` still does
/// afterwards, and one that did not is left for the service to judge.
fn add_forwarded_headers(
    request: &mut RequestHeader,
    admitted: &Admitted,
    is_loopback: bool,
) -> Result<()> {
    let Admitted { port, client, external, .. } = admitted;
    let is_devtools = devtools::is_path(request.uri.path());
    let is_local = is_devtools || is_loopback;
    let mut forwarded_host = external.host.as_ref().map(|host| host.plain());
    if is_local {
        request.insert_header(HOST, format!("localhost:{port}"))?;
    } else if let Some(unsigned) = external.host.as_ref().and_then(|host| host.unsigned.clone()) {
        request.insert_header(HOST, unsigned)?;
    }

    if let Some(origin) = request.headers.get(ORIGIN) {
        let (is_own, is_signed) =
            (external.is_own(origin), signed_url::appears_in(origin.as_bytes()));
        if is_devtools && origin::is_websocket(request) {
            request.remove_header(&ORIGIN);
        } else if is_own && is_local {
            request.insert_header(ORIGIN, format!("http://localhost:{port}"))?;
            // Some services compare `Origin` with this header in preference to `Host`.
            forwarded_host = None;
        } else if is_own && is_signed {
            let plain = format!("{}://{}", external.scheme(), external.plain_host());
            request.insert_header(ORIGIN, plain)?;
        } else if is_signed {
            request.insert_header(ORIGIN, "null")?;
        }
    }

    let scheme = HeaderValue::from_static(if external.secure { "https" } else { "http" });
    request.insert_header("X-Forwarded-For", client.clone())?;
    request.insert_header("X-Forwarded-Proto", scheme)?;
    if let Some(host) = forwarded_host {
        request.insert_header("X-Forwarded-Host", host.clone())?;
    }
    if let Some(prefix) = &external.prefix {
        request.insert_header("X-Forwarded-Prefix", prefix.plain().clone())?;
    }
    Ok(())
}

fn is_internal(name: &[u8]) -> bool {
    let front = name.get(..INTERNAL_PREFIX.len());
    front.is_some_and(|front| spells(front, INTERNAL_PREFIX))
        || INTERNAL.iter().any(|internal| spells(name, internal))
}

/// CGI, WSGI and PHP fold punctuation, so to them `X_Real_IP` and `X.Real.IP` are `X-Real-IP`.
fn spells(name: &[u8], canonical: &str) -> bool {
    let fold = |byte: &u8| match byte.is_ascii_alphanumeric() {
        true => byte.to_ascii_lowercase(),
        false => b'-',
    };
    name.len() == canonical.len() && name.iter().map(fold).eq(canonical.bytes())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::fields::{EGRESS_AUTH, EXECD_TOKEN, INGRESS_TO, SECURE_ACCESS};

    #[test]
    fn every_header_that_the_gateway_reads_is_stripped() {
        for field in [INGRESS_TO, SECURE_ACCESS, EXECD_TOKEN, EGRESS_AUTH] {
            assert_eq!(field.name, field.spelling);
            assert!(is_internal(field.spelling.as_bytes()), "{}", field.spelling);
        }
    }

    #[test]
    fn punctuation_does_not_disguise_a_name() {
        for name in ["X_Real_IP", "x.real-ip", "X_Forwarded_Anything", "x_api_key"] {
            assert!(is_internal(name.as_bytes()), "{name}");
        }
        for name in ["authorization", "x-api-key-id", "x-forwarder", "xxreal-ip", ""] {
            assert!(!is_internal(name.as_bytes()), "{name}");
        }
    }
}
