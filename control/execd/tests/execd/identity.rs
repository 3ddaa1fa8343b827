//! The file routes with another user's rights.

use std::thread;

use serde_json::json;

use crate::harness::Execd;

const USER: &str = "/v1/filesystem/54321/54322";

fn with_files() -> Execd {
    let execd = Execd::start();
    execd.prepare(
        "chmod 777 .; mkdir -m 750 private; echo a >private/f; echo a >secret; chmod 640 secret
        echo a >public; chmod 644 public; echo a >ours; chgrp 54322 ours; chmod 660 ours",
    );
    execd
}

#[test]
fn the_user_is_refused_what_the_kernel_would_refuse_them() {
    let execd = with_files();
    for (method, target) in [
        ("GET", "files/download?path=secret"),
        ("GET", "files/download?path=/proc/self/environ"),
        ("GET", "files/info?path=private/f"),
        ("GET", "directories/list?path=private"),
        ("DELETE", "files?path=private/f"),
        ("DELETE", "directories?path=private"),
    ] {
        execd.call(method, &format!("{USER}/{target}")).assert_error(403, "denied");
    }
    for (target, request) in [
        ("files/replace", json!({"public": {"old": "a", "new": "b"}})),
        ("files/permissions", json!({"public": {"mode": 777}})),
        ("files/mv", json!([{"src": "ours", "dest": "private/ours"}])),
        ("directories", json!({"private/d": {"mode": 755}})),
    ] {
        execd.post(&format!("{USER}/{target}"), &request).assert_error(403, "cannot");
    }
    let found = execd.call("GET", &format!("{USER}/files/search?path=.&pattern=f"));
    assert_eq!(found.json(), json!([]));
    assert_eq!(execd.prepare("cat public private/f"), ["a", "a"]);
}

#[test]
fn the_user_has_their_groups_rights_and_owns_what_they_make() {
    let execd = with_files();
    assert_eq!(execd.call("GET", &format!("{USER}/files/download?path=ours")).text, "a\n");
    assert_eq!(
        execd.post(&format!("{USER}/directories"), &json!({"d": {"mode": 700}})).status,
        200
    );
    assert_eq!(execd.prepare("stat -c %u:%g d"), ["54321:54322"]);
}

#[test]
fn a_file_that_the_user_edits_stays_its_groups() {
    let execd = with_files();
    // A new file here would get another group.
    execd.prepare("chgrp 777 .; chmod g+s .");
    let request = json!({"ours": {"old": "a", "new": "b"}});
    assert_eq!(execd.post(&format!("{USER}/files/replace"), &request).status, 200);
    assert_eq!(execd.prepare("stat --printf %g:%a ours"), ["54322:660"]);
}

#[test]
fn requests_that_overlap_keep_their_own_rights() {
    let execd = with_files();
    execd.prepare("mkdir many; cd many; seq 3000 | xargs touch");
    thread::scope(|scope| {
        let searches = scope.spawn(|| {
            for _ in 0..5 {
                let found = execd.call("GET", &format!("{USER}/files/search?path=.&pattern=f"));
                assert_eq!(found.text, "[]");
            }
        });
        while !searches.is_finished() {
            assert_eq!(execd.call("GET", "/files/download?path=private/f").status, 200);
            assert_eq!(execd.prepare("id -G"), ["0"]);
        }
    });
}

#[test]
fn an_id_must_be_a_real_one() {
    let execd = Execd::start();
    for (ids, cause) in [("4294967295/0", "4294967295"), ("0/-1", "-1"), ("root/0", "root")] {
        execd
            .call("GET", &format!("/v1/filesystem/{ids}/files/info?path=/"))
            .assert_error(400, cause);
    }
}
