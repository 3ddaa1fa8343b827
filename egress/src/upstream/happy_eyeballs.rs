//! Happy eyeballs (RFC 8305): connects to whichever of a name's addresses answers first.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use socket2::Type;
use tokio::{net::TcpStream, time::timeout};

use super::{ReceiveBuffer, connector::CONNECT_TIMEOUT};
use crate::{
    edge::{PodSource, socket_towards},
    shares::{Account, Cost, PortClaim},
    socket,
};

/// How long one address has to answer before the next is tried in parallel.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// A connection for a sandbox is charged to its `account`. The server's own has none.
pub(super) async fn connect_first(
    addresses: &[SocketAddr],
    account: Option<&Arc<Account>>,
    pod: Option<&PodSource>,
) -> io::Result<(TcpStream, SocketAddr)> {
    let mut waiting = addresses.iter().copied();
    let mut attempts = FuturesUnordered::new();
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    loop {
        let is_parallel = !attempts.is_empty();
        attempts.extend(waiting.next().map(|address| attempt(address, account, pod, is_parallel)));
        let wait = if waiting.len() > 0 { ATTEMPT_DELAY } else { CONNECT_TIMEOUT };
        match timeout(wait, attempts.next()).await {
            Ok(Some(Ok(connected))) => return Ok(connected),
            Ok(Some(Err(error))) => failure = error,
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}

/// The caller has claimed one descriptor, so only an attempt that `is_parallel` needs another.
async fn attempt(
    address: SocketAddr,
    account: Option<&Arc<Account>>,
    pod: Option<&PodSource>,
    is_parallel: bool,
) -> io::Result<(TcpStream, SocketAddr)> {
    let descriptor = account.filter(|_| is_parallel).map(|account| account.claim(Cost::SOCKET));
    let _descriptor = descriptor.transpose().map_err(io::Error::other)?;
    let port = match account {
        Some(account) => Some(PortClaim::new(account, address).await.map_err(io::Error::other)?),
        None => None,
    };
    let stream = socket::begin_connect(socket_towards(address, Type::STREAM, pod)?, address)?;
    // Before the wait, because a connect that is cancelled can still leave its port in TIME_WAIT.
    if let Some((port, account)) = port.zip(account) {
        port.hold_for(&stream)?;
        ReceiveBuffer::keep_small(&stream, account);
    }
    timeout(CONNECT_TIMEOUT, stream.writable()).await??;
    stream.take_error()?.map_or(Ok((stream, address)), Err)
}
