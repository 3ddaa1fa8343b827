//! TLS on the listener, and certificates that change under it.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use http::Request;
use rcgen::{CertifiedKey, KeyPair};
use rustls::{ClientConfig, RootCertStore};
use sandgate_gateway::Tls;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::http2::{fetch, handshake};
use crate::lab::Lab;
use crate::wire::{SWITCHED, request, skip_seconds, soon, websocket};

type Pair = CertifiedKey<KeyPair>;

fn new_pair() -> Pair {
    rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap()
}

async fn start(directory: &Path, pair: &Pair) -> Lab {
    fs::write(directory.join("chain"), pair.cert.pem()).unwrap();
    fs::write(directory.join("key"), pair.signing_key.serialize_pem()).unwrap();
    let tls = Tls::load(&directory.join("chain"), &directory.join("key")).unwrap();
    Lab::with(|settings| settings.tls = Some(tls)).await
}

/// Fails unless the gateway presents `pair`.
#[allow(deprecated)]
async fn connect(lab: &Lab, pair: &Pair, protocol: &str) -> TlsStream<TcpStream> {
    let mut roots = RootCertStore::empty();
    roots.add(pair.cert.der().clone()).unwrap();
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let mut config = builder.unwrap().with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![protocol.into()];
    let socket = TcpStream::connect(lab.address).await.unwrap();
    let connector = TlsConnector::from(Arc::new(config));
    soon(connector.connect("localhost".try_into().unwrap(), socket)).await.unwrap()
}

#[tokio::test]
async fn tls_carries_http_2_and_websockets() {
    let (directory, pair) = (tempfile::tempdir().unwrap(), new_pair());
    let lab = start(directory.path(), &pair).await;
    lab.echoing("a").await;
    let (mut client, _) = handshake(connect(&lab, &pair, "h2").await).await;
    let seen = fetch(&mut client, Request::get("https://localhost/a/80/")).await;
    assert!(seen.body().contains("X-Forwarded-Proto: https"), "{seen:?}");

    let sandbox = lab.scripted("b").await;
    let mut client = connect(&lab, &pair, "http/1.1").await;
    client.write_all(request("GET", "/b/80/", &websocket(&[])).as_bytes()).await.unwrap();
    let mut service = sandbox.accept().await;
    service.head().await;
    service.send(format!("{SWITCHED}hello")).await;
    drop(service);
    let mut received = String::new();
    soon(client.read_to_string(&mut received)).await.unwrap();
    assert!(received.starts_with("HTTP/1.1 101") && received.ends_with("\r\n\r\nhello"));
}

#[tokio::test]
async fn a_new_certificate_is_served_only_once_its_pair_is_whole() {
    let (directory, old, new) = (tempfile::tempdir().unwrap(), new_pair(), new_pair());
    let lab = start(directory.path(), &old).await;
    let (chain, key) = (new.cert.pem(), new.signing_key.serialize_pem());
    for (file, content, served) in [
        ("chain", "", &old),
        ("chain", &chain[..200], &old),
        ("chain", &chain, &old),
        ("key", &key[..100], &old),
        ("key", &key, &new),
    ] {
        fs::write(directory.path().join(file), content).unwrap();
        skip_seconds(2).await;
        connect(&lab, served, "h2").await;
    }
}

#[test]
fn a_pair_that_cannot_be_used_names_the_file_at_fault() {
    let directory = tempfile::tempdir().unwrap();
    let (chain, key) = (directory.path().join("chain"), directory.path().join("key"));
    let error = || Tls::load(&chain, &key).unwrap_err().to_string();
    assert!(error().contains("/chain for TLS: No such file"));
    fs::write(&chain, new_pair().cert.pem()).unwrap();
    fs::write(&key, new_pair().signing_key.serialize_pem()).unwrap();
    assert!(error().ends_with("/key for TLS: it is not the certificate's key"));
}
