//! A client's connection, as pingora reads and writes it.
//!
//! It does five things that pingora's own stream does not when it comes from our accept loop:
//!
//! - It bounds a request's head as a whole. Pingora times each read, so a byte a minute would hold
//!   a connection for ever.
//! - It sends a small reply's head and body in one segment, yet holds nothing back.
//! - It lingers on close, so that a refusal reaches a client that is still uploading.
//! - It cuts an exchange whose link is revoked.
//! - It leaves pingora, and its buffers, once it carries a WebSocket.

use std::os::fd::{AsRawFd, RawFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, io};

use async_trait::async_trait;
use parking_lot::Mutex;
use pingora_core::protocols::raw_connect::ProxyDigest;
use pingora_core::protocols::{
    GetProxyDigest, GetSocketDigest, GetTimingDigest, Peek, Shutdown, SocketDigest, Ssl,
    TimingDigest, UniqueID, UniqueIDType,
};
use pingora_proxy::Session;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufWriter, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep, sleep_until};
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use crate::caller::Caller;
use crate::crowd::{Busy, Seat};
use crate::headers::HEAD_LIMIT;
use crate::proxy::bug;
use crate::revocation::Revocation;
use crate::stream::Stream;
use crate::table::Entry;

pub(crate) type Transport = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// From the accept, or from the end of a reply, to the end of the next request's head.
pub(crate) const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
const LINGER: Duration = Duration::from_secs(2);
const WRITE_BUFFER: usize = 4096;

/// Written from here, because pingora has no hook before a head is complete.
const HEAD_TOO_LARGE: &str = "HTTP/1.1 431 Request Header Fields Too Large\r\n\
    Content-Type: application/json\r\n\
    Connection: close\r\n\r\n\
    {\"code\":\"HEAD_TOO_LARGE\",\"message\":\"The request's head is larger than 64 KiB.\"}";

/// Only the connection's own task takes the locks, which are here because pingora lends its hooks
/// the stream immutably.
pub(crate) struct Client {
    /// `None` once it is handed over.
    socket: Mutex<Option<(BufWriter<Transport>, oneshot::Sender<Handover>)>>,
    descriptor: RawFd,
    caller: Arc<Caller>,
    seat: Seat,
    limit: Mutex<Limit>,
    /// That of the latest exchange that a link opened.
    revocation: Mutex<Option<Revocation>>,
    timer: Pin<Box<Sleep>>,
    lingering: bool,
}

/// What the connection's task does once pingora has let go.
pub(crate) struct Handover {
    socket: BufWriter<Transport>,
    stream: Stream,
    early: Vec<u8>,
    _busy: Busy,
}

enum Limit {
    None,
    /// A head is awaited.
    Head {
        deadline: Instant,
        bytes: usize,
    },
    /// A link opened the exchange.
    Revocation,
}

impl Client {
    /// The first head is due by `deadline`.
    pub(crate) fn new(
        transport: Transport,
        caller: Caller,
        seat: Seat,
        deadline: Instant,
    ) -> (Self, oneshot::Receiver<Handover>) {
        let descriptor = match &transport {
            Either::Left(plain) => plain.as_raw_fd(),
            Either::Right(tls) => tls.get_ref().0.as_raw_fd(),
        };
        let (sender, handover) = oneshot::channel();
        let client = Self {
            socket: Mutex::new(Some((BufWriter::with_capacity(WRITE_BUFFER, transport), sender))),
            descriptor,
            caller: Arc::new(caller),
            limit: Mutex::new(Limit::Head { deadline, bytes: HEAD_LIMIT }),
            seat,
            revocation: Mutex::default(),
            timer: Box::pin(sleep_until(deadline)),
            lingering: false,
        };
        (client, handover)
    }

    pub(crate) fn of(session: &Session) -> pingora_core::Result<&Self> {
        let client = session.stream().and_then(|stream| stream.as_ref().as_any().downcast_ref());
        client.ok_or_else(|| bug("the connection is not from our listener"))
    }

    pub(crate) fn caller(&self) -> &Arc<Caller> {
        &self.caller
    }

    /// Starts the limits on the next request's head.
    pub(crate) fn await_head(&self) {
        let deadline = Instant::now() + HEAD_TIMEOUT;
        *self.limit.lock() = Limit::Head { deadline, bytes: HEAD_LIMIT };
    }

