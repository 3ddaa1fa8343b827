//! The policy port. It looks like a port of the sandbox, but is answered outside it.

use std::time::Duration;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use http::header::EXPECT;
use http::{Request, Response};
use http_body_util::BodyExt;
use pingora_proxy::Session;
use tokio::time::timeout;

use crate::body::Body;
use crate::refusal::Refusal;
use crate::reply;

const BODY_LIMIT: usize = 1024 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// Answers [`POLICY_PORT`](crate::POLICY_PORT) for every sandbox, whatever its state.
#[async_trait]
pub trait PolicyApi: Send + Sync + 'static {
    /// Answers a request whose token has been checked and removed. Its path has no route prefix,
    /// and its body is at most 1 MiB.
    async fn answer(&self, sandbox: &str, request: Request<Bytes>) -> Response<Bytes>;
}

pub(crate) async fn ask(
    api: &dyn PolicyApi,
    sandbox: &str,
    session: &mut Session,
) -> Result<Response<Bytes>, Refusal> {
    let body = timeout(BODY_TIMEOUT, read_body(session)).await;
    // Pingora counts a body that failed as read, though what follows it is not a new request.
    let body =
        (body.unwrap_or(Err(Refusal::SlowBody))).inspect_err(|_| session.set_keepalive(None))?;
    let request = Request::from_parts(session.req_header().as_owned_parts(), body);
    Ok(api.answer(sandbox, request).await)
}

/// Reads the body of a request that hyper received.
pub(crate) async fn collect(mut body: Body) -> Result<Bytes, Refusal> {
    let reading = async {
        let mut whole = BytesMut::new();
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|_| Refusal::InvalidRequest)?;
            append(&mut whole, &frame.into_data().unwrap_or_default())?;
        }
        Ok(whole.freeze())
    };
    timeout(BODY_TIMEOUT, reading).await.unwrap_or(Err(Refusal::SlowBody))
}

fn append(body: &mut BytesMut, chunk: &[u8]) -> Result<(), Refusal> {
    if body.len() + chunk.len() > BODY_LIMIT {
        return Err(Refusal::BodyTooLarge);
    }
    body.extend_from_slice(chunk);
    Ok(())
}

async fn read_body(session: &mut Session) -> Result<Bytes, Refusal> {
    let request = session.req_header();
    if reply::declared_length(request).is_some_and(|length| length > BODY_LIMIT) {
        return Err(Refusal::BodyTooLarge);
    }
    let broken = |_| Refusal::InvalidRequest;
    if request.headers.contains_key(EXPECT) {
        session.write_continue_response().await.map_err(broken)?;
    }

    let mut body = BytesMut::new();
    while let Some(chunk) = session.read_request_body().await.map_err(broken)? {
        append(&mut body, &chunk)?;
    }
    Ok(body.freeze())
}
