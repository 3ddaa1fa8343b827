//! What changes in a request on its way into a sandbox, and in the reply on its way out.
//!
//! Pingora removes the request's hop-by-hop headers and those that `Connection` names. It does so
//! before [`add_forwarding`] runs, so a client cannot have ours removed.

use http::header::{CONNECTION, HOST, TRANSFER_ENCODING};
use http::{HeaderName, HeaderValue, StatusCode, Version};
use pingora_core::Result;
use pingora_http::{RequestHeader, ResponseHeader};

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

/// Removes everything that the client said to the gateway rather than to the sandbox.
pub(crate) fn withhold(request: &mut RequestHeader) -> Result<()> {
    let names = request.headers.keys();
    let names = names.filter(|name| is_withheld(name.as_str().as_bytes()));
    for name in names.cloned().collect::<Vec<_>>() {
        request.remove_header(&name);
    }

    // Pingora fails a request whose `Connection` names a forwarding header. The client's copy is
    // gone already, so its wish is met and the option can go too.
    if connection_options(request).any(is_withheld) {
        let options = connection_options(request).filter(|option| !is_withheld(option));
        let options = options.collect::<Vec<_>>().join(&b',');
        request.insert_header(CONNECTION, options)?;
    }
    Ok(())
}

/// Tells the sandbox who asked, and under which name and prefix.
pub(crate) fn add_forwarding(
    request: &mut RequestHeader,
    client: HeaderValue,
    prefix: Option<HeaderValue>,
) -> Result<()> {
    request.insert_header("X-Forwarded-For", client)?;
    request.insert_header("X-Forwarded-Proto", HeaderValue::from_static("http"))?;
    if let Some(host) = request.headers.get(HOST).cloned() {
        request.insert_header("X-Forwarded-Host", host)?;
    }
    if let Some(prefix) = prefix {
        request.insert_header("X-Forwarded-Prefix", prefix)?;
    }
    Ok(())
}

/// Makes a sandbox's reply ours to pass on to a client that speaks `client_version`.
pub(crate) fn clean_reply(reply: &mut ResponseHeader, client_version: Version) {
    // SDKs repeat a request whose reply has this header. Only the gateway may ask for that.
    reply.remove_header("opensandbox-wake");

    // The rest describes the sandbox's connection, not the client's.
    reply.remove_header("keep-alive");
    if reply.status != StatusCode::SWITCHING_PROTOCOLS {
        reply.set_version(Version::HTTP_11);
    }
    if client_version == Version::HTTP_10 {
        reply.remove_header(&TRANSFER_ENCODING);
    }
}

fn connection_options(request: &RequestHeader) -> impl Iterator<Item = &[u8]> {
    (request.headers.get_all(CONNECTION).iter())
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
