//! What a command is started with: program, directory, environment and user.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{self, Command};

use serde_json::json;
use tempfile::TempDir;

use crate::harness::{EXECD, Execd};

/// Starts execd as a user of its own, who may have this many processes.
fn unprivileged(processes: u32) -> Execd {
    // That user may have no way into the build directory. Another process makes the copy, since
    // a descriptor open for writing here could leak into a fork and make the file busy.
    let directory = TempDir::new().unwrap();
    fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
    let copy = directory.path().join("execd");
    assert!(Command::new("install").arg(EXECD).arg(&copy).status().unwrap().success());

    let id = (processes << 24 | process::id()).to_string();
    let mut execd = Command::new("setpriv");
    execd.args(["--reuid", &id, "--regid", &id, "--clear-groups"]);
    execd.args(["prlimit", &format!("--nproc={processes}")]).arg(copy);
    let execd = Execd::start_with(execd, "127.0.0.1");
    fs::set_permissions(execd.path(""), Permissions::from_mode(0o755)).unwrap();
    execd
}

#[test]
fn argv_runs_without_a_shell() {
    let output = Execd::start().run(json!({ "argv": ["printf", "%s\\n", "$HOME; *", "a b"] }));
    assert_eq!(output.stdout, ["$HOME; *", "a b"]);
}

#[test]
fn a_command_runs_in_bash_with_its_directory_and_variables() {
    let output = Execd::start().run(json!({
        "command": "echo ${BASH_VERSION:+bash} $PWD $PATH",
        "cwd": "/usr",
        "envs": { "PATH": "/nowhere" },
    }));
    assert_eq!(output.stdout, ["bash /usr /nowhere"]);
}

#[test]
fn variables_from_the_env_file_reach_later_commands_unchanged() {
    let execd = Execd::start();
    let entries = r#"# A=comment
BARE=first
not an entry
export BARE=two words
SINGLE='a\n$HOME
B=c'
DOUBLE="it's \"$HOME\"\t\\"
OVERRIDDEN=file
UNCLOSED='
LAST=1"#;
    fs::write(execd.path("envs"), entries).unwrap();
    let output = execd.run(json!({
        "command": r#"printf '%s\n' "$BARE" "$SINGLE" "$DOUBLE" $OVERRIDDEN "$A$B$UNCLOSED$LAST""#,
        "envs": { "OVERRIDDEN": "request" },
    }));
    assert_eq!(
        output.stdout,
        ["two words", r"a\n$HOME", "B=c", "it's \"$HOME\"\t\\", "request", "1"]
    );
}

#[test]
fn a_command_runs_as_the_given_user_with_none_of_execds_groups() {
    let execd = Execd::start();
    let identity = |uid: u32, gid: Option<u32>| {
        let command = "echo $(id -u) $(id -G) ${USER-none} $(</proc/self/oom_score_adj)";
        execd.run(json!({ "command": command, "cwd": "/", "uid": uid, "gid": gid })).stdout
    };
    assert_eq!(identity(65534, None), ["65534 65534 nobody 1000"]);
    assert_eq!(identity(54321, None), ["54321 54321 none 1000"]);
    assert_eq!(identity(54321, Some(777)), ["54321 777 none 1000"]);
}

#[test]
fn a_bad_request_is_a_400_that_names_the_cause() {
    let execd = Execd::start();
    for (request, cause) in [
        (json!({}), "exactly one"),
        (json!({ "command": "true", "argv": ["true"] }), "exactly one"),
        (json!({ "command": " " }), "empty"),
        (json!({ "command": "a\0b" }), "nul byte"),
        (json!({ "command": "#".repeat(200_000) }), "too long"),
        (json!({ "argv": [] }), "argv"),
        (json!({ "argv": ["no-such-program"] }), "no-such-program"),
        (json!({ "command": "true", "tty": true }), "unknown field `tty`"),
        (json!({ "command": "true", "timeout": -1 }), "timeout"),
        (json!({ "command": "true", "cwd": "/no/such" }), "cwd /no/such"),
        (json!({ "command": "true", "gid": 1 }), "gid needs a uid"),
        (json!({ "command": "true", "uid": u32::MAX }), "as 4294967295"),
        (json!({ "command": "true", "envs": { "A=B": "" } }), "A=B"),
    ] {
        execd.post("/command", &request).assert_error(400, cause);
    }
}

#[test]
fn a_directory_may_name_home_and_variables() {
    let mut command = Command::new(EXECD);
    command.env("HOME", "/usr");
    let execd = Execd::start_with(command, "127.0.0.1");
    let request = |cwd| json!({"argv": ["pwd"], "cwd": cwd, "envs": {"A": "/usr", "B": "sh"}});
    for cwd in ["~/share", "$A/${B}are"] {
        assert_eq!(execd.run(request(cwd)).stdout, ["/usr/share"]);
    }
    execd.post("/command", &request("/$ABSENT")).assert_error(400, "\"ABSENT\" is not set");
}

#[test]
fn an_unprivileged_execd_acts_as_itself_only() {
    let execd = unprivileged(21);
    let id = &execd.prepare("id -u")[0];
    let info = |ids: &str| execd.call("GET", &format!("/v1/filesystem/{ids}/files/info?path=/"));
    assert_eq!(info(&format!("{id}/{id}")).status, 200);
    info("0/0").assert_error(403, "act as 0:0");
}

#[test]
fn the_process_limit_refuses_commands_but_spares_execd() {
    // execd, the entrypoint and one command.
    let execd = unprivileged(3);
    let hog = execd.stream(json!({ "argv": ["sleep", "60"] }));
    execd.post("/command", &json!({ "argv": ["true"] })).assert_error(503, "process limit");
    assert_eq!(execd.call("GET", "/files/download?path=/etc/passwd").status, 200);

    execd.call("DELETE", &format!("/command?id={}", hog.id));
    assert_eq!(execd.run(json!({ "argv": ["true"] })).code(), 0);
}

#[test]
fn an_unprivileged_execd_is_still_shielded_from_its_children() {
    let execd = unprivileged(20);
    // The entries of a non-dumpable process belong to root.
    assert_eq!(execd.shell("stat -c %u /proc/$PPID/fd").stdout, ["0"]);

    let mut stream = execd.stream(json!({ "command": "echo $$; exec sleep 60" }));
    let score = fs::read_to_string(format!("/proc/{}/oom_score_adj", stream.expect("stdout")));
    assert_eq!(score.unwrap(), "1000\n");
    execd.call("DELETE", &format!("/command?id={}", stream.id));
}
