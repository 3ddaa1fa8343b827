//! Reading a secret from the environment, a file or a command. No error here quotes what was read.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::Path,
    process::{ExitStatus, Stdio},
    time::{Duration, SystemTime},
};

use tokio::{io::AsyncReadExt, process::Command, time::timeout};
use zeroize::Zeroizing;

use super::KEY_VARIABLE;
use crate::secret::Secret;

const MAX_BYTES: usize = 64 << 10;
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
/// File times are coarse, so a file this young could change again without showing it.
const MIN_FILE_AGE: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub(super) enum SourceError {
    #[error("the variable {0} is not set")]
    Unset(String),
    #[error("its file cannot be read: {0}")]
    File(io::Error),
    #[error("its command is empty")]
    NoCommand,
    #[error("its command cannot be run: {0}")]
    Spawn(io::Error),
    #[error("its command ended with {0}")]
    Exit(ExitStatus),
    #[error("its command took over {} seconds", COMMAND_TIMEOUT.as_secs())]
    Timeout,
    #[error("its value is empty")]
    Empty,
    #[error("its value is over 64 KiB")]
    TooLong,
    #[error("its value is not UTF-8")]
    NotUtf8,
}

/// Tells one version of a file from the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct FileVersion(u64, i64, i64);

pub(super) fn env(variable: &str) -> Result<Secret, SourceError> {
    let value = std::env::var(variable).map_err(|_| SourceError::Unset(variable.to_owned()))?;
    decode(Zeroizing::new(value).as_bytes())
}

pub(super) fn file(path: &Path) -> Result<(Secret, Option<FileVersion>), SourceError> {
    let file_version = file_version(path);
    let mut bytes = buffer();
    let read =
        File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(SourceError::File)?;
    Ok((decode(&bytes)?, file_version))
}

/// `None` if the file is missing, or too young to be told from its next version.
pub(super) fn file_version(path: &Path) -> Option<FileVersion> {
    let file = fs::metadata(path).ok()?;
    let changed = SystemTime::UNIX_EPOCH + Duration::from_secs(file.ctime().try_into().ok()?);
    (changed.elapsed().ok()? > MIN_FILE_AGE)
        .then(|| FileVersion(file.ino(), file.ctime(), file.ctime_nsec()))
}

/// The command's stderr is discarded, since it may hold the secret.
pub(super) async fn command(argv: &[String], dir: &Path) -> Result<Secret, SourceError> {
    let (program, arguments) = argv.split_first().ok_or(SourceError::NoCommand)?;
    let run = async {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(dir).env_remove(KEY_VARIABLE).kill_on_drop(true);
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let mut bytes = buffer();
        if let Some(output) = child.stdout.take() {
            output.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).await?;
        }
        io::Result::Ok((child.wait().await?, bytes))
    };
    match timeout(COMMAND_TIMEOUT, run).await {
        Ok(Ok((status, bytes))) if status.success() => decode(&bytes),
        Ok(Ok((status, _))) => Err(SourceError::Exit(status)),
        Ok(Err(error)) => Err(SourceError::Spawn(error)),
        Err(_) => Err(SourceError::Timeout),
    }
}

/// A buffer that never has to grow, which would leave an unwiped copy behind.
fn buffer() -> Zeroizing<Vec<u8>> {
    Zeroizing::new(Vec::with_capacity(MAX_BYTES + 64))
}

fn decode(bytes: &[u8]) -> Result<Secret, SourceError> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    match Zeroizing::new(text.into_owned()).trim() {
        "" => Err(SourceError::Empty),
        _ if bytes.len() > MAX_BYTES => Err(SourceError::TooLong),
        _ if is_malformed => Err(SourceError::NotUtf8),
        value => Ok(value.to_owned().into()),
    }
}
