//! TCP inside a WebSocket.

use futures_util::{SinkExt, StreamExt};
use sandgate_gateway::{Route, TCP_PATH, TCP_PROTOCOL};
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::tungstenite::{ClientRequestBuilder, Message};
use tokio_tungstenite::{WebSocketStream, client_async};

use crate::lab::{ACCESS, Lab};
use crate::wire::{Wire, skip_seconds, soon, websocket};

async fn open(lab: &Lab, protocol: &str) -> WebSocketStream<TcpStream> {
    let url = format!("ws://localhost/a/22{TCP_PATH}").parse().unwrap();
    let request = ClientRequestBuilder::new(url).with_sub_protocol(protocol);
    soon(client_async(request, TcpStream::connect(lab.address).await.unwrap())).await.unwrap().0
}

#[tokio::test]
async fn either_direction_outlives_the_other() {
    let lab = Lab::start().await;
    let sandbox = lab.scripted("a").await;
    let local = TcpListener::bind("127.0.0.1:0").await.unwrap();
    for client_ends_first in [true, false] {
        let client = Wire::new(TcpStream::connect(local.local_addr().unwrap()).await.unwrap());
        let (websocket, socket) = (open(&lab, TCP_PROTOCOL).await, local.accept().await.unwrap().0);
        let bridging = tokio::spawn(sandgate_gateway::bridge(websocket, socket));
        let service = sandbox.accept().await;
        let (mut first, mut second) =
            if client_ends_first { (client, service) } else { (service, client) };

        let text = "0123456789".repeat(300_000);
        for _ in 0..2 {
            let send = async {
                first.send(&text).await;
                first.finish().await;
            };
            assert!(tokio::join!(send, second.rest()).1 == text);
            skip_seconds(3600).await;
            std::mem::swap(&mut first, &mut second);
        }
        soon(bridging).await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn a_viewers_socket_closes_when_the_service_does() {
    let lab = Lab::start().await;
    let sandbox = lab.scripted("a").await;
    let mut client = open(&lab, "binary").await;
    let mut service = sandbox.accept().await;
    client.send(Message::binary("hi")).await.unwrap();
    assert_eq!(service.bytes(2).await, b"hi");
    service.send("bye").await;
    drop(service);
    assert_eq!(soon(client.next()).await.unwrap().unwrap(), Message::binary("bye"));
    assert!(soon(client.next()).await.unwrap().unwrap().is_close());
}

#[tokio::test]
async fn the_bridge_follows_its_ports_own_rule() {
    let lab = Lab::start().await;
    let sandbox = lab.scripted("a").await;
    lab.gateway.publish("a", Route { ports: Some(vec![22..=22]), ..sandbox.private_route() });
    for (port, headers, status, code) in [
        (22, websocket(&[]), 401, "MISSING_TOKEN"),
        (44772, websocket(&[ACCESS]), 401, "MISSING_TOKEN"),
        (23, websocket(&[ACCESS]), 403, "PORT_NOT_ALLOWED"),
        (22, vec![ACCESS], 400, "WEBSOCKET_REQUIRED"),
    ] {
        lab.get(&format!("/a/{port}{TCP_PATH}"), &headers).await.assert_refused(status, code);
    }
    assert!(sandbox.dialled().is_empty());
}
