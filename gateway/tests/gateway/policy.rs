//! The policy port.

use sandgate_gateway::Backend;

use crate::lab::{Lab, POLICY, route};
use crate::wire::{request, skip_seconds};

const MIB: usize = 1024 * 1024;

#[tokio::test]
async fn the_policy_port_is_answered_outside_the_sandbox() {
    let lab = Lab::start().await;
    let sandbox = lab.echoing("a").await;
    let mut client = lab.connect().await;
    let head = request("PATCH", "/a/18080/policy?x", &[POLICY, "Content-Length: 2"]);
    client.send(head + "[]").await;
    let reply = client.message().await;
    assert_eq!((reply.status(), &*reply.body), (201, "a PATCH /policy?x []"));
    assert!(!reply.header("x-headers").unwrap().contains("secret"));
    assert!(sandbox.dialled().is_empty());

    lab.gateway.publish("a", route(Backend::Stopped));
    let reply = client.get("/policy", &[POLICY, "Host: a-18080.sandbox.test"]).await;
    assert_eq!(reply.body, "a GET /policy ");
}

#[tokio::test]
async fn a_policy_body_may_be_one_mebibyte_and_no_more() {
    let lab = Lab::start().await;
    lab.gateway.publish("a", route(Backend::Starting));
    for (size, status) in [(MIB, 201), (MIB + 1, 413)] {
        let body = "x".repeat(size);
        let length = format!("Content-Length: {size}");
        let chunked = format!("{size:x}\r\n{body}\r\n0\r\n\r\n");
        for (framing, body) in [(&*length, &body), ("Transfer-Encoding: chunked", &chunked)] {
            let mut client = lab.connect().await;
            client.send(request("PUT", "/a/18080/", &[POLICY, framing]) + body).await;
            assert_eq!(client.message().await.status(), status, "{size}, {framing}");
        }
    }
}

#[tokio::test]
async fn a_client_that_waits_to_continue_is_told_to() {
    let lab = Lab::start().await;
    lab.gateway.publish("a", route(Backend::Starting));
    let mut client = lab.connect().await;
    let headers = [POLICY, "Content-Length: 2", "Expect: 100-continue"];
    client.send(request("PUT", "/a/18080/", &headers)).await;
    assert_eq!(client.head().await.status(), 100);
    client.send("{}").await;
    assert_eq!(client.message().await.body, "a PUT / {}");
}

#[tokio::test]
async fn a_policy_body_that_never_arrives_times_out() {
    let lab = Lab::start().await;
    lab.gateway.publish("a", route(Backend::Starting));
    let mut client = lab.connect().await;
    client.send(request("PUT", "/a/18080/", &[POLICY, "Content-Length: 2"])).await;
    skip_seconds(61).await;
    client.message().await.assert_refused(408, "REQUEST_TIMEOUT");
    assert_eq!(client.rest().await, "");
}
