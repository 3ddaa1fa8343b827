//! Requests that hyper received: on an HTTP/2 connection, or at the API's proxy route.

use std::net::IpAddr;
use std::time::Instant;

use bytes::Bytes;
use http::header::{CONTENT_SECURITY_POLICY, HOST, UPGRADE};
use http::{HeaderValue, Method, Request, Response};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use pingora_http::RequestHeader;

use crate::access::Authority;
use crate::admission::{self, Decision};
use crate::admitted::Admitted;
use crate::body::{self, Body, BoxError};
use crate::caller::Caller;
use crate::outside::{Outside, Spellings};
use crate::policy::{self, PolicyApi};
use crate::refusal::Refusal;
use crate::relay::{self, Outcome};
use crate::{Gateway, POLICY_PORT, browser};

/// Where a request that its receiver has authorised is to go, and who sent it.
#[derive(Clone, Copy, Debug)]
pub struct Forward<'a> {
    /// The sandbox's id.
    pub sandbox: &'a str,
    /// The sandbox's port.
    pub port: u16,
    /// How the request's path begins, as sent and with no trailing slash. The gateway removes it.
    pub prefix: &'a str,
    /// The other end of the connection. If that is a trusted proxy, its headers are believed.
    pub client: IpAddr,
    /// Whether the connection has TLS.
    pub secure: bool,
}

impl Gateway {
    /// Passes a request on without asking it for a token. In all else it is treated like one on a
    /// path route. A WebSocket needs hyper's [`OnUpgrade`] among the request's extensions.
    ///
    /// The reply has `Content-Security-Policy: sandbox`, since it is served from another's origin.
    pub async fn forward<B>(
        &self,
        to: Forward<'_>,
        policy: &dyn PolicyApi,
        request: Request<B>,
    ) -> Response<Body>
    where
        B: hyper::body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let decide = |request: &mut RequestHeader| admit(self, to, request).map(Decision::Admit);
        let mut response = respond(self, policy, request.map(body::boxed), decide).await;
        response.headers_mut().append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
        response
    }
}

pub(crate) async fn respond(
    gateway: &Gateway,
    policy: &dyn PolicyApi,
    request: Request<Body>,
    decide: impl FnOnce(&mut RequestHeader) -> Result<Decision, Refusal>,
) -> Response<Body> {
    let started = Instant::now();
    let (mut head, body) = request.into_parts();
    let upgrade = head.extensions.remove::<OnUpgrade>();
    if upgrade.is_none() {
        head.headers.remove(UPGRADE);
    }
    let mut request = RequestHeader::from(head);

    let outcome = async {
        normalise(&mut request)?;
        let mut admitted = match decide(&mut request)? {
            Decision::Answer(response) => return Ok(Outcome::Whole(response)),
            Decision::Admit(admitted) => admitted,
        };
        if admitted.port == POLICY_PORT {
            let request =
                Request::from_parts(request.as_owned_parts(), policy::collect(body).await?);
            return Ok(Outcome::Whole(policy.answer(&admitted.entry.sandbox, request).await));
        }
        let visit = admitted.arrive(gateway).await?;
        relay::relay(gateway, &admitted, visit, &request, body).await
    };
    let outcome = outcome.await;
    let response = match outcome {
        Err(refusal) => refusal.response(browser::accepts_html(&request)).map(body::whole),
        Ok(Outcome::Whole(response)) => response.map(body::whole),
        Ok(Outcome::Streaming(head, body)) => Response::from_parts(head.into(), body),
        Ok(Outcome::Upgraded(head, stream)) => {
            tokio::spawn(async move {
                if let Some(upgrade) = upgrade
                    && let Ok(client) = upgrade.await
                {
                    stream.run(TokioIo::new(client), Vec::new()).await;
                }
            });
            Response::from_parts(head.into(), Body::default())
        }
    };
    gateway.metrics.answered(response.status(), started.elapsed());
    if request.method == Method::HEAD { response.map(|_| Body::default()) } else { response }
}

/// Gives a request one `Host` and a target that is only a path, as HTTP/1.1 has them.
fn normalise(request: &mut RequestHeader) -> Result<(), Refusal> {
    let path = request.uri.path_and_query().filter(|_| request.method != Method::CONNECT).cloned();
    if let Some(authority) = request.uri.authority().cloned() {
        request.insert_header(HOST, authority.as_str())?;
    }
    if request.headers.get_all(HOST).iter().count() > 1 {
        return Err(Refusal::InvalidRequest);
    }
    request.set_uri(path.ok_or(Refusal::InvalidRequest)?.into());
    Ok(())
}

fn admit(
    gateway: &Gateway,
    Forward { sandbox, port, prefix, client, secure }: Forward<'_>,
    request: &mut RequestHeader,
) -> Result<Admitted, Refusal> {
    let rest = request.uri.path().strip_prefix(prefix);
    let rest = rest.filter(|rest| port != 0 && (rest.is_empty() || rest.starts_with('/')));
    let is_bare = rest.ok_or(Refusal::InvalidRoute)?.is_empty();
    let entry = gateway.table.get(sandbox).ok_or(Refusal::UnknownSandbox)?;
    let verdict =
        entry.route.exposes(port).then_some(Authority::Token).ok_or(Refusal::PortClosed(port));
    gateway.report((sandbox, port), request, prefix.len(), verdict.as_ref().copied());
    let authority = verdict?;

    let caller = Caller::new(&gateway.settings, client, secure);
    let (client, secure) = caller.client(&gateway.settings, &request.headers);
    let spellings = |sent| Spellings { sent, unsigned: None };
    let outside = Outside {
        client,
        secure,
        host: request.headers.get(HOST).cloned().map(spellings),
        prefix: Some(spellings(prefix.try_into().map_err(|_| Refusal::InvalidRoute)?)),
        is_bare,
    };
    admission::strip(request, prefix.len())?;
    Ok(Admitted { entry, port, authority, outside, has_api_key: true })
}
