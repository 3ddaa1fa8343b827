//! HTTP GET with redirects. No body is read unless the caller asks for it.

use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use http::{HeaderValue, Request, Response, header};
use http_body_util::{BodyExt, Empty};
use hyper::body::{Bytes, Incoming};
use hyper_util::{client::legacy, rt::TokioExecutor};
use tokio::time::timeout;
use url::{Position, Url};

use super::{connector::Connector, error::TransportError};

const MAX_REDIRECTS: usize = 10;
/// A server may close a pooled connection just as a request goes out on it.
const MAX_RETRIES: usize = 2;
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const USER_AGENT: &str = concat!("sandgate/", env!("CARGO_PKG_VERSION"));

pub(super) struct Client {
    pool: legacy::Client<Connector, Empty<Bytes>>,
    connector: Connector,
}

pub(super) struct Reply {
    pub response: Response<Incoming>,
    /// A redirect led to another scheme, host or port.
    pub is_cross_origin: bool,
}

impl Client {
    pub(super) fn new(connector: Connector) -> Self {
        let pool = legacy::Client::builder(TokioExecutor::new()).build(connector.clone());
        Self { pool, connector }
    }

    /// `authorization` is sent only to the origin of `first`.
    pub(super) async fn get(
        &self,
        first: &Url,
        accept: &str,
        authorization: Option<&HeaderValue>,
    ) -> Result<Reply, TransportError> {
        let mut url = first.clone();
        let mut is_cross_origin = false;
        for _ in 0..=MAX_REDIRECTS {
            is_cross_origin |= url.origin() != first.origin();
            let authorization = authorization.filter(|_| !is_cross_origin);
            let response = self.send(&url, accept, authorization).await?;
            let location = response.headers().get(header::LOCATION);
            let Some(location) = location.filter(|_| response.status().is_redirection()) else {
                return Ok(Reply { response, is_cross_origin });
            };
            let next = str::from_utf8(location.as_bytes()).ok().and_then(|it| url.join(it).ok());
            url = next.ok_or(TransportError::BadUrl)?;
        }
        Err(TransportError::TooManyRedirects(MAX_REDIRECTS))
    }

    async fn send(
        &self,
        url: &Url,
        accept: &str,
        authorization: Option<&HeaderValue>,
    ) -> Result<Response<Incoming>, TransportError> {
        let scheme @ ("http" | "https") = url.scheme() else { return Err(TransportError::BadUrl) };
        let uri = format!("{scheme}://{}", &url[Position::BeforeHost..Position::AfterQuery]);
        let request =
            Request::get(uri).header(header::USER_AGENT, USER_AGENT).header(header::ACCEPT, accept);
        let mut request = request.body(Empty::new()).map_err(|_| TransportError::BadUrl)?;
        if let Some(value) = authorization {
            request.headers_mut().insert(header::AUTHORIZATION, value.clone());
        }
        if let Some(value) = self.connector.proxy_authorization(request.uri()) {
            request.headers_mut().insert(header::PROXY_AUTHORIZATION, value);
        }
        let mut retries = 0;
        loop {
            let sent = timeout(READ_TIMEOUT, self.pool.request(request.clone())).await;
            match sent.map_err(|_| TransportError::TimedOut)? {
                Err(error) if !error.is_connect() && retries < MAX_RETRIES => retries += 1,
                sent => return sent.map_err(|error| TransportError::of(&error)),
            }
        }
    }
}

pub(super) fn chunks(
    body: Incoming,
) -> impl Stream<Item = Result<Bytes, TransportError>> + Send + Unpin {
    let chunks = stream::try_unfold(body.into_data_stream(), |mut body| async move {
        let next =
            timeout(READ_TIMEOUT, body.next()).await.map_err(|_| TransportError::TimedOut)?;
        let chunk = next.transpose().map_err(|error| TransportError::of(&error))?;
        Ok(chunk.map(|chunk| (chunk, body)))
    });
    Box::pin(chunks)
}
