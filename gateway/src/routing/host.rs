//! `Host` values, and the names that the gateway goes by.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};

/// The host of a `host[:port]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host<'a> {
    /// In the client's case, without a trailing dot.
    Name(&'a str),
    V4(Ipv4Addr),
    V6(Ipv6Addr),
}

impl<'a> Host<'a> {
    /// Splits `host[:port]`, or returns `None` if `authority` is anything else.
    pub fn parse(authority: &'a str) -> Option<(Self, Option<u16>)> {
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) if !authority.ends_with(']') => (host, Some(port.parse().ok()?)),
            _ => (authority, None),
        };
        if let Some(literal) = host.strip_prefix('[') {
            return Some((Self::V6(literal.strip_suffix(']')?.parse().ok()?), port));
        }
        if let Ok(address) = host.parse() {
            return Some((Self::V4(address), port));
        }
        let name = host.strip_suffix('.').unwrap_or(host);
        let legal = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_');
        (!name.is_empty() && name.bytes().all(legal)).then_some((Self::Name(name), port))
    }
}

impl fmt::Display for Host<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::V4(address) => address.fmt(f),
            Self::V6(address) => write!(f, "[{address}]"),
        }
    }
}

/// The names that the operator gave to the gateway.
#[derive(Debug)]
pub struct HostNames {
    domain: String,
    public: Option<String>,
}

impl HostNames {
    pub fn new(domain: &str, public_address: Option<&str>) -> Self {
        let public = match public_address.and_then(Host::parse) {
            Some((Host::Name(name), _)) => Some(name.to_owned()),
            _ => None,
        };
        Self { domain: domain.trim_matches('.').to_ascii_lowercase(), public }
    }

    pub(crate) fn domain(&self) -> &str {
        &self.domain
    }

    /// What stands before `.{domain}` in `host`, or before the domain's alias.
    pub(crate) fn subdomain<'a>(&self, host: Host<'a>) -> Option<&'a str> {
        match self.before_alias(host) {
            Some(front) => Some(front.trim_end_matches('.')),
            None => self.before_domain(host),
        }
    }

    /// What stands before `sandbox.localhost` in `host`, with its dot, if the domain is
    /// `localhost`. Programs may use that alias. Browsers must not, because a page under it could
    /// set a cookie for every other.
    pub(crate) fn before_alias<'a>(&self, host: Host<'a>) -> Option<&'a str> {
        let labels = self.before_domain(host).filter(|_| self.domain == "localhost")?;
        let (front, last) = labels.split_at(labels.rfind('.').map_or(0, |dot| dot + 1));
        last.eq_ignore_ascii_case("sandbox").then_some(front)
    }

    /// The public name is the gateway's own, even if it is under the domain and looks like a route,
    /// as `gate-1.example.com` does.
    fn before_domain<'a>(&self, host: Host<'a>) -> Option<&'a str> {
        let Host::Name(name) = host else { return None };
        let (front, domain) = name.split_at_checked(name.len().checked_sub(self.domain.len())?)?;
        if !domain.eq_ignore_ascii_case(&self.domain) || self.is_public(name) {
            return None;
        }
        front.strip_suffix('.')
    }

    /// Whether no stranger can control `host`. Any other name may have been pointed at the gateway
    /// by a web page that wants to read sandboxes through its visitor's browser (DNS rebinding).
    pub(crate) fn is_ours(&self, host: Host<'_>) -> bool {
        let Host::Name(name) = host else { return true };
        name.eq_ignore_ascii_case("localhost")
            || name.eq_ignore_ascii_case(&self.domain)
            || self.is_public(name)
            || self.subdomain(host).is_some()
    }

    fn is_public(&self, name: &str) -> bool {
        (self.public.as_deref()).is_some_and(|public| public.eq_ignore_ascii_case(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_authority_splits_into_host_and_port() {
        for (authority, host, port) in [
            ("Example.com", Host::Name("Example.com"), None),
            ("example.com.:8080", Host::Name("example.com"), Some(8080)),
            ("127.0.0.1:1", Host::V4(Ipv4Addr::LOCALHOST), Some(1)),
            ("[::1]", Host::V6(Ipv6Addr::LOCALHOST), None),
            ("[::1]:80", Host::V6(Ipv6Addr::LOCALHOST), Some(80)),
        ] {
            assert_eq!(Host::parse(authority), Some((host, port)), "{authority}");
        }
    }

    #[test]
    fn anything_but_an_authority_is_rejected() {
        for text in ["", ".", ":80", "a:", "a:b", "a:1:2", "[::1", "[a]", "a/b", "a b", "é"] {
            assert_eq!(Host::parse(text), None, "{text}");
        }
    }

    #[test]
    fn a_name_that_only_resembles_ours_is_foreign() {
        let names = HostNames::new("Sandbox.Test.", Some("gate.example.com:443"));
        for name in ["LOCALHOST", "sandbox.test", "a.SANDBOX.test", "Gate.example.com"] {
            assert!(names.is_ours(Host::Name(name)), "{name}");
        }
        for name in ["xsandbox.test", "sandbox.test.x", "localhost.x", "a.gate.example.com", "t"] {
            assert!(!names.is_ours(Host::Name(name)), "{name}");
        }
    }
}
