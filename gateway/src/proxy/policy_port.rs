//! The policy port. It looks like a port of the sandbox, but is answered outside it.

use std::future::poll_fn;
use std::time::Duration;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use http::header::EXPECT;
use http::{Request, Response, StatusCode};
use pingora_http::ResponseHeader;
use tokio::time::timeout;

use super::{Decision, Downstream, Failure};
use crate::protocol::Rejection;
use crate::protocol::fields::content_length;
use crate::routing::POLICY_PORT;

const MAX_BODY_SIZE: u64 = 1024 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// Answers [`POLICY_PORT`] for every sandbox, whatever its state.
#[async_trait]
pub trait PolicyApi: Send + Sync + 'static {
    /// Answers a request whose token has been checked and removed. Its path has no route prefix,
    /// and its body is at most 1 MiB.
    async fn answer(&self, sandbox: &str, request: Request<Bytes>) -> Response<Bytes>;
}

/// Turns the admission of a request for the policy port into `api`'s answer.
pub(crate) async fn intercept(
    api: &dyn PolicyApi,
    downstream: &mut dyn Downstream,
    decision: Result<Decision, Rejection>,
) -> Result<Decision, Rejection> {
    let entry = match decision {
        Ok(Decision::Admit(admitted)) if admitted.port == POLICY_PORT => admitted.entry,
        other => return other,
    };
    let body = match Box::pin(timeout(BODY_TIMEOUT, read_body(downstream))).await {
        Ok(Ok(body)) => body,
        Ok(Err(Failure::Rejected(rejection))) => return Err(rejection),
        Ok(Err(_)) => return Err(Rejection::InvalidRequest),
        Err(_) => return Err(Rejection::SlowBody),
    };
    let request = Request::from_parts(downstream.request().as_owned_parts(), body);
    Ok(Decision::Answer(api.answer(&entry.sandbox, request).await))
}

async fn read_body(downstream: &mut dyn Downstream) -> Result<Bytes, Failure> {
    let headers = &downstream.request().headers;
    if content_length(headers).is_some_and(|length| length > MAX_BODY_SIZE) {
        return Err(Rejection::BodyTooLarge.into());
    }
    if headers.contains_key(EXPECT) {
        let head = ResponseHeader::build(StatusCode::CONTINUE, None).map_err(Rejection::from)?;
        downstream.send_head(Box::new(head), false)?;
        poll_fn(|cx| downstream.poll_flush(cx)).await?;
    }
    let mut body = BytesMut::new();
    while let Some(data) = poll_fn(|cx| downstream.poll_body(cx)).await? {
        if (body.len() + data.len()) as u64 > MAX_BODY_SIZE {
            return Err(Rejection::BodyTooLarge.into());
        }
        body.extend_from_slice(&data);
    }
    Ok(body.freeze())
}
