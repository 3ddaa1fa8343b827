//! `[gateway]`, and OpenSandbox's `[ingress]`, which fills in what that leaves out.

use std::net::SocketAddr;

use sandgate_gateway::{Access, EndpointStyle, Settings};
use sandgate_policies::{Host, SourceError};
use serde::Deserialize;
use toml::Spanned;

use super::{
    File,
    check::{self, Checker},
};

const PORT: u16 = 28888;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Gateway {
    listen: Option<Spanned<String>>,
    domain: Option<Spanned<String>>,
    public_address: Option<Spanned<String>>,
    endpoint_style: Option<EndpointStyle>,
    access: Option<Access>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Ingress {
    gateway: Option<IngressGateway>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct IngressGateway {
    /// `host[:port]`, with `*.` before it for host routes.
    address: Spanned<String>,
    route: IngressRoute,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct IngressRoute {
    mode: RouteMode,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RouteMode {
    Wildcard,
    Header,
    Uri,
}

pub(super) fn settings(
    check: &Checker,
    file: &File,
    api: SocketAddr,
) -> Result<(Settings, Access), SourceError> {
    let (gateway, theirs) = (&file.gateway, file.ingress.gateway.as_ref());
    let listen = check.one(&gateway.listen, |text| {
        check::socket_address(text.as_str(), text, "127.0.0.1:28888")
    })?;
    // With those keys, endpoints name an outside address, which loopback could never answer.
    let is_public = theirs.is_some() || file.server.eip.is_some();
    let default_host = if is_public { api.ip() } else { [127, 0, 0, 1].into() };
    let listen = listen.unwrap_or((default_host, PORT).into());

    let their_address = check.all(theirs.map(|theirs| &theirs.address), |text| {
        check::public_address(text.trim_start_matches("*."))
    })?;
    let eip = check.one(&file.server.eip, |host| {
        check::public_address(&format!("{host}:{}", listen.port()))
    })?;
    let their_address = their_address.into_iter().next();
    let their_style = theirs.map(|theirs| match theirs.route.mode {
        RouteMode::Wildcard => EndpointStyle::Host,
        RouteMode::Header => EndpointStyle::Header,
        RouteMode::Uri => EndpointStyle::Path,
    });
    let their_domain =
        (their_address.as_deref().filter(|_| their_style == Some(EndpointStyle::Host)))
            .and_then(|address| address.split(':').next()?.parse::<Host>().ok());
    let domain = check
        .one(&gateway.domain, |text| text.parse::<Host>().map_err(|error| error.to_string()))?;
    let public_address = check.one(&gateway.public_address, |text| check::public_address(text))?;

    let settings = Settings {
        address: listen,
        domain: domain
            .or(their_domain)
            .map_or("sandbox.localhost".into(), |domain| domain.to_string()),
        public_address: public_address.or(their_address).or(eip),
        endpoint_style: gateway.endpoint_style.or(their_style).unwrap_or_default(),
    };
    let default_access = if listen.ip().is_loopback() { Access::Public } else { Access::Token };
    Ok((settings, gateway.access.unwrap_or(default_access)))
}
