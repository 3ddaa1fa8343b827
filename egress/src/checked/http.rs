//! Plain HTTP, where every request on a connection names its own host. Each is parsed, decided and
//! written anew, so the origin cannot find a request in the stream that we did not.

use std::io;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header, uri::Authority};
use http_body_util::{Either, Full};
use hyper::{
    body::Incoming, client::conn::http1::SendRequest, service::service_fn, upgrade::OnUpgrade,
};
use hyper_util::rt::TokioIo;
use sandgate_policies::{Host, Protocol};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::Mutex,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    dial::{Dialer, Refusal},
    splice::relay,
};
use crate::connections::Claim;

const MAX_HEAD: usize = 128 << 10;
const MAX_HEADERS: usize = 256;

type Body = Either<Incoming, Full<Bytes>>;

struct Exchange<'a> {
    dialer: Dialer<'a>,
    early: Option<TcpStream>,
    origin: Option<Origin>,
    /// Set once the origin has agreed to a WebSocket.
    upgrade: Option<OnUpgrade>,
}

struct Origin {
    claim: Claim,
    sender: SendRequest<Incoming>,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

/// `seen` is what has been read from `client` already.
pub(super) async fn serve(
    dialer: Dialer<'_>,
    client: &mut TcpStream,
    seen: &[u8],
    early: Option<TcpStream>,
) -> io::Result<()> {
    let exchange = Mutex::new(Exchange { dialer, early, origin: None, upgrade: None });
    let (read, write) = client.split();
    let served = hyper::server::conn::http1::Builder::new()
        .half_close(true)
        .preserve_header_case(true)
        .auto_date_header(false)
        .max_buf_size(MAX_HEAD)
        .max_headers(MAX_HEADERS)
        .serve_connection(
            TokioIo::new(tokio::io::join(seen.chain(read), write)),
            service_fn(|request| Box::pin(async { exchange.lock().await.answer(request).await })),
        )
        .without_shutdown()
        .await;
    let parts = match served {
        // hyper has answered with a 400, which a reset could overtake.
        Err(error) if error.is_parse() => return Ok(()),
        other => other.map_err(io::Error::other)?,
    };

    let Some(upgrade) = exchange.lock().await.upgrade.take() else { return Ok(()) };
    let (unread, _) = parts.io.into_inner().into_inner().0.into_inner();
    let upgraded = upgrade.await.map_err(io::Error::other)?;
    let origin =
        upgraded.downcast::<TokioIo<TcpStream>>().map_err(|_| io::ErrorKind::InvalidData)?;
    let mut stream = origin.io.into_inner();
    stream.write_all(&[&parts.read_buf, unread].concat()).await?;
    client.write_all(&origin.read_buf).await?;
    relay(client, &mut stream).await
}

impl Exchange<'_> {
    /// An error resets the connection.
    async fn answer(&mut self, mut request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
        let host = match host_of(&request) {
            Ok(host) => host,
            Err(cause) => return Ok(refusal(StatusCode::BAD_REQUEST, cause)),
        };
        if request.method() == Method::CONNECT {
            return Ok(refusal(StatusCode::FORBIDDEN, "CONNECT would hide its destination"));
        }
        // After any other upgrade, such as h2c, the stream would carry requests that we cannot see.
        let websocket = request.headers_mut().remove(header::UPGRADE).filter(is_websocket);
        if let Some(protocol) = &websocket {
            request.headers_mut().insert(header::UPGRADE, protocol.clone());
        }
        match self.forward(host.clone(), request).await {
            Ok(mut response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                if websocket.is_none()
                    || !response.headers().get(header::UPGRADE).is_some_and(is_websocket)
                {
                    return Ok(refusal(
                        StatusCode::BAD_GATEWAY,
                        "the origin switched to a protocol other than WebSocket",
                    ));
                }
                self.upgrade = Some(hyper::upgrade::on(&mut response));
                Ok(response.map(Either::Left))
            }
            Ok(response) => Ok(response.map(Either::Left)),
            Err(denial @ Refusal::Denied(_)) if host.is_some() => {
                Ok(refusal(StatusCode::FORBIDDEN, &denial.to_string()))
            }
            // A bare address, or an origin that is down, fails as it would with no proxy in the way.
            Err(other) => Err(other),
        }
    }

    async fn forward(
        &mut self,
        host: Option<Host>,
        mut request: Request<Incoming>,
    ) -> Result<Response<Incoming>, Refusal> {
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let line = Some(sandgate_policies::Request { method: method.as_str(), path: uri.path() });
        let broken = |error: hyper::Error| Refusal::Unreachable(error.to_string());

        if let Some(origin) = self.origin.as_mut().filter(|origin| origin.claim.host == host)
            && origin.sender.ready().await.is_ok()
        {
            self.dialer.authorise(&origin.claim, line)?;
            // The origin may close an idle connection at any time. Only an unsent request is sent again.
            request = match origin.sender.try_send_request(request).await {
                Ok(response) => return Ok(response),
                Err(mut failure) => {
                    failure.take_message().ok_or_else(|| broken(failure.into_error()))?
                }
            };
        }
        let (stream, claim) =
            self.dialer.open(host, Protocol::Http, line, self.early.take()).await?;
        let (sender, connection) = hyper::client::conn::http1::Builder::new()
            .preserve_header_case(true)
            .max_headers(MAX_HEADERS)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(broken)?;
        let _driver = AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()));
        let origin = self.origin.insert(Origin { claim, sender, _driver });
        origin.sender.send_request(request).await.map_err(broken)
    }
}

/// The one host that the request names. `None` if it names an address, or nothing.
fn host_of<B>(request: &Request<B>) -> Result<Option<Host>, &'static str> {
    let name = |authority: &Authority| {
        // Only a port may accompany the name. A server might take anything else for part of it.
        let rest = authority.as_str().strip_prefix(authority.host());
        let is_plain = rest.is_some_and(|rest| rest.bytes().skip(1).all(|b| b.is_ascii_digit()));
        let name = super::name_or_address(authority.host().as_bytes());
        name.filter(|_| is_plain && !authority.as_str().contains('@'))
            .ok_or("the host is not a valid name")
    };
    let mut headers = request.headers().get_all(header::HOST).iter();
    let in_header = match (headers.next(), headers.next()) {
        (Some(_), Some(_)) => return Err("the request has two Host headers"),
        (Some(value), None) => {
            Some(name(&value.as_bytes().try_into().map_err(|_| "the Host header is not valid")?)?)
        }
        (None, _) => None,
    };
    match (request.uri().authority().map(name).transpose()?, in_header) {
        (Some(in_target), Some(in_header)) if in_target != in_header => {
            Err("the request target and the Host header differ")
        }
        (in_target, in_header) => Ok(in_target.or(in_header).flatten()),
    }
}

fn is_websocket(protocol: &HeaderValue) -> bool {
    protocol.as_bytes().eq_ignore_ascii_case(b"websocket")
}

fn refusal(status: StatusCode, reason: &str) -> Response<Body> {
    let mut response = Response::new(Either::Right(Full::from(format!("sandgate: {reason}\n"))));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}
