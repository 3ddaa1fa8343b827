//! A policy file as it was loaded, in a form that can be stored or sent to another process.

use std::{io, path::PathBuf};

use data_encoding::BASE64;
use serde::{Deserialize, Serialize};

use super::{
    Role,
    loaded::{LoadedFile, text_of},
};

#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct FileCopy {
    pub role: Role,
    path: PathBuf,
    /// The file and its includes, in base64.
    texts: Vec<(PathBuf, String)>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    lacks_secrets: bool,
}

impl FileCopy {
    pub(crate) fn of(role: Role, loaded: &LoadedFile) -> Self {
        let texts = loaded.texts.iter().map(|(path, text)| (path.clone(), BASE64.encode(text)));
        let lacks_secrets = loaded.secret_names.is_empty();
        Self { role, path: loaded.path.clone(), texts: texts.collect(), lacks_secrets }
    }

    pub(crate) fn load(&self) -> io::Result<LoadedFile> {
        let texts = self.texts.iter().map(|(path, text)| {
            Ok((path.clone(), BASE64.decode(text.as_bytes()).map_err(io::Error::other)?))
        });
        let texts = texts.collect::<io::Result<Vec<_>>>()?;
        let loaded = LoadedFile::read(&self.role, &self.path, |path| text_of(&texts, path));
        let loaded = loaded.map_err(io::Error::other)?;
        Ok(if self.lacks_secrets { loaded.without_secrets() } else { loaded })
    }
}
