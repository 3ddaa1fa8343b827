//! Running out of descriptors. The limit is the process's, so this test has a binary of its own.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use prometheus_client::registry::Registry;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sandgate_gateway::{Gateway, PolicyApi, Settings};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

struct EmptyPolicy;

#[async_trait]
impl PolicyApi for EmptyPolicy {
    async fn answer(&self, _: &str, _: http::Request<Bytes>) -> http::Response<Bytes> {
        http::Response::default()
    }
}

#[tokio::test]
async fn a_waiting_client_is_served_once_descriptors_are_free_again() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let settings = Settings::new(address, "sandbox.test");
    let gateway = Gateway::new(settings, &mut Registry::default());
    tokio::spawn(gateway.serve(
        listener,
        Arc::new(EmptyPolicy),
        vec![tokio::runtime::Handle::current()],
        CancellationToken::new(),
    ));
    tokio::task::yield_now().await;

    let socket = TcpSocket::new_v4().unwrap();
    let limit = Rlimit { current: Some(64), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
    let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();

    let mut client = socket.connect(address).await.unwrap();
    client.write_all(b"GET /status.ok HTTP/1.0\r\n\r\n").await.unwrap();
    let early = timeout(Duration::from_millis(200), client.read_u8()).await;
    assert!(early.is_err(), "the gateway had a descriptor to accept with");

    drop(hoard);
    let mut reply = String::new();
    let read = timeout(Duration::from_secs(15), client.read_to_string(&mut reply));
    read.await.unwrap().unwrap();
    assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
}
