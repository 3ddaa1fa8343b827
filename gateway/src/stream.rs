//! A WebSocket after its handshake. No HTTP library holds it, and while idle it has no buffer.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::pin::{Pin, pin};
use std::task::{Poll, ready};
use std::time::Duration;

use futures_util::future::{Either, select};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::activity::Visit;
use crate::bridge;

/// How long one side may go on after the other has ended.
pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const CHUNK: usize = 64 * 1024;

/// The sandbox's side of a stream, waiting for the client's.
pub(crate) struct Stream {
    pub(crate) service: Service,
    pub(crate) revocation: Option<CancellationToken>,
    pub(crate) visit: Visit,
}

pub(crate) enum Service {
    /// It speaks WebSocket itself.
    WebSocket(Upgraded),
    /// It speaks plain TCP, and the gateway does the framing.
    Tcp { socket: TcpStream, half_close: bool },
}

impl Stream {
    /// `early` is what the client sent behind its request's head.
    pub(crate) async fn run(self, client: impl AsyncRead + AsyncWrite + Send, early: Vec<u8>) {
        let Self { service, revocation, visit: _visit } = self;
        let (reader, writer) = tokio::io::split(client);
        let reader = io::Cursor::new(early).chain(reader);
        let carrying = async {
            match service {
                Service::WebSocket(service) => {
                    let (from_service, to_service) = tokio::io::split(TokioIo::new(service));
                    let inward = pin!(pump(reader, to_service));
                    match select(inward, pin!(pump(from_service, writer))).await {
                        Either::Left((_, rest)) => drop(timeout(CLOSE_TIMEOUT, rest).await),
                        Either::Right((_, rest)) => drop(timeout(CLOSE_TIMEOUT, rest).await),
                    }
                }
                Service::Tcp { socket, half_close } => {
                    let client = tokio::io::join(reader, writer);
                    Box::pin(bridge::serve(client, socket, half_close)).await;
                }
            }
        };
        revocation.unwrap_or_default().run_until_cancelled(carrying).await;
    }
}

/// The next bytes, or none at the end. Memory is taken only once they have arrived.
pub(crate) async fn next_chunk(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    poll_fn(|cx| {
        let mut space = [MaybeUninit::uninit(); CHUNK];
        let mut chunk = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut *reader).poll_read(cx, &mut chunk))?;
        Poll::Ready(Ok(chunk.filled().to_vec()))
    })
    .await
}

async fn pump(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    while let Ok(chunk) = next_chunk(&mut from).await
        && !chunk.is_empty()
    {
        to.write_all(&chunk).await?;
        to.flush().await?;
    }
    to.shutdown().await
}
