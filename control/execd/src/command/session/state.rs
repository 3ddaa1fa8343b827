//! What a session carries from one shell to the next.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::fs::{MemfdFlags, Mode, fchmod, memfd_create};

use crate::api::{ApiError, Context};
use crate::launcher::{Launcher, is_name_char, require_directory};

const MAX_STATE: u64 = 16 << 20;

pub(super) struct State {
    directory: PathBuf,
    /// Recreates the last shell's variables, functions and options. Empty until one has ended.
    script: Vec<u8>,
    /// What `EXECD_ENVS` held when that shell started. Only later changes override the session.
    exported: BTreeMap<String, String>,
}

/// Where a shell that has been started will leave its state.
pub(super) struct Pending {
    file: File,
    /// What comes before this is the state that it was given.
    offset: u64,
    exported: BTreeMap<String, String>,
    /// A directory that was asked for this run alone.
    detour: Option<PathBuf>,
}

impl State {
    pub(super) fn new(launcher: &Launcher, cwd: &str) -> Result<Self, ApiError> {
        let mut shell = launcher.bare_command(launcher.shell()?);
        launcher.set_directory(shell.envs(launcher.exported()?), cwd)?;
        let directory = std::path::absolute(shell.get_current_dir().unwrap_or(".".as_ref()));
        let directory = directory.cannot("find the working directory")?;
        Ok(Self { directory, script: Vec::new(), exported: BTreeMap::new() })
    }

    /// Returns a shell that runs `script` in this state.
    pub(super) fn resume(
        &self,
        launcher: &Launcher,
        script: &str,
        cwd: &str,
    ) -> Result<(Command, Pending), ApiError> {
        let shell = launcher.shell()?;
        let exported: BTreeMap<_, _> = launcher.exported()?.into_iter().collect();
        let mut command = launcher.bare_command(&shell);
        command.arg("-c").envs(&exported);
        if shell.ends_with("bash") {
            command.arg(r#"eval "$2"; eval "$__sg_run""#).arg(&shell);
            command.args([script, include_str!("bash.sh")]);
        } else {
            command.arg(include_str!("posix.sh")).arg(&shell).arg(script);
        }

        launcher.set_directory(&mut command, cwd)?;
        let detour = command.get_current_dir().map(std::path::absolute).transpose();
        let detour = detour.cannot("find the working directory")?;
        let directory = detour.as_ref().unwrap_or(&self.directory);
        // Fail instead of running in another directory, where the command could do damage.
        require_directory(directory)?;
        command.current_dir(directory).env("PWD", directory);

        let restoration = self.restoration(&command, &exported);
        let file = memory_file(&restoration).cannot("pass on the session's state")?;
        command.stdin(file.try_clone().cannot("pass on the session's state")?);
        Ok((command, Pending { file, offset: restoration.len() as u64, exported, detour }))
    }

    /// A shell that was killed, or that replaced itself with `exec`, leaves the state as it was.
    pub(super) fn absorb(&mut self, pending: Pending) {
        let Some(saved) = pending.read() else { return };
        let Some(saved) = saved.strip_suffix(b"\0") else { return };
        let Some(split) = memchr::memchr(0, saved) else { return };

        let directory = PathBuf::from(OsStr::from_bytes(&saved[..split]));
        let stays = pending.detour.as_ref() == Some(&directory) && self.directory.is_dir();
        if directory.is_absolute() && !stays {
            self.directory = directory;
        }
        self.script = saved[split + 1..].to_vec();
        self.exported = pending.exported;
    }

    fn restoration(&self, shell: &Command, exported: &BTreeMap<String, String>) -> Vec<u8> {
        if self.script.is_empty() {
            return Vec::new();
        }
        // The inherited variables go first, so that one which the session has unset stays so.
        let added = shell.get_envs().map(|(name, _)| OsString::from(name));
        let inherited = env::vars_os().map(|(name, _)| name).chain(added);
        let inherited = inherited.filter_map(|name| name.into_string().ok());
        let names: Vec<_> = inherited.filter(|name| is_name(name) && name != "PWD").collect();
        let mut text = format!("unset -v {}\n", names.join(" ")).into_bytes();

        text.extend(&self.script);
        for (name, value) in exported {
            if is_name(name) && self.exported.get(name) != Some(value) {
                text.extend(format!("export {name}='{}'\n", value.replace('\'', r"'\''")).bytes());
            }
        }
        text
    }
}

impl Pending {
    fn read(&self) -> Option<Vec<u8>> {
        let length = self.file.metadata().ok()?.len().checked_sub(self.offset)?;
        let mut saved = vec![0; Some(length).filter(|&length| length <= MAX_STATE)? as usize];
        self.file.read_exact_at(&mut saved, self.offset).ok()?;
        Some(saved)
    }
}

fn is_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(is_name_char)
}

/// An image may have nowhere to write.
fn memory_file(content: &[u8]) -> io::Result<File> {
    let file = File::from(memfd_create("session", MemfdFlags::CLOEXEC)?);
    // A file request as another user could otherwise open it through /proc/self/fd.
    fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    file.write_all_at(content, 0)?;
    Ok(file)
}
