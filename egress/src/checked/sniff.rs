//! Reads a connection's first bytes to learn what it carries.

use std::{io, time::Duration};

use sandgate_policies::Host;
use tokio::{
    io::AsyncReadExt,
    net::TcpStream,
    time::{Instant, timeout_at},
};

use super::hello::{HANDSHAKE, HelloReader, Progress};

/// How long a ClientHello may take once it has begun.
const HELLO_TIME: Duration = Duration::from_secs(30);
/// A request line that is longer than this is left for the HTTP parser to judge.
const MAX_REQUEST_LINE: usize = 8 << 10;

pub(super) enum Opening {
    Tls(Option<Host>),
    BrokenTls,
    Http,
    /// Another protocol, or nothing yet.
    Other,
}

/// Leaves what it read in `seen`. `patience` bounds the wait for a protocol to show itself.
pub(super) async fn sniff(
    client: &mut TcpStream,
    seen: &mut Vec<u8>,
    patience: Duration,
) -> io::Result<Opening> {
    let start = Instant::now();
    let mut hello = HelloReader::default();
    loop {
        let (wait, fallback) = if seen.first() == Some(&HANDSHAKE) {
            match hello.advance(seen) {
                Ok(Progress::Complete(name)) => return Ok(Opening::Tls(name)),
                Ok(Progress::Incomplete) => (HELLO_TIME.max(patience), Opening::BrokenTls),
                Err(_) => return Ok(Opening::BrokenTls),
            }
        } else {
            let mut request = httparse::Request::new(&mut []);
            let parsed = request.parse(seen);
            match request.version {
                Some(_) => return Ok(Opening::Http),
                None if parsed.is_err() => return Ok(Opening::Other),
                None if seen.len() > MAX_REQUEST_LINE => return Ok(Opening::Http),
                None => (patience, Opening::Other),
            }
        };
        seen.reserve(2048);
        match timeout_at(start + wait, client.read_buf(seen)).await {
            Ok(Ok(0)) | Err(_) => return Ok(fallback),
            Ok(read) => read?,
        };
    }
}
