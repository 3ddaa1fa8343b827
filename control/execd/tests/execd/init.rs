//! execd as an init, with no server.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use nix::pty::openpty;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::{EXECD, assert_goes_away, read_line, unique_address};

fn shell(script: &str) -> Command {
    let mut execd = Command::new(EXECD);
    execd.args(["--", "bash", "-c", script]);
    execd
}

fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Starts execd with a new controlling terminal, and returns the side that a user would hold.
fn on_terminal(entrypoint: &[&str]) -> (Child, File) {
    let pty = openpty(None, None).unwrap();
    let execd = Command::new("setsid")
        .args(["--ctty", EXECD, "--"])
        .args(entrypoint)
        .stdin(pty.slave.try_clone().unwrap())
        .stdout(pty.slave.try_clone().unwrap())
        .stderr(pty.slave)
        .spawn()
        .unwrap();
    (execd, pty.master.into())
}

fn await_line(terminal: &mut File, ending: &str) {
    while !read_line(terminal).ends_with(ending) {}
}

#[test]
fn exits_as_the_entrypoint_did() {
    for (script, code) in [("true", 0), ("exit 7", 7), ("kill -KILL $$", 137), ("kill -40 $$", 168)]
    {
        assert_eq!(shell(script).status().unwrap().code(), Some(code), "{script}");
    }
}

#[test]
fn an_entrypoint_that_cannot_start_is_named_in_one_line() {
    for (program, code, cause) in
        [("no-such-program", 127, "No such file"), ("/etc/passwd", 126, "Permission denied")]
    {
        let output = Command::new(EXECD).args(["--", program]).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(code));
        assert!(
            stderr.starts_with(&format!("sandgate: cannot run {program}: {cause}")),
            "{stderr}"
        );
        assert_eq!(stderr.lines().count(), 1);
    }
}

#[test]
fn a_bad_command_line_or_a_taken_port_runs_nothing() {
    let taken = TcpListener::bind(unique_address()).unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    for (options, cause) in [
        (&["--verbose"][..], "unknown option --verbose"),
        (&["--listen", &taken], "must be given together"),
        (&["--peer", "gateway"], "--peer gateway"),
        (&["--listen", &taken, "--peer", "127.0.0.1"], "cannot listen"),
    ] {
        let output =
            Command::new(EXECD).args(options).args(["--", "echo", "ran"]).output().unwrap();
        assert_eq!(output.status.code(), Some(125));
        assert!(String::from_utf8(output.stderr).unwrap().contains(cause), "{cause}");
        assert!(output.stdout.is_empty());
    }
}

#[test]
fn the_entrypoint_inherits_its_surroundings_but_leads_its_own_group() {
    let script = "echo $GREETING $PWD; read -r _ _ _ _ group _ </proc/$$/stat; [ $group = $$ ]";
    assert_eq!(stdout(shell(script).env("GREETING", "hello").current_dir("/usr")), "hello /usr\n");
}

#[test]
fn signals_are_forwarded_to_the_entrypoint() {
    use Signal::*;
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH] {
        let script = format!(
            "trap 'exit 42' {signal}; echo ready; for _ in {{1..600}}; do sleep 0.05; done"
        );
        let mut execd = shell(&script).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(read_line(execd.stdout.as_mut().unwrap()), "ready");
        kill(Pid::from_raw(execd.id().cast_signed()), signal).unwrap();
        assert_eq!(execd.wait().unwrap().code(), Some(42), "{signal}");
    }
}

#[test]
fn children_start_with_default_signals_whatever_execd_inherited() {
    let mut execd = Command::new("env");
    execd.args(["--ignore-signal", "--block-signal", EXECD, "--"]);
    execd.args(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]);
    assert_eq!(stdout(&mut execd), "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
}

#[test]
fn orphans_are_adopted_and_reaped() {
    let mut execd = shell("orphan=$(sleep 60 >/dev/null & echo $!); echo $orphan; read -r _")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let orphan = read_line(execd.stdout.as_mut().unwrap());
    let status = fs::read_to_string(format!("/proc/{orphan}/status")).unwrap();
    assert!(status.contains(&format!("PPid:\t{}\n", execd.id())), "{status}");
    kill(Pid::from_raw(orphan.parse().unwrap()), Signal::SIGKILL).unwrap();
    assert_goes_away(&orphan);
    execd.wait().unwrap();
}

#[test]
fn as_pid_1_it_still_hears_signals() {
    let script = "[ $PPID = 1 ] && trap 'exit 42' TERM && kill $PPID; sleep 30 & wait";
    let mut execd = Command::new("unshare");
    execd.args(["--pid", "--fork", EXECD, "--", "bash", "-c", script]);
    assert_eq!(execd.status().unwrap().code(), Some(42));
}

#[test]
fn the_oom_killer_prefers_children() {
    let scores = stdout(&mut shell("cat /proc/{$PPID,$$}/oom_score_adj"));
    let inherited = fs::read_to_string("/proc/self/oom_score_adj").unwrap();
    assert_eq!(scores, format!("{inherited}1000\n"));
}

#[test]
fn a_shell_on_a_terminal_has_job_control() {
    let (mut execd, mut terminal) = on_terminal(&["bash", "--norc", "+o", "history", "-i"]);
    terminal.write_all(b"sh -c 'echo job-$((1+1)); exec sleep 30'\n").unwrap();
    await_line(&mut terminal, "job-2");
    terminal.write_all(b"\x03").unwrap();
    await_line(&mut terminal, "^C");
    terminal.write_all(b"exit $?\n").unwrap();
    assert_eq!(execd.wait().unwrap().code(), Some(130));
}

#[test]
fn ctrl_z_does_not_leave_the_terminal_dead() {
    let (mut execd, mut terminal) =
        on_terminal(&["sh", "-c", "echo ready; read -r code; exit $code"]);
    await_line(&mut terminal, "ready");
    terminal.write_all(b"\x1a9\n").unwrap();
    assert_eq!(execd.wait().unwrap().code(), Some(9));
}
