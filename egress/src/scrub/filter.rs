//! The filter for one body: chunks are pushed in, and scrubbed pieces are pulled out.

use std::{mem, sync::Arc};

use bytes::Bytes;

use super::{
    Replacer,
    frames::{Frames, Protocol},
    inflate::Inflater,
    stream::Stream,
};

const MAX_DECODED_PIECE: usize = 64 * 1024;

/// How a body wraps its content. `Grpc` and `WebSocket` carry lengths, so they suit only masking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Plain,
    /// gzip, of any number of members, or zlib. The output is decoded.
    Compressed,
    /// gRPC, or binary gRPC-Web.
    Grpc,
    /// Frames from a server to a client.
    WebSocket,
}

/// Why a body cannot be scrubbed, and so must not be passed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("the compressed body is not valid gzip or zlib")]
    Corrupt,
    #[error("the compressed body was cut short")]
    Truncated,
    #[error("a gRPC message is compressed or has unknown flags")]
    GrpcFlags,
    #[error("a WebSocket frame uses an extension, such as compression")]
    WebSocketExtension,
    #[error("a WebSocket frame from the origin is masked")]
    WebSocketMasked,
}

/// A stream filter, whose output does not depend on how its input is chunked.
pub struct Filter {
    decoder: Decoder,
    stream: Stream,
    input: Bytes,
    output: Bytes,
    ended: bool,
    failure: Option<Unreadable>,
}

enum Decoder {
    Plain,
    Compressed(Box<Inflater>),
    Framed(Frames),
}

impl Filter {
    pub fn new(replacer: Arc<Replacer>, framing: Framing) -> Self {
        let decoder = match framing {
            Framing::Plain => Decoder::Plain,
            Framing::Compressed => Decoder::Compressed(Box::default()),
            Framing::Grpc => Decoder::Framed(Frames::new(Protocol::Grpc)),
            Framing::WebSocket => Decoder::Framed(Frames::new(Protocol::WebSocket)),
        };
        let input = Bytes::new();
        let output = Bytes::new();
        Self { decoder, stream: Stream::new(replacer), input, output, ended: false, failure: None }
    }

    /// Treats the rest of the body with `replacer`, which must mask if and only if the last one did.
    pub fn follow(&mut self, replacer: Arc<Replacer>) {
        self.stream.follow(replacer);
    }

    /// Call only when `pull` has returned `None`.
    pub fn push(&mut self, chunk: Bytes) {
        debug_assert!(self.input.is_empty() && !self.ended, "the filter did not ask for input");
        self.input = chunk;
    }

    /// No more input. `pull` then gives what was held back, or an error if compressed input was
    /// cut short. An entirely empty body is fine.
    pub fn end(&mut self) {
        self.ended = true;
    }

    /// The next non-empty piece of output, or `None` when it needs input or has finished.
    ///
    /// An error is final: it is repeated, and what was held back is never released.
    pub fn pull(&mut self) -> Result<Option<Bytes>, Unreadable> {
        if self.output.is_empty() && self.failure.is_none() {
            self.failure = self.refill().err();
        }
        if self.output.is_empty() {
            return self.failure.map_or(Ok(None), Err);
        }
        let compressed = matches!(self.decoder, Decoder::Compressed(_));
        if compressed && self.output.len() > MAX_DECODED_PIECE {
            return Ok(Some(self.output.split_to(MAX_DECODED_PIECE)));
        }
        Ok(Some(mem::take(&mut self.output)))
    }

    /// May leave output as well as fail: the frames before a bad one are still delivered.
    fn refill(&mut self) -> Result<(), Unreadable> {
        let Self { decoder, stream, input, output, ended, .. } = self;
        match decoder {
            Decoder::Plain | Decoder::Framed(_) if input.is_empty() => {}
            Decoder::Plain => *output = stream.feed(mem::take(input), *ended),
            Decoder::Framed(frames) => frames.filter(mem::take(input), stream, output)?,
            Decoder::Compressed(inflater) => {
                while let Some(decoded) = inflater.read(input)? {
                    *output = stream.feed(decoded, false);
                    if !output.is_empty() {
                        return Ok(());
                    }
                }
                if *ended && !inflater.is_complete() {
                    return Err(Unreadable::Truncated);
                }
            }
        }
        if *ended && output.is_empty() {
            *output = stream.feed(Bytes::new(), true);
        }
        Ok(())
    }
}
