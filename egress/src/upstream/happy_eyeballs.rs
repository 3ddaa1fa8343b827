//! Happy eyeballs (RFC 8305): connects to whichever of a name's addresses answers first.

use std::{io, net::SocketAddr, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use socket2::SockRef;
use tokio::{net::TcpStream, time::timeout};

use super::connector::CONNECT_TIMEOUT;
use crate::socket;

/// How long one address has to answer before the next is tried in parallel.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

pub(super) async fn connect_first(addresses: &[SocketAddr]) -> io::Result<(TcpStream, SocketAddr)> {
    let mut waiting = addresses.iter().copied();
    let mut attempts = FuturesUnordered::new();
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    loop {
        attempts.extend(waiting.next().map(|address| async move {
            let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
            socket::tune(&SockRef::from(&stream))?;
            Ok((stream, address))
        }));
        let wait = if waiting.len() > 0 { ATTEMPT_DELAY } else { CONNECT_TIMEOUT };
        match timeout(wait, attempts.next()).await {
            Ok(Some(Ok(connected))) => return Ok(connected),
            Ok(Some(Err(error))) => failure = error,
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}