    /// Lifts the limits, for the rest of this exchange.
    pub(crate) fn head_arrived(&self) {
        *self.limit.lock() = Limit::None;
    }

    pub(crate) fn occupy(&self) -> Busy {
        self.seat.occupy()
    }

    /// Fails the rest of this exchange once the links of `entry` are revoked.
    pub(crate) fn cut_with_links(&self, entry: &Entry) {
        let mut revocation = self.revocation.lock();
        if !revocation.as_ref().is_some_and(|it| it.is_of(entry)) {
            *revocation = Some(Revocation::of(entry));
        }
        *self.limit.lock() = Limit::Revocation;
    }

    /// Gives the connection to `stream`. To pingora it is closed from now on.
    pub(crate) fn hand_over(&self, stream: Stream, early: Vec<u8>) {
        if let Some((socket, sender)) = self.socket.lock().take() {
            let _task_is_gone =
                sender.send(Handover { socket, stream, early, _busy: self.seat.occupy() });
        }
    }

    /// The socket, and what else a poll needs, if the exchange may go on.
    fn parts(&mut self, cx: &mut Context<'_>) -> io::Result<Parts<'_>> {
        let limit = self.limit.get_mut();
        if matches!(limit, Limit::Revocation)
            && self.revocation.get_mut().as_mut().is_none_or(|it| it.has_come(cx))
        {
            *self.socket.get_mut() = None;
            *limit = Limit::None;
        }
        let (socket, _) = self.socket.get_mut().as_mut().ok_or(io::ErrorKind::NotConnected)?;
        Ok(Parts { socket: Pin::new(socket), limit, timer: self.timer.as_mut() })
    }
}

struct Parts<'a> {
    socket: Pin<&'a mut BufWriter<Transport>>,
    limit: &'a mut Limit,
    timer: Pin<&'a mut Sleep>,
}

impl Handover {
    pub(crate) async fn run(mut self) {
        if self.socket.flush().await.is_ok() {
            self.stream.run(self.socket.into_inner(), self.early).await;
        }
    }
}

impl AsyncRead for Client {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Parts { mut socket, limit, mut timer } = self.get_mut().parts(cx)?;

        // Pingora flushes a reply of known length only at its end. But whenever it waits for the
        // sandbox, it reads here to notice a hang-up, so this is the moment to send what we hold.
        // A flush that is pending wakes the task, which then comes here again.
        let _pending = socket.as_mut().poll_flush(cx)?;

        let Limit::Head { deadline, bytes } = limit else {
            return socket.poll_read(cx, buf);
        };
        if *bytes == 0 {
            ready!(socket.poll_write(cx, HEAD_TOO_LARGE.as_bytes()))?;
            return Poll::Ready(Err(io::Error::other("the request's head is too large")));
        }
        let before = buf.filled().len();
        if socket.poll_read(cx, buf)?.is_ready() {
            *bytes = bytes.saturating_sub(buf.filled().len() - before);
            return Poll::Ready(Ok(()));
        }
        if timer.deadline() != *deadline {
            timer.as_mut().reset(*deadline);
        }
        ready!(timer.poll(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl AsyncWrite for Client {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.parts(cx)?.socket.poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.parts(cx)?.socket.poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.parts(cx)?.socket.poll_flush(cx)
    }

    /// Closing a socket with unread data resets it, which can destroy the reply in flight. So we
    /// end our side first, and discard what comes until the client ends its own.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.lingering {
            ready!(self.parts(cx)?.socket.poll_shutdown(cx))?;
            self.lingering = true;
            self.timer.as_mut().reset(Instant::now() + LINGER);
        }
        let mut scratch = [0; 4096];
        while self.timer.as_mut().poll(cx).is_pending() {
            let mut discarded = ReadBuf::new(&mut scratch);
            ready!(self.parts(cx)?.socket.poll_read(cx, &mut discarded))?;
            if discarded.filled().is_empty() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}

// The remaining traits make this a stream to pingora. The gateway uses none of the digests.

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("caller", &self.caller).finish_non_exhaustive()
    }
}

#[async_trait]
impl Shutdown for Client {
    async fn shutdown(&mut self) {
        // An error means that the client is gone already.
        let _ = AsyncWriteExt::shutdown(self).await;
    }
}

impl UniqueID for Client {
    fn id(&self) -> UniqueIDType {
        self.descriptor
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
