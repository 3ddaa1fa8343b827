//! Admitted requests that pingora does not carry: those that come by HTTP/2 or through the API, and
//! those for which the gateway does more than pass bytes on. They reach the sandbox through hyper.

use std::error::Error;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE, HOST, TE, UPGRADE};
use http::request::Parts;
use http::{Request, Response, StatusCode, Uri, Version};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use pingora_http::{RequestHeader, ResponseHeader};
use tokio::time::timeout;

use crate::activity::Visit;
use crate::admitted::Admitted;
use crate::body::{self, Body};
use crate::bridge::{self, TCP_PATH};
use crate::devtools::{self, LISTING_PATH};
use crate::refusal::Refusal;
use crate::stream::{Service, Stream};
use crate::vnc::{self, VNC_PATH};
use crate::{Gateway, browser, headers, rewrite};

/// No request under this path reaches a service.
const RESERVED: &str = "/.sandgate/";
const LISTING_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) enum Outcome {
    Whole(Response<Bytes>),
    Streaming(ResponseHeader, Body),
    /// The head is a 101.
    Upgraded(ResponseHeader, Stream),
}

pub(crate) fn is_reserved(request: &RequestHeader) -> bool {
    request.raw_path().starts_with(RESERVED.as_bytes())
}

/// Whether a request with no body needs more than pingora does.
pub(crate) fn is_needed(request: &RequestHeader) -> bool {
    browser::is_websocket(request)
        || devtools::is_path(request.uri.path())
        || vnc::may_be_desktop(request)
}

pub(crate) async fn relay(
    gateway: &Gateway,
    admitted: &Admitted,
    visit: Visit,
    request: &RequestHeader,
    body: Body,
) -> Result<Outcome, Refusal> {
    let outcome = async {
        match is_reserved(request) {
            true => answer(gateway, admitted, visit, request).await,
            false => pass_on(admitted, visit, request, body).await,
        }
    };
    match admitted.revocation() {
        Some(token) => token.run_until_cancelled(outcome).await.ok_or(Refusal::InvalidLink)?,
        None => outcome.await,
    }
}

async fn answer(
    gateway: &Gateway,
    admitted: &Admitted,
    visit: Visit,
    request: &RequestHeader,
) -> Result<Outcome, Refusal> {
    let path = request.uri.path();
    if path == TCP_PATH {
        let (head, service) = bridge::accept(request, admitted).await?;
        let revocation = admitted.revocation();
        return Ok(Outcome::Upgraded(head, Stream { service, revocation, visit }));
    }
    let file =
        path.strip_prefix(VNC_PATH).or((VNC_PATH.strip_suffix('/') == Some(path)).then_some(""));
    let file = file.filter(|_| request.method.is_safe()).ok_or(Refusal::ReservedPath)?;
    let directory = &gateway.settings.novnc_dir;
    own_reply(vnc::viewer(directory, file, request.uri.query(), admitted).await?, admitted)
}

fn own_reply(response: Response<Bytes>, admitted: &Admitted) -> Result<Outcome, Refusal> {
    let (head, content) = response.into_parts();
    let mut head = head.into();
    rewrite::protect(&mut head, admitted.authority)?;
    Ok(Outcome::Whole(Response::from_parts(head.into(), content)))
}

async fn pass_on(
    admitted: &Admitted,
    visit: Visit,
    request: &RequestHeader,
    body: Body,
) -> Result<Outcome, Refusal> {
    let Admitted { port, outside, .. } = admitted;
    let (bad_reply, revocation) = (Refusal::BadReply(*port), admitted.revocation());
    let may_be_desktop = vnc::may_be_desktop(request);
    let mut response = match send(admitted, request, body).await {
        Err(Refusal::BadReply(_)) if may_be_desktop && vnc::is_server(admitted).await => {
            return vnc::open_viewer(outside, request.uri.query()).map(Outcome::Whole);
        }
        response => response?,
    };

    let upgrade = (response.status() == StatusCode::SWITCHING_PROTOCOLS)
        .then(|| hyper::upgrade::on(&mut response));
    let (head, body) = response.into_parts();
    let mut head = ResponseHeader::from(head);
    rewrite::clean_reply(&mut head, admitted, request.version)?;
    if let Some(upgrade) = upgrade {
        if !browser::is_websocket(request) {
            return Err(bad_reply);
        }
        let service = Service::WebSocket(upgrade.await.map_err(|_| bad_reply)?);
        return Ok(Outcome::Upgraded(head, Stream { service, revocation, visit }));
    }
    for name in headers::hop_by_hop(&head.headers) {
        head.remove_header(&name);
    }

    if may_be_desktop && let Some(redirect) = vnc::redirect_own_viewer(request, &head, outside) {
        return Ok(Outcome::Whole(redirect));
    }
    let (path, length) = (request.uri.path(), body.size_hint().exact());
    if may_be_desktop
        && devtools::may_be_front_page(path, &head, length)
        && let Ok(Some(page)) = timeout(LISTING_TIMEOUT, list_targets(admitted)).await
    {
        return own_reply(page, admitted);
    }
    if devtools::is_listing(path, &head, length) {
        let listing = body.collect().await.map_err(|_| bad_reply)?.to_bytes();
        let listing = devtools::relocate(listing, outside);
        head.set_content_length(listing.len())?;
        return Ok(Outcome::Whole(Response::from_parts(head.into(), listing)));
    }
    Ok(Outcome::Streaming(head, body::download(body::boxed(body), revocation, visit)))
}

