//! Starts execd and speaks its protocol.

use std::io::{BufRead, BufReader, Read};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::unistd::Pid;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tempfile::TempDir;
use ureq::http::{HeaderMap, Request, Response};
use ureq::{Agent, AsSendBody, Body};

pub(crate) const EXECD: &str = env!("CARGO_BIN_EXE_sandgate-execd");
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// A serving execd, in a directory of its own.
pub(crate) struct Execd {
    pub(crate) address: SocketAddr,
    process: Child,
    directory: TempDir,
    agent: Agent,
}

impl Execd {
    pub(crate) fn start() -> Self {
        Self::start_with(Command::new(EXECD), "127.0.0.1")
    }

    pub(crate) fn start_with(execd: Command, peer: &str) -> Self {
        let mut execd = Self::spawn(execd, peer, &["--", "sh", "-c", "echo ready; read -r _"]);
        // The entrypoint runs only once the port is bound.
        assert_eq!(read_line(execd.process.stdout.as_mut().unwrap()), "ready");
        execd
    }

    pub(crate) fn held() -> Self {
        let execd = Self::spawn(Command::new(EXECD), "127.0.0.1", &["--hold"]);
        eventually("execd listens", || TcpStream::connect(execd.address).is_ok());
        execd
    }

    fn spawn(mut execd: Command, peer: &str, mode: &[&str]) -> Self {
        let address = unique_address();
        let directory = TempDir::new().unwrap();
        let process = execd
            .args(["--listen", &address.to_string(), "--peer", peer])
            .args(mode)
            .current_dir(&directory)
            .env("EXECD_ENVS", directory.path().join("envs"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .timeout_global(Some(PATIENCE));
        Self { address, process, directory, agent: config.build().into() }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub(crate) fn send(
        &self,
        method: &str,
        target: &str,
        headers: &[(&str, &str)],
        body: impl AsSendBody,
    ) -> Response<Body> {
        let mut request =
            Request::builder().method(method).uri(format!("http://{}{target}", self.address));
        for &(name, value) in headers {
            request = request.header(name, value);
        }
        self.agent.run(request.body(body).unwrap()).unwrap()
    }

    pub(crate) fn call(&self, method: &str, target: &str) -> Reply {
        self.send(method, target, &[], ()).into()
    }

    pub(crate) fn post(&self, target: &str, body: &Value) -> Reply {
        self.send("POST", target, &[], body.to_string()).into()
    }

    pub(crate) fn stream(&self, request: Value) -> Stream {
        self.stream_from("/command", request)
    }

    pub(crate) fn stream_from(&self, target: &str, request: Value) -> Stream {
        let response = self.send("POST", target, &[], request.to_string());
        assert_eq!(response.status(), 200);
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        let frames = Box::new(BufReader::new(response.into_body().into_reader()));
        let mut stream = Stream { id: String::new(), frames };
        stream.id = stream.expect("init");
        stream
    }

    pub(crate) fn run(&self, request: Value) -> Output {
        self.stream(request).finish()
    }

    pub(crate) fn shell(&self, command: &str) -> Output {
        self.run(json!({ "command": command }))
    }

    /// Runs a script that must succeed, and returns its lines.
    #[track_caller]
    pub(crate) fn prepare(&self, script: &str) -> Vec<String> {
        let output = self.shell(&format!("set -e; {script}"));
        assert_eq!(output.code(), 0, "{:?}", output.stderr);
        output.stdout
    }

    pub(crate) fn status(&self, id: &str) -> Value {
        self.call("GET", &format!("/command/status/{id}")).json()
    }

    pub(crate) fn final_status(&self, id: &str) -> Value {
        eventually("the command finishes", || self.status(id)["running"] == false);
        self.status(id)
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id().cast_signed())
    }

    pub(crate) fn exit_code(&mut self) -> i32 {
        self.process.wait().unwrap().code().unwrap()
    }

    pub(crate) fn memory_kib(&self, field: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        value.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    /// Fails if execd has ever held anything near the tens of MiB that these tests move.
    pub(crate) fn assert_memory_stayed_flat(&self) {
        let kib = self.memory_kib("VmHWM");
        assert!(kib < 32 << 10, "execd grew to {kib} KiB");
    }
}

impl Drop for Execd {
    fn drop(&mut self) {
        if thread::panicking() {
            // A held execd would never end by itself.
            let _ = self.process.kill();
        }
        // Waiting closes stdin, which ends the entrypoint.
        let _ = self.process.wait();
    }
}

pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) text: String,
}

impl Reply {
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_error(&self, status: u16, mention: &str) {
        assert_eq!(self.status, status, "{}", self.text);
        let error = self.json();
        assert!(error["code"].is_string(), "{error}");
        assert!(error["message"].as_str().unwrap().contains(mention), "{error} lacks {mention:?}");
    }
}

impl From<Response<Body>> for Reply {
    fn from(response: Response<Body>) -> Self {
        let (head, mut body) = response.into_parts();
        Self {
            status: head.status.as_u16(),
            headers: head.headers,
            text: body.read_to_string().unwrap(),
        }
    }
}

pub(crate) struct Stream {
    pub(crate) id: String,
    frames: Box<dyn BufRead>,
}

impl Stream {
    pub(crate) fn next_frame(&mut self) -> Option<Value> {
        let mut lines = (&mut self.frames).lines().map(Result::unwrap);
        let frame: Value = serde_json::from_str(&lines.next()?).unwrap();
        assert_eq!(lines.next().unwrap(), "");
        assert!(frame["timestamp"].is_u64());
        Some(frame)
    }

