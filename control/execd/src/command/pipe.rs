//! execd's end of a command's output.

use std::future::poll_fn;
use std::io::{self, PipeWriter};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Poll, ready};

use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::unix::pipe::Receiver;

/// A pipe's default capacity, so one read empties it.
const CHUNK: usize = 64 << 10;

pub(super) struct Pipe(Receiver);

impl Pipe {
    /// Also returns the end for the command, which stays in blocking mode.
    pub(super) fn new() -> io::Result<(Self, PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        Ok((Self(Receiver::from_owned_fd(reader.into())?), writer))
    }

    /// Returns `None` once every writer has gone. Cancel safe.
    pub(super) async fn read(&mut self) -> Option<Vec<u8>> {
        poll_fn(|cx| {
            // On the stack, so that a silent command holds no buffer and a brief one leaves no
            // hole in the heap.
            let mut space = [MaybeUninit::uninit(); CHUNK];
            let mut chunk = ReadBuf::uninit(&mut space);
            let read = ready!(Pin::new(&mut self.0).poll_read(cx, &mut chunk));
            let chunk = chunk.filled();
            Poll::Ready((read.is_ok() && !chunk.is_empty()).then(|| chunk.to_vec()))
        })
        .await
    }

    /// Takes what is in the pipe now.
    ///
    /// After a command's exit, that completes its output. Reading to the end instead would wait
    /// for every server that it left running.
    pub(super) fn take_buffered(&mut self) -> Vec<u8> {
        let buffered = rustix::io::ioctl_fionread(&self.0).unwrap_or(0);
        let mut chunk = vec![0; buffered as usize];
        // Not through tokio, which may not have heard yet that the pipe is readable.
        let read = rustix::io::read(&self.0, &mut chunk).unwrap_or(0);
        chunk.truncate(read);
        chunk
    }

    /// Closing the pipe would kill its remaining writers with SIGPIPE.
    pub(super) async fn discard(mut self) {
        while self.read().await.is_some() {}
    }
}
