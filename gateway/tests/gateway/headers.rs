//! What a sandbox learns about a request, and what a client is shown of a reply.

use crate::lab::{ACCESS, EXECD, Lab, POLICY};
use crate::wire::request;

#[tokio::test]
async fn no_token_key_or_forwarding_claim_reaches_the_sandbox() {
    let lab = Lab::start().await;
    lab.echoing("a").await;
    for port in [80, 44772] {
        let routing = format!("OpenSandbox-Ingress-To: a-{port}");
        let headers = [
            &routing,
            EXECD,
            POLICY,
            ACCESS,
            "OPEN-SANDBOX-API-KEY: secret",
            "OPEN_SANDBOX_API_KEY: secret",
            "X-API-Key: secret",
            "X-API-Key: secret again",
            "Forwarded: for=forged",
            "X-Forwarded-For: forged",
            "X_Forwarded_For: forged",
            "X-Forwarded-Prefix: /forged",
            "X-Forwarded-User: forged",
            "X-Real-IP: forged",
            "x_real_ip: forged",
        ];
        let seen = lab.get("/", &headers).await.echoed().head.to_lowercase();
        for word in ["secret", "forged", "ingress-to", "prefix"] {
            assert!(!seen.contains(word), "{seen}");
        }
    }
}

#[tokio::test]
async fn trailers_do_not_carry_a_token_past_the_filter() {
    let lab = Lab::start().await;
    let head = request("POST", "/a/80/", &["Transfer-Encoding: chunked"]);
    let (mut client, mut service) = lab.exchange(head).await;
    client.send(format!("1\r\nx\r\n0\r\n{EXECD}\r\n\r\n")).await;
    assert_eq!(service.until("\r\n\r\n").await, "1\r\nx\r\n0\r\n\r\n");
}

#[tokio::test]
async fn the_users_own_credentials_pass() {
    let lab = Lab::start().await;
    lab.echoing("a").await;
    let seen = lab.get("/a/80/", &["Authorization: Bearer mine", "Cookie: a=b"]).await.echoed();
    assert_eq!(seen.header("authorization"), Some("Bearer mine"));
    assert_eq!(seen.header("cookie"), Some("a=b"));
}

#[tokio::test]
async fn our_forwarding_headers_survive_the_connection_header() {
    let lab = Lab::start().await;
    lab.echoing("a").await;
    let connection =
        "Connection: X-Forwarded-For, x-forwarded-host, X-Forwarded-Proto,X-Forwarded-Prefix, Hop";
    let seen = lab.get("/a/80/x", &["Host: localhost:1", connection, "Hop: 1"]).await.echoed();
    assert_eq!(seen.header("host"), Some("localhost:1"));
    assert_eq!(seen.header("x-forwarded-for"), Some("127.0.0.1"));
    assert_eq!(seen.header("x-forwarded-host"), Some("localhost:1"));
    assert_eq!(seen.header("x-forwarded-proto"), Some("http"));
    assert_eq!(seen.header("x-forwarded-prefix"), Some("/a/80"));
    assert_eq!(seen.header("hop"), None);
}

#[tokio::test]
async fn only_a_trusted_proxy_may_name_the_client_and_its_scheme() {
    for (trusted, hops, client, scheme) in [
        ("127.0.0.0/8", "192.0.2.9, 192.0.2.1, 127.0.0.2", "192.0.2.1", "https"),
        ("127.0.0.0/8", "[2001:db8::1]:9", "2001:db8::1", "https"),
        ("127.0.0.0/8", "192.0.2.9, <b>", "127.0.0.1", "https"),
        ("10.0.0.0/8", "192.0.2.1", "127.0.0.1", "http"),
    ] {
        let lab = Lab::with(|it| it.trusted_proxies = vec![trusted.parse().unwrap()]).await;
        lab.echoing("a").await;
        let headers = [&format!("X-Forwarded-For: {hops}"), "X-Forwarded-Proto: https"];
        let seen = lab.get("/a/80/", &headers).await.echoed();
        assert_eq!(seen.header("x-forwarded-for"), Some(client));
        assert_eq!(seen.header("x-forwarded-proto"), Some(scheme));
    }
}

#[tokio::test]
async fn a_sandbox_cannot_ask_the_client_to_repeat_a_request() {
    let lab = Lab::start().await;
    let (mut client, mut service) = lab.pending_get().await;
    let headers = "OpenSandbox-Wake: 1\r\nSet-Cookie: a=b\r\nContent-Length: 0";
    service.send(format!("HTTP/1.1 503 Busy\r\n{headers}\r\n\r\n")).await;
    let reply = client.message().await;
    assert_eq!(reply.status(), 503);
    assert_eq!(reply.header("opensandbox-wake"), None);
    assert_eq!(reply.header("set-cookie"), Some("a=b"));
}

#[tokio::test]
async fn an_http_1_0_client_is_never_sent_chunks() {
    let lab = Lab::start().await;
    let head = "GET /a/80/ HTTP/1.0\r\nHost: localhost\r\n\r\n".to_owned();
    let (mut client, mut service) = lab.exchange(head).await;
    service.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n").await;
    assert_eq!(client.head().await.header("transfer-encoding"), None);
    assert_eq!(client.rest().await, "hi");
}

#[tokio::test]
async fn the_connection_header_cannot_remove_a_requests_host_or_length() {
    let lab = Lab::start().await;
    lab.echoing("a").await;
    let mut client = lab.connect().await;
    let headers = ["Connection: content-length, host", "Content-Length: 2"];
    client.send(request("POST", "/a/80/", &headers) + "hi").await;
    let seen = client.message().await.echoed();
    assert_eq!((seen.header("host"), &*seen.body), (Some("localhost"), "hi"));
}

#[tokio::test]
async fn a_response_loses_its_hop_by_hop_headers() {
    let lab = Lab::start().await;
    let (mut client, mut service) = lab.pending_get().await;
    let headers = "Connection: Hop\r\nHop: 1\r\nUpgrade: h2c\r\nContent-Length: 0";
    service.send(format!("HTTP/1.1 200 OK\r\n{headers}\r\n\r\n")).await;
    let reply = client.message().await;
    assert_eq!((reply.header("hop"), reply.header("upgrade")), (None, None));
}
