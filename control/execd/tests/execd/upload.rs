//! Files going in.

use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};

use serde_json::{Value, json};
use ureq::{AsSendBody, SendBody};

use crate::harness::{Execd, Reply, eventually};

const MULTIPART: &str = "multipart/form-data; boundary=cut";
const END: &str = "--cut--\r\n";

fn part_head(name: &str) -> String {
    format!("--cut\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n")
}

/// Everything that comes before a file's content.
fn file_head(metadata: Value) -> String {
    format!("{}{metadata}\r\n{}", part_head("metadata"), part_head("file"))
}

fn file(metadata: Value, content: &str) -> String {
    format!("{}{content}\r\n", file_head(metadata))
}

fn post(execd: &Execd, body: impl AsSendBody) -> Reply {
    execd.send("POST", "/files/upload", &[("content-type", MULTIPART)], body).into()
}

fn attributes(execd: &Execd, name: &str) -> (u32, u32, u32) {
    let metadata = fs::metadata(execd.path(name)).unwrap();
    (metadata.mode() & 0o7777, metadata.uid(), metadata.gid())
}

fn content(execd: &Execd, name: &str) -> String {
    fs::read_to_string(execd.path(name)).unwrap()
}

#[test]
fn several_files_arrive_with_their_directories_and_attributes() {
    let execd = Execd::start();
    let tool =
        json!({ "path": execd.path("a/b/tool"), "mode": 4750, "owner": "nobody", "group": "777" });
    let empty = json!({ "path": "empty", "owner": null, "group": null });
    assert_eq!(post(&execd, file(tool, "one\r\n") + &file(empty, "") + END).status, 200);

    assert_eq!(content(&execd, "a/b/tool"), "one\r\n");
    assert_eq!(attributes(&execd, "a/b/tool"), (0o4750, 65534, 777));
    assert_eq!(attributes(&execd, "a").1, 65534);
    assert_eq!(content(&execd, "empty"), "");
    assert_eq!(attributes(&execd, "empty"), (0o644, 0, 0));
}

#[test]
fn replacing_a_file_keeps_its_attributes_and_the_symlinks_to_it() {
    let execd = Execd::start();
    fs::write(execd.path("real"), "old").unwrap();
    fs::set_permissions(execd.path("real"), Permissions::from_mode(0o640)).unwrap();
    chown(execd.path("real"), Some(12), Some(34)).unwrap();
    symlink("real", execd.path("link")).unwrap();

    assert_eq!(post(&execd, file(json!({ "path": "link" }), "new") + END).status, 200);
    assert_eq!(content(&execd, "real"), "new");
    assert_eq!(attributes(&execd, "real"), (0o640, 12, 34));
}

#[test]
fn a_large_chunked_upload_leaves_memory_flat() {
    const SIZE: u64 = 64 << 20;
    let execd = Execd::start();
    let (head, end) = (file_head(json!({ "path": "large" })), format!("\r\n{END}"));
    let mut body = head.as_bytes().chain(io::repeat(b'x').take(SIZE)).chain(end.as_bytes());
    assert_eq!(post(&execd, SendBody::from_reader(&mut body)).status, 200);
    assert_eq!(fs::metadata(execd.path("large")).unwrap().len(), SIZE);
    execd.assert_memory_stayed_flat();
}

#[test]
fn a_body_with_no_boundary_is_refused_rather_than_buffered() {
    let execd = Execd::start();
    let mut body = io::repeat(b'x').take(64 << 20);
    post(&execd, SendBody::from_reader(&mut body)).assert_error(400, "boundary");
    execd.assert_memory_stayed_flat();
}

#[test]
fn a_broken_upload_leaves_the_old_file_and_nothing_else() {
    let execd = Execd::start();
    let entries = || fs::read_dir(execd.path("")).unwrap().count();
    fs::write(execd.path("precious"), "old").unwrap();
    let unfinished = file_head(json!({ "path": "precious" })) + "half of the new content";
    post(&execd, &unfinished).assert_error(400, "incomplete");
    assert_eq!(entries(), 1);

    let mut connection = TcpStream::connect(execd.address).unwrap();
    let head = format!("Host: execd\r\nContent-Type: {MULTIPART}\r\nContent-Length: 9999");
    write!(connection, "POST /files/upload HTTP/1.1\r\n{head}\r\n\r\n{unfinished}").unwrap();
    eventually("the upload has begun", || entries() == 2);
    drop(connection);
    eventually("the upload is cleared away", || entries() == 1);
    assert_eq!(content(&execd, "precious"), "old");
}

#[test]
fn a_bad_upload_is_a_400_that_names_the_cause() {
    let execd = Execd::start();
    execd.shell("mkdir directory; mkfifo fifo; touch plain; ln -s loop loop");
    for (metadata, cause) in [
        (json!({}), "`path`"),
        (json!({ "path": "new/" }), "does not name a file"),
        (json!({ "path": "directory" }), "is a directory"),
        (json!({ "path": "fifo" }), "not a regular file"),
        (json!({ "path": "plain/a" }), "Not a directory"),
        (json!({ "path": "loop" }), "symbolic links"),
        (json!({ "path": "a", "mode": 789 }), "mode 789"),
        (json!({ "path": "a", "owner": "no-one" }), "no-one"),
        (json!({ "path": "a", "group": "no-group" }), "no-group"),
        (json!({ "path": "a", "append": true }), "unknown field `append`"),
    ] {
        post(&execd, file(metadata, "content") + END).assert_error(400, cause);
    }
    post(&execd, END).assert_error(400, "no metadata");
    post(&execd, part_head("extra") + "\r\n" + END).assert_error(400, "extra");
    post(&execd, part_head("metadata") + "{\"path\":\"a\"}\r\n" + END).assert_error(400, "no file");
    execd.post("/files/upload", &json!({})).assert_error(400, "multipart/form-data");
}
