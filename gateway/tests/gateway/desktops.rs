//! The VNC viewer's files, and the redirects that lead a browser to a desktop.

use std::fs;

use crate::lab::Lab;
use crate::wire::{NAVIGATE, last_reply, request};

#[tokio::test]
async fn the_viewer_is_served_through_links_but_nothing_beside_it() {
    let root = tempfile::tempdir().unwrap();
    let directory = root.path().join("novnc");
    let lab = Lab::with(|settings| settings.novnc_dir = directory.clone()).await;
    let sandbox = lab.scripted("a").await;
    let get = async |file: &str| lab.get(&format!("/a/1/.sandgate/vnc/{file}"), &[]).await;
    get("vnc.html").await.assert_refused(501, "VIEWER_NOT_INSTALLED");

    let beside = root.path().join("pako.js");
    fs::write(&beside, "code").unwrap();
    fs::create_dir(&directory).unwrap();
    std::os::unix::fs::symlink(&beside, directory.join("vendor.js")).unwrap();
    let reply = get("vendor.js").await;
    assert_eq!((reply.header("content-type"), &*reply.body), (Some("text/javascript"), "code"));
    for file in ["../pako.js", "%2e%2e/pako.js", beside.to_str().unwrap(), "absent.js"] {
        get(file).await.assert_refused(404, "PATH_NOT_FOUND");
    }
    assert!(sandbox.dialled().is_empty());
}

#[tokio::test]
async fn a_browser_that_opens_a_vnc_port_lands_on_the_viewer() {
    let lab = Lab::start().await;
    let sandbox = lab.scripted("a").await;
    let viewer = "/a/1/.sandgate/vnc/vnc.html?autoconnect=true&resize=scale\
        #&path=../../../../a/1/.sandgate/tcp";
    for (greeting, location) in [("RFB 003.008\n", Some(viewer)), ("SSH-2.0-other\r\n", None)] {
        let mut client = lab.connect().await;
        client.send(request("GET", "/a/1/", &[NAVIGATE])).await;
        for _ in 0..2 {
            sandbox.accept().await.send(greeting).await;
        }
        assert_eq!(client.message().await.header("location"), location);
    }
}

#[tokio::test]
async fn an_images_own_novnc_is_told_where_its_socket_is() {
    let lab = Lab::start().await;
    let sandbox = lab.scripted("a").await;
    let (websockify, other) = ("Server: WebSockify Python/3", "Server: other");
    for (path, server, page) in [
        ("/", websockify, Some("vnc.html?autoconnect=true&resize=scale&")),
        ("/vnc_lite.html?scale=1", other, Some("vnc_lite.html?scale=1&")),
        ("/vnc.html?path=mine", websockify, None),
        ("/", other, None),
    ] {
        let path = format!("/a/1{path}");
        let reply = lab.answered(&sandbox, &path, &[NAVIGATE], &last_reply(200, server)).await;
        let location =
            page.map(|it| format!("/a/1/{it}path=websockify#&path=../../a/1/websockify"));
        assert_eq!(reply.header("location"), location.as_deref());
    }
}
