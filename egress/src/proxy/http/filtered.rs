//! A body that streams through the scrubber, to mask secrets or to replace placeholders.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use http_body_util::BodyExt;
use hyper::body::Frame;

use crate::{
    body::{Body, BodyError},
    sandbox::Sandbox,
    scrub::{Filter, Framing, Replacer},
};

/// What a filter replaces. It may change while the body streams.
pub(super) enum Patterns {
    /// In a response: this sandbox's secrets.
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

pub(super) fn filtered(inner: Body, patterns: Patterns, framing: Framing) -> Body {
    let filter = Filter::new(patterns.current(), framing);
    Filtered { inner, filter, patterns, ended: false, trailers: None }.boxed()
}

pub(super) fn mask_values(headers: &mut HeaderMap, masks: &Replacer) {
    for value in headers.values_mut() {
        if let Some(masked) = masks.replace(value.as_bytes()) {
            *value = HeaderValue::try_from(masked).unwrap_or(HeaderValue::from_static("*"));
        }
    }
}

impl Patterns {
    fn current(&self) -> Arc<Replacer> {
        match self {
            Self::Masks(sandbox) => sandbox.masks(),
            Self::Swaps(replacer) => replacer.load_full(),
        }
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
                if let (Some(trailers), Patterns::Masks(sandbox)) = (&mut trailers, &this.patterns)
                {
                    mask_values(trailers, &sandbox.masks());
                }
                return Poll::Ready(trailers.map(|trailers| Ok(Frame::trailers(trailers))));
            }
            let frame = ready!(Pin::new(&mut this.inner).poll_frame(context)).transpose()?;
            this.filter.follow(this.patterns.current());
            match frame.map(Frame::into_data) {
                Some(Ok(chunk)) => {
                    this.filter.push(chunk);
                    // Ending now lets the held-back bytes leave with the last chunk, in one write.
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
