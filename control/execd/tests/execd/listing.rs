//! Describing files, one by one and in trees.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::harness::{Execd, encode};

fn tree() -> Execd {
    let execd = Execd::start();
    execd.prepare(
        "mkdir -p t/a/deep t/b; touch t/a/deep/x.py t/a/y.rs t/a.py t/.z.py; ln -s a t/link",
    );
    execd
}

/// The paths in a listing, below `t`.
fn paths(execd: &Execd, target: &str) -> Vec<String> {
    let root = format!("{}/", execd.path("t").display());
    let listing = execd.call("GET", target).json();
    let path = |entry: &Value| entry["path"].as_str().unwrap().strip_prefix(&root).unwrap().into();
    listing.as_array().unwrap().iter().map(path).collect()
}

#[test]
fn info_describes_each_kind_of_entry() {
    let execd = Execd::start();
    execd.prepare(
        "printf abc >f; chown 0:54321 f; chmod 2750 f; touch -d 2001-02-03T04:05:06Z f
        ln -s absent l; mkfifo p; touch -d 1960-01-01 p",
    );
    let mut info = execd.call("GET", "/files/info?path=f&path=l&path=p&path=.").json();
    assert!(info["f"]["created_at"].take().is_string());
    let file = json!({
        "path": execd.path("f"), "type": "file", "size": 3, "mode": 2750, "owner": "root",
        "group": "54321", "modified_at": "2001-02-03T04:05:06.000000Z", "created_at": null,
    });
    assert_eq!(info["f"], file);
    assert_eq!(["l", "p", "."].map(|name| &info[name]["type"]), ["symlink", "other", "directory"]);
    execd.call("GET", "/files/info?path=f&path=absent").assert_error(404, "absent");
}

#[test]
fn a_listing_is_in_order_to_its_depth_and_follows_no_link() {
    let execd = tree();
    let list = |depth| paths(&execd, &format!("/directories/list?path=t{depth}"));
    assert_eq!(list(""), [".z.py", "a", "a.py", "b", "link"]);
    assert_eq!(list("&depth=2"), [".z.py", "a", "a/deep", "a/y.rs", "a.py", "b", "link"]);
    assert!(list("&depth=0").is_empty());
    assert!(list("/b").is_empty());
    execd.call("GET", "/directories/list?path=t/link/").assert_error(400, "symbolic link");
    execd.call("GET", "/directories/list?path=t/a.py").assert_error(400, "Not a directory");
    execd.call("GET", "/directories/list?path=absent").assert_error(404, "absent");
}

#[test]
fn a_search_matches_names_or_else_paths() {
    let execd = tree();
    for (pattern, found) in [
        ("*.py", &[".z.py", "a/deep/x.py", "a.py"][..]),
        ("**/?.py", &["a/deep/x.py", "a.py"]),
        ("a/*", &["a/y.rs"]),
        ("{x,y}.*", &["a/deep/x.py", "a/y.rs"]),
        ("", &[".z.py", "a/deep/x.py", "a/y.rs", "a.py", "link"]),
        ("none", &[]),
    ] {
        let target = format!("/files/search?path=t&pattern={}", encode(pattern));
        assert_eq!(paths(&execd, &target), found, "{pattern}");
    }
    execd.call("GET", "/files/search?path=t&pattern=%5Ba").assert_error(400, "[a");
}

#[test]
fn a_pattern_that_would_take_for_ever_is_refused() {
    let execd = tree();
    for (pattern, cause) in [
        ("{*,*,*,*,*,*,*,*}".repeat(9) + "b", "256 combinations"),
        ("{{*},*,*,*,*,*,*,*}".repeat(5) + "b", "256 combinations"),
        ("*a".repeat(600), "1024 bytes"),
    ] {
        let target = format!("/files/search?path=t&pattern={}", encode(&pattern));
        execd.call("GET", &target).assert_error(400, cause);
    }
}

#[test]
fn a_walk_stops_where_paths_outgrow_the_kernels_limit() {
    let execd = Execd::start();
    execd.prepare(&format!("mkdir -p deep/{}", "a-directory/".repeat(400)));
    execd.call("DELETE", "/directories?path=deep").assert_error(400, "4096 bytes");
}

#[test]
fn other_requests_are_served_during_a_long_walk() {
    let execd = Execd::start();
    execd.prepare("mkdir big; cd big; seq 30000 | xargs touch");
    assert_eq!(execd.call("GET", "/directories/list?path=big").json()[29_999]["type"], "file");

    // The search finds nothing, so it never has to wait for its client.
    for request in ["GET /files/search?path=big&pattern=none", "DELETE /directories?path=big"] {
        let mut walker = TcpStream::connect(execd.address).unwrap();
        write!(walker, "{request} HTTP/1.1\r\nConnection: close\r\n\r\n").unwrap();
        walker.set_nonblocking(true).unwrap();
        let mut pings = 0;
        while walker.read_to_end(&mut Vec::new()).is_err() {
            assert_eq!(execd.call("GET", "/ping").status, 200);
            pings += 1;
        }
        assert!(pings > 3, "{request} let {pings} pings through");
    }
    assert!(!execd.path("big").exists());
}
