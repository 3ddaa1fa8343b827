//! What an idle WebSocket costs. Memory is the process's, so this test has a binary of its own.

#![allow(clippy::unwrap_used)]

use std::net::SocketAddr;
use std::sync::Arc;
use std::{fs, io};

use async_trait::async_trait;
use bytes::Bytes;
use prometheus_client::registry::Registry;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sandgate_gateway::{Access, Backend, Dial, Gateway, PolicyApi, Route, Settings, Tokens};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

/// Each takes four descriptors here.
const STREAMS: usize = 500;
const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n";

struct Sandbox(SocketAddr);

#[async_trait]
impl Dial for Sandbox {
    async fn dial(&self, _: u16) -> io::Result<TcpStream> {
        TcpStream::connect(self.0).await
    }
}

#[async_trait]
impl PolicyApi for Sandbox {
    async fn answer(&self, _: &str, _: http::Request<Bytes>) -> http::Response<Bytes> {
        http::Response::default()
    }
}

fn resident_kib() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[tokio::test]
async fn a_websocket_that_was_busy_holds_no_buffers_while_idle() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let services = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let sandbox = Arc::new(Sandbox(services.local_addr().unwrap()));
    let gateway = Gateway::new(Settings::new(address, "sandbox.test"), &mut Registry::default());
    let tokens = Tokens::new("e".into(), "p".into(), "a".into());
    let backend = Backend::Ready(sandbox.clone());
    gateway.publish("a", Route { backend, tokens, access: Access::Public, ports: None });
    let workers = vec![Handle::current()];
    tokio::spawn(gateway.serve(listener, sandbox, workers, CancellationToken::new()));

    let request = format!("GET /a/80/ HTTP/1.1\r\nHost: localhost\r\n{UPGRADE}");
    let reply = format!("HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}");
    let (message, mut received) = (vec![1; 64 * 1024], vec![0; 64 * 1024]);
    let before = resident_kib();
    let mut streams = Vec::new();
    for _ in 0..STREAMS {
        let mut client = TcpStream::connect(address).await.unwrap();
        client.write_all(request.as_bytes()).await.unwrap();
        let (mut service, _) = services.accept().await.unwrap();
        assert_ne!(service.read(&mut received).await.unwrap(), 0);
        service.write_all(reply.as_bytes()).await.unwrap();
        assert_ne!(client.read(&mut received).await.unwrap(), 0);
        for _ in 0..2 {
            tokio::try_join!(client.write_all(&message), service.read_exact(&mut received))
                .unwrap();
            std::mem::swap(&mut client, &mut service);
        }
        streams.push((client, service));
    }
    let each = (resident_kib() - before) / STREAMS;
    assert!(each <= 16, "{each} KiB each");
}
