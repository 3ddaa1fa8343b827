//! JSON messages between two processes, each with its length before it and perhaps descriptors.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::retry_on_intr,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
    process::{Signal, pidfd_send_signal},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::UnixStream,
};

/// Room for the most descriptors that the kernel passes in one message.
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(253));
const EXIT_TIMEOUT: Timespec = Timespec { tv_sec: 30, tv_nsec: 0 };

/// No method is cancel safe.
pub(crate) struct Channel(pub UnixStream);

impl Channel {
    pub(crate) async fn send(
        &mut self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let body = serde_json::to_vec(message)?;
        // Descriptors travel with a byte of their own, which cannot be sent in part.
        let send_descriptors = || {
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
                return Err(io::Error::other("too many earlier processes are still draining"));
            }
            Ok(sendmsg(&self.0, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?)
        };
        self.0.async_io(Interest::WRITABLE, send_descriptors).await?;
        self.0.write_u64(body.len() as u64).await?;
        self.0.write_all(&body).await
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<(T, Vec<OwnedFd>)> {
        let receive_descriptors = || {
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::CMSG_CLOEXEC;
            if recvmsg(&self.0, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?.bytes == 0 {
                return Err(io::Error::other("the other process has ended"));
            }
            let rights = control.drain().filter_map(|message| match message {
                RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
                _ => None,
            });
            Ok(rights.flatten().collect())
        };
        let descriptors = self.0.async_io(Interest::READABLE, receive_descriptors).await?;
        let mut body = Vec::new();
        let length = self.0.read_u64().await?;
        (&mut self.0).take(length).read_to_end(&mut body).await?;
        Ok((serde_json::from_slice(&body)?, descriptors))
    }

    pub(crate) async fn call<T: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
    ) -> io::Result<(T, Vec<OwnedFd>)> {
        self.send(request, &[]).await?;
        self.receive().await
    }
}

/// Kills the process of `pidfd`, and waits until its sockets are closed.
pub(crate) async fn kill(pidfd: OwnedFd) {
    // This fails only if it has ended.
    let _ = pidfd_send_signal(&pidfd, Signal::KILL);
    let wait = move || {
        retry_on_intr(|| {
            poll(&mut [PollFd::new(&pidfd.as_fd(), PollFlags::IN)], Some(&EXIT_TIMEOUT))
        })
    };
    let _ = tokio::task::spawn_blocking(wait).await;
}
