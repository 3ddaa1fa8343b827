//! The two keys that a server makes for itself if it is given none.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use anyhow::{Context, bail};
use sandgate_egress::{KEY_VARIABLE, Secret};
use sandgate_server::{VaultKey, new_token};

pub(crate) fn api_key(path: &Path) -> anyhow::Result<String> {
    let key = read(path).and_then(|key| key.map_or_else(|| write(path, new_token().into()), Ok));
    Ok(key
        .with_context(|| format!("cannot keep an API key in {}", path.display()))?
        .expose()
        .trim()
        .to_owned())
}

/// A key is made only if nothing is sealed yet. A new one could never open what is.
pub(crate) fn vault_key(path: &Path, is_needed: bool) -> anyhow::Result<VaultKey> {
    if let Some(text) = env::var_os(KEY_VARIABLE) {
        return VaultKey::parse(&text.to_string_lossy().into_owned().into()).context(KEY_VARIABLE);
    }
    let text = match read(path)
        .with_context(|| format!("cannot read the vault key {}", path.display()))?
    {
        Some(text) => text,
        None if is_needed => bail!(
            "the vault key {} is missing, and the database needs it; restore it, or set {KEY_VARIABLE}",
            path.display()
        ),
        None => write(path, VaultKey::generate()).with_context(|| {
            format!("cannot write the vault key {}; set [vault] key_file", path.display())
        })?,
    };
    VaultKey::parse(&text).with_context(|| path.display().to_string())
}

/// An empty file is what a crash leaves of a key that was never used.
fn read(path: &Path) -> io::Result<Option<Secret>> {
    match fs::read_to_string(path).map(Secret::from) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        key => key.map(|key| Some(key).filter(|key| !key.expose().trim().is_empty())),
    }
}

fn write(path: &Path, key: Secret) -> io::Result<Secret> {
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    writeln!(file, "{}", key.expose())?;
    file.sync_all()?;
    File::open(path.canonicalize()?.parent().unwrap_or(Path::new("/")))?.sync_all()?;
    Ok(key)
}
