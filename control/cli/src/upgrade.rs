//! What starts an upgrade: SIGHUP and `sandgate reload`. Each runs the binary on disk, which then
//! asks this process for the node.

use std::{
    convert::Infallible,
    env,
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use futures_util::FutureExt;
use rustix::process::{self, Pid, kill_process};
use sandgate_server::RootSocket;
use sd_notify::NotifyState;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    process::{Child, Command},
    signal::unix::{Signal, SignalKind, signal},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use crate::config::Config;

/// A caller sends nothing, and reads the outcome as JSON.
const SOCKET: RootSocket = RootSocket("reload.sock");
/// Longer than a handover may wait, with all its steps.
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(600);
/// Our image sets it. A container ends with its first process, and would take the new one with it.
const CONTAINER_VARIABLE: &str = "SANDGATE_CONTAINER";

pub(crate) struct Upgrades {
    hangup: Signal,
    config: Option<PathBuf>,
    had_terminal: bool,
    /// The caller of `sandgate reload` who awaits the upgrade that is under way.
    caller: Option<UnixStream>,
    successor: Option<Child>,
}

impl Upgrades {
    /// Call it early: until then, SIGHUP ends the process.
    pub(crate) fn new(config: Option<PathBuf>) -> io::Result<Self> {
        let hangup = signal(SignalKind::hangup())?;
        let had_terminal = io::stderr().is_terminal();
        Ok(Self { hangup, config, had_terminal, caller: None, successor: None })
    }

    pub(crate) fn listen(dir: &Path) -> io::Result<UnixListener> {
        SOCKET.listen(dir)
    }

    /// Starts a new process at each request, and never returns. A hangup of the terminal is a `stop`.
    pub(crate) async fn follow(
        &mut self,
        socket: UnixListener,
        stop: &CancellationToken,
    ) -> Infallible {
        loop {
            tokio::select! {
                _ = self.hangup.recv() => {
                    if self.had_terminal && !io::stderr().is_terminal() {
                        stop.cancel();
                        continue;
                    }
                }
                Ok((stream, _)) = socket.accept() => {
                    let Ok(_) = RootSocket::check_peer(&stream) else { continue };
                    self.caller = Some(stream);
                }
            }
            let Err(error) = self.attempt().await;
            self.successor = None;
            tracing::error!("no upgrade, so this process goes on: {error:#}");
            self.answer(Err(format!("{error:#}; the old process goes on"))).await;
        }
    }

    /// Call it once the process `pid` has the node.
    pub(crate) fn let_go(&mut self, pid: i32) {
        // Neither killed nor reaped: when this process ends, systemd inherits it, and learns its fate.
        std::mem::forget(self.successor.take());
        notify(&[NotifyState::MainPid(pid.cast_unsigned())]);
    }

    /// Call it once it is known whether that process `serves`.
    pub(crate) async fn conclude(&mut self, pid: i32, serves: bool) {
        if !serves {
            let cause = "the new process has ended after it took the node; start the server again";
            return self.answer(Err(cause.into())).await;
        }
        self.answer(Ok(pid)).await;
        // It may have read its configuration before the edit that this signal was sent for.
        if let Some(pid) = self.hangup.recv().now_or_never().and(Pid::from_raw(pid)) {
            let _already_gone = kill_process(pid, process::Signal::HUP);
        }
    }

    /// Returns only if the new process fails.
    async fn attempt(&mut self) -> anyhow::Result<Infallible> {
        if env::var_os(CONTAINER_VARIABLE).is_some() {
            bail!("a container cannot outlive its first process; replace the container instead");
        }
        // By the name that it was started with, which may be a link that has since been moved.
        let program = PathBuf::from(env::args_os().next().unwrap_or_default());
        let mut command = Command::new(&program);
        command.args(["serve", "--take-over"]).stdin(Stdio::null()).kill_on_drop(true);
        command.args(self.config.iter().flat_map(|path| ["--config".as_ref(), path.as_os_str()]));
        let child = command.spawn().with_context(|| format!("cannot run {}", program.display()))?;
        let ended = timeout(UPGRADE_TIMEOUT, self.successor.insert(child).wait()).await;
        let status = ended.map_err(|_| anyhow!("the new process has not taken over in time"))??;
        bail!("the new process ended with {status}, and the server's log says why")
    }

    /// Gives `sandgate reload` the new process's pid, or why there is none.
    async fn answer(&mut self, outcome: Result<i32, String>) {
        if let Some(mut caller) = self.caller.take() {
            let _caller_gone =
                caller.write_all(serde_json::json!(outcome).to_string().as_bytes()).await;
        }
    }
}

/// `sandgate reload`.
pub(crate) async fn reload(config: Option<&Path>) -> anyhow::Result<()> {
    let dir = Config::load(config)?.egress.dir.join("node");
    let stream = SOCKET.connect(&dir).await;
    let mut stream = stream.with_context(|| {
        format!("no server answers in {}; is one running, and are you root?", dir.display())
    })?;
    let mut reply = Vec::new();
    stream
        .read_to_end(&mut reply)
        .await
        .context("the server has stopped, or another reload came first")?;
    let outcome: Result<i32, String> =
        serde_json::from_slice(&reply).context("the server gave no answer")?;
    eprintln!("The process {} serves now.", outcome.map_err(anyhow::Error::msg)?);
    Ok(())
}

/// Tells systemd that the server is up. The package's script takes the status to mean that it can
/// be reloaded.
pub(crate) fn notify_ready() {
    notify(&[NotifyState::Ready, NotifyState::Status("Serving")]);
}

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::error!("cannot reach systemd: {error}");
    }
}
