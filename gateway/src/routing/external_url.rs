//! A route as its client sees it: the scheme, host and prefix that lead back to the same port.

use std::fmt;

use http::HeaderValue;
use serde::{Deserialize, Serialize};

use super::host::Host;

pub(crate) struct ExternalUrl {
    pub(crate) secure: bool,
    pub(crate) host: Option<UrlPart>,
    /// `/{id}/{port}`, on a path route.
    pub(crate) prefix: Option<UrlPart>,
    /// Whether the request's path was the prefix alone, without a slash after it.
    pub(crate) is_bare: bool,
}

/// A host or prefix as the client wrote it and, if that is signed, without the signature.
pub(crate) struct UrlPart {
    pub(crate) sent: HeaderValue,
    pub(crate) unsigned: Option<HeaderValue>,
}

impl UrlPart {
    /// What the sandbox may be told.
    pub(crate) fn plain(&self) -> &HeaderValue {
        self.unsigned.as_ref().unwrap_or(&self.sent)
    }
}

impl ExternalUrl {
    pub(crate) fn scheme(&self) -> Scheme {
        if self.secure { Scheme::Https } else { Scheme::Http }
    }

    pub(crate) fn host(&self) -> &str {
        text(self.host.as_ref().map(|host| &host.sent))
    }

    pub(crate) fn plain_host(&self) -> &str {
        text(self.host.as_ref().map(UrlPart::plain))
    }

    pub(crate) fn prefix(&self) -> &str {
        text(self.prefix.as_ref().map(|prefix| &prefix.sent))
    }

    pub(crate) fn plain_prefix(&self) -> &str {
        text(self.prefix.as_ref().map(UrlPart::plain))
    }

    /// Whether `url`, an `Origin` or a `Referer`, has the origin that the request was sent to.
    pub(crate) fn is_own(&self, url: &HeaderValue) -> bool {
        let Some((scheme, rest)) = text(Some(url)).split_once("://") else { return false };
        // HTTPS passes either way: a proxy that we were not told about may have ended it.
        let port = match scheme {
            "https" => 443,
            "http" if !self.secure => 80,
            _ => return false,
        };
        same_authority(rest.split('/').next().unwrap_or_default(), self.host(), port)
    }
}

/// A URL's scheme.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    /// `http`.
    Http,
    /// `https`.
    Https,
}

impl Scheme {
    pub(crate) fn default_port(self) -> u16 {
        match self {
            Self::Http => 80,
            Self::Https => 443,
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Http => "http",
            Self::Https => "https",
        })
    }
}

pub(crate) fn same_authority(one: &str, other: &str, default_port: u16) -> bool {
    let Some(((one, one_port), (other, other_port))) = Host::parse(one).zip(Host::parse(other))
    else {
        return false;
    };
    let same_host = match (one, other) {
        (Host::Name(one), Host::Name(other)) => one.eq_ignore_ascii_case(other),
        _ => one == other,
    };
    same_host && one_port.unwrap_or(default_port) == other_port.unwrap_or(default_port)
}

fn text(value: Option<&HeaderValue>) -> &str {
    value.and_then(|value| value.to_str().ok()).unwrap_or_default()
}
