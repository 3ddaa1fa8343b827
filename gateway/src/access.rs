//! Whether a request may reach the port that it addresses.

use http::HeaderMap;
use http::header::{HOST, ORIGIN, UPGRADE};
use pingora_http::RequestHeader;
use subtle::ConstantTimeEq;

use crate::headers::{EGRESS_AUTH, EXECD_TOKEN, Field, SECURE_ACCESS};
use crate::outside::{Outside, same_authority};
use crate::refusal::Refusal;
use crate::route::{Access, Route};
use crate::table::Entry;
use crate::target::{Form, Target};
use crate::{EXECD_PORT, POLICY_PORT, browser, cookie};

/// What admitted a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Authority {
    /// The port's token, or the API's key.
    Token,
    /// A link in its address or routing header.
    Link,
    /// A link in its cookie, which a browser sends whichever page asks.
    Cookie,
    /// Nothing: the port is public.
    Open,
}

/// A token, and the header in which it travels.
#[derive(Clone, Copy)]
pub(crate) struct Credential<'a> {
    pub(crate) field: Field,
    pub(crate) token: &'a str,
}

impl<'a> Credential<'a> {
    /// The credential that opens `port`.
    pub(crate) fn for_port(route: &'a Route, port: u16) -> Self {
        let (field, token) = match port {
            EXECD_PORT => (EXECD_TOKEN, &route.tokens.execd),
            POLICY_PORT => (EGRESS_AUTH, &route.tokens.policy),
            _ => return Self::for_user_ports(route),
        };
        Self { field, token }
    }

    fn for_user_ports(route: &'a Route) -> Self {
        Self { field: SECURE_ACCESS, token: &route.tokens.access }
    }

    /// Whether the request carries this credential. Every copy of the header must be right, so
    /// that one request cannot try many tokens.
    fn is_in(self, headers: &HeaderMap) -> Result<bool, Refusal> {
        let mut present = false;
        for value in headers.get_all(self.field.name) {
            let equal = bool::from(value.as_bytes().ct_eq(self.token.as_bytes()));
            if !equal || self.token.is_empty() {
                return Err(Refusal::WrongToken(self.field.spelling));
            }
            present = true;
        }
        Ok(present)
    }
}

/// Whether `port` can be reached with no token, by a name that is ours.
pub(crate) fn is_open(route: &Route, port: u16) -> bool {
    route.access == Access::Public && !matches!(port, EXECD_PORT | POLICY_PORT)
}

pub(crate) fn check(
    entry: &Entry,
    target: &Target<'_>,
    request: &RequestHeader,
    outside: &Outside,
    host_is_ours: bool,
) -> Result<Authority, Refusal> {
    let (route, port, headers) = (&entry.route, target.port, &request.headers);
    // OpenSandbox refuses a wrong access token on every port, whatever else is sent.
    let has_access_token = Credential::for_user_ports(route).is_in(headers)?;
    let credential = Credential::for_port(route, port);
    let has_token = match port {
        EXECD_PORT | POLICY_PORT => credential.is_in(headers)?,
        _ => has_access_token,
    };

    let authority = if let Some(link) = target.link {
        entry.keys.verify(port, link)?;
        Authority::Link
    } else if has_token {
        Authority::Token
    } else if is_open(route, port) {
        check_open(target, request, outside, host_is_ours)?;
        Authority::Open
    } else {
        // Before the cookie is looked for, since a browser keeps it from another site's requests.
        if target.form == Form::Host && browser::is_cross_origin(request, outside) {
            return Err(Refusal::ForeignOrigin);
        }
        let missing = Err(Refusal::MissingToken(credential.field.spelling));
        // Path routes share an origin, so there any sandbox's page could use a cookie.
        let links = cookie::links(headers, outside.secure).filter(|_| target.form == Form::Host);
        links.fold(missing, |verdict, link| verdict.or_else(|_| entry.keys.verify(port, link)))?;
        Authority::Cookie
    };
    // Last, so that a stranger does not learn which ports are open.
    if !route.exposes(port) {
        return Err(Refusal::PortClosed(port));
    }
    Ok(authority)
}

/// Whether what admitted a request under the route `old` still does under `new`.
pub(crate) fn check_again(
    old: &Route,
    new: &Route,
    port: u16,
    authority: Authority,
) -> Result<(), Refusal> {
    let Credential { field, token } = Credential::for_port(new, port);
    match authority {
        Authority::Open if !is_open(new, port) => Err(Refusal::MissingToken(field.spelling)),
        Authority::Token if token != Credential::for_port(old, port).token => {
            Err(Refusal::WrongToken(field.spelling))
        }
        Authority::Link | Authority::Cookie if old.tokens != new.tokens => {
            Err(Refusal::InvalidLink)
        }
        _ if !new.exposes(port) => Err(Refusal::PortClosed(port)),
        _ => Ok(()),
    }
}

/// An open port is for whoever can reach the gateway, and not for the web pages that they visit.
fn check_open(
    target: &Target<'_>,
    request: &RequestHeader,
    outside: &Outside,
    host_is_ours: bool,
) -> Result<(), Refusal> {
    if !host_is_ours {
        let host = request.headers.get(HOST).map(|host| String::from_utf8_lossy(host.as_bytes()));
        return Err(Refusal::ForeignHost(host.unwrap_or_default().into()));
    }
    // Browsers keep a page from reading another origin's replies, but not its WebSockets.
    if request.headers.contains_key(UPGRADE)
        && let Some(origin) = request.headers.get(ORIGIN)
        && !outside.is_own(origin)
        && !origin.to_str().is_ok_and(|origin| is_other_port(origin, target, outside))
    {
        return Err(Refusal::ForeignOrigin);
    }
    Ok(())
}

/// Whether `origin` is the host route of another port of the same sandbox.
fn is_other_port(origin: &str, target: &Target<'_>, outside: &Outside) -> bool {
    let front = format!("{}://{}-", outside.scheme(), target.sandbox);
    let theirs = origin.strip_prefix(&front).and_then(|rest| rest.split_once('.'));
    let ours = outside.host().split_once('.').filter(|_| target.form == Form::Host);
    theirs.zip(ours).is_some_and(|((port, their_domain), (_, our_domain))| {
        port.parse::<u16>().is_ok()
            && same_authority(their_domain, our_domain, outside.scheme().default_port())
    })
}
