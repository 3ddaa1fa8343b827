//! The bodies of relayed requests and replies.

use std::error::Error;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use tokio::time::{Sleep, sleep};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use crate::activity::Visit;
use crate::refusal::Refusal;

/// How long a client may leave a body half sent, or a reply unread. Waiting for the sandbox, and
/// silence on a WebSocket or a gRPC call, are not stalls.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(20 * 60);

pub(crate) type BoxError = Box<dyn Error + Send + Sync>;

/// A body that streams.
pub type Body = UnsyncBoxBody<Bytes, io::Error>;

pub(crate) fn whole(bytes: Bytes) -> Body {
    boxed(Full::new(bytes))
}

pub(crate) fn boxed<B>(body: B) -> Body
where
    B: HttpBody<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    body.map_err(io::Error::other).boxed_unsync()
}

/// A client's body. It loses its trailers, which could carry a token past the header filter.
pub(crate) fn upload(body: Body, revocation: Option<CancellationToken>, may_idle: bool) -> Body {
    Watched { is_upload: true, may_idle, ..Watched::new(body, revocation) }.boxed_unsync()
}

/// A sandbox's body. The visit lasts as long as it does.
pub(crate) fn download(body: Body, revocation: Option<CancellationToken>, visit: Visit) -> Body {
    Watched { _visit: Some(visit), ..Watched::new(body, revocation) }.boxed_unsync()
}

/// Fails when its link is revoked, or when it stalls.
struct Watched {
    body: Body,
    revoked: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
    stalled: Option<Pin<Box<Sleep>>>,
    is_upload: bool,
    may_idle: bool,
    _visit: Option<Visit>,
}

impl Watched {
    fn new(body: Body, revocation: Option<CancellationToken>) -> Self {
        let revoked = revocation.map(|token| Box::pin(token.cancelled_owned()));
        Self { body, revoked, stalled: None, is_upload: false, may_idle: true, _visit: None }
    }
}

impl HttpBody for Watched {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.revoked.as_mut().is_some_and(|revoked| revoked.as_mut().poll(cx).is_ready()) {
            return Poll::Ready(Some(Err(io::Error::other(Refusal::InvalidLink))));
        }
        match Pin::new(&mut self.body).poll_frame(cx) {
            Poll::Ready(Some(Ok(frame))) if self.is_upload && frame.is_trailers() => {
                Poll::Ready(None)
            }
            Poll::Pending if !self.may_idle => {
                let stalled = self.stalled.get_or_insert_with(|| Box::pin(sleep(STALL_TIMEOUT)));
                ready!(stalled.as_mut().poll(cx));
                Poll::Ready(Some(Err(io::Error::other(Refusal::SlowBody))))
            }
            other => {
                self.stalled = None;
                other
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
