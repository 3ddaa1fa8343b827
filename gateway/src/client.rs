//! A client's connection, as pingora reads and writes it.
//!
//! It does three things that pingora's own stream does not when it comes from our accept loop:
//!
//! - It bounds a request's head as a whole. Pingora times each read, so a byte a minute would hold
//!   a connection for ever.
//! - It sends a small reply's head and body in one segment, yet holds nothing back.
//! - It lingers on close, so that a refusal reaches a client that is still uploading.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use async_trait::async_trait;
use http::HeaderValue;
use parking_lot::Mutex;
use pingora_core::protocols::raw_connect::ProxyDigest;
use pingora_core::protocols::{
    GetProxyDigest, GetSocketDigest, GetTimingDigest, Peek, Shutdown, SocketDigest, Ssl,
    TimingDigest, UniqueID, UniqueIDType,
};
use pingora_proxy::Session;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufWriter, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

/// From the accept, or from the end of a reply, to the end of the next request's head.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
const HEAD_LIMIT: usize = 64 * 1024;
const LINGER: Duration = Duration::from_secs(2);
const WRITE_BUFFER: usize = 4096;

/// Written from here, because pingora has no hook before a head is complete.
const HEAD_TOO_LARGE: &str = "HTTP/1.1 431 Request Header Fields Too Large\r\n\
    Content-Type: application/json\r\n\
    Connection: close\r\n\r\n\
    {\"code\":\"HEAD_TOO_LARGE\",\"message\":\"The request's head is larger than 64 KiB.\"}";

#[derive(Debug)]
pub(crate) struct Client {
    socket: BufWriter<TcpStream>,
    address: HeaderValue,
    /// Set while a head is awaited. Only the connection's own task takes the lock, which is here
    /// because pingora lends its hooks the stream immutably.
    head: Mutex<Option<HeadAllowance>>,
    timer: Pin<Box<Sleep>>,
    lingering: bool,
}

#[derive(Debug)]
struct HeadAllowance {
    deadline: Instant,
    bytes: usize,
}

impl Client {
    pub(crate) fn new(socket: TcpStream, address: IpAddr) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        let address = address.to_canonical().to_string();
        let client = Self {
            socket: BufWriter::with_capacity(WRITE_BUFFER, socket),
            address: address.try_into().map_err(io::Error::other)?,
            head: Mutex::default(),
            timer: Box::pin(sleep(HEAD_TIMEOUT)),
            lingering: false,
        };
        client.await_head();
        Ok(client)
    }

    pub(crate) fn of(session: &Session) -> Option<&Self> {
        session.stream()?.as_ref().as_any().downcast_ref()
    }

    /// The client's address, ready for `X-Forwarded-For`.
    pub(crate) fn address(&self) -> &HeaderValue {
        &self.address
    }

    /// Starts the limits on the next request's head.
    pub(crate) fn await_head(&self) {
        *self.head.lock() =
            Some(HeadAllowance { deadline: Instant::now() + HEAD_TIMEOUT, bytes: HEAD_LIMIT });
    }

    /// Lifts the limits, for the rest of this exchange.
    pub(crate) fn head_arrived(&self) {
        *self.head.lock() = None;
    }
}

impl AsyncRead for Client {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let mut socket = Pin::new(&mut this.socket);

        // Pingora flushes a reply of known length only at its end. But whenever it waits for the
        // sandbox, it reads here to notice a hang-up, so this is the moment to send what we hold.
        // A flush that is pending wakes the task, which then comes here again.
        if !socket.buffer().is_empty() {
            let _pending = socket.as_mut().poll_flush(cx)?;
        }

        let Some(head) = this.head.get_mut() else {
            return socket.poll_read(cx, buf);
        };
        if head.bytes == 0 {
            ready!(socket.poll_write(cx, HEAD_TOO_LARGE.as_bytes()))?;
            return Poll::Ready(Err(io::Error::other("the request's head is too large")));
        }
        let before = buf.filled().len();
        if socket.poll_read(cx, buf)?.is_ready() {
            head.bytes = head.bytes.saturating_sub(buf.filled().len() - before);
            return Poll::Ready(Ok(()));
        }
        if this.timer.deadline() != head.deadline {
            this.timer.as_mut().reset(head.deadline);
        }
        ready!(this.timer.as_mut().poll(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl AsyncWrite for Client {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    /// Closing a socket with unread data resets it, which can destroy the reply in flight. So we
    /// end our side first, and discard what comes until the client ends its own.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.lingering {
            ready!(Pin::new(&mut self.socket).poll_shutdown(cx))?;
            self.lingering = true;
            self.timer.as_mut().reset(Instant::now() + LINGER);
        }
        let mut scratch = [0; 4096];
        while self.timer.as_mut().poll(cx).is_pending() {
            let mut discarded = ReadBuf::new(&mut scratch);
            ready!(Pin::new(&mut self.socket).poll_read(cx, &mut discarded))?;
            if discarded.filled().is_empty() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}

// The remaining traits make this a stream to pingora. The gateway uses none of the digests.

#[async_trait]
impl Shutdown for Client {
    async fn shutdown(&mut self) {
        // An error means that the client is gone already.
        let _ = AsyncWriteExt::shutdown(self).await;
    }
}

impl UniqueID for Client {
    fn id(&self) -> UniqueIDType {
        self.socket.get_ref().as_raw_fd()
    }
}

impl Ssl for Client {}

impl Peek for Client {}

impl GetTimingDigest for Client {
    fn get_timing_digest(&self) -> Vec<Option<TimingDigest>> {
        Vec::new()
    }
}

impl GetProxyDigest for Client {
    fn get_proxy_digest(&self) -> Option<Arc<ProxyDigest>> {
        None
    }
}

impl GetSocketDigest for Client {
    fn get_socket_digest(&self) -> Option<Arc<SocketDigest>> {
        None
    }
}
