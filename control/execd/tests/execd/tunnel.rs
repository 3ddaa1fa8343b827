//! Reaching a service on loopback.

use std::io::{Read, Write, read_to_string};
use std::net::{Shutdown, TcpListener, TcpStream};

use crate::harness::{Execd, Reply, read_line};

const UPGRADE: [(&str, &str); 2] = [("connection", "upgrade"), ("upgrade", "tcp")];

fn open(execd: &Execd, service: &TcpListener, early: &str) -> (TcpStream, TcpStream) {
    let port = service.local_addr().unwrap().port();
    let mut client = TcpStream::connect(execd.address).unwrap();
    let head = format!("GET /sandgate/tunnel/{port} HTTP/1.1\r\nConnection: upgrade\r\n");
    client.write_all(format!("{head}Upgrade: tcp\r\n\r\n{early}").as_bytes()).unwrap();
    assert_eq!(read_line(&mut client), "HTTP/1.1 101 Switching Protocols");
    while !read_line(&mut client).is_empty() {}
    (client, service.accept().unwrap().0)
}

#[test]
fn bytes_pass_both_ways_across_a_half_close() {
    let execd = Execd::start();
    for address in ["127.0.0.1:0", "[::1]:0"] {
        let (mut client, mut service) =
            open(&execd, &TcpListener::bind(address).unwrap(), "early ");
        client.write_all(b"late").unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(read_to_string(&service).unwrap(), "early late");
        service.write_all(b"answer").unwrap();
        drop(service);
        assert_eq!(read_to_string(client).unwrap(), "answer");
    }
}

#[test]
fn an_idle_tunnel_holds_no_buffer() {
    let execd = Execd::start();
    let service = TcpListener::bind("127.0.0.1:0").unwrap();
    let used = |_| {
        let (mut client, mut service) = open(&execd, &service, "");
        client.write_all(&[1; 32 << 10]).unwrap();
        service.read_exact(&mut [0; 32 << 10]).unwrap();
        (client, service)
    };
    let _first = used(0);
    let before = execd.memory_kib("RssAnon");
    let tunnels: Vec<_> = (0..200).map(used).collect();
    let each = (execd.memory_kib("RssAnon") - before) / tunnels.len();
    assert!(each <= 4, "a tunnel holds {each} KiB");
}

#[test]
fn a_tunnel_needs_a_listener_and_an_upgrade() {
    let execd = Execd::start();
    // A connected socket holds its port without listening on it.
    let holder = TcpStream::connect(execd.address).unwrap();
    let target = format!("/sandgate/tunnel/{}", holder.local_addr().unwrap().port());
    Reply::from(execd.send("GET", &target, &UPGRADE, ())).assert_error(502, "refused");
    execd.call("GET", &target).assert_error(400, "Upgrade: tcp");
    execd.call("GET", "/sandgate/tunnel/0").assert_error(400, "nonzero");
}
