//! The decision on a request's head: where it goes, and whether it may. There is no I/O here.

use std::sync::Arc;

use bytes::Bytes;
use http::header::HOST;
use http::{HeaderValue, Response, StatusCode};
use pingora_http::RequestHeader;
use pingora_http::authority::raw_target_authority;

use crate::host::Host;
use crate::refusal::Refusal;
use crate::table::Entry;
use crate::target::{Form, Target};
use crate::{Gateway, access, headers, reply};

pub(crate) enum Decision {
    Admit(Admitted),
    Answer(Response<Bytes>),
}

pub(crate) struct Admitted {
    pub(crate) entry: Arc<Entry>,
    pub(crate) port: u16,
    /// `/{id}/{port}`, on a path route.
    pub(crate) prefix: Option<HeaderValue>,
}

/// If the request is admitted, it has also lost its route prefix and the gateway's headers.
pub(crate) fn decide(gateway: &Gateway, request: &mut RequestHeader) -> Result<Decision, Refusal> {
    make_origin_form(request)?;
    let host = request.headers.get(HOST).and_then(|host| host.to_str().ok());
    let host = host.and_then(Host::parse).map(|(host, _)| host);

    let target = Target::parse(&gateway.names, host, &request.headers, request.raw_path())?;
    let Some(Target { sandbox, port, form }) = target else {
        return match request.uri.path() {
            "/status.ok" => Ok(Decision::Answer(reply::text(StatusCode::OK, "OK"))),
            _ => Err(Refusal::NoRoute),
        };
    };
    let entry = gateway.table.get(&sandbox).ok_or(Refusal::UnknownSandbox)?;
    let host_is_ours = host.is_some_and(|host| gateway.names.is_ours(host));
    access::check(&entry.route, port, &request.headers, host_is_ours)?;

    if let Some((prefix, rest)) = form.split(request.raw_path())
        && !rest.starts_with(b"/")
        && reply::is_navigation(request)
    {
        return reply::add_slash(prefix, rest).map(Decision::Answer);
    }
    let prefix = remove_prefix(request, form)?;
    headers::withhold(request).map_err(|_| Refusal::InvalidRequest)?;
    Ok(Decision::Admit(Admitted { entry, port, prefix }))
}

/// Reduces `http://host/path` to `/path`. Pingora has checked that `Host`, if sent, is that host.
fn make_origin_form(request: &mut RequestHeader) -> Result<(), Refusal> {
    if request.raw_path().starts_with(b"/") {
        return Ok(());
    }
    let is_absolute = raw_target_authority(request.raw_path()).authority().is_some();
    if !(is_absolute && request.raw_path_is_utf8() && request.headers.contains_key(HOST)) {
        return Err(Refusal::InvalidRequest);
    }
    request.set_uri(request.uri.clone());
    Ok(())
}

/// What follows the prefix is neither decoded nor normalised: its meaning is the service's affair.
fn remove_prefix(request: &mut RequestHeader, form: Form) -> Result<Option<HeaderValue>, Refusal> {
    let Some((prefix, rest)) = form.split(request.raw_path()) else {
        return Ok(None);
    };
    let prefix = HeaderValue::from_bytes(prefix).map_err(|_| Refusal::InvalidRoute)?;
    let path = [b"/", rest.strip_prefix(b"/").unwrap_or(rest)].concat();
    (request.set_raw_path(&path)).map_err(|_| Refusal::InvalidRequest)?;
    Ok(Some(prefix))
}
