//! Reading a secret from the environment, a file or a command. No error here quotes what was read.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::MetadataExt,
    path::Path,
    process::Stdio,
    time::{Duration, SystemTime},
};

use tokio::{io::AsyncReadExt, process::Command, time::timeout};
use zeroize::Zeroizing;

use super::{KEY_VARIABLE, Secret};

const MAX_BYTES: usize = 64 << 10;
const COMMAND_TIME: Duration = Duration::from_secs(30);
/// File times are coarse, so a file this young could change again without showing it.
const SETTLED: Duration = Duration::from_secs(2);

/// Tells one version of a file from the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Stamp(u64, i64, i64);

pub(super) fn env(variable: &str) -> Result<Secret, String> {
    let value =
        std::env::var(variable).map_err(|_| format!("the variable {variable} is not set"))?;
    decode(Zeroizing::new(value).as_bytes())
}

pub(super) fn file(path: &Path) -> Result<(Secret, Option<Stamp>), String> {
    let stamp = stamp(path);
    let mut bytes = buffer();
    let read =
        File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| format!("its file cannot be read: {error}"))?;
    Ok((decode(&bytes)?, stamp))
}

/// `None` if the file is missing, or too young to be told from its next version.
pub(super) fn stamp(path: &Path) -> Option<Stamp> {
    let file = fs::metadata(path).ok()?;
    let changed = SystemTime::UNIX_EPOCH + Duration::from_secs(file.ctime().try_into().ok()?);
    (changed.elapsed().ok()? > SETTLED).then(|| Stamp(file.ino(), file.ctime(), file.ctime_nsec()))
}

/// The command's stderr is discarded, since it may hold the secret.
pub(super) async fn command(argv: &[String], dir: &Path) -> Result<Secret, String> {
    let (program, arguments) = argv.split_first().ok_or("its command is empty")?;
    let run = async {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(dir).env_remove(KEY_VARIABLE).kill_on_drop(true);
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let mut bytes = buffer();
        if let Some(output) = child.stdout.take() {
            output.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).await?;
        }
        std::io::Result::Ok((child.wait().await?, bytes))
    };
    match timeout(COMMAND_TIME, run).await {
        Ok(Ok((status, bytes))) if status.success() => decode(&bytes),
        Ok(Ok((status, _))) => Err(format!("its command ended with {status}")),
        Ok(Err(error)) => Err(format!("its command cannot be run: {error}")),
        Err(_) => Err(format!("its command took over {} seconds", COMMAND_TIME.as_secs())),
    }
}

/// Large enough never to grow, which would leave a copy behind.
fn buffer() -> Zeroizing<Vec<u8>> {
    Zeroizing::new(Vec::with_capacity(MAX_BYTES + 64))
}

fn decode(bytes: &[u8]) -> Result<Secret, String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    match Zeroizing::new(text.into_owned()).trim() {
        "" => Err("its value is empty".into()),
        _ if bytes.len() > MAX_BYTES => Err("its value is over 64 KiB".into()),
        _ if is_malformed => Err("its value is not UTF-8".into()),
        value => Ok(value.to_owned().into()),
    }
}
