//! A range of a compressed reply under a secret. It cannot be decoded by itself, so the proxy asks
//! the origin for the whole, and searches that as far as the range's end.
//!
//! The client gets its range out of the bytes that were searched. A large object with a strong ETag
//! is the exception: its ranges share one search, and each is then passed on as the origin sent it.

use std::{ops::Range, time::Duration};

use futures_util::stream;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};

use super::{
    compressed::{DOCUMENT_WAIT, LOOKAHEAD, Scan},
    head::{codings_of, remove_headers},
    send::{copy_head, send_aside},
    upstreams::Upstreams,
};
use crate::{
    body::{Body, BodyError},
    proxy::{
        flow::ProxyFlow,
        recorder::{FlowError, FlowRecorder},
    },
    sandbox::RangeQuery,
    scrub::{Codings, Unreadable},
};

/// Azure's clients use the second.
pub(super) const HEADERS: [&str; 2] = ["range", "x-ms-range"];
/// How long a shared search waits to be asked about another range.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
/// A shared search may end just as it is asked, or lose its connection.
const MAX_ATTEMPTS: usize = 3;

#[derive(Debug, thiserror::Error)]
pub(super) enum RangeError {
    #[error("the origin answered {0} when asked for the whole")]
    Status(StatusCode),
    #[error("the whole is not what the range is part of")]
    Changed,
    #[error("the whole kept breaking off")]
    BrokeOff,
    #[error(transparent)]
    Body(#[from] BodyError),
    #[error(transparent)]
    Flow(#[from] FlowError),
}

/// How to ask again for what a request wanted a range of.
pub(super) struct Whole<'a> {
    /// The request as it was sent, with its secrets.
    pub request: Box<Request<Body>>,
    pub flow: &'a ProxyFlow<'a>,
    pub upstreams: &'a Upstreams,
    pub recorder: &'a FlowRecorder,
}

/// What a 206 says that it holds.
struct Part {
    range: Range<u64>,
    total: Option<u64>,
    codings: Codings,
    etag: Option<HeaderValue>,
}

/// Whether a 206 holds all of the body after all.
pub(super) fn is_whole(headers: &HeaderMap) -> bool {
    Part::of(headers)
        .is_some_and(|part| part.range.start == 0 && part.total == Some(part.range.end))
}

impl Whole<'_> {
    /// A 206 that answers `If-Range` need not repeat `Content-Encoding` (RFC 9110, 15.3.7). This
    /// learns it from the head of the whole.
    pub(super) async fn restore_encoding(&self, part: &mut HeaderMap) -> Result<(), RangeError> {
        if self.request.headers().contains_key(header::IF_RANGE)
            && !part.contains_key(header::CONTENT_ENCODING)
        {
            let whole = self.fetch().await?;
            for coding in whole.headers().get_all(header::CONTENT_ENCODING) {
                part.append(header::CONTENT_ENCODING, coding.clone());
            }
        }
        Ok(())
    }

    /// Makes the 206 `response` safe to pass on. If it has several ranges, it is instead replaced by
    /// the 200 with the whole, which still has to be scrubbed.
    pub(super) async fn verify(&self, response: &mut Response<Body>) -> Result<(), RangeError> {
        let Some(part) = Part::of(response.headers()) else {
            *response = self.fetch().await?;
            return Ok(());
        };
        let is_large = part.total.is_some_and(|total| total > LOOKAHEAD as u64);
        if is_large && part.etag.as_ref().is_some_and(|tag| tag.as_bytes().starts_with(b"\"")) {
            return self.ask_shared_scan(&part).await;
        }
        *response.body_mut() = Body::default();
        let scan = self.scan(&part).await?;
        if scan.has_secret() {
            return Err(BodyError::from(Unreadable::CompressedSecret).into());
        }
        *response.body_mut() = slice(scan, part.range);
        Ok(())
    }

