//! Who is answered, and what is said about routes that do not exist.

use std::io::Read;
use std::net::TcpStream;
use std::process::Command;

use serde_json::json;

use crate::harness::{EXECD, Execd, PATIENCE};

#[test]
fn the_peer_gets_an_answer_to_ping() {
    assert_eq!(Execd::start().call("GET", "/ping").status, 200);
}

#[test]
fn any_other_address_is_closed_unanswered() {
    let execd = Execd::start_with(Command::new(EXECD), "127.0.0.2");
    let mut connection = TcpStream::connect(execd.address).unwrap();
    connection.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(connection.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_missing_feature_is_a_501_that_names_it() {
    let execd = Execd::start();
    execd.call("GET", "/v1/isolated/capabilities").assert_error(501, "isolated");
}

#[test]
fn code_needs_jupyter_unless_it_names_no_language() {
    let mut command = Command::new(EXECD);
    command.env_remove("JUPYTER_HOST");
    let execd = Execd::start_with(command, "127.0.0.1");
    execd.post("/code/context", &json!({"language": "python"})).assert_error(400, "JUPYTER_HOST");
    assert_eq!(execd.stream_from("/code", json!({"code": "echo hi"})).finish().stdout, ["hi"]);
}

#[test]
fn anything_else_is_a_404() {
    let execd = Execd::start();
    execd.call("GET", "/nowhere").assert_error(404, "GET /nowhere");
    execd.call("DELETE", "/ping").assert_error(404, "DELETE /ping");
    execd.call("GET", "/command/status/absent").assert_error(404, "absent");
    execd.call("GET", "/command/absent/logs").assert_error(404, "absent");
    execd.call("DELETE", "/command?id=absent").assert_error(404, "absent");
}

#[test]
fn a_bad_path_or_query_is_a_400_that_names_the_cause() {
    let execd = Execd::start();
    execd.call("DELETE", "/command").assert_error(400, "`id`");
    execd.call("DELETE", "/command?id=1&force=1").assert_error(400, "force");
    execd.call("GET", "/command/1/logs?cursor=-1").assert_error(400, "cursor");
    execd.call("GET", "/command/status/%ff").assert_error(400, "UTF-8");
}
