//! Bodies that stream through a filter, and the few that must be read whole.

use std::{
    error::Error,
    future, io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use arc_swap::ArcSwap;
use bytes::Bytes;
use futures_util::StreamExt;
use http::{HeaderMap, HeaderValue, Request, header};
use http_body_util::{BodyExt, BodyStream, Full, StreamBody, combinators::BoxBody};
use hyper::body::{Body as _, Frame, Incoming, SizeHint};

use crate::{
    Sandbox,
    meter::Meter,
    scrub::{Filter, Framing, Replacer, Unreadable},
    vault::Unavailable,
};

pub(crate) type Body = BoxBody<Bytes, BodyError>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum BodyError {
    #[error(transparent)]
    Http(#[from] hyper::Error),
    #[error(transparent)]
    Unreadable(#[from] Unreadable),
    #[error("it is over {0} bytes")]
    TooLong(usize),
    #[error(transparent)]
    Secret(#[from] Unavailable),
    #[error("denied by: {0}")]
    Denied(String),
}

/// What a filter replaces. It may change while the body streams.
pub(crate) enum Patterns {
    /// In a reply: this sandbox's secrets.
    Masks(Arc<Sandbox>),
    /// In a request: placeholders.
    Swaps(Arc<ArcSwap<Replacer>>),
}

struct Filtered {
    inner: Body,
    filter: Filter,
    patterns: Patterns,
    ended: bool,
    trailers: Option<HeaderMap>,
}

struct Counted {
    inner: Body,
    meter: Arc<Meter>,
    direction: Direction,
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Request,
    Reply,
}

pub(super) fn counted(inner: Body, meter: &Arc<Meter>, direction: Direction) -> Body {
    if inner.is_end_stream() {
        inner
    } else {
        Counted { inner, meter: meter.clone(), direction }.boxed()
    }
}

pub(super) fn streamed(body: Incoming) -> Body {
    body.map_err(Into::into).boxed()
}

pub(super) fn whole(bytes: Bytes) -> Body {
    Full::new(bytes).map_err(|never| match never {}).boxed()
}

/// As [`streamed`], for a reply that ends when its connection does. Many servers close without
/// telling TLS, and their clients forgive them.
pub(super) fn until_closed(body: Incoming) -> Body {
    let is_eof = |error: &hyper::Error| {
        let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
        cause.is_some_and(|cause| cause.kind() == io::ErrorKind::UnexpectedEof)
    };
    let frames = BodyStream::new(body)
        .take_while(move |frame| future::ready(!frame.as_ref().is_err_and(is_eof)));
    BodyExt::boxed(StreamBody::new(frames).map_err(Into::into))
}

pub(crate) fn filtered(inner: Body, patterns: Patterns, framing: Framing) -> Body {
    let filter = Filter::new(patterns.current(), framing);
    Filtered { inner, filter, patterns, ended: false, trailers: None }.boxed()
}

/// Reads the request's body, and leaves it in place to be sent.
pub(crate) async fn buffer(request: &mut Request<Body>, limit: usize) -> Result<Bytes, BodyError> {
    let mut bytes = Vec::new();
    while let Some(frame) = request.body_mut().frame().await {
        bytes.extend_from_slice(&frame?.into_data().unwrap_or_default());
        if bytes.len() > limit {
            return Err(BodyError::TooLong(limit));
        }
    }
    let bytes = Bytes::from(bytes);
    if bytes.is_empty() {
        *request.body_mut() = Body::default();
    } else {
        set(request, bytes.clone());
    }
    Ok(bytes)
}

pub(crate) fn set(request: &mut Request<Body>, bytes: Bytes) {
    request.headers_mut().remove(header::TRANSFER_ENCODING);
    request.headers_mut().insert(header::CONTENT_LENGTH, bytes.len().into());
    *request.body_mut() = whole(bytes);
}

/// In lower case, without its parameters.
pub(crate) fn content_type(headers: &HeaderMap) -> String {
    let value =
        headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    value.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

pub(super) fn mask_values(headers: &mut HeaderMap, masks: &Replacer) {
    for value in headers.values_mut() {
        if let Some(masked) = masks.replace(value.as_bytes()) {
            *value = HeaderValue::try_from(masked).unwrap_or(HeaderValue::from_static("*"));
        }
    }
}

/// hyper's own errors say only at which step they happened.
pub(super) fn root_cause<'e>(error: &'e (dyn Error + 'static)) -> &'e (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
}

impl Patterns {
    fn current(&self) -> Arc<Replacer> {
        match self {
            Self::Masks(owner) => owner.masks(),
            Self::Swaps(replacer) => replacer.load_full(),
        }
    }
}

impl hyper::body::Body for Counted {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let frame = ready!(Pin::new(&mut self.inner).poll_frame(context));
        let data = frame.iter().flatten().find_map(Frame::data_ref);
        let length = data.map_or(0, Bytes::len);
        match (self.direction, &frame) {
            (Direction::Request, _) => self.meter.sent.add(length),
            (Direction::Reply, Some(Err(error))) => {
                self.meter.failed(format_args!("the reply broke off: {}", root_cause(error)));
            }
            (Direction::Reply, _) => self.meter.received.add(length),
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

impl hyper::body::Body for Filtered {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let this = &mut *self;
        loop {
            if let Some(piece) = this.filter.pull()? {
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
            if this.ended {
                let mut trailers = this.trailers.take();
                if let (Some(trailers), Patterns::Masks(owner)) = (&mut trailers, &this.patterns) {
                    mask_values(trailers, &owner.masks());
                }
                return Poll::Ready(trailers.map(|trailers| Ok(Frame::trailers(trailers))));
            }
            let frame = ready!(Pin::new(&mut this.inner).poll_frame(context)).transpose()?;
            this.filter.follow(this.patterns.current());
            match frame.map(Frame::into_data) {
                Some(Ok(chunk)) => {
                    this.filter.push(chunk);
                    // The last chunk then leaves whole, and no tail follows in a write of its own.
                    if this.inner.is_end_stream() {
                        this.ended = true;
                        this.filter.end();
                    }
                }
                last => {
                    this.trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                    this.ended = true;
                    this.filter.end();
                }
            }
        }
    }
}
