//! Commands whose output is streamed.

use std::{fs, thread};

use serde_json::json;

use crate::harness::{Execd, assert_goes_away, eventually};

#[test]
fn both_streams_and_the_exit_code_are_reported() {
    let execd = Execd::start();
    let output = execd.shell("echo out; echo err >&2; exit 3");
    assert_eq!(output.stdout, ["out"]);
    assert_eq!(output.stderr, ["err"]);
    assert_eq!(output.code(), 3);
    assert_eq!(execd.shell("cat").code(), 0);
}

#[test]
fn lines_come_as_they_are_written_with_pings_between() {
    let execd = Execd::start();
    let command = "echo first; until [ -e go ]; do sleep 0.05; done; echo second";
    let mut stream = execd.stream(json!({ "command": command }));
    assert_eq!(stream.expect("stdout"), "first");
    stream.expect("ping");
    fs::write(execd.path("go"), "").unwrap();
    assert_eq!(stream.finish().stdout, ["second"]);
}

#[test]
fn odd_lines_and_invalid_utf8_keep_the_stream_whole() {
    let output = Execd::start().shell(r"printf 'a\r\n\nb\xff\0\nlast'");
    assert_eq!(output.stdout, ["a", "\n\n", "b\u{fffd}\0", "last"]);
}

#[test]
fn a_very_long_line_is_split_between_characters() {
    let execd = Execd::start();
    let line = "€".repeat(1_000_000);
    fs::write(execd.path("line"), &line).unwrap();
    let pieces = execd.shell("cat line").stdout;
    assert_eq!(pieces.len(), 3);
    assert!(pieces.concat() == line);
}

#[test]
fn concurrent_commands_each_get_all_their_output_and_their_own_code() {
    let execd = &Execd::start();
    thread::scope(|scope| {
        for code in 0..8 {
            scope.spawn(move || {
                for _ in 0..20 {
                    let output = execd.shell(&format!("seq 200; exit {code}"));
                    assert_eq!((output.stdout.len(), output.code()), (200, code));
                }
            });
        }
    });
}

#[test]
fn a_client_that_does_not_read_blocks_the_command_but_not_its_timeout() {
    let execd = Execd::start();
    let stream = execd.stream(json!({ "command": "yes $(seq 200)", "timeout": 2000 }));
    assert_eq!(execd.final_status(&stream.id)["error"], "timed out after 2000 ms");
    execd.assert_memory_stayed_flat();
}

#[test]
fn a_server_left_running_neither_holds_the_stream_nor_dies_of_sigpipe() {
    let execd = Execd::start();
    let server =
        "until [ -e go ]; do sleep 0.05; done; seq 100000 && seq 100000 >&2 && touch alive";
    let output = execd.shell(&format!("({server}) & echo started"));
    assert_eq!(output.stdout, ["started"]);
    assert_eq!(output.code(), 0);
    fs::write(execd.path("go"), "").unwrap();
    eventually("the server has written", || execd.path("alive").exists());
}

#[test]
fn a_timeout_kills_the_whole_group() {
    let output =
        Execd::start().run(json!({ "command": "sleep 600 & echo $!; wait", "timeout": 1000 }));
    assert_eq!(output.code(), 137);
    assert_goes_away(&output.stdout[0]);
}

#[test]
fn a_disconnect_ends_the_whole_group() {
    let execd = Execd::start();
    let mut stream = execd.stream(json!({ "command": "sleep 600 & echo $!; wait" }));
    let child = stream.expect("stdout");
    drop(stream);
    assert_goes_away(&child);
}

#[test]
fn an_interrupt_also_ends_children_that_ignore_it() {
    let execd = Execd::start();
    let command = "(trap '' TERM; echo $BASHPID; exec sleep 600) & wait";
    let mut stream = execd.stream(json!({ "command": command }));
    let child = stream.expect("stdout");
    assert_eq!(execd.call("DELETE", &format!("/command?id={}", stream.id)).status, 200);
    assert_eq!(stream.finish().code(), 143);
    assert_goes_away(&child);
}

#[test]
fn an_interrupt_that_was_lost_is_repeated_before_the_kill() {
    let execd = Execd::start();
    let command = "trap 'trap - TERM' TERM; echo ready; while :; do sleep 0.1; done";
    let mut stream = execd.stream(json!({ "command": command }));
    stream.expect("stdout");
    assert_eq!(execd.call("DELETE", &format!("/command?id={}", stream.id)).status, 200);
    assert_eq!(stream.finish().code(), 143);
}

#[test]
fn an_interrupt_lets_a_trap_clean_up() {
    let execd = Execd::start();
    let command = "trap 'sleep 0.3 && exit 7' TERM; echo ready; while :; do sleep 0.1; done";
    let mut stream = execd.stream(json!({ "command": command }));
    stream.expect("stdout");
    assert_eq!(execd.call("DELETE", &format!("/command?id={}", stream.id)).status, 200);
    assert_eq!(stream.finish().code(), 7);
}

#[test]
fn a_foreground_command_has_a_status_but_no_log() {
    let execd = Execd::start();
    let stream = execd.stream(json!({ "command": "exit 4" }));
    assert_eq!(execd.final_status(&stream.id)["exit_code"], 4);
    execd.call("GET", &format!("/command/{}/logs", stream.id)).assert_error(400, "foreground");
}
