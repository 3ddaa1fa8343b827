//! Files coming out.

use std::fs::{self, File};
use std::io;

use crate::harness::{Execd, Reply};

fn get(execd: &Execd, query: &str) -> Reply {
    execd.call("GET", &format!("/files/download?{query}"))
}

fn get_range(execd: &Execd, query: &str, range: &str) -> Reply {
    execd.send("GET", &format!("/files/download?{query}"), &[("range", range)], ()).into()
}

#[test]
fn a_file_arrives_with_its_length_and_name() {
    let execd = Execd::start();
    for lines in [0, 1, 50_000] {
        let content: String = (0..lines).map(|line| format!("{line}\n")).collect();
        fs::write(execd.path("é \".txt"), &content).unwrap();
        let reply = get(&execd, "path=%C3%A9+%22.txt");
        assert!(reply.text == content);
        assert_eq!(reply.headers["content-length"], content.len().to_string());
        assert_eq!(reply.headers["content-type"], "application/octet-stream");
        assert!(reply.headers["content-disposition"].as_bytes().ends_with(b"''%C3%A9%20%22.txt"));
    }
}

#[test]
fn a_file_that_misstates_its_size_arrives_whole() {
    let reply = get(&Execd::start(), "path=/proc/version");
    assert_eq!(reply.text, fs::read_to_string("/proc/version").unwrap());
}

#[test]
fn a_large_download_leaves_memory_flat() {
    const SIZE: u64 = 256 << 20;
    let execd = Execd::start();
    File::create(execd.path("large")).unwrap().set_len(SIZE).unwrap();
    let mut body = execd.send("GET", "/files/download?path=large", &[], ()).into_body();
    assert_eq!(io::copy(&mut body.as_reader(), &mut io::sink()).unwrap(), SIZE);
    execd.assert_memory_stayed_flat();
}

#[test]
fn a_range_selects_bytes() {
    let execd = Execd::start();
    fs::write(execd.path("digits"), "0123456789").unwrap();
    for (range, text, content_range) in [
        ("bytes=2-4", "234", "bytes 2-4/10"),
        ("bytes=7-", "789", "bytes 7-9/10"),
        ("bytes=8-99", "89", "bytes 8-9/10"),
        ("bytes=-2", "89", "bytes 8-9/10"),
        ("bytes=-99", "0123456789", "bytes 0-9/10"),
    ] {
        let reply = get_range(&execd, "path=digits", range);
        assert_eq!((reply.status, reply.text.as_str()), (206, text));
        assert_eq!(reply.headers["content-range"], content_range);
    }
    let outside = get_range(&execd, "path=digits", "bytes=10-");
    outside.assert_error(416, "10 bytes");
    assert_eq!(outside.headers["content-range"], "bytes */10");
}

#[test]
fn offset_and_limit_select_lines() {
    let execd = Execd::start();
    let long = "x".repeat(200_000);
    fs::write(execd.path("lines"), format!("{long}\ntwo\n\nfour\n")).unwrap();
    for (window, text) in [
        ("limit=1", long.as_str()),
        ("offset=2&limit=1", "two"),
        ("offset=2", "two\n\nfour"),
        ("offset=4&limit=9", "four"),
        ("offset=5", ""),
    ] {
        assert!(get(&execd, &format!("path=lines&{window}")).text == text, "{window}");
    }
}

#[test]
fn a_bad_download_names_the_cause() {
    let execd = Execd::start();
    execd.shell("mkfifo fifo; echo a >plain");
    get(&execd, "path=absent").assert_error(404, "absent");
    get(&execd, "path=.").assert_error(400, "is a directory");
    get(&execd, "path=fifo").assert_error(400, "not a regular file");
    get(&execd, "path=plain&offset=0").assert_error(400, "offset");
    get(&execd, "path=plain&follow=1").assert_error(400, "follow");
    get_range(&execd, "path=plain&limit=1", "bytes=0-").assert_error(400, "combined");
    for range in ["bytes=4-2", "bytes=0-0,1-1", "lines=1-2"] {
        get_range(&execd, "path=plain", range).assert_error(400, range);
    }
}
