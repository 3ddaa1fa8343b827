//! What an HTTP/1 client gets around a response, and hyper would leave out: interim replies, and
//! trailers that it did not ask for.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Version, header};
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming, SizeHint};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{filtered::mask_values, session::Session};
use crate::{
    body::{Body, BodyError},
    proxy::recorder::FlowError,
    wire::Outbox,
};

/// How long an origin has to answer `Expect: 100-continue`. Some never do. curl waits as long.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);
const LAST_CHUNK: &[u8] = b"0\r\n\r\n";

/// Marks a request whose client awaits a 100. It is cancelled when the body may follow.
#[derive(Clone, Default)]
struct AwaitsContinue(CancellationToken);

/// A request body that is not read, which is what makes hyper send its 100, until `gate` is done.
struct Gated {
    inner: Body,
    gate: Option<Pin<Box<dyn Future<Output = ()> + Send + Sync>>>,
}

/// A chunked response body whose trailers go through the outbox.
struct WithTrailers {
    inner: Body,
    outbox: Outbox,
    ending: Option<Vec<u8>>,
}

pub(super) async fn serve(
    session: Arc<Session>,
    mut request: Request<Incoming>,
    outbox: Outbox,
) -> Result<Response<Body>, FlowError> {
    if request.version() != Version::HTTP_11 {
        return session.serve(request).await;
    }
    let expect = request.headers().get(header::EXPECT).map(HeaderValue::as_bytes);
    let awaits = expect.is_some_and(|it| it.eq_ignore_ascii_case(b"100-continue"));
    let awaits =
        (awaits && !hyper::body::Body::is_end_stream(request.body())).then(AwaitsContinue::default);
    if let Some(awaits) = &awaits {
        request.extensions_mut().insert(awaits.clone());
    }
    relay_interim_replies(&mut request, &session, outbox.clone(), awaits.clone());
    let sandbox = session.downstream.sandbox.clone();
    let mut response = session.serve(request).await?;
    poll_fn(|context| outbox.poll_flushed(context)).await;
    // The client may or may not send the body now, so the next request could not be found.
    let is_body_uncertain = awaits.is_some_and(|awaits| !awaits.0.is_cancelled());
    let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if is_body_uncertain || sandbox.draining.is_cancelled() && !is_upgrade {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    let is_chunked = response.headers().contains_key(header::TRANSFER_ENCODING);
    if !is_chunked || hyper::body::Body::is_end_stream(response.body()) {
        return Ok(response);
    }
    Ok(response.map(|inner| WithTrailers { inner, outbox, ending: None }.boxed()))
}

/// Lets the origin decide whether a client that awaits a 100 sends its body.
pub(super) fn await_continue(request: &mut Request<Body>) {
    let Some(AwaitsContinue(go_on)) = request.extensions_mut().remove() else { return };
    let gate = Box::pin(async move {
        let _ = timeout(CONTINUE_TIMEOUT, go_on.cancelled()).await;
        go_on.cancel();
    });
    let inner = std::mem::take(request.body_mut());
    *request.body_mut() = Gated { inner, gate: Some(gate) }.boxed();
}

fn relay_interim_replies(
    request: &mut Request<Incoming>,
    session: &Session,
    outbox: Outbox,
    awaits: Option<AwaitsContinue>,
) {
    let sandbox = Arc::downgrade(&session.downstream.sandbox);
    hyper::ext::on_informational(request, move |reply| {
        let status = reply.status();
        if let Some(awaits) = awaits.as_ref().filter(|_| status == StatusCode::CONTINUE) {
            return awaits.0.cancel();
        }
        let Some(sandbox) = sandbox.upgrade() else { return };
        let mut headers = reply.headers().clone();
        mask_values(&mut headers, &sandbox.masks());
        let reason = status.canonical_reason().unwrap_or_default();
        outbox.insert(&with_fields(&format!("HTTP/1.1 {} {reason}", status.as_str()), &headers));
    });
}

/// A line, the fields with their names in title case, and a blank line.
pub(super) fn with_fields(line: &str, fields: &HeaderMap) -> Vec<u8> {
    let mut text = Vec::from(line);
    for (name, value) in fields {
        text.extend(b"\r\n");
        for byte in name.as_str().bytes() {
            let starts_word = matches!(text.last(), Some(b'\n' | b'-'));
            text.push(if starts_word { byte.to_ascii_uppercase() } else { byte });
        }
        text.extend(b": ");
        text.extend(value.as_bytes());
    }
    text.extend(b"\r\n\r\n");
    text
}

impl hyper::body::Body for Gated {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        if let Some(gate) = &mut self.gate {
            ready!(gate.as_mut().poll(context));
            self.gate = None;
        }
        Pin::new(&mut self.inner).poll_frame(context)
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

impl hyper::body::Body for WithTrailers {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        if self.ending.is_none() {
            let frame = ready!(Pin::new(&mut self.inner).poll_frame(context));
            let Some(trailers) =
                frame.as_ref().and_then(|frame| frame.as_ref().ok()?.trailers_ref())
            else {
                return Poll::Ready(frame);
            };
            self.ending = Some(with_fields("0", trailers));
            // After this flush, the next thing that hyper writes is its last chunk.
            self.outbox.insert(&[]);
        }
        ready!(self.outbox.poll_flushed(context));
        if let Some(ending) = self.ending.take() {
            self.outbox.swap_next(LAST_CHUNK.into(), ending);
        }
        Poll::Ready(None)
    }
}
