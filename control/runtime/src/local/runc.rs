//! Runs `runc`, or a program that takes its arguments. Containers are always detached, so that they
//! outlive the server.

use std::{
    fs::{self, File},
    io::{self, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{
            fs::{fchown, symlink},
            net::UnixListener,
        },
    },
    path::{Path, PathBuf},
    process,
    time::Duration,
};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde::Deserialize;
use tokio::{process::Command, runtime::Handle, time::timeout};

use super::{bundle::Bundle, output, prepare::Prepared};
use crate::{
    kernel::unblock,
    model::{Console, Init, Stdio},
};

/// A symlink to the program, so that a cleanup with no configuration can find it.
const PROGRAM_LINK: &str = "program";
const START_TIMEOUT: Duration = Duration::from_secs(120);
const CONSOLE_SOCKET: &str = "console.sock";

pub(super) struct Runc {
    pub root: PathBuf,
    program: PathBuf,
}

#[derive(Deserialize)]
pub(super) struct Container {
    pub id: String,
    pub pid: i32,
    pub status: String,
}

impl Runc {
    /// Records `program` in `dir`, the local runtime's directory.
    pub(super) fn choose(dir: &Path, program: &Path) -> io::Result<Self> {
        let by_name = program.components().count() == 1;
        let program = if by_name { program.to_owned() } else { std::path::absolute(program)? };
        let link = dir.join(PROGRAM_LINK);
        if link.is_symlink() {
            fs::remove_file(&link)?;
        }
        symlink(program, link).map(|()| Self::chosen(dir))
    }

    pub(super) fn chosen(dir: &Path) -> Self {
        let program = fs::read_link(dir.join(PROGRAM_LINK)).unwrap_or_else(|_| "runc".into());
        Self { root: dir.join("runc"), program }
    }

    pub(super) fn is_runc(&self) -> bool {
        self.program == Path::new("runc")
    }

    /// The program is asked, since it may be a script around runsc. It blocks.
    pub(super) fn is_gvisor(&self) -> bool {
        let version = || process::Command::new(&self.program).arg("--version").output();
        !self.is_runc() && version().is_ok_and(|output| output.stdout.starts_with(b"runsc"))
    }

    /// Returns the pid of the container's first process, which becomes our child. For an
    /// [`Init::Command`], it waits for [`Self::release`].
    pub(super) async fn run(
        &self,
        id: &str,
        bundle: &Bundle,
        prepared: Prepared,
        init: &Init,
    ) -> io::Result<(i32, Console)> {
        let Prepared { mut stage, stack, uid_on_node, flags } = prepared;
        let files = bundle.files();
        let bundle = &bundle.dir;
        let mut command = self.command();
        command.current_dir(bundle).args(flags);
        command.args(["--log", "runc.log", "--log-format", "json"]);
        match init {
            Init::Held { .. } => command.args(["run", "--detach"]),
            Init::Command(_) => command.arg("create"),
        };
        command.args(["--pid-file", "pid"]);
        let mut listener = None;
        match init.stdio() {
            None => {
                let log = output::open(&files)?;
                // Only its owner can open a file or a pipe again, as `/dev/stdout`.
                fchown(&log, Some(uid_on_node), None)?;
                command.stdout(log.try_clone()?).stderr(log);
            }
            Some(Stdio::Pipes) => {
                command
                    .stdin(process::Stdio::piped())
                    .stdout(process::Stdio::piped())
                    .stderr(process::Stdio::piped());
            }
            Some(Stdio::Terminal { .. }) => {
                // Named through a descriptor, because a socket's path is limited to 107 bytes.
                let directory = File::open(bundle)?;
                listener = Some(UnixListener::bind(format!(
                    "/proc/self/fd/{}/{CONSOLE_SOCKET}",
                    directory.as_raw_fd()
                ))?);
                command
                    .args(["--console-socket", CONSOLE_SOCKET])
                    .stdout(process::Stdio::null())
                    .stderr(process::Stdio::null());
            }
        }
        command.arg(id);
        let tokio = Handle::current();
        let program = self.program.clone();
        let spawn = move || {
            let _entered = tokio.enter();
            let child = command.spawn().map_err(|cause| not_installed(&program, cause))?;
            if let (Some(stdin), Some(stdout), Some(stderr)) =
                (&child.stdin, &child.stdout, &child.stderr)
            {
                for pipe in [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()] {
                    fchown(pipe, Some(uid_on_node), None)?;
                }
            }
            Ok(child)
        };
        let entered = unblock(move || Ok((stage.enter(&stack, spawn)?, stage)));
        let ((mut child, namespace), _stage) = entered.await?;
        let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let status = timeout(START_TIMEOUT, child.wait()).await;
        tokio::task::spawn_blocking(|| drop(namespace));
        if status.is_err() {
            child.kill().await?;
        }
        let status = status??;
        if !status.success() {
            let cause = last_error(&bundle.join("runc.log"));
            return Err(io::Error::other(
                cause.unwrap_or_else(|| format!("{} ended with {status}", self.program.display())),
            ));
        }
        let console = match (pipes, listener) {
            ((Some(stdin), Some(stdout), Some(stderr)), _) => Console::Pipes(stdin, stdout, stderr),
            (_, Some(listener)) => Console::Terminal(receive_terminal(&listener)?),
            _ => Console::None,
        };
        let pid =
            fs::read_to_string(bundle.join("pid"))?.trim().parse().map_err(io::Error::other)?;
        Ok((pid, console))
    }