    /// Returns the text of the next frame of this type, with nothing but pings before it.
    pub(crate) fn expect(&mut self, kind: &str) -> String {
        loop {
            let frame = self.next_frame().unwrap();
            if frame["type"] == kind {
                return frame["text"].as_str().unwrap().to_owned();
            }
            assert_eq!(frame["type"], "ping");
        }
    }

    pub(crate) fn finish(mut self) -> Output {
        let mut output = Output::default();
        while let Some(frame) = self.next_frame() {
            assert!(output.last.is_null(), "{frame} came after the end");
            let text = frame["text"].as_str().unwrap_or_default().to_owned();
            match frame["type"].as_str().unwrap() {
                "stdout" => output.stdout.push(text),
                "stderr" => output.stderr.push(text),
                "ping" => {}
                _ => output.last = frame,
            }
        }
        output
    }
}

#[derive(Default)]
pub(crate) struct Output {
    pub(crate) stdout: Vec<String>,
    pub(crate) stderr: Vec<String>,
    pub(crate) last: Value,
}

impl Output {
    pub(crate) fn code(&self) -> u8 {
        if self.last["type"] == "execution_complete" {
            return 0;
        }
        let error = &self.last["error"];
        let timed_out = error["traceback"][0].as_str().unwrap().starts_with("timed out");
        assert_eq!(error["ename"], if timed_out { "CommandTimeout" } else { "CommandExecError" });
        error["evalue"].as_str().unwrap().parse().unwrap()
    }
}

/// Each test process has its own loopback address, so tests never race for a port.
pub(crate) fn unique_address() -> SocketAddr {
    static PORT: AtomicU16 = AtomicU16::new(24_000);
    let address = Ipv4Addr::from(0x7f80_0000 | process::id());
    (address, PORT.fetch_add(1, Ordering::Relaxed)).into()
}

pub(crate) fn encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// Reads no further than the newline.
pub(crate) fn read_line(from: &mut impl Read) -> String {
    let mut line = String::new();
    BufReader::with_capacity(1, from).read_line(&mut line).unwrap();
    line.trim_end().to_owned()
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A zombie does not count as gone.
#[track_caller]
pub(crate) fn assert_goes_away(pid: &str) {
    eventually("the process is reaped", || !Path::new("/proc").join(pid).exists());
}