    async fn ask_shared_scan(&self, part: &Part) -> Result<(), RangeError> {
        let downstream = self.flow.downstream;
        let origin = (self.request.headers().get(header::HOST), downstream.original.port());
        let object = (origin, self.request.uri(), &part.etag, part.total, part.codings);
        for _ in 0..MAX_ATTEMPTS {
            let (scan, queries) = downstream.sandbox.scans.of(object);
            if let Some(queries) = queries {
                let answers = answer_queries(self.scan(part).await?, queries);
                downstream.sandbox.account.turns.spawn(answers);
            }
            let (answer, answered) = oneshot::channel();
            if scan.send(RangeQuery { end: part.range.end, answer }).await.is_ok()
                && let Ok(verdict) = answered.await
            {
                return Ok(verdict.map_err(BodyError::from)?);
            }
        }
        Err(RangeError::BrokeOff)
    }

    async fn scan(&self, part: &Part) -> Result<Scan, RangeError> {
        let (whole, body) = self.fetch().await?.into_parts();
        let length = hyper::body::Body::size_hint(&body).exact();
        if codings_of(&whole.headers) != Some(part.codings)
            || whole.headers.get(header::ETAG) != part.etag.as_ref()
            || length.zip(part.total).is_some_and(|(length, total)| length != total)
        {
            return Err(RangeError::Changed);
        }
        let sandbox = &self.flow.downstream.sandbox;
        Ok(Scan::start(body, part.codings, true, DOCUMENT_WAIT, sandbox).await?)
    }

    async fn fetch(&self) -> Result<Response<Body>, RangeError> {
        let mut request = copy_head(&self.request);
        remove_headers(request.headers_mut(), |name| {
            HEADERS.contains(&name) || name == "if-range" || name.starts_with("x-ms-range-")
        });
        let whole = send_aside(request, self.flow, self.upstreams, self.recorder).await?;
        match whole.status() {
            StatusCode::OK => Ok(whole),
            status => Err(RangeError::Status(status)),
        }
    }
}

impl Part {
    fn of(headers: &HeaderMap) -> Option<Self> {
        let text = headers.get(header::CONTENT_RANGE)?.to_str().ok()?.to_ascii_lowercase();
        let (range, total) = text.strip_prefix("bytes ")?.split_once('/')?;
        let (first, last) = range.split_once('-')?;
        Some(Self {
            range: first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?,
            total: total.parse().ok(),
            codings: codings_of(headers)?,
            etag: headers.get(header::ETAG).cloned(),
        })
    }
}

fn slice(scan: Scan, range: Range<u64>) -> Body {
    let Range { start, end } = range;
    let frames = stream::try_unfold((scan, 0), move |(mut scan, mut offset)| async move {
        while offset < end {
            let bytes = scan.next().await?.ok_or(Unreadable::Truncated)?;
            let within = |at: u64| at.saturating_sub(offset).min(bytes.len() as u64) as usize;
            let wanted = within(start)..within(end);
            offset += bytes.len() as u64;
            if !wanted.is_empty() {
                return Ok(Some((Frame::data(bytes.slice(wanted)), (scan, offset))));
            }
        }
        Ok::<_, BodyError>(None)
    });
    StreamBody::new(frames).boxed()
}

/// Reads no further than it is asked to, so a small range does not download a large object.
async fn answer_queries(scan: Scan, mut queries: mpsc::Receiver<RangeQuery>) {
    let mut scan = Ok(scan);
    let mut clean = 0;
    while let Ok(Some(RangeQuery { end, mut answer })) = timeout(IDLE_TIMEOUT, queries.recv()).await
    {
        while let Some(running) = scan.as_mut().ok().filter(|_| clean < end) {
            let next = tokio::select! {
                next = running.next() => next,
                () = answer.closed() => break,
            };
            match next {
                Ok(Some(bytes)) => clean += bytes.len() as u64,
                Ok(None) => scan = Err(Unreadable::Truncated),
                Err(BodyError::Unreadable(cause)) => scan = Err(cause),
                Err(_) => return,
            }
        }
        if clean >= end {
            let _ = answer.send(Ok(()));
        } else if let Err(cause) = scan {
            let _ = answer.send(Err(cause));
        }
    }
}