    pub(super) async fn release(&self, id: &str) -> io::Result<()> {
        self.output(&["start", id]).await.map(drop)
    }

    pub(super) async fn delete(&self, id: &str) -> io::Result<()> {
        // runc names its state after the container, and runsc starts the name with it.
        let mut states = fs::read_dir(&self.root).into_iter().flatten().flatten();
        let is_its = |state: fs::DirEntry| state.file_name().to_string_lossy().starts_with(id);
        if !self.root.join(id).exists() && !states.any(is_its) {
            return Ok(());
        }
        self.output(&["delete", "--force", id]).await.map(drop)
    }

    pub(super) async fn set_paused(&self, id: &str, paused: bool) -> io::Result<()> {
        self.output(&[if paused { "pause" } else { "resume" }, id]).await.map(drop)
    }

    pub(super) async fn list(&self) -> io::Result<Vec<Container>> {
        let listing = self.output(&["list", "--format", "json"]).await?;
        Ok(serde_json::from_slice::<Option<_>>(&listing)?.unwrap_or_default())
    }

    async fn output(&self, arguments: &[&str]) -> io::Result<Vec<u8>> {
        let output = self.command().args(arguments).output().await;
        let output = output.map_err(|cause| not_installed(&self.program, cause))?;
        if !output.status.success() {
            return Err(io::Error::other(format!(
                "{}: {}",
                self.program.display(),
                explained(String::from_utf8_lossy(&output.stderr).trim())
            )));
        }
        Ok(output.stdout)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        // In its own group, so that Ctrl-C does not stop it halfway. With systemd's variables,
        // runc would pass our sockets on to the sandbox.
        command.process_group(0).env_remove("NOTIFY_SOCKET").env_remove("LISTEN_FDS");
        command.stdin(process::Stdio::null()).arg("--root").arg(&self.root);
        command
    }
}

fn not_installed(program: &Path, error: io::Error) -> io::Error {
    let hint = if error.kind() == io::ErrorKind::NotFound { "; install it" } else { "" };
    io::Error::new(error.kind(), format!("cannot run {} ({error}){hint}", program.display()))
}

fn last_error(log: &Path) -> Option<String> {
    let entry: serde_json::Value =
        serde_json::from_str(fs::read_to_string(log).ok()?.lines().last()?).ok()?;
    Some(explained(entry["msg"].as_str()?).to_owned())
}

fn explained(message: &str) -> &str {
    // runsc up to mid-2024 tells the node's namespace by a sysctl that newer kernels show in all.
    match message.contains("in root network namespace") {
        true => "its network stack does not start on this kernel; install a newer runsc",
        false => message,
    }
}

/// runc has sent the descriptor by the time it exits, so this does not wait.
fn receive_terminal(listener: &UnixListener) -> io::Result<OwnedFd> {
    listener.set_nonblocking(true)?;
    let (stream, _) = listener.accept()?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    recvmsg(&stream, &mut [IoSliceMut::new(&mut [0; 256])], &mut control, flags)?;
    let terminal = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    terminal.ok_or_else(|| io::Error::other("runc sent no terminal"))
}
