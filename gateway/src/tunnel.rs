//! Connections to a service that listens only on its sandbox's loopback, by way of execd.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::EXECD_PORT;
use crate::route::Dial;

/// Long enough for three retransmissions to a service whose backlog is full.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const HEAD_LIMIT: usize = 1024;

/// Connects to `port` of a sandbox within ten seconds, whichever of its addresses the service is
/// bound to. [`io::ErrorKind::ConnectionRefused`] means that nothing listens there.
pub async fn connect(dial: &dyn Dial, port: u16) -> io::Result<TcpStream> {
    Ok(reach(dial, port).await?.0)
}

/// Like [`connect`], and says whether the service is on loopback.
pub(crate) async fn reach(dial: &dyn Dial, port: u16) -> io::Result<(TcpStream, bool)> {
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
    // An execd from before tunnels answers 404, which leaves the direct refusal standing.
    match read_head(&mut socket).await?.starts_with(b"HTTP/1.1 101 ") {
        true => Ok(socket),
        false => Err(io::ErrorKind::ConnectionRefused.into()),
    }
}

/// Takes nothing beyond the head from the socket, since a service may speak first.
async fn read_head(socket: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut head = vec![0; HEAD_LIMIT];
    let mut taken = 0;
    while taken < HEAD_LIMIT {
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
