//! Commands that share a shell's state.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Execd, Stream, assert_goes_away};

struct Session<'a> {
    execd: &'a Execd,
    id: String,
}

impl<'a> Session<'a> {
    fn open(execd: &'a Execd) -> Self {
        let id = execd.call("POST", "/session").json()["session_id"].as_str().unwrap().to_owned();
        Self { execd, id }
    }

    fn stream(&self, request: Value) -> Stream {
        self.execd.stream_from(&format!("/session/{}/run", self.id), request)
    }

    fn run(&self, command: &str) -> (u8, String) {
        let output = self.stream(json!({ "command": command })).finish();
        (output.code(), output.stdout.concat())
    }

    #[track_caller]
    fn output(&self, command: &str) -> String {
        let (code, output) = self.run(command);
        assert_eq!(code, 0, "{output}");
        output
    }
}

#[test]
fn a_shells_state_is_kept_and_belongs_to_one_session() {
    let execd = Execd::start();
    let (session, other) = (Session::open(&execd), Session::open(&execd));
    session.output(
        r#"export SHARED=$'a\n"b\'' ; plain=1; declare -A map=([k]='v w'); unset EXECD_ENVS
        shopt -s extglob; set -o pipefail; umask 027; alias greet='echo hi'; cd /usr; cd lib
        pick() { case $1 in @(a|b)) echo picked;; esac; }; export -f pick"#,
    );
    let check = r#"printenv SHARED plain; echo $plain ${map[k]} ${EXECD_ENVS-unset} $PWD $OLDPWD $#
        pick a; greet; umask; false | true; echo $?; declare -Fx"#;
    let expected = "a\n\"b'\n1 v w unset /usr/lib /usr 0\npicked\nhi\n0027\n1\ndeclare -fx pick\n";
    for _ in 0..2 {
        assert_eq!(session.output(check), expected);
    }
    assert_eq!(other.output("echo ${SHARED-none}"), "none\n");
}

#[test]
fn both_streams_come_as_one_with_their_line_endings() {
    let execd = Execd::start();
    let command = r"printf 'a\r\n\n'; echo b >&2; cat; printf c";
    let output = Session::open(&execd).stream(json!({ "command": command })).finish();
    assert_eq!(output.stdout, ["a\r\n", "\n", "b\n", "c"]);
    assert!(Session::open(&execd).run("true\nabsent").1.contains("line 2: absent"));
}

#[test]
fn no_way_of_ending_a_run_ends_the_session() {
    let execd = Execd::start();
    let session = Session::open(&execd);
    for (command, code, kept) in [
        ("n=1; exit 3", 3, "1"),
        ("n=2; trap 'echo bye' EXIT; (exit 4)", 4, "2"),
        ("n=lost; kill -KILL $$", 137, "2"),
        ("n=lost; exec true", 0, "2"),
        ("echo 'unclosed", 2, "2"),
        ("n=3; exec 9>lock >/dev/null; IFS=x; PATH=", 0, "3"),
        ("n=4; set -eu; false; n=lost", 1, "4"),
        ("n=5; false; n=lost", 1, "5"),
        ("n=6; set +e; false; n=7", 0, "7"),
        ("false; n=8", 0, "8"),
    ] {
        assert_eq!(session.run(command).0, code, "{command}");
        assert_eq!(session.output("printf $n"), kept, "{command}");
    }
    assert_eq!(fs::read(execd.path("lock")).unwrap(), b"");
    let timed = session.stream(json!({"command": "while :; do :; done", "timeout": 200}));
    assert_eq!(timed.finish().code(), 137);
    assert_eq!(session.output("printf $n"), "8");
}

#[test]
fn a_directory_given_for_one_run_is_not_kept_and_a_lost_one_is_not_replaced() {
    let execd = Execd::start();
    let session = Session::open(&execd);
    let run_in = |cwd, command| session.stream(json!({"command": command, "cwd": cwd})).finish();
    session.output("mkdir real; ln -s real link; cd link");
    assert_eq!(run_in("/usr", "pwd").stdout, ["/usr\n"]);
    assert_eq!(session.output("basename $PWD; rmdir ../real"), "link\n");

    let target = format!("/session/{}/run", session.id);
    execd.post(&target, &json!({"command": "true"})).assert_error(400, "link: No such file");
    run_in("/usr", "true");
    assert_eq!(session.output("pwd"), "/usr\n");
}

#[test]
fn a_variable_from_the_env_file_arrives_once_and_can_then_be_changed() {
    let execd = Execd::start();
    let session = Session::open(&execd);
    session.output("export A=mine");
    fs::write(execd.path("envs"), "A=\"it's $(new)\"\n").unwrap();
    assert_eq!(session.output("printenv A; A=changed"), "it's $(new)\n");
    assert_eq!(session.output("printenv A"), "changed\n");
}

#[test]
fn interrupting_or_deleting_a_session_ends_what_it_runs() {
    let execd = Execd::start();
    let session = Session::open(&execd);
    let own = format!("/session/{}", session.id);
    for target in [&format!("/command?id={}", session.id), &own] {
        let mut stream = session.stream(json!({"command": "sleep 600 & echo $!; wait"}));
        let child = stream.expect("stdout");
        assert_eq!(execd.call("DELETE", target).status, 200);
        assert_eq!(stream.finish().code(), 143);
        assert_goes_away(child.trim());
    }
    execd.call("DELETE", &own).assert_error(404, &session.id);
    execd.post(&format!("{own}/run"), &json!({"command": "true"})).assert_error(404, &session.id);
    execd.post("/session", &json!({"cwd": "/absent"})).assert_error(400, "/absent");
}
