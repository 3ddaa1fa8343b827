//! Making, changing, moving and deleting files.

use std::fs;

use serde_json::json;
use tempfile::TempDir;

use crate::harness::Execd;

#[test]
fn directories_are_made_with_their_parents_and_existing_ones_are_left_alone() {
    let execd = Execd::start();
    execd.prepare("mkdir -m 1777 shared; touch file");
    let request =
        json!({"a/b/": {"mode": 700, "owner": "7", "group": "8"}, "shared": {"mode": 755}});
    assert_eq!(execd.post("/directories", &request).status, 200);
    assert_eq!(execd.prepare("stat -c '%a %u %g' a/b shared"), ["700 7 8", "1777 0 0"]);
    execd.post("/directories", &json!({"file": {"mode": 755}})).assert_error(400, "exists");
}

#[test]
fn permissions_change_only_if_every_entry_makes_sense() {
    let execd = Execd::start();
    execd.prepare("touch a b; chmod 644 a b");
    let set = |request| execd.post("/files/permissions", &request);
    set(json!({"a": {"mode": 600}, "b": {"mode": 999}})).assert_error(400, "999");
    assert_eq!(set(json!({"b": {"mode": 4750, "owner": "7", "group": null}})).status, 200);
    assert_eq!(execd.prepare("stat -c '%a %u %g' a b"), ["644 0 0", "4750 7 0"]);
    set(json!({"absent": {"mode": 600}})).assert_error(404, "absent");
}

#[test]
fn deleting_follows_no_link_and_may_be_repeated() {
    let execd = Execd::start();
    execd.prepare("mkdir -p keep t/a; touch f keep/f t/a/f; ln -s ../keep t/in; ln -s keep out");
    execd.call("DELETE", "/files?path=t").assert_error(400, "directory");
    execd.call("DELETE", "/directories?path=t/a/..").assert_error(400, "..");
    execd.call("DELETE", "/directories?path=").assert_error(400, "empty");
    for _ in 0..2 {
        assert_eq!(execd.call("DELETE", "/files?path=f&path=absent").status, 200);
        assert_eq!(execd.call("DELETE", "/directories?path=t&path=out/").status, 200);
    }
    assert_eq!(execd.prepare("find ."), [".", "./keep", "./keep/f"]);
}

#[test]
fn a_move_never_overwrites() {
    let execd = Execd::start();
    execd.prepare("echo 1 >a; echo 2 >b; mkdir d");
    let mv = |src, dest| execd.post("/files/mv", &json!([{"src": src, "dest": dest}]));
    mv("a", "b").assert_error(400, "exists");
    mv("absent", "c").assert_error(404, "absent");
    mv("d", "d/e/f").assert_error(400, "inside itself");
    assert_eq!(mv("a", "new/a").status, 200);
    assert_eq!(
        execd.prepare("cat new/a b; ls . d"),
        ["1", "2", ".:", "b", "d", "new", "\n\n", "d:"]
    );
}

#[test]
fn a_move_to_another_file_system_keeps_the_tree_as_it_was() {
    let execd = Execd::start();
    let elsewhere = TempDir::new_in("/dev/shm").unwrap();
    let there = elsewhere.path().join("t");
    execd.prepare(&format!("[ $(stat -c %d .) != $(stat -c %d {:?}) ]", elsewhere.path()));
    execd.prepare(
        "mkdir -p t/d; seq 500000 >t/d/f; ln -s d/f t/l; mkfifo t/p
        chown -h 7:8 t/d/f t/l; chmod 4711 t/d/f; chmod 500 t/d",
    );
    let describe = "find . -printf '%p %y %m %U %G %T@ %l\\n' | sort; cksum d/f";
    let before = execd.prepare(&format!("cd t; {describe}"));

    assert_eq!(execd.post("/files/mv", &json!([{"src": "t", "dest": there}])).status, 200);
    assert_eq!(execd.prepare(&format!("cd {there:?}; {describe}")), before);
    assert!(!execd.path("t").exists());
    assert_eq!(fs::read_dir(&elsewhere).unwrap().count(), 1);
}

#[test]
fn every_occurrence_is_replaced_wherever_reads_divide_the_file() {
    let execd = Execd::start();
    let text = "aab-aaab€".repeat(70_000);
    for (old, new) in [("aab", "X"), ("aa", "aaa"), ("€", ""), (&text[..110_000], "long")] {
        fs::write(execd.path("f"), &text).unwrap();
        let reply =
            execd.post("/files/replace?verbose=true", &json!({"f": {"old": old, "new": new}}));
        assert_eq!(reply.json(), json!({"f": {"replacedCount": text.matches(old).count()}}));
        assert!(fs::read_to_string(execd.path("f")).unwrap() == text.replace(old, new), "{new}");
    }
}

#[test]
fn replacing_keeps_attributes_and_leaves_a_file_without_the_text_untouched() {
    let execd = Execd::start();
    let before =
        execd.prepare("echo a >hit; echo b >miss; chown 7 hit; chmod 750 hit; stat -c %i%y miss");
    let replace = |request| execd.post("/files/replace", &request);
    let edit = json!({"old": "a", "new": "z"});
    assert_eq!(replace(json!({"hit": edit, "miss": edit})).text, "");
    assert_eq!(execd.prepare("cat hit; stat -c '%a %u' hit; ls -A"), ["z", "750 7", "hit", "miss"]);
    assert_eq!(execd.prepare("stat -c %i%y miss"), before);
    replace(json!({"hit": {"old": "", "new": "z"}})).assert_error(400, "empty");
    replace(json!({"absent": edit})).assert_error(404, "absent");
}
