//! The part of Jupyter's messaging protocol, version 5.3, that running code takes.
//!
//! Kernels are loose about it, so a field that is missing or of the wrong type reads as empty.

use std::time::SystemTime;

use serde_json::{Map, Value, json};

use crate::events::Failure;

pub(super) fn execute_request(id: &str, session: &str, code: &str) -> String {
    let date = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
    let request = json!({
        "channel": "shell",
        "header": {
            "msg_id": id, "msg_type": "execute_request", "session": session,
            "username": "sandgate", "date": date, "version": "5.3",
        },
        "parent_header": {},
        "metadata": {},
        "content": {
            "code": code, "silent": false, "store_history": true, "user_expressions": {},
            // Nobody could answer a prompt, and one cell's error must not cancel the next cell.
            "allow_stdin": false, "stop_on_error": false,
        },
    });
    request.to_string()
}

pub(super) enum Message {
    /// The kernel has taken up the request.
    Busy,
    /// It has begun on the code. Not every kernel says so.
    Started {
        count: Option<u64>,
    },
    Stream {
        is_stderr: bool,
        text: String,
    },
    /// One value, by MIME type.
    Output(Map<String, Value>),
    Error(Failure),
    Reply {
        count: Option<u64>,
        failure: Option<Failure>,
    },
    /// A reply too: the code was not run, or not to its end.
    Aborted,
    /// All output has been sent.
    Idle,
    /// From the server, which restarts the kernel if it can.
    Died,
}

impl Message {
    /// `None` for what is of no interest, such as the answers to any request but `request`.
    pub(super) fn parse(text: &str, request: Option<&str>) -> Option<Self> {
        let mut message: Map<String, Value> = serde_json::from_str(text).ok()?;
        let mut content = message.remove("content").filter(Value::is_object)?;
        let kind = message.get("header")?["msg_type"].as_str()?;
        let state = content["execution_state"].as_str();
        if kind == "status" && matches!(state, Some("restarting" | "dead")) {
            return Some(Self::Died);
        }
        if message.get("parent_header")?["msg_id"] != request? {
            return None;
        }
        let count = content["execution_count"].as_u64();
        Some(match kind {
            "status" if state == Some("idle") => Self::Idle,
            "status" if state == Some("busy") => Self::Busy,
            "execute_input" => Self::Started { count },
            "stream" => Self::Stream {
                is_stderr: content["name"] == "stderr",
                text: string(&content["text"]),
            },
            "execute_result" | "display_data" | "update_display_data" => {
                Self::Output(std::mem::take(content["data"].as_object_mut()?))
            }
            "error" => Self::Error(failure(&content)),
            "execute_reply" if content["status"] == "abort" || content["status"] == "aborted" => {
                Self::Aborted
            }
            "execute_reply" => Self::Reply {
                count,
                failure: (content["status"] != "ok").then(|| failure(&content)),
            },
            _ => return None,
        })
    }
}

fn failure(content: &Value) -> Failure {
    let name = content["ename"].as_str().filter(|name| !name.is_empty());
    Failure {
        ename: name.unwrap_or("Error").to_owned(),
        evalue: string(&content["evalue"]),
        traceback: content["traceback"].as_array().into_iter().flatten().map(string).collect(),
        exit_code: None,
    }
}

fn string(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
