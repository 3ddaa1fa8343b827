//! execd's end of a command's output.

use std::io::{self, PipeWriter};

use tokio::net::unix::pipe::Receiver;

use crate::chunk;

pub(crate) struct Pipe(Receiver);

impl Pipe {
    /// Opens a pipe, and also returns its write end for the command, which stays in blocking mode.
    pub(crate) fn new() -> io::Result<(Self, PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        Ok((Self(Receiver::from_owned_fd(reader.into())?), writer))
    }

    /// Returns `None` once every writer has gone. Cancel safe.
    pub(crate) async fn read(&mut self) -> Option<Vec<u8>> {
        chunk::read(&mut self.0).await.ok().flatten()
    }

    /// Takes what is in the pipe now.
    ///
    /// After a command's exit, that completes its output. Reading to the end instead would wait
    /// for every server that it left running.
    pub(crate) fn take_buffered(&mut self) -> Vec<u8> {
        let buffered = rustix::io::ioctl_fionread(&self.0).unwrap_or(0);
        let mut chunk = vec![0; buffered as usize];
        // Read directly, because tokio may not know yet that the pipe is readable.
        let read = rustix::io::read(&self.0, &mut chunk).unwrap_or(0);
        chunk.truncate(read);
        chunk
    }

    /// Closing the pipe would kill its remaining writers with SIGPIPE.
    pub(crate) async fn discard(mut self) {
        while self.read().await.is_some() {}
    }
}
