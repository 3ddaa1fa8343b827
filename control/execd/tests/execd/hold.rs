//! Starting a held execd, and running hooks.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::harness::{EXECD, Execd, assert_goes_away, eventually};

const START: &str = "/sandgate/start";

#[test]
fn a_held_execd_answers_only_ping_and_ends_on_sigterm() {
    let mut execd = Execd::held();
    assert_eq!(execd.call("GET", "/ping").status, 200);
    execd.post("/command", &json!({"command": "true"})).assert_error(409, "not been started");
    execd.call("GET", "/sandgate/tunnel/80").assert_error(409, "not been started");
    kill(execd.pid(), Signal::SIGTERM).unwrap();
    assert_eq!(execd.exit_code(), 143);
}

#[test]
fn a_barrier_passes_only_when_its_file_appears() {
    let scratch = tempfile::tempdir().unwrap();
    let file = scratch.path().join("lifted");
    let wait = || Command::new(EXECD).arg("--wait-for").arg(&file).spawn().unwrap();
    let (mut stopped, mut lifted) = (wait(), wait());
    kill(Pid::from_raw(stopped.id().cast_signed()), Signal::SIGTERM).unwrap();
    assert!(!stopped.wait().unwrap().success());
    assert!(lifted.try_wait().unwrap().is_none());
    fs::write(&file, "").unwrap();
    assert!(lifted.wait().unwrap().success());
}

#[test]
fn the_environment_reaches_the_hook_the_entrypoint_and_commands() {
    let execd = Execd::held();
    symlink("/bin/sh", execd.path("only-here")).unwrap();
    let path = format!("{}:/usr/bin:/bin", execd.path("").display());
    let request = json!({
        "entrypoint": ["only-here", "-c", "echo $GIVEN $HOOKED >seen; read -r _"],
        "env": {"GIVEN": "a", "PATH": path, "EXECD_ENVS": execd.path("other")},
        "preStart": {"command": ["sh", "-c", "echo HOOKED=${GIVEN}b >$EXECD_ENVS"]},
    });
    assert_eq!(execd.post(START, &request).status, 204);
    eventually("the entrypoint has written", || {
        fs::read_to_string(execd.path("seen")).is_ok_and(|seen| seen == "a ab\n")
    });
    assert_eq!(execd.shell("echo $GIVEN $HOOKED").stdout, ["a ab"]);
    execd.post(START, &request).assert_error(409, "already");
}

#[test]
fn a_failed_start_says_why_and_leaves_nothing_behind() {
    let execd = Execd::held();
    let hook = |script| json!({"command": ["sh", "-c", script], "timeoutSeconds": 1});
    for (program, hook, code, cause) in [
        ("absent", json!(null), "INVALID_ENTRYPOINT", "cannot run absent: No such file"),
        ("", json!(null), "INVALID_ENTRYPOINT", "names no program"),
        ("true", hook("echo oops >&2; exit 3"), "PRE_START_FAILED", "code 3: oops"),
        ("true", hook("echo slow; sleep 60"), "PRE_START_FAILED", "timed out after 1 s: slow"),
    ] {
        let request = json!({"entrypoint": [program], "env": {"STALE": "1"}, "preStart": hook});
        let reply = execd.post(START, &request);
        reply.assert_error(400, cause);
        assert_eq!(reply.json()["code"], code);
    }
    assert_eq!(execd.post(START, &json!({"entrypoint": ["cat"]})).status, 204);
    assert_eq!(execd.shell("echo ${STALE-unset}").stdout, ["unset"]);
}

#[test]
fn an_entrypoint_that_exits_at_once_was_still_started() {
    for _ in 0..20 {
        let mut execd = Execd::held();
        assert_eq!(execd.post(START, &json!({"entrypoint": ["false"]})).status, 204);
        assert_eq!(execd.exit_code(), 1);
    }
}

#[test]
fn a_hook_reports_its_code_and_the_end_of_its_output() {
    let execd = Execd::start();
    let run = |command| execd.post("/sandgate/run", &json!({ "command": command })).json();
    assert_eq!(
        run(json!(["echo", "$HOME"])),
        json!({"exitCode": 0, "timedOut": false, "output": "$HOME\n"})
    );
    let long = run(json!(["sh", "-c", "seq 100000; exit 4"]));
    let output = long["output"].as_str().unwrap();
    assert_eq!((&long["exitCode"], output.len()), (&json!(4), 2048));
    assert!(output.ends_with("\n100000\n"));
    assert_eq!(run(json!(["absent"]))["exitCode"], 127);
    assert_eq!(run(json!(["/etc/passwd"]))["exitCode"], 126);
}

#[test]
fn a_hook_that_times_out_loses_its_whole_group() {
    let request =
        json!({"command": ["sh", "-c", "sleep 600 & echo $!; wait"], "timeoutSeconds": 1});
    let execd = Execd::start();
    let report = execd.post("/sandgate/run", &request).json();
    assert_eq!((&report["timedOut"], &report["exitCode"]), (&json!(true), &json!(137)));
    assert_goes_away(report["output"].as_str().unwrap().trim());
}

#[test]
fn with_no_entrypoint_it_stays_and_takes_commands() {
    let mut execd = Execd::held();
    assert_eq!(execd.post(START, &json!({"entrypoint": []})).status, 204);
    assert_eq!(execd.shell("echo here").stdout, ["here"]);
    kill(execd.pid(), Signal::SIGTERM).unwrap();
    assert_eq!(execd.exit_code(), 143);
}
