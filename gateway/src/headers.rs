//! What changes in a request on its way into a sandbox.
//!
//! Pingora removes the request's hop-by-hop headers and those that `Connection` names. It does so
//! before [`introduce`] runs, so a client cannot have ours removed.

use http::header::{CONNECTION, CONTENT_LENGTH, COOKIE, HOST, ORIGIN, REFERER, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue};
use pingora_core::Result;
use pingora_http::RequestHeader;

use crate::admitted::Admitted;
use crate::{browser, cookie, devtools, link};

pub(crate) const HEAD_LIMIT: usize = 64 * 1024;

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

/// Secrets that a sandbox must not learn, and claims that it must not believe.
const WITHHELD: [&str; 9] = [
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
const WITHHELD_PREFIX: &str = "x-forwarded-";

pub(crate) fn has_api_key(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| matches!(name.as_str(), "open-sandbox-api-key" | "x-api-key"))
}

/// Removes everything that the client said to the gateway rather than to the sandbox.
pub(crate) fn withhold(request: &mut RequestHeader) -> Result<()> {
    // One pass over the names spares most requests every other look-up.
    let (mut withheld, mut has_cookie, mut has_referer) = (Vec::new(), false, false);
    for name in request.headers.keys() {
        match *name {
            COOKIE => has_cookie = true,
            REFERER => has_referer = true,
            HOST | CONNECTION => {}
            _ if is_withheld(name.as_str().as_bytes()) => withheld.push(name.clone()),
            _ => {}
        }
    }
    for name in withheld {
        request.remove_header(&name);
    }
    if has_cookie {
        cookie::withhold(request)?;
    }
    let is_signed = |url: &HeaderValue| link::appears_in(url.as_bytes());
    if has_referer && request.headers.get_all(REFERER).iter().any(is_signed) {
        request.remove_header(&REFERER);
    }

    // Pingora fails a request whose `Connection` names a forwarding header. The client's copy is
    // gone already, so its wish is met and the option can go too.
    if connection_options(&request.headers).any(is_withheld) {
        let options = connection_options(&request.headers).filter(|option| !is_withheld(option));
        let options = options.collect::<Vec<_>>().join(&b',');
        request.insert_header(CONNECTION, options)?;
    }
    Ok(())
}

/// Tells the sandbox who asked, and under which name and prefix. The connection must be open, since
/// that is how we learn where the service listens.
///
/// A service on loopback expects to be called `localhost`, and may refuse any other name for fear
/// of DNS rebinding, which admission has ruled out. An `Origin` that matched `Host` still does
/// afterwards, and one that did not is left for the service to judge.
pub(crate) fn introduce(request: &mut RequestHeader, admitted: &Admitted) -> Result<()> {
    let Admitted { port, outside, .. } = admitted;
    let is_devtools = devtools::is_path(request.uri.path());
    let is_local = is_devtools || admitted.upstream().is_ok_and(|it| it.is_loopback(*port));
    let mut forwarded_host = outside.host.as_ref().map(|host| host.plain());
    if is_local {
        request.insert_header(HOST, format!("localhost:{port}"))?;
    } else if let Some(unsigned) = outside.host.as_ref().and_then(|host| host.unsigned.clone()) {
        request.insert_header(HOST, unsigned)?;
    }

    if let Some(origin) = request.headers.get(ORIGIN) {
        let (is_own, is_signed) = (outside.is_own(origin), link::appears_in(origin.as_bytes()));
        if is_devtools && browser::is_websocket(request) {
            request.remove_header(&ORIGIN);
        } else if is_own && is_local {
            request.insert_header(ORIGIN, format!("http://localhost:{port}"))?;
            // Some services compare `Origin` with this header in preference to `Host`.
            forwarded_host = None;
        } else if is_own && is_signed {
            let plain = format!("{}://{}", outside.scheme(), outside.plain_host());
            request.insert_header(ORIGIN, plain)?;
        } else if is_signed {
            request.insert_header(ORIGIN, "null")?;
        }
    }

    let scheme = HeaderValue::from_static(if outside.secure { "https" } else { "http" });
    request.insert_header("X-Forwarded-For", outside.client.clone())?;
    request.insert_header("X-Forwarded-Proto", scheme)?;
    if let Some(host) = forwarded_host {
        request.insert_header("X-Forwarded-Host", host.clone())?;
    }
    if let Some(prefix) = &outside.prefix {
        request.insert_header("X-Forwarded-Prefix", prefix.plain().clone())?;
    }
    Ok(())
}

/// The headers that concern only the connection on which they came, for the relay to remove.
pub(crate) fn hop_by_hop(headers: &HeaderMap) -> Vec<HeaderName> {
    let is_hop_by_hop = |name: &&HeaderName| match name.as_str() {
        "connection"
        | "keep-alive"
        | "proxy-connection"
        | "proxy-authorization"
        | "te"
        | "transfer-encoding"
        | "upgrade"
        | "http2-settings"
        | "expect" => true,
        "host" => false,
        name if name == CONTENT_LENGTH => headers.contains_key(TRANSFER_ENCODING),
        name => connection_options(headers).any(|it| it.eq_ignore_ascii_case(name.as_bytes())),
    };
    headers.keys().filter(is_hop_by_hop).cloned().collect()
}

fn connection_options(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    (headers.get_all(CONNECTION).iter())
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
}

fn is_withheld(name: &[u8]) -> bool {
    let front = name.get(..WITHHELD_PREFIX.len());
    front.is_some_and(|front| spells(front, WITHHELD_PREFIX))
        || WITHHELD.iter().any(|withheld| spells(name, withheld))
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

    #[test]
    fn every_header_that_the_gateway_reads_is_withheld() {
        for field in [INGRESS_TO, SECURE_ACCESS, EXECD_TOKEN, EGRESS_AUTH] {
            assert_eq!(field.name, field.spelling);
            assert!(is_withheld(field.spelling.as_bytes()), "{}", field.spelling);
        }
    }

    #[test]
    fn punctuation_does_not_disguise_a_name() {
        for name in ["X_Real_IP", "x.real-ip", "X_Forwarded_Anything", "x_api_key"] {
            assert!(is_withheld(name.as_bytes()), "{name}");
        }
        for name in ["authorization", "x-api-key-id", "x-forwarder", "xxreal-ip", ""] {
            assert!(!is_withheld(name.as_bytes()), "{name}");
        }
    }
}
