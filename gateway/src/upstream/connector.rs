//! Opens a connection into a sandbox: directly or, to a service on its loopback, through execd.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::protocol::Rejection;
use crate::protocol::socket::BoxIo;
use crate::routing::{Dial, EXECD_PORT, Entry};

/// Long enough for three retransmissions to a service whose backlog is full.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD_SIZE: usize = 1024;

/// Connects to `port` of a sandbox within ten seconds, whichever of its addresses the service is
/// bound to. [`io::ErrorKind::ConnectionRefused`] means that nothing listens there.
pub async fn connect(dial: &dyn Dial, port: u16) -> io::Result<TcpStream> {
    Ok(reach(dial, port).await?.0)
}

/// Like [`connect`], for a request. It also says whether the service is on loopback.
pub(crate) async fn open(entry: &Entry, port: u16) -> Result<(BoxIo, bool), Rejection> {
    match reach(entry.dialer()?, port).await {
        Ok((stream, is_loopback)) => Ok((Box::new(stream), is_loopback)),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
            Err(Rejection::NotListening(port))
        }
        Err(_) => Err(Rejection::Unreachable(port)),
    }
}

async fn reach(dial: &dyn Dial, port: u16) -> io::Result<(TcpStream, bool)> {
    let attempts = async {
        match dial.dial(port).await {
            Err(error)
                if error.kind() == io::ErrorKind::ConnectionRefused && port != EXECD_PORT =>
            {
                Ok((tunnel(dial, port).await?, true))
            }
            direct => Ok::<_, io::Error>((direct?, false)),
        }
    };
    let (socket, is_loopback) = timeout(CONNECT_TIMEOUT, attempts).await??;
    socket.set_nodelay(true)?;
    Ok((socket, is_loopback))
}

async fn tunnel(dial: &dyn Dial, port: u16) -> io::Result<TcpStream> {
    let mut socket = dial.dial(EXECD_PORT).await?;
    let request = format!(
        "GET /sandgate/tunnel/{port} HTTP/1.1\r\n\
         Host: localhost\r\nConnection: upgrade\r\nUpgrade: tcp\r\n\r\n"
    );
    socket.write_all(request.as_bytes()).await?;
    // Any other answer means that nothing listens on loopback either.
    match read_head(&mut socket).await?.starts_with(b"HTTP/1.1 101 ") {
        true => Ok(socket),
        false => Err(io::ErrorKind::ConnectionRefused.into()),
    }
}

/// Takes nothing beyond the head from the socket, since a service may speak first.
async fn read_head(socket: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut head = vec![0; MAX_HEAD_SIZE];
    let mut taken = 0;
    while taken < MAX_HEAD_SIZE {
        let seen = taken + socket.peek(&mut head[taken..]).await?;
        if seen == taken {
            break;
        }
        let end = head[..seen].windows(4).position(|window| window == b"\r\n\r\n").map(|at| at + 4);
        taken += socket.read_exact(&mut head[taken..end.unwrap_or(seen)]).await?;
        if end.is_some() {
            head.truncate(taken);
            return Ok(head);
        }
    }
    Err(io::Error::new(io::ErrorKind::InvalidData, "execd's answer to a tunnel is not HTTP"))
}
