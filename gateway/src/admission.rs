//! The decision on a request's head: where it goes, and whether it may. There is no I/O here.

use bytes::Bytes;
use http::header::HOST;
use http::{HeaderValue, Response, StatusCode};
use pingora_http::RequestHeader;
use pingora_http::authority::raw_target_authority;

use crate::admitted::Admitted;
use crate::caller::Caller;
use crate::host::Host;
use crate::outside::{Outside, Spellings};
use crate::refusal::Refusal;
use crate::target::{Form, Target};
use crate::{Gateway, access, bridge, browser, cookie, devtools, headers, reply};

pub(crate) enum Decision {
    Admit(Admitted),
    Answer(Response<Bytes>),
}

/// If the request is admitted, it has also lost its route prefix and the gateway's headers.
pub(crate) fn decide(
    gateway: &Gateway,
    caller: &Caller,
    request: &mut RequestHeader,
) -> Result<Decision, Refusal> {
    make_origin_form(request)?;
    let authority = request.headers.get(HOST).and_then(|host| host.to_str().ok());
    let (host, host_port) = authority.and_then(Host::parse).unzip();

    let path = request.raw_path();
    if let Some(front) = host.and_then(|host| gateway.names.before_alias(host))
        && browser::is_browser(request)
    {
        let port = host_port.flatten().map(|port| format!(":{port}")).unwrap_or_default();
        let (domain, path) = (gateway.names.domain(), String::from_utf8_lossy(path));
        return reply::redirect(format!("//{front}{domain}{port}{path}")).map(Decision::Answer);
    }
    let Some(target) = Target::parse(&gateway.names, host, &request.headers, path)? else {
        return match request.uri.path() {
            "/status.ok" => Ok(Decision::Answer(reply::text(StatusCode::OK, "OK"))),
            _ => Err(Refusal::NoRoute),
        };
    };
    let entry = gateway.table.get(&target.sandbox).ok_or(Refusal::UnknownSandbox)?;
    let outside = describe(gateway, caller, request, &target, host_port.flatten())?;
    let host_is_ours = host.is_some_and(|host| gateway.names.is_ours(host));
    let verdict = access::check(&entry, &target, request, &outside, host_is_ours);
    let Target { port, form, link, .. } = target;
    gateway.report(
        (&entry.sandbox, port),
        request,
        form.prefix_length(),
        verdict.as_ref().copied(),
    );
    let authority = verdict?;
    let rest = &path[form.prefix_length()..];
    let text = || String::from_utf8_lossy(rest);
    let answer = match (form, link) {
        (Form::Entrance { .. }, Some(link)) => {
            cookie::grant(&outside, link, &String::from_utf8_lossy(&rooted(rest)))
        }
        // A frame is answered in place, since browsers deny it cookies.
        (Form::Host, Some(link)) if browser::is_top_navigation(request) => {
            cookie::leave_signed_host(&outside, link, &text())
        }
        // Relative links stay on the route only from behind the slash.
        _ if outside.is_bare && browser::is_navigation(request) => {
            reply::redirect(format!("{}/{}", outside.prefix(), text()))
        }
        _ => {
            let has_api_key = headers::has_api_key(&request.headers);
            strip(request, form.prefix_length())?;
            return Ok(Decision::Admit(Admitted { entry, port, authority, outside, has_api_key }));
        }
    };
    answer.map(Decision::Answer)
}

/// Removes the first `prefix` bytes of the path, and the gateway's headers. What follows the prefix
/// is neither decoded nor normalised: its meaning is the service's affair, unless it is the bridge.
pub(crate) fn strip(request: &mut RequestHeader, prefix: usize) -> Result<(), Refusal> {
    if prefix > 0 {
        let path = rooted(&request.raw_path()[prefix..]);
        request.set_raw_path(&path).map_err(|_| Refusal::InvalidRequest)?;
    }
    bridge::check(request)?;
    devtools::withhold_link(request)?;
    headers::withhold(request).map_err(|_| Refusal::InvalidRequest)
}

fn describe(
    gateway: &Gateway,
    caller: &Caller,
    request: &RequestHeader,
    Target { sandbox, port, form, link }: &Target<'_>,
    host_port: Option<u16>,
) -> Result<Outside, Refusal> {
    let value = |bytes: &[u8]| HeaderValue::from_bytes(bytes).map_err(|_| Refusal::InvalidRoute);
    let (client, secure) = caller.client(&gateway.settings, &request.headers);
    let mut host =
        request.headers.get(HOST).cloned().map(|sent| Spellings { sent, unsigned: None });
    let (mut prefix, mut is_bare) = (None, false);
    match (form, link, &mut host) {
        (Form::Host, Some(_), Some(host)) => {
            let host_port = host_port.map(|port| format!(":{port}")).unwrap_or_default();
            let unsigned = format!("{sandbox}-{port}.{}{host_port}", gateway.names.domain());
            host.unsigned = Some(value(unsigned.as_bytes())?);
        }
        (Form::Path { prefix: length }, ..) => {
            let (sent, rest) = request.raw_path().split_at(*length);
            let link_length = link.map(|link| link.expires.len() + link.signature.len() + 2);
            let unsigned = link_length.map(|cut| value(&sent[..length - cut])).transpose()?;
            prefix = Some(Spellings { sent: value(sent)?, unsigned });
            is_bare = !rest.starts_with(b"/");
        }
        _ => {}
    }
    Ok(Outside { client, secure, host, prefix, is_bare })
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

fn rooted(rest: &[u8]) -> Vec<u8> {
    [b"/", rest.strip_prefix(b"/").unwrap_or(rest)].concat()
}
