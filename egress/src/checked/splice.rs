//! Relays bytes both ways. Small messages are copied, which takes fewer system calls. Bulk goes
//! through a pipe with `splice`, and never enters this process.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    pin::pin,
};

use futures_util::future::{Either, select};
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{
        TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
};

use crate::meter::{Count, Meter};

const BUFFER: usize = 16 << 10;
const PIPE: usize = 256 << 10;

/// Passes on each side's half-close, and ends when both have closed or either fails.
pub(super) async fn relay(
    client: &mut TcpStream,
    origin: &mut TcpStream,
    meter: &Meter,
) -> io::Result<()> {
    let ((from_client, to_client), (from_origin, to_origin)) = (client.split(), origin.split());
    let (up, down) = (
        pin!(pump(from_client, to_origin, &meter.sent)),
        pin!(pump(from_origin, to_client, &meter.received)),
    );
    let (Either::Left((finished, other)) | Either::Right((finished, other))) =
        select(up, down).await;
    let finished = finished?;
    // The side that has finished is no longer read, so its reset would otherwise go unnoticed.
    match select(other, pin!(finished.ready(Interest::ERROR))).await {
        Either::Left((result, _)) => result.map(drop),
        Either::Right(_) => Err(io::ErrorKind::ConnectionReset.into()),
    }
}

async fn pump<'a>(
    mut from: ReadHalf<'a>,
    mut to: WriteHalf<'a>,
    count: &Count,
) -> io::Result<ReadHalf<'a>> {
    let mut buffer = Vec::with_capacity(BUFFER);
    let mut pipe = None;
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        count.add(buffer.len());
        if buffer.len() == buffer.capacity() {
            // With no descriptors to spare, copying still works.
            pipe = pipe.or_else(|| Pipe::new().ok());
            if let Some(pipe) = &pipe {
                pipe.drain(from.as_ref(), to.as_ref(), count).await?;
            }
        }
        buffer.clear();
    }
    to.shutdown().await?;
    Ok(from)
}

struct Pipe {
    read: OwnedFd,
    write: OwnedFd,
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (read, write) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        // A smaller pipe only moves less at a time.
        let _ = fcntl(&write, FcntlArg::F_SETPIPE_SZ(PIPE as i32));
        Ok(Self { read, write })
    }

    /// Moves all that `from` has waiting. The pipe is empty before and after.
    async fn drain(&self, from: &TcpStream, to: &TcpStream, count: &Count) -> io::Result<()> {
        loop {
            let mut held = match from.try_io(Interest::READABLE, || splice(from, &self.write, PIPE))
            {
                Ok(0) => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                moved => moved?,
            };
            count.add(held);
            while held > 0 {
                held -= to.async_io(Interest::WRITABLE, || splice(&self.read, to, held)).await?;
            }
        }
    }
}

fn splice(from: impl AsFd, to: impl AsFd, length: usize) -> io::Result<usize> {
    Ok(nix::fcntl::splice(from, None, to, None, length, SpliceFFlags::SPLICE_F_NONBLOCK)?)
}
