//! Commands that outlive their request.

use std::fs;

use serde_json::json;

use crate::harness::{Execd, eventually};

fn start(execd: &Execd, command: &str) -> String {
    let stream = execd.stream(json!({ "command": command, "background": true }));
    let id = stream.id.clone();
    assert_eq!(stream.finish().code(), 0);
    id
}

fn logs(execd: &Execd, id: &str, cursor: u64) -> (String, u64) {
    let reply = execd.call("GET", &format!("/command/{id}/logs?cursor={cursor}"));
    let cursor = reply.headers["EXECD-COMMANDS-TAIL-CURSOR"].to_str().unwrap().parse().unwrap();
    (reply.text, cursor)
}

#[test]
fn the_status_follows_the_command_to_its_end() {
    let execd = Execd::start();
    let command = "until [ -e go ]; do sleep 0.05; done; exit 5";
    let id = start(&execd, command);
    let status = execd.status(&id);
    assert_eq!(status["content"], command);
    assert_eq!(status["running"], true);
    assert!(status["exit_code"].is_null() && status["finished_at"].is_null());

    fs::write(execd.path("go"), "").unwrap();
    let status = execd.final_status(&id);
    assert_eq!(status["exit_code"], 5);
    assert_eq!(status["error"], "exit status 5");
    let time = |field: &str| humantime::parse_rfc3339(status[field].as_str().unwrap()).unwrap();
    assert!(time("started_at") <= time("finished_at"));
}

#[test]
fn the_cursor_pages_through_both_streams_without_cutting_a_character() {
    let execd = Execd::start();
    let id = start(
        &execd,
        r"echo a; printf 'b\xc3' >&2; until [ -e go ]; do sleep 0.05; done; printf '\xa9\n'",
    );
    eventually("the first output is logged", || logs(&execd, &id, 0).0 == "a\nb");
    let (_, cursor) = logs(&execd, &id, 0);

    fs::write(execd.path("go"), "").unwrap();
    execd.final_status(&id);
    let (text, end) = logs(&execd, &id, cursor);
    assert_eq!(text, "é\n");
    assert_eq!(logs(&execd, &id, end), (String::new(), end));
    assert_eq!(logs(&execd, &id, u64::MAX), (String::new(), end));
}

#[test]
fn a_server_left_running_goes_on_logging() {
    let execd = Execd::start();
    let id = start(&execd, "(until [ -e go ]; do sleep 0.05; done; echo late) &");
    execd.final_status(&id);
    fs::write(execd.path("go"), "").unwrap();
    eventually("the late output is logged", || logs(&execd, &id, 0).0 == "late\n");
}

#[test]
fn an_interrupt_returns_once_the_command_has_ended_and_may_be_repeated() {
    let execd = Execd::start();
    let id = start(&execd, "trap '' TERM; echo ready; sleep 600");
    eventually("the trap is set", || logs(&execd, &id, 0).0 == "ready\n");
    for _ in 0..2 {
        assert_eq!(execd.call("DELETE", &format!("/command?id={id}")).status, 200);
        assert_eq!(execd.status(&id)["exit_code"], 137);
    }
}

#[test]
fn a_log_keeps_its_last_mebibyte() {
    let execd = Execd::start();
    let id = start(&execd, "head -c 100000000 /dev/zero; echo end");
    execd.final_status(&id);
    let (text, cursor) = logs(&execd, &id, 0);
    assert_eq!((text.len(), cursor), (1 << 20, 100_000_004));
    assert!(text.ends_with("end\n"));
    execd.assert_memory_stayed_flat();
}

#[test]
fn old_finished_commands_are_forgotten_but_running_ones_are_not() {
    let execd = Execd::start();
    let running = start(&execd, "sleep 600");
    let mut finished = Vec::new();
    for _ in 0..9 {
        let id = start(&execd, "head -c 1000000 /dev/zero");
        execd.final_status(&id);
        finished.push(id);
    }
    assert_eq!(execd.status(&finished[0])["code"], "NOT_FOUND");
    assert_eq!(execd.status(&finished[1])["exit_code"], 0);
    assert_eq!(execd.call("DELETE", &format!("/command?id={running}")).status, 200);
}
