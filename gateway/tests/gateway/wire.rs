//! One end of a connection, speaking HTTP by hand so that tests control and see every byte.

use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

/// Turns a hang into a failure.
pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    let result = tokio::time::timeout(Duration::from_secs(15), future).await;
    result.expect("timed out")
}

/// Moves the runtime's clock forward, once the gateway has seen what was sent so far.
pub(crate) async fn skip_seconds(seconds: u64) {
    tokio::time::sleep(Duration::from_millis(50)).await;
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(seconds)).await;
    tokio::time::resume();
}

/// A request's head, with `Host: localhost` unless `headers` has another.
pub(crate) fn request(method: &str, path: &str, headers: &[&str]) -> String {
    let mut head = format!("{method} {path} HTTP/1.1\r\n");
    if !headers.iter().any(|header| header.starts_with("Host:")) {
        head += "Host: localhost\r\n";
    }
    for header in headers {
        head = head + header + "\r\n";
    }
    head + "\r\n"
}

/// The headers that ask for a WebSocket, and then `others`.
pub(crate) fn websocket<'a>(others: &[&'a str]) -> Vec<&'a str> {
    let key = "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==";
    [&["Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13", key], others]
        .concat()
}

pub(crate) const SWITCHED: &str =
    "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
pub(crate) const NAVIGATE: &str = "Sec-Fetch-Mode: navigate";

/// An empty reply with `headers`, after which the service hangs up.
pub(crate) fn last_reply(status: u16, headers: &str) -> String {
    format!("HTTP/1.1 {status} X\r\n{headers}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
}

pub(crate) fn ok(body: &str) -> String {
    format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

pub(crate) struct Wire(BufReader<TcpStream>);

impl Wire {
    pub(crate) fn new(socket: TcpStream) -> Self {
        socket.set_nodelay(true).unwrap();
        Self(BufReader::new(socket))
    }

    pub(crate) async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        soon(self.0.write_all(bytes.as_ref())).await.unwrap();
    }

    pub(crate) async fn get(&mut self, path: &str, headers: &[&str]) -> Message {
        self.send(request("GET", path, headers)).await;
        self.message().await
    }

    /// Sends until nothing more is taken, which must be long before 256 MiB.
    pub(crate) async fn fill(&mut self) {
        let piece = vec![0; 64 * 1024];
        for _ in 0..4096 {
            let write = tokio::time::timeout(Duration::from_millis(200), self.0.write_all(&piece));
            let Ok(written) = write.await else { return };
            written.unwrap();
        }
        panic!("the gateway buffers without limit");
    }

    pub(crate) async fn finish(&mut self) {
        self.0.shutdown().await.unwrap();
    }

    /// Reads through the next `end`.
    pub(crate) async fn until(&mut self, end: &str) -> String {
        let mut text = Vec::new();
        while !text.ends_with(end.as_bytes()) {
            text.push(soon(self.0.read_u8()).await.unwrap());
        }
        String::from_utf8(text).unwrap()
    }

    pub(crate) async fn bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        soon(self.0.read_exact(&mut bytes)).await.unwrap();
        bytes
    }

    pub(crate) async fn head(&mut self) -> Message {
        let head = self.until("\r\n\r\n").await;
        Message { head, body: String::new() }
    }

    /// Reads a head, and a body of the length that it declares.
    pub(crate) async fn message(&mut self) -> Message {
        let mut message = self.head().await;
        let length = message.header("content-length").unwrap_or("0");
        message.body = String::from_utf8(self.bytes(length.parse().unwrap()).await).unwrap();
        message
    }

    /// Reads until the other end closes or resets the connection.
    pub(crate) async fn rest(&mut self) -> String {
        let mut rest = Vec::new();
        let _reset = soon(self.0.read_to_end(&mut rest)).await;
        String::from_utf8(rest).unwrap()
    }

    /// Waits for more data, or for the end of the connection.
    pub(crate) async fn has_more(&mut self) -> bool {
        self.0.fill_buf().await.is_ok_and(|data| !data.is_empty())
    }
}

#[derive(Debug)]
pub(crate) struct Message {
    pub(crate) head: String,
    pub(crate) body: String,
}

impl Message {
    pub(crate) fn first_line(&self) -> &str {
        self.head.lines().next().unwrap()
    }

    pub(crate) fn status(&self) -> u16 {
        self.head.split(' ').nth(1).unwrap().parse().unwrap()
    }

    /// The value of a header that appears at most once.
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        let fields = self.head.lines().filter_map(|line| line.split_once(": "));
        let mut fields = fields.filter(|(field, _)| field.eq_ignore_ascii_case(name));
        let (_, value) = fields.next()?;
        assert_eq!(fields.next(), None);
        Some(value)
    }

    /// The request as an echoing sandbox received it.
    pub(crate) fn echoed(&self) -> Self {
        assert_eq!(self.status(), 200, "{self:?}");
        let (head, body) = self.body.split_once("\r\n\r\n").unwrap();
        Self { head: head.to_owned(), body: body.to_owned() }
    }

    #[track_caller]
    pub(crate) fn assert_refused(&self, status: u16, code: &str) {
        assert_eq!(self.status(), status, "{self:?}");
        assert_eq!(self.header("content-type"), Some("application/json"));
        let body: serde_json::Value = serde_json::from_str(&self.body).unwrap();
        assert_eq!(body["code"], code);
        assert!(body["message"].is_string());
    }
}
