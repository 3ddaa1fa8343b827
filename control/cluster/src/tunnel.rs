//! The only way into a pod: a connection to its node's agent, which dials the sandbox by its id.
//! So a route that is out of date cannot reach the next owner of an address.
//!
//! The agent sends a nonce. The gateway sends the port, `namespace.id` with its length, and an HMAC
//! of all of those. The agent answers with one byte, and from then on carries bytes unchanged.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use axum::serve::Listener;
use ring::{
    digest::SHA256_OUTPUT_LEN,
    hmac,
    rand::{SystemRandom, generate},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional_with_sizes},
    net::{TcpListener, TcpStream},
    time::timeout,
};

const NONCE_BYTES: usize = 16;
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const BUFFER: usize = 16 << 10;
const CONNECTED: u8 = 0;
const REFUSED: u8 = 1;
const FAILED: u8 = 2;

pub(crate) async fn open(
    agent: SocketAddr,
    key: &[u8],
    sandbox: &str,
    port: u16,
) -> io::Result<TcpStream> {
    // To the gateway, a refusal means that nothing listens in the sandbox.
    let mut stream = TcpStream::connect(agent).await.map_err(io::Error::other)?;
    stream.set_nodelay(true)?;
    let mut nonce = [0; NONCE_BYTES];
    stream.read_exact(&mut nonce).await?;
    let length = u8::try_from(sandbox.len()).map_err(io::Error::other)?;
    let target = [&port.to_be_bytes()[..], &[length], sandbox.as_bytes()].concat();
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), &[&nonce[..], &target].concat());
    stream.write_all(&[&target, tag.as_ref()].concat()).await?;
    match stream.read_u8().await? {
        CONNECTED => Ok(stream),
        REFUSED => Err(io::ErrorKind::ConnectionRefused.into()),
        _ => Err(io::Error::other("the node's agent cannot reach the sandbox")),
    }
}

pub(crate) async fn serve<F: Future<Output = io::Result<TcpStream>> + Send>(
    mut listener: TcpListener,
    key: &[u8],
    dial: impl Fn(String, u16) -> F + Send + Sync + 'static,
) {
    let shared = Arc::new((hmac::Key::new(hmac::HMAC_SHA256, key), dial));
    loop {
        let ((mut outer, _), shared) = (Listener::accept(&mut listener).await, shared.clone());
        tokio::spawn(async move {
            let (key, dial) = &*shared;
            let (sandbox, port) = timeout(HANDSHAKE_TIME, admit(&mut outer, key)).await??;
            let mut inner = match timeout(HANDSHAKE_TIME, dial(sandbox, port)).await? {
                Ok(inner) => inner,
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                    return outer.write_u8(REFUSED).await;
                }
                Err(_) => return outer.write_u8(FAILED).await,
            };
            outer.write_u8(CONNECTED).await?;
            let carried =
                copy_bidirectional_with_sizes(&mut outer, &mut inner, BUFFER, BUFFER).await;
            // A reset must not look like an orderly end, or a cut reply would pass for a whole one.
            carried.map(drop).or_else(|_| outer.set_zero_linger().and(inner.set_zero_linger()))
        });
    }
}

async fn admit(stream: &mut TcpStream, key: &hmac::Key) -> io::Result<(String, u16)> {
    stream.set_nodelay(true)?;
    // A gateway's node can vanish, and would leave its tunnels open for good.
    socket2::SockRef::from(&*stream)
        .set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
    let nonce: [u8; NONCE_BYTES] =
        generate(&SystemRandom::new()).map_err(|_| io::ErrorKind::Other)?.expose();
    stream.write_all(&nonce).await?;
    let mut head = [0; 3];
    stream.read_exact(&mut head).await?;
    let mut rest = vec![0; usize::from(head[2]) + SHA256_OUTPUT_LEN];
    stream.read_exact(&mut rest).await?;
    let (sandbox, tag) = rest.split_at(head[2].into());
    hmac::verify(key, &[&nonce[..], &head, sandbox].concat(), tag)
        .map_err(|_| io::ErrorKind::PermissionDenied)?;
    Ok((String::from_utf8_lossy(sandbox).into_owned(), u16::from_be_bytes([head[0], head[1]])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_node_s_key_opens_a_tunnel_and_a_refusal_is_told_from_a_failure() {
        let (agent, service) = (TcpListener::bind("127.0.0.1:0"), TcpListener::bind("127.0.0.1:0"));
        let (agent, service) = (agent.await.unwrap(), service.await.unwrap());
        let (address, inside) = (agent.local_addr().unwrap(), service.local_addr().unwrap());
        let dial = move |sandbox: String, port| async move {
            match (sandbox.as_str(), port) {
                ("a", 80) => TcpStream::connect(inside).await,
                ("a", _) => Err(io::ErrorKind::ConnectionRefused.into()),
                _ => Err(io::ErrorKind::NotFound.into()),
            }
        };
        tokio::spawn(async move { serve(agent, b"key", dial).await });
        let failure =
            async |key, sandbox, port| open(address, key, sandbox, port).await.unwrap_err().kind();

        assert_eq!(failure(b"yek", "a", 80).await, io::ErrorKind::UnexpectedEof);
        assert_eq!(failure(b"key", "a", 81).await, io::ErrorKind::ConnectionRefused);
        assert_eq!(failure(b"key", "b", 80).await, io::ErrorKind::Other);
        let mut stream = open(address, b"key", "a", 80).await.unwrap();
        service.accept().await.unwrap().0.write_u8(7).await.unwrap();
        assert_eq!(stream.read_u8().await.unwrap(), 7);
    }
}