/// A page of what there is to inspect, if the service is Chromium.
async fn list_targets(admitted: &Admitted) -> Option<Response<Bytes>> {
    let request = RequestHeader::build("GET", LISTING_PATH.as_bytes(), None).ok()?;
    let (head, body) = send(admitted, &request, Body::default()).await.ok()?.into_parts();
    if !devtools::is_listing(LISTING_PATH, &head.into(), body.size_hint().exact()) {
        return None;
    }
    devtools::front_page(&body.collect().await.ok()?.to_bytes(), &admitted.outside)
}

/// A service may close a pooled connection just as we use it. The request is then repeated if
/// none of it was sent, or if it is idempotent and has no body.
async fn send(
    admitted: &Admitted,
    request: &RequestHeader,
    body: Body,
) -> Result<Response<Incoming>, Refusal> {
    let (upstream, port, is_grpc) = (admitted.upstream()?, admitted.port, is_grpc(request));
    let is_repeatable = request.method.is_idempotent() && body.is_end_stream();
    let mut body = body::upload(body, admitted.revocation(), is_grpc);
    let mut pooled = upstream.pool.take(port, is_grpc);
    loop {
        let was_pooled = pooled.is_some();
        let sender = match pooled.take() {
            Some(sender) => sender,
            None => (upstream.pool.adopt(upstream.connect(port).await?, is_grpc).await)
                .map_err(|_| Refusal::BadReply(port))?,
        };
        let outgoing = Request::from_parts(outgoing_head(admitted, request, is_grpc)?, body);
        let mut failure = match upstream.pool.send(port, sender, outgoing).await {
            Ok(response) => return Ok(response),
            Err(failure) => failure,
        };
        // Deleting a sandbox also breaks its connections, and its address may be another's by now.
        let may_repeat = was_pooled && admitted.entry.is_current();
        body = match failure.take_message() {
            Some(unsent) if may_repeat => unsent.into_body(),
            None if may_repeat && is_repeatable => Body::default(),
            _ => {
                let error = failure.into_error();
                let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
                let ours = cause.and_then(|cause| cause.get_ref()?.downcast_ref::<Refusal>());
                return Err(ours.cloned().unwrap_or(Refusal::BadReply(port)));
            }
        };
    }
}

fn outgoing_head(
    admitted: &Admitted,
    request: &RequestHeader,
    is_grpc: bool,
) -> Result<Parts, Refusal> {
    let mut head = request.clone();
    for name in headers::hop_by_hop(&request.headers) {
        head.remove_header(&name);
    }
    if browser::is_websocket(request) {
        head.insert_header(CONNECTION, "Upgrade")?;
        head.insert_header(UPGRADE, "websocket")?;
    }
    headers::introduce(&mut head, admitted)?;

    let mut head = Parts::from(head);
    head.extensions.clear();
    head.version = if is_grpc { Version::HTTP_2 } else { Version::HTTP_11 };
    let path = head.uri.path_and_query().cloned().ok_or(Refusal::InvalidRequest)?;
    let mut uri = Uri::builder().path_and_query(path);
    if is_grpc {
        let host = head.headers.remove(HOST).ok_or(Refusal::InvalidRequest)?;
        uri = uri.scheme("http").authority(host.as_bytes());
        head.headers.insert(TE, http::HeaderValue::from_static("trailers"));
    }
    head.uri = uri.build().map_err(|_| Refusal::InvalidRequest)?;
    Ok(head)
}

/// Only gRPC is sent on as HTTP/2: few other services speak it without TLS.
fn is_grpc(request: &RequestHeader) -> bool {
    let kind = request.headers.get(CONTENT_TYPE);
    let rest = kind.and_then(|kind| kind.as_bytes().strip_prefix(b"application/grpc"));
    request.version == Version::HTTP_2 && rest.is_some_and(|rest| !rest.starts_with(b"-"))
}
