//! Long exchanges. Each side sends its next piece only once the other has seen the last, so any
//! buffering in the gateway would hang the test.

use crate::lab::Lab;
use crate::wire::{ok, request, skip_seconds};

const CHUNKED: &str = "HTTP/1.1 200 OK\r\n\
    Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";

#[tokio::test]
async fn a_websocket_carries_bytes_both_ways_through_an_hour_of_silence() {
    let lab = Lab::start().await;
    let sandbox = lab.scripted("a").await;
    let mut client = lab.connect().await;
    let upgrade = ["Connection: keep-alive, Upgrade", "Upgrade: websocket"];
    client.send(request("GET", "/a/80/socket", &upgrade)).await;
    let mut service = sandbox.accept().await;
    assert_eq!(service.head().await.header("upgrade"), Some("websocket"));
    let accepted = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket";
    service.send(format!("{accepted}\r\n\r\nhello")).await;
    assert_eq!(client.head().await.status(), 101);
    assert_eq!(client.bytes(5).await, b"hello");

    skip_seconds(3600).await;
    client.send("ping").await;
    assert_eq!(service.bytes(4).await, b"ping");
    service.send("pong").await;
    drop(service);
    assert_eq!(client.rest().await, "pong");
}

#[tokio::test]
async fn events_arrive_one_by_one_through_hours_of_silence() {
    let lab = Lab::start().await;
    let (mut client, mut service) = lab.pending_get().await;
    skip_seconds(3600).await;
    service.send(CHUNKED).await;
    assert_eq!(client.head().await.status(), 200);
    for event in ["3\r\none\r\n", "3\r\ntwo\r\n", "0\r\n\r\n"] {
        skip_seconds(3600).await;
        service.send(event).await;
        assert_eq!(client.bytes(event.len()).await, event.as_bytes());
    }
    assert_eq!(client.get("/status.ok", &[]).await.status(), 200);
}

#[tokio::test]
async fn a_slow_reply_of_known_length_is_not_held_back() {
    let lab = Lab::start().await;
    let (mut client, mut service) = lab.pending_get().await;
    service.send("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\n").await;
    assert_eq!(client.head().await.status(), 200);
    for piece in [b"a", b"b", b"c"] {
        service.send(piece).await;
        assert_eq!(client.bytes(1).await, piece);
    }
}

#[tokio::test]
async fn large_bodies_stream_in_both_directions() {
    let piece: Vec<u8> = (0..65_521_u32).map(|n| (n % 251) as u8).collect();
    let length = format!("Content-Length: {}", piece.len() * 256);
    let lab = Lab::start().await;
    let (mut client, mut service) = lab.exchange(request("PUT", "/a/80/", &[&length])).await;
    for _ in 0..256 {
        let ((), received) = tokio::join!(client.send(&piece), service.bytes(piece.len()));
        assert!(received == piece);
    }
    service.send(format!("HTTP/1.1 200 OK\r\n{length}\r\n\r\n")).await;
    assert_eq!(client.head().await.status(), 200);
    for _ in 0..256 {
        let ((), received) = tokio::join!(service.send(&piece), client.bytes(piece.len()));
        assert!(received == piece);
    }
}

#[tokio::test]
async fn an_upload_may_pause_for_ten_minutes_but_not_for_ever() {
    let lab = Lab::start().await;
    let head = request("PUT", "/a/80/", &["Content-Length: 1"]);
    let (mut client, mut service) = lab.exchange(head.clone()).await;
    skip_seconds(11 * 60).await;
    client.send("x").await;
    assert_eq!(service.bytes(1).await, b"x");
    service.send(ok("")).await;
    assert_eq!(client.message().await.status(), 200);

    let (mut client, _service) = lab.exchange(head).await;
    skip_seconds(21 * 60).await;
    client.message().await.assert_refused(408, "REQUEST_TIMEOUT");
}

#[tokio::test]
async fn a_stream_that_breaks_does_not_look_complete() {
    let lab = Lab::start().await;
    let (mut client, mut service) = lab.pending_get().await;
    service.send(format!("{CHUNKED}3\r\none\r\n")).await;
    drop(service);
    assert_eq!(client.head().await.status(), 200);
    assert_eq!(client.rest().await, "3\r\none\r\n");
}

#[tokio::test]
async fn a_client_that_leaves_a_silent_stream_frees_the_sandboxs_end() {
    let lab = Lab::start().await;
    let (mut client, mut service) = lab.pending_get().await;
    service.send(CHUNKED).await;
    client.head().await;
    drop(client);
    assert_eq!(service.rest().await, "");
}

#[tokio::test]
async fn an_upload_goes_on_while_the_client_leaves_the_response_unread() {
    let lab = Lab::start().await;
    let head = request("PUT", "/a/80/", &["Content-Length: 1"]);
    let (mut client, mut service) = lab.exchange(head).await;
    service.send("HTTP/1.1 200 OK\r\nContent-Length: 999999999\r\n\r\n").await;
    service.fill().await;
    client.send("x").await;
    assert_eq!(service.bytes(1).await, b"x");
}

#[tokio::test]
async fn a_response_arrives_while_the_service_leaves_the_upload_unread() {
    let lab = Lab::start().await;
    let head = request("PUT", "/a/80/", &["Content-Length: 999999999"]);
    let (mut client, mut service) = lab.exchange(head).await;
    client.fill().await;
    service.send(ok("enough")).await;
    assert_eq!(client.message().await.body, "enough");
}

#[tokio::test]
async fn a_service_that_responds_early_still_gets_the_whole_upload() {
    let lab = Lab::start().await;
    let head = request("PUT", "/a/80/", &["Content-Length: 4"]);
    let (mut client, mut service) = lab.exchange(head).await;
    service.send(ok("")).await;
    assert_eq!(client.message().await.status(), 200);
    client.send("late").await;
    assert_eq!(service.bytes(4).await, b"late");
}

#[tokio::test]
async fn a_response_ends_at_its_declared_length_and_nowhere_else() {
    let lab = Lab::start().await;
    for (rest, received) in [("b", "b"), ("bcHTTP/1.1 200 OK\r\n\r\n", "bc")] {
        let head = request("GET", "/a/80/", &["Connection: close"]);
        let (mut client, mut service) = lab.exchange(head).await;
        service.send("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\na").await;
        client.until("\r\n\r\na").await;
        service.send(rest).await;
        if rest == received {
            service.finish().await;
        }
        assert_eq!(client.rest().await, received);
        // Neither connection is pooled.
        assert_eq!(service.rest().await, "");
    }
}
