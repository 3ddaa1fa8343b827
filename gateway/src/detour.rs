//! Takes a request out of pingora's hands for the relay, and writes the outcome to its client.

use futures_util::FutureExt;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{Method, StatusCode, Version};
use http_body_util::BodyExt;
use pingora_core::{Error, ErrorType, OrErr, Result};
use pingora_http::ResponseHeader;
use pingora_proxy::Session;

use crate::body::Body;
use crate::client::Client;
use crate::relay::Outcome;
use crate::reply;

/// Runs `work`, unless the client of a request with no body hangs up first.
pub(crate) async fn while_connected<T>(
    session: &mut Session,
    work: impl Future<Output = T>,
) -> Result<T> {
    if !session.is_body_empty() {
        return Ok(work.await);
    }
    tokio::select! {
        biased;
        done = work => Ok(done),
        Err(error) = session.read_body_or_idle(true) => Err(error.into_down()),
    }
}

pub(crate) async fn deliver(session: &mut Session, outcome: Outcome) -> Result<()> {
    match outcome {
        Outcome::Whole(response) => reply::send(session, response).await,
        Outcome::Streaming(head, body) => stream(session, head, body).await,
        Outcome::Upgraded(head, stream) => {
            session.write_response_header(Box::new(head), false).await?;
            session.set_keepalive(None);
            let early = session.read_request_body().now_or_never().transpose()?.flatten();
            Client::of(session)?.hand_over(stream, early.map(Vec::from).unwrap_or_default());
            Ok(())
        }
    }
}

async fn stream(session: &mut Session, mut head: ResponseHeader, mut body: Body) -> Result<()> {
    let request = session.req_header();
    let has_body = request.method != Method::HEAD
        && !matches!(head.status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
    if has_body && !head.headers.contains_key(CONTENT_LENGTH) {
        match request.version {
            Version::HTTP_10 => session.set_keepalive(None),
            _ => head.insert_header(TRANSFER_ENCODING, "chunked")?,
        }
    }
    session.write_response_header(Box::new(head), false).await?;
    while let Some(frame) = while_connected(session, body.frame()).await? {
        let frame =
            frame.or_err(ErrorType::ReadError, "reading a reply").map_err(Error::into_up)?;
        if let Ok(data) = frame.into_data() {
            session.write_response_body(Some(data), false).await?;
        }
    }
    session.finish_body().await
}
