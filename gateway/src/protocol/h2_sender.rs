//! The sending half of an HTTP/2 stream, with backpressure.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::{Error, Reason, SendStream};

use super::Chunk;

/// `h2` queues whatever it is sent, so wait for [`poll_ready`](Self::poll_ready) between chunks.
pub(crate) struct H2Sender {
    pub(crate) stream: SendStream<Bytes>,
    may_be_full: bool,
}

impl H2Sender {
    pub(crate) fn new(stream: SendStream<Bytes>) -> Self {
        Self { stream, may_be_full: false }
    }

    pub(crate) fn send(&mut self, chunk: Chunk) -> Result<(), Error> {
        self.may_be_full = !chunk.is_last();
        match chunk {
            Chunk::Data(data) if data.is_empty() => Ok(()),
            Chunk::Data(data) => self.stream.send_data(data, false),
            Chunk::Last(data) => self.stream.send_data(data, true),
            Chunk::Trailers(trailers) => self.stream.send_trailers(*trailers),
        }
    }

    /// Waits until the peer's window has room for more than what is queued.
    pub(crate) fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if self.may_be_full {
            self.stream.reserve_capacity(1);
            while self.stream.capacity() == 0 {
                ready!(self.stream.poll_capacity(cx)).ok_or(Reason::CANCEL)??;
            }
            // An idle stream must hold none of the connection's window.
            self.stream.reserve_capacity(0);
            self.may_be_full = false;
        }
        Poll::Ready(Ok(()))
    }
}
