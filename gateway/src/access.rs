//! Whether a request may reach the port that it addresses.

use http::HeaderMap;
use subtle::ConstantTimeEq;

use crate::headers::{EGRESS_AUTH, EXECD_TOKEN, Field, SECURE_ACCESS};
use crate::refusal::Refusal;
use crate::route::{Access, Route};
use crate::{EXECD_PORT, POLICY_PORT};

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
    route: &Route,
    port: u16,
    headers: &HeaderMap,
    host_is_ours: bool,
) -> Result<(), Refusal> {
    // OpenSandbox refuses a wrong access token on every port, whatever else is sent.
    let has_access_token = Credential::for_user_ports(route).is_in(headers)?;
    let credential = Credential::for_port(route, port);
    let authenticated = match port {
        EXECD_PORT | POLICY_PORT => credential.is_in(headers)?,
        _ => has_access_token,
    };

    if !authenticated {
        if !is_open(route, port) {
            return Err(Refusal::MissingToken(credential.field.spelling));
        }
        if !host_is_ours {
            let host = headers.get(http::header::HOST);
            let host = host.map(|host| String::from_utf8_lossy(host.as_bytes()));
            return Err(Refusal::ForeignHost(host.unwrap_or_default().into()));
        }
    }
    // Last, so that a stranger does not learn which ports are open.
    if !route.exposes(port) {
        return Err(Refusal::PortClosed(port));
    }
    Ok(())
}
